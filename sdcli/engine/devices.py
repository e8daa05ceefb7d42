"""Choosing the back end that the user asked for."""

import re
from collections.abc import Callable

from sdcli.errors import RequestError
from sdcli.kernels import devices
from sdcli.kernels.backend import Backend
from sdcli.kernels.errors import DeviceError


def check_device(device: str, arch: str | None, max_vram: float | None) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise RequestError(f"There is no device {device!r}. Choose from auto, cpu, cuda and cuda:N.")
    if arch is not None and not re.fullmatch(r"sm_[0-9]{2,3}", arch):
        raise RequestError(f"--arch takes a name such as sm_86, not {arch!r}.")
    if arch is not None and device == "cpu":
        raise RequestError("--arch names a GPU architecture, so it cannot go with --device cpu.")
    if max_vram is not None and not 0 < max_vram < 2**20:
        raise RequestError(f"--max-vram must be a number of GiB above 0, not {max_vram:g}.")


def open_device(
    device: str = "auto",
    arch: str | None = None,
    max_vram: float | None = None,
    *,
    notify: Callable[[str], None],
    plan_only: bool = False,
) -> Backend:
    """`max_vram` is in GiB. With `plan_only`, a typical card of `arch` stands in for a missing GPU."""
    check_device(device, arch, max_vram)
    if device == "cpu":
        return devices.open_cpu()
    max_bytes = None if max_vram is None else int(max_vram * 2**30)
    try:
        return devices.open_cuda(int(device.partition(":")[2] or 0), arch, max_bytes)
    except DeviceError as error:
        if plan_only and arch is not None:
            return devices.imagine_cuda(arch, max_bytes)
        if device != "auto" or arch is not None:
            raise
        notify(f"Using the CPU: {error}")
        return devices.open_cpu()
