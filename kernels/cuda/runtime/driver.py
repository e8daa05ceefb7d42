"""A real GPU. CuPy has its memory, streams and graphs; cuda-bindings loads and launches the kernels."""

import ctypes
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, ParamSpec, TypeVar

import cupy
from cupy.cuda import Event, runtime

from cuda.bindings import driver as cu
from sdcli.kernels.backend import Array
from sdcli.kernels.cuda.plan.card import MIB, Card, bus_rate, tensor_rates
from sdcli.kernels.cuda.plan.launch import Kernel, Launch, TensorMap
from sdcli.kernels.cuda.runtime.compiler import Compiler, compiler_version
from sdcli.kernels.cuda.runtime.context import checked, driver_version, failure
from sdcli.kernels.cuda.runtime.gpu import Action, Allocation
from sdcli.kernels.errors import DeviceError, PinningFailed
from sdcli.kernels.host import available_bytes

OLDEST_ARCH = 75
_PORTABLE_AND_MAPPED = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _our_errors(call: Callable[_P, _T]) -> Callable[_P, _T]:
    def translated(*arguments: _P.args, **options: _P.kwargs) -> _T:
        try:
            return call(*arguments, **options)
        except runtime.CUDARuntimeError as error:
            raise failure(str(error), error.status) from error
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise failure(str(error), cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY) from error

    return translated


