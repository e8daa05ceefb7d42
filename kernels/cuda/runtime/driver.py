"""A real GPU, through NVIDIA's driver."""

import ctypes
import weakref
from typing import Any

from cuda.bindings import driver as cu
from sdcli.kernels.cuda.plan.card import MIB, Card, tensor_rate
from sdcli.kernels.cuda.plan.launch import Kernel, Launch, TensorMap
from sdcli.kernels.cuda.runtime.compiler import binary_of, compiler_version, target_of
from sdcli.kernels.cuda.runtime.context import Context, checked
from sdcli.kernels.cuda.runtime.gpu import Action
from sdcli.kernels.errors import DeviceError, MemoryShortage

OLDEST_ARCH = 75


class Driver:
    compiler_flags: tuple[str, ...] = ()

    def __init__(self, context: Context, arch: str | None) -> None:
        self._context, self._driver_version = context.handle, checked(cu.cuDriverGetVersion())
        native = _describe(context.device)
        if native.arch < OLDEST_ARCH:
            raise DeviceError(f"{native.name} is sm_{native.arch}, and the kernels need sm_{OLDEST_ARCH} or later")
        self.card = native.limited_to(arch) if arch else native
        self._target = target_of(self.card.arch, native=self.card.arch == native.arch)
        if compiler_version()[0] > (major := self._driver_version // 1000):
            raise DeviceError(f"the driver is for CUDA {major}: update it, or install sdcli with its cuda12 extra")

        self.enter()
        self._stream, self._side_stream = (
            checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(2)
        )
        self.functions: dict[Kernel, Any] = {}
        self._early = cu.CUlaunchAttribute()
        self._early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._early.value.programmaticStreamSerializationAllowed = 1

    def enter(self) -> None:
        checked(cu.cuCtxSetCurrent(self._context))

    def free_bytes(self) -> int:
        result = cu.cuMemGetInfo()
        checked(result)
        return int(result[1])

    def allocate(self, nbytes: int, on_host: bool = False) -> int:
        result = cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP) if on_host else cu.cuMemAlloc(nbytes)
        if on_host and result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryShortage(
                f"the host cannot pin {nbytes / MIB:.0f} MiB: close other programs, or raise --max-vram"
            )
        return int(checked(result))

    def free(self, address: int, on_host: bool = False) -> None:
        checked(cu.cuCtxPushCurrent(self._context))  # the garbage collector may call this amid another GPU's work
        try:
            self.synchronize()
            checked(cu.cuMemFreeHost(address) if on_host else cu.cuMemFree(address))
        finally:
            cu.cuCtxPopCurrent()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        checked(cu.cuMemcpyAsync(target, source, nbytes, self._stream))

    def copy_aside(self, target: int, source: int, nbytes: int) -> Action:
        before = Event(self._stream)
        checked(cu.cuStreamWaitEvent(self._side_stream, before.handle, 0))
        checked(cu.cuMemcpyAsync(target, source, nbytes, self._side_stream))
        done = Event(self._side_stream)
        return lambda: checked(cu.cuStreamWaitEvent(self._stream, done.handle, 0))

    def prepare(self, kernel: Kernel) -> None:
        binary = binary_of(kernel, self._target, *self.compiler_flags)
        self.enter()
        module = checked(cu.cuModuleLoadData(binary.image))
        function = checked(cu.cuModuleGetFunction(module, binary.symbol))
        kinds = cu.CUfunction_attribute
        static = checked(cu.cuFuncGetAttribute(kinds.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = self.card.shared_bytes - static
        checked(cu.cuFuncSetAttribute(function, kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
        self.functions[kernel] = function

    def encode_map(self, tensor_map: TensorMap, address: int) -> bytes:
        _, sizes, strides, box, steps = tensor_map
        encoded = checked(
            cu.cuTensorMapEncodeTiled(
                cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                4,
                address,
                [*map(cu.cuuint64_t, sizes)],
                [*map(cu.cuuint64_t, strides)],
                [*map(cu.cuuint32_t, box)],
                [*map(cu.cuuint32_t, steps)],
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        data = bytearray(ctypes.string_at(encoded.getPtr(), 128))
        extent = 2 * sizes[0] + sum((size - 1) * stride for size, stride in zip(sizes[1:], strides, strict=True))
        if self._driver_version <= 13010 and extent < 2**17:
            data[10] &= ~0x20  # these drivers set a bit that is wrong for small tensors; CUTLASS clears it too
        return bytes(data)

    def launch(self, launch: Launch, argument: bytes, early: bool = True) -> None:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, self._stream
        if early and self.card.launches_early and self._driver_version >= 12030:  # older ones cannot capture it
            config.attrs, config.numAttrs = [self._early], 1
        pointers = (ctypes.c_char_p * 1)(argument)
        checked(cu.cuLaunchKernelEx(config, self.functions[launch.kernel], ctypes.addressof(pointers), 0))

    def capture(self, work: Action) -> Action:
        checked(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            work()
        finally:
            ended = cu.cuStreamEndCapture(self._stream)
        graph = checked(ended)
        executable = checked(cu.cuGraphInstantiate(graph, 0))
        checked(cu.cuGraphDestroy(graph))
        checked(cu.cuGraphUpload(executable, self._stream))
        stream = self._stream

        def replay() -> None:
            checked(cu.cuGraphLaunch(executable, stream))

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
        return replay

    def milliseconds(self, work: Action) -> float:
        start = Event(self._stream, timed=True)
        work()
        end = Event(self._stream, timed=True)
        end.wait()
        return float(checked(cu.cuEventElapsedTime(start.handle, end.handle)))

    def mark(self) -> Action:
        return Event(self._stream).wait

    def synchronize(self) -> None:
        checked(cu.cuStreamSynchronize(self._stream))


class Event:
    """A point in a stream."""

    def __init__(self, stream: Any, timed: bool = False) -> None:
        self.handle = checked(cu.cuEventCreate(0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, cu.cuEventDestroy, self.handle).atexit = False
        checked(cu.cuEventRecord(self.handle, stream))

    def wait(self) -> None:
        checked(cu.cuEventSynchronize(self.handle))


def _describe(device: Any) -> Card:
    def attribute(name: str) -> int:
        return int(
            checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
        )

    name = checked(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    bytes_per_us = 2 * attribute("MEMORY_CLOCK_RATE") / 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    mhz, l2_bytes = attribute("CLOCK_RATE") // 1000, attribute("L2_CACHE_SIZE")
    return Card(name, arch, attribute("MULTIPROCESSOR_COUNT"), mhz, tensor_rate(name, arch), bytes_per_us, l2_bytes)
