"""A GPU or the CPU, which any number of models use in turn."""

import gc
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from sdcli.errors import RequestError
from sdcli.kernels import devices
from sdcli.kernels.errors import DeviceError
from sdcli.pipeline.events import log_notice
from sdcli.pipeline.report import Report
from sdcli.settings.load import DeviceSettings

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Plan, Planner, Program, Progress, Stage
    from sdcli.kernels.cuda.runtime.driver import Driver


class Device:
    """Opens in the background. It and its engines are for one thread at a time."""

    def __init__(self, device: str = "auto", *, notify: Callable[[str], None] = log_notice, **options: Any) -> None:
        """`options` are `arch` and `max_vram`."""
        opener = ThreadPoolExecutor(1)
        self._opening = opener.submit(open_backend, DeviceSettings(device=device, **options), notify)
        opener.shutdown(wait=False)
        self._is_closed = False
        self._loaded: tuple[Mapping[str, Stage], Plan, Mapping[str, Program]] | None = None

    @property
    def backend(self) -> "Backend":
        """Waits until the device is open."""
        if self._is_closed:
            raise DeviceError("The device has been closed.")
        return self._opening.result()

    def borrow(self) -> "Backend":
        """The back end, for a caller that loads plans of its own."""
        self._loaded = None
        return self.backend

    def load(
        self, stages: Mapping[str, "Stage"], report: Report, progress: "Progress"
    ) -> tuple["Plan", Mapping[str, "Program"]]:
        """Plans and loads the stages, unless they were the last to be loaded."""
        if self._loaded is None or self._loaded[0] != stages:
            with report.timing("compile"), without_collecting():
                plan = self.backend.plan(stages)
            with report.timing("load"), without_collecting():
                loaded = self.borrow().load(plan, progress)
                self.backend.synchronize()
            report.timings["load_s"] -= loaded.compile_s
            report.timings["compile_s"] += loaded.compile_s
            self._loaded = stages, loaded.plan, loaded.programs
        return self._loaded[1:]

    def close(self) -> None:
        """Frees all that is on the device. Its engines cannot be used afterwards."""
        if not self._is_closed and self._opening.exception() is None:
            self.borrow().close()
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def without_collecting() -> Iterator[None]:
    """Graphs and plans are many objects and no garbage. Python's searches for some would add half to their time."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def warm_up(device: str) -> None:
    """For a command that will open this device once it has checked its options."""
    if (settings := DeviceSettings(device=device)).device != "cpu":
        devices.warm_up(_index(settings))


def open_backend(settings: DeviceSettings, notify: Callable[[str], None]) -> "Backend":
    if settings.device != "cpu":
        try:
            return devices.open_cuda(_index(settings), settings.arch, settings.max_bytes, notify)
        except DeviceError as error:
            if settings.device != "auto" or settings.arch is not None:
                raise
            notify(f"Using the CPU: {error}")
    if settings.max_vram is not None:
        notify("--max-vram has no effect on the CPU, which plans within the free memory.")
    return devices.open_cpu()


def open_gpu(settings: DeviceSettings, notify: Callable[[str], None], command: str) -> "Driver":
    """For a command that is about the card itself."""
    if settings.device == "cpu":
        raise RequestError(f"sdcli {command} is for the kernels of a GPU, so it cannot go with --device cpu.")
    try:
        return devices.open_driver(_index(settings), settings.arch, notify)
    except DeviceError as error:
        raise DeviceError(f"sdcli {command} needs a GPU, but {error}") from error


def _index(settings: DeviceSettings) -> int:
    return int(settings.device.partition(":")[2] or 0)


def open_planner(settings: DeviceSettings, notify: Callable[[str], None]) -> "Planner":
    """The same device or, if that GPU is missing, a typical card of `arch`."""
    try:
        return open_backend(settings, notify)
    except DeviceError:
        if settings.arch is None:
            raise
    return devices.offline_planner(settings.arch, settings.max_bytes)