class Driver:
    """A subclass may replace `card` and `compiler` before its first kernel is prepared."""

    @_our_errors
    def __init__(self, index: int, arch: str | None) -> None:
        native, self._driver_version = _describe(index), driver_version()
        if native.arch < OLDEST_ARCH:
            raise DeviceError(f"{native.name} is sm_{native.arch}, and the kernels need sm_{OLDEST_ARCH} or later")
        if compiler_version()[0] > (major := self._driver_version // 1000):
            raise DeviceError(f"the driver is for CUDA {major}: update it, or install sdcli with its cuda12 extra")
        self.card = native.limited_to(arch) if arch else native
        self.compiler = Compiler(self.card.arch, native.arch)
        self.functions: dict[Kernel, Any] = {}

        self._gpu = cupy.cuda.Device(index).use()
        self._stream, self._prefetch_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        # One pool for each size: a shared one would cut small arrays out of large ones, and outgrow the plan.
        self._pools = defaultdict[int, Any](cupy.cuda.MemoryPool)

    @_our_errors
    def enter(self) -> None:
        self._gpu.use()

    @_our_errors
    def free_bytes(self) -> int:
        # Where the card shares the host's memory, CUDA counts the page cache as taken.
        free = available_bytes() if _attribute(self._gpu.id, "INTEGRATED") else runtime.memGetInfo()[0]
        return int(free + sum(pool.total_bytes() for pool in self._pools.values()))

    @_our_errors
    def allocate(self, nbytes: int, on_host: bool = False) -> Allocation:
        """Not from CuPy's pools, which keep what is freed and round pinned memory up to a power of two."""
        memory: Allocation = _pinned(nbytes) if on_host else cupy.cuda.Memory(nbytes)
        return memory

    def pin(self, nbytes: int) -> Allocation:
        if sys.platform == "linux" and _attribute(self._gpu.id, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
            with suppress(OSError, runtime.CUDARuntimeError):
                return _Registered(nbytes)
        return self.allocate(nbytes, on_host=True)

    @_our_errors
    def empty(self, shape: tuple[int, ...]) -> Array:
        nbytes = 4 * prod(shape)
        array: Array = cupy.ndarray(shape, cupy.float32, self._pools[nbytes].malloc(nbytes))
        return array

    def address_of(self, array: Array) -> int:
        if not (isinstance(array, cupy.ndarray) and array.flags.c_contiguous and array.device == self._gpu):
            raise ValueError("that is no contiguous array of this GPU")
        return int(array.data.ptr)

    @_our_errors
    def free_idle_arrays(self) -> None:
        with self._gpu:  # the garbage collector may call this amid another GPU's work
            while self._pools:  # an array that outlives its pool frees its own memory
                self._pools.popitem()[1].free_all_blocks()

    @_our_errors
    def copy(self, target: int, source: int, nbytes: int) -> None:
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._stream.ptr)

    @_our_errors
    def prefetch(self, target: int, source: int, nbytes: int) -> Action:
        self._prefetch_stream.wait_event(self._stream.record(Event(disable_timing=True)))
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._prefetch_stream.ptr)
        arrived = self._prefetch_stream.record(Event(disable_timing=True))
        return _our_errors(lambda: self._stream.wait_event(arrived))

    def has_built(self, kernel: Kernel) -> bool:
        return self.compiler.has(kernel)

    def prepare(self, kernel: Kernel) -> None:
        """Any launch of it may take all the shared memory of the real card."""
        binary = self.compiler.binary_of(kernel)
        self.enter()
        module = checked(cu.cuModuleLoadData(binary.image))
        function = checked(cu.cuModuleGetFunction(module, binary.symbol))
        kinds = cu.CUfunction_attribute
        static = checked(cu.cuFuncGetAttribute(kinds.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = _attribute(self._gpu.id, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        checked(cu.cuFuncSetAttribute(function, kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
        self.functions[kernel] = function

    def encode_map(self, tensor_map: TensorMap, address: int) -> bytes:
        return _encoded_map(self._driver_version, address, *tensor_map[1:])

    def launch(self, launch: Launch, argument: bytes, early: bool = True) -> None:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, self._stream.ptr
        starts_early = (
            early and self.card.launches_early and self._driver_version >= 12030
        )  # older ones cannot capture it
        if attributes := _attributes(starts_early, launch.cluster):
            config.attrs, config.numAttrs = attributes, len(attributes)
        pointers = (ctypes.c_char_p * 1)(argument)
        checked(cu.cuLaunchKernelEx(config, self.functions[launch.kernel], ctypes.addressof(pointers), 0))

    @_our_errors
    def capture(self, work: Action) -> Action:
        self._stream.begin_capture()
        try:
            work()
        finally:
            graph = self._stream.end_capture()
        graph.upload(self._stream)
        return _our_errors(lambda: graph.launch(self._stream))

    @_our_errors
    def milliseconds(self, work: Action) -> float:
        start = self._stream.record()
        work()
        end = self._stream.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end))

    @_our_errors
    def record_event(self) -> Action:
        event = self._stream.record(Event(disable_timing=True))
        return _our_errors(lambda: event.synchronize())

    @_our_errors
    def synchronize(self) -> None:
        self._stream.synchronize()


@cache
def _attributes(starts_early: bool, cluster: int) -> list[Any]:
    early, clustered = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    clustered.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    return [early] * starts_early + [clustered] * (cluster > 1)


@lru_cache(1024)  # a network's blocks take turns in the same few buffers
def _encoded_map(version: int, address: int, *dimensions: tuple[int, ...]) -> bytes:
    sizes, strides, box, steps, corners = dimensions
    swizzles = cu.CUtensorMapSwizzle
    encode = cu.cuTensorMapEncodeIm2col if corners else cu.cuTensorMapEncodeTiled
    encoded = checked(
        encode(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            4,
            address,
            [*map(cu.cuuint64_t, sizes)],
            [*map(cu.cuuint64_t, strides)],
            *([[*corners[:2]], [*corners[2:]], *box[:2]] if corners else [[*map(cu.cuuint32_t, box)]]),
            [*map(cu.cuuint32_t, steps)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if box[0] == 64 else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    data = bytearray(ctypes.string_at(encoded.getPtr(), 128))
    extent = 2 * sizes[0] + sum((size - 1) * stride for size, stride in zip(sizes[1:], strides, strict=True))
    if version <= 13010 and extent < 2**17:
        data[10] &= ~0x20  # these drivers set a bit that is wrong for small tensors; CUTLASS clears it too
    return bytes(data)


class _Registered:
    """While the driver faults pages in, no other thread can map memory, as Python does all the time. So we do it."""

    def __init__(self, nbytes: int) -> None:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_DONTFORK)  # or a write after a fork would go to a copy that the card does not see
        pages.madvise(mmap.MADV_HUGEPAGE)
        self.ptr, self.size = ctypes.addressof(ctypes.c_char.from_buffer(pages)), nbytes
        ctypes.memset(self.ptr, 0, nbytes)
        runtime.hostRegister(self.ptr, nbytes, _PORTABLE_AND_MAPPED)
        weakref.finalize(self, self._release, self.ptr, pages).atexit = False

    @staticmethod
    def _release(address: int, pages: mmap.mmap) -> None:
        with suppress(runtime.CUDARuntimeError):  # a GPU that has failed refuses every call
            runtime.hostUnregister(address)
        pages.close()


def _pinned(nbytes: int) -> Any:
    try:
        return cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocMapped)
    except runtime.CUDARuntimeError as error:
        if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise
        remedy = "make the picture smaller, or leave more of the card to sdcli"
        raise PinningFailed(f"the host cannot pin another {nbytes / MIB:.0f} MiB: {remedy}") from error


def _attribute(index: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(attribute, checked(cu.cuDeviceGet(index)))))


def _describe(index: int) -> Card:
    attribute = partial(_attribute, index)
    name = checked(cu.cuDeviceGetName(256, checked(cu.cuDeviceGet(index)))).split(b"\0")[0].decode()
    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    bytes_per_us = 2 * attribute("MEMORY_CLOCK_RATE") / 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    mhz, l2_bytes = attribute("CLOCK_RATE") // 1000, attribute("L2_CACHE_SIZE")
    rates = tensor_rates(name, arch)
    return Card(name, arch, attribute("MULTIPROCESSOR_COUNT"), mhz, *rates, bytes_per_us, l2_bytes, bus_rate(arch))
