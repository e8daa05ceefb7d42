import shutil
from functools import cache

import pytest

from sdcli.kernels.devices import open_cpu, open_cuda
from sdcli.kernels.errors import DeviceError
from tests.emulator.device import emulate

EMULATED = ["emulated-sm_75", "emulated-sm_90"]
GPUS = ["gpu", "gpu-sm_86", "gpu-sm_75"]  # a newer card can run an older one's kernels


def pytest_configure(config):
    config.addinivalue_line("markers", "large: a real-sized row, too slow for the emulator")


@cache
def _open(name):
    """The back end, or why there is none."""
    kind, _, arch = name.partition("-")
    if kind == "emulated":
        return emulate(arch) if shutil.which("g++") else "the emulator needs g++"
    try:
        return open_cpu() if kind == "cpu" else open_cuda(arch=arch or None)
    except DeviceError as error:
        return str(error)


def _backend(request):
    if request.param in EMULATED and request.node.get_closest_marker("large"):
        pytest.skip("too slow for the emulator")
    if isinstance(opened := _open(request.param), str):
        pytest.skip(opened)
    return opened


@pytest.fixture(params=["cpu", *EMULATED, *GPUS])
def backend(request):
    return _backend(request)


@pytest.fixture(params=[*EMULATED, *GPUS])
def cuda(request):
    return _backend(request)
