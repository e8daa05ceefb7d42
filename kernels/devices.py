"""Opening a back end by name. Each is imported only when asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sdcli.kernels.errors import DeviceError

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Planner


def open_cpu() -> Backend:
    from sdcli.kernels.cpu.backend import CpuBackend

    return CpuBackend()


def open_cuda(index: int = 0, arch: str | None = None, max_bytes: int | None = None) -> Backend:
    """Raises DeviceError, with the cause and the remedy, if that GPU cannot be used. Any thread may call this."""
    try:
        from sdcli.kernels.cuda.context import open_context
    except ModuleNotFoundError as error:
        remedy = "install sdcli with its cuda12 or cuda13 extra, whichever `nvidia-smi` shows"
        raise DeviceError(f"NVIDIA's CUDA packages are missing: {remedy}") from error
    context = open_context(index)
    from sdcli.kernels.cuda.backend import CudaBackend
    from sdcli.kernels.cuda.driver import Driver

    return CudaBackend(Driver(context, arch), max_bytes)


def imagine_cuda(arch: str, max_bytes: int | None = None) -> Planner:
    """A typical card of that architecture, with no limit on memory but the one given."""
    from sdcli.kernels.cuda.backend import Planning
    from sdcli.kernels.planner.card import typical_card

    return Planning(typical_card(arch), 2**62 if max_bytes is None else max_bytes)
