"""Opening a back end by name."""

from sdcli.kernels.backend import Backend
from sdcli.kernels.errors import DeviceError


def open_cpu() -> Backend:
    from sdcli.kernels.cpu.backend import CpuBackend

    return CpuBackend()


def open_cuda(index: int = 0, arch: str | None = None, max_bytes: int | None = None) -> Backend:
    """Raises DeviceError, with the cause and the remedy, if that GPU cannot be used. Any thread may call this."""
    raise DeviceError("the CUDA back end is not built yet")


def imagine_cuda(arch: str, max_bytes: int | None = None) -> Backend:
    """A typical card of that architecture, which can plan and do nothing else."""
    raise DeviceError("the CUDA back end is not built yet")
