"""Choosing the back end that the user asked for."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from sdcli.errors import RequestError
from sdcli.kernels import devices
from sdcli.kernels.errors import DeviceError

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Planner


def check_device(device: str, arch: str | None, max_vram: float | None) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", device):
        raise RequestError(f"There is no device {device!r}. Choose from auto, cpu, cuda and cuda:N.")
    if arch is not None and not re.fullmatch(r"sm_[0-9]{2,3}", arch):
        raise RequestError(f"--arch takes a name such as sm_86, not {arch!r}.")
    if arch is not None and device == "cpu":
        raise RequestError("--arch names a GPU architecture, so it cannot go with --device cpu.")
    if max_vram is not None and not 0 < max_vram < 2**20:
        raise RequestError(f"--max-vram must be a number of GiB above 0, not {max_vram:g}.")


def open_device(device: str, arch: str | None, max_vram: float | None, *, notify: Callable[[str], None]) -> "Backend":
    """`max_vram` is in GiB."""
    check_device(device, arch, max_vram)
    if device == "cpu":
        return devices.open_cpu()
    try:
        return devices.open_cuda(int(device.partition(":")[2] or 0), arch, _in_bytes(max_vram))
    except DeviceError as error:
        if device != "auto" or arch is not None:
            raise
        notify(f"Using the CPU: {error}")
        return devices.open_cpu()


def open_planner(device: str, arch: str | None, max_vram: float | None, *, notify: Callable[[str], None]) -> "Planner":
    """The same device or, if that GPU is missing, a typical card of `arch`."""
    try:
        return open_device(device, arch, max_vram, notify=notify)
    except DeviceError:
        if arch is None:
            raise
    try:
        return devices.offline_planner(arch, _in_bytes(max_vram))
    except DeviceError as unknown:
        raise RequestError(f"{unknown}") from None


def _in_bytes(gib: float | None) -> int | None:
    return None if gib is None else int(gib * 2**30)
