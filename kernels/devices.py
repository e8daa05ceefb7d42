"""Opening a back end by name. Each is imported only when asked for."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Thread
from typing import TYPE_CHECKING

from sdcli.kernels.errors import DeviceError

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Planner
    from sdcli.kernels.cuda.runtime.driver import Driver

Notify = Callable[[str], None]


def open_cpu() -> Backend:
    from sdcli.kernels.cpu.executor import CpuBackend

    return CpuBackend()


def open_cuda(
    index: int = 0, arch: str | None = None, max_bytes: int | None = None, notify: Notify | None = None
) -> Backend:
    """Raises DeviceError, with the cause and the remedy, if that GPU cannot be used. Any thread may call this."""
    driver = open_driver(index, arch, notify)
    from sdcli.kernels.cuda.runtime.executor import CudaBackend

    backend = CudaBackend(driver, max_bytes)
    Thread(target=backend.pin_ahead).start()
    return backend


def open_driver(index: int, arch: str | None, notify: Notify | None = None) -> Driver:
    """Its card has the costs that `sdcli tune` kept, if any."""
    driver = _start_driver(index, arch)
    from sdcli.kernels.cuda.plan.card import EMULATED_RATE
    from sdcli.kernels.cuda.tune.store import with_kept_costs

    driver.card = with_kept_costs(driver.card)
    if notify and driver.card.flop_per_clock == EMULATED_RATE:
        notify(
            f"{driver.card.name} has no tensor cores, which sdcli is built on: other tools will be much faster on it."
        )
    return driver


def warm_up(index: int) -> None:
    """Starts the slow part of opening that GPU, and does not wait. Any failure is left for the opening to report."""

    def work() -> None:
        with suppress(Exception):
            _import_driver(index)

    Thread(target=work, daemon=True).start()


def _start_driver(index: int, arch: str | None) -> Driver:
    return _import_driver(index)(index, arch)


def _import_driver(index: int) -> type[Driver]:
    """Also creates the context, meanwhile."""
    try:
        from sdcli.kernels.cuda.runtime.context import driver_version, open_context

        driver_version()  # with no driver, fail before the slow import
        with ThreadPoolExecutor(1) as pool:
            context = pool.submit(open_context, index)
            import sdcli.kernels.cuda.runtime.executor  # noqa: F401
            from sdcli.kernels.cuda.runtime.driver import Driver
    except ModuleNotFoundError as error:
        remedy = "install sdcli with its cuda12 or cuda13 extra, whichever `nvidia-smi` shows"
        raise DeviceError(f"the CUDA packages are missing ({error}): {remedy}") from error
    context.result()
    return Driver


def offline_planner(arch: str, max_bytes: int | None = None) -> Planner:
    """A typical card of that architecture, with all its memory free."""
    from sdcli.kernels.cuda.plan.card import TYPICAL_BYTES, typical_card
    from sdcli.kernels.cuda.runtime.executor import MARGIN, CudaPlanner

    card, free = typical_card(arch), TYPICAL_BYTES[arch] - MARGIN
    return CudaPlanner(card, free if max_bytes is None else min(free, max_bytes))
