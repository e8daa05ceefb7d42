"""Creating the CUDA context. It is the slowest part of starting up, so nothing slow is imported before it."""

from typing import Any

from cuda.bindings import driver as cu
from sdcli.kernels.errors import DeviceError, MemoryShortage


def failure(name: str, status: int) -> DeviceError | MemoryShortage:
    """CUDA's driver and runtime number their errors alike."""
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return MemoryShortage("the GPU is out of memory: another program may have taken what was free")
    return DeviceError(f"CUDA failed with {name}")


def checked(result: tuple[Any, ...]) -> Any:
    if status := result[0]:
        raise failure(status.name, status)
    return result[-1]


def driver_version() -> int:
    """13010 for CUDA 13.1."""
    try:
        return int(checked(cu.cuDriverGetVersion()))
    except RuntimeError as error:  # the library is missing
        raise DeviceError("no NVIDIA driver was found: install one to use a GPU") from error


def open_context(index: int) -> int:
    """Creates that GPU's primary context, which CuPy then finds, and gives the index back."""
    driver_version()
    if status := cu.cuInit(0)[0]:
        raise DeviceError(f"NVIDIA's driver offers no GPU ({status.name})")
    if index >= (count := checked(cu.cuDeviceGetCount())):
        raise DeviceError(f"there is no GPU {index}: this machine has {count}")
    checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))
    return index
