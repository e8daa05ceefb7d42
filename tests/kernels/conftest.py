import os
import shutil
from functools import cache

import pytest

from sdcli.kernels.devices import open_cpu, open_cuda
from sdcli.kernels.errors import DeviceError
from tests.emulator.device import Emulator, emulate

EMULATED = ["emulated-sm_75", "emulated-sm_90", *(["emulated-sm_86"] if os.environ.get("CI") else [])]
GPUS = ["gpu", "gpu-sm_120", "gpu-sm_86", "gpu-sm_75"]  # a card can run the portable kernels of others
CAN_EMULATE, NO_EMULATOR = os.name == "posix" and shutil.which("g++"), "the emulator needs POSIX and g++"


def pytest_configure(config):
    config.addinivalue_line("markers", "large: a real-sized row, too slow for the emulator")


@cache
def _open(name):
    """The back end, or why there is none."""
    kind, _, arch = name.partition("-")
    if kind == "emulated":
        return emulate(arch) if CAN_EMULATE else NO_EMULATOR
    try:
        return open_cpu() if kind == "cpu" else open_cuda(arch=arch or None)
    except DeviceError as error:
        return str(error)


def _backend(request):
    if request.param in EMULATED and request.node.get_closest_marker("large"):
        pytest.skip("too slow for the emulator")
    if isinstance(opened := _open(request.param), str):
        # A card that cannot stand in for another is no failure.
        if request.param in GPUS and os.environ.get("SDCLI_REQUIRE_GPU") and "cannot run the kernels of" not in opened:
            pytest.fail(opened)
        pytest.skip(opened)
    return opened


@pytest.fixture(params=["cpu", *EMULATED, *GPUS])
def backend(request):
    return _backend(request)


@pytest.fixture(params=["gpu"])
def gpu(request):
    return _backend(request)


@pytest.fixture
def emulator():
    """Gives the class, for tests that watch a device of their own."""
    if not CAN_EMULATE:
        pytest.skip(NO_EMULATOR)
    return Emulator


@pytest.fixture(params=[*EMULATED, *GPUS])
def cuda(request):
    return _backend(request)


@pytest.fixture(params=[name for name in (*EMULATED, *GPUS) if name.endswith(("75", "86", "120"))])
def geforce(request):
    """Back ends that take two-level sums."""
    return _backend(request)


@pytest.fixture(params=["emulated-sm_90", "gpu"])
def hopper(request):
    if not (backend := _backend(request)).card.is_hopper:
        pytest.skip("another card's kernels")
    return backend


@pytest.fixture
def every_eligible_layer(monkeypatch):
    """Under int8. A test's layers are too small to gain by it."""
    monkeypatch.setattr("sdcli.kernels.cuda.plan.int8.gains", lambda *_: True)
