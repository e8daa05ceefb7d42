"""Choosing the back end that the user asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sdcli.errors import RequestError
from sdcli.kernels import devices
from sdcli.kernels.errors import DeviceError
from sdcli.settings.load import DeviceSettings

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Planner


def open_device(settings: DeviceSettings, notify: Callable[[str], None]) -> "Backend":
    device, arch, max_vram = settings.device, settings.arch, settings.max_vram
    if device == "cpu":
        return devices.open_cpu()
    try:
        return devices.open_cuda(int(device.partition(":")[2] or 0), arch, _in_bytes(max_vram))
    except DeviceError as error:
        if device != "auto" or arch is not None:
            raise
        notify(f"Using the CPU: {error}")
        return devices.open_cpu()


def open_planner(settings: DeviceSettings, notify: Callable[[str], None]) -> "Planner":
    """The same device or, if that GPU is missing, a typical card of `arch`."""
    try:
        return open_device(settings, notify)
    except DeviceError:
        if settings.arch is None:
            raise
    try:
        return devices.offline_planner(settings.arch, _in_bytes(settings.max_vram))
    except DeviceError as unknown:
        raise RequestError(f"{unknown}") from None


def _in_bytes(gib: float | None) -> int | None:
    return None if gib is None else int(gib * 2**30)
