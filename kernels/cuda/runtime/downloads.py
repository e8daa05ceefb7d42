"""Results on their way to the host. They go through pinned memory, since a copy to any other makes the caller wait."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import prod

import numpy as np

from sdcli.kernels.backend import Array
from sdcli.kernels.cuda.plan.card import MIB
from sdcli.kernels.cuda.plan.launch import Kernel, Launch, ceil_div
from sdcli.kernels.cuda.runtime.gpu import Allocation, Gpu
from sdcli.kernels.cuda.runtime.structs import encode
from sdcli.kernels.levels import Levels, scale_for
from sdcli.kernels.weights import Floats

TO_BYTES, TO_BYTES_THREADS = Kernel.of("to_bytes.cu", "to_bytes", "ToBytes"), 256
LARGEST_KEPT = 64 * MIB
FLAG_BYTES = 4  # at the end of each buffer


class Downloads:
    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._idle: list[Allocation] = []  # freeing one would wait for the card. Other threads only append

    def clear(self) -> None:
        self._idle.clear()

    def start(self, array: Array) -> Callable[[], Floats]:
        shape, nbytes = array.shape, 4 * prod(array.shape)
        pinned = self._take(nbytes)
        self._device.copy(pinned.ptr, self._device.address_of(array), nbytes)
        arrival = self._arrival(pinned, self._device.record_event())

        def finish() -> Floats:
            with arrival as data:
                return data[:nbytes].view(np.float32).reshape(shape).copy()

        return finish

    def start_bytes(self, picture: Array, black: float) -> AbstractContextManager[Levels | None]:
        _, height, width, _ = picture.shape
        pixels, (gain, offset) = height * width, scale_for(black)
        pinned = self._take(4 * pixels)
        failed = ctypes.c_int32.from_address(pinned.ptr + pinned.size - FLAG_BYTES)
        failed.value = 0
        fields: dict[str, object] = dict(
            values=self._device.address_of(picture), out=pinned.ptr, failed=ctypes.addressof(failed), pixels=pixels,
            gain=gain, offset=offset,
        )  # fmt: skip
        launch = Launch(TO_BYTES, (ceil_div(pixels, TO_BYTES_THREADS),), TO_BYTES_THREADS, fields)
        self._device.launch(launch, encode(launch, lambda at: at.offset, self._device.encode_map), early=False)
        arrival = self._arrival(pinned, self._device.record_event())

        @contextmanager
        def levels() -> Iterator[Levels | None]:
            with arrival as data:
                yield None if failed.value else data[: 4 * pixels].reshape(height, width, 4)

        return levels()

    def _take(self, nbytes: int) -> Allocation:
        """Sizes are powers of two, so that few are kept however many sizes of picture there are."""
        self._device.enter()
        size = FLAG_BYTES + (1 << (nbytes - 1).bit_length() if nbytes < LARGEST_KEPT else nbytes)
        for pinned in self._idle:
            if pinned.size == size:
                self._idle.remove(pinned)
                return pinned
        return self._device.allocate(size, on_host=True)

    @contextmanager
    def _arrival(self, pinned: Allocation, await_card: Callable[[], None]) -> Iterator[Levels]:
        self._device.enter()
        await_card()
        yield np.asarray((ctypes.c_uint8 * pinned.size).from_address(pinned.ptr))
        if pinned.size <= FLAG_BYTES + LARGEST_KEPT:
            self._idle.append(pinned)
