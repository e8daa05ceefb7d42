"""Waking the GPU. It is the slowest part of starting up, so nothing slow is imported before it."""

from typing import Any, NamedTuple

from cuda.bindings import driver as cu
from sdcli.kernels.errors import DeviceError, MemoryShortage


class Context(NamedTuple):
    device: Any
    handle: Any


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryShortage("the GPU is out of memory: another program may have taken what was free")
    if result[0]:
        raise DeviceError(f"CUDA failed with {result[0].name}")
    return result[-1]


def open_context(index: int) -> Context:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:  # the library is missing
        raise DeviceError("no NVIDIA driver was found: install one to use a GPU") from error
    if status:
        raise DeviceError(f"NVIDIA's driver offers no GPU ({status.name})")
    if index >= (count := checked(cu.cuDeviceGetCount())):
        raise DeviceError(f"there is no GPU {index}: this machine has {count}")
    device = checked(cu.cuDeviceGet(index))
    return Context(device, checked(cu.cuDevicePrimaryCtxRetain(device)))
