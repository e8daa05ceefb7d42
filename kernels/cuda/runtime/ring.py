"""The ring of pinned memory that uploads pass through."""

import ctypes
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Self

from sdcli.kernels.cuda.plan.card import MIB
from sdcli.kernels.cuda.plan.launch import round_up
from sdcli.kernels.cuda.plan.layouts import ALIGNMENT
from sdcli.kernels.cuda.runtime.gpu import Action, Allocation, Gpu
from sdcli.kernels.errors import PinningFailed
from sdcli.kernels.weights import Bytes

# Each piece passes Python's lock between threads a few times, which takes as long as the bus does for several MiB.
SMALLEST_RING, LARGEST_RING, PIECES = 3 * MIB, 144 * MIB, 12
PIECES_ON_THE_BUS = 3  # the others are being filled
SMALL_BYTES = 128 << 10  # copied at once, which is quicker than passing that lock on


class RingMemory:
    """Kept between loads, since pinning a byte takes many times as long as sending it."""

    def __init__(self, device: Gpu) -> None:
        self._device, self._lock = device, Lock()
        self._pinned: Allocation | None = None

    def enough_for(self, nbytes: int) -> Allocation:
        """For a load of that size. Any thread may call this."""
        size = min(round_up(nbytes // 8 + 1, SMALLEST_RING), LARGEST_RING)
        with self._lock:
            if self._pinned is None or self._pinned.size < size:
                self._pinned = None  # the old one goes first
                self._device.enter()
                try:
                    self._pinned = self._device.pin(size)
                except PinningFailed:
                    self._pinned = self._device.allocate(SMALLEST_RING, on_host=True)
            return self._pinned

    def release(self) -> None:
        with self._lock:
            self._pinned = None


@dataclass
class _Piece:
    start: int
    await_last_use: Action | None = None
    used: int = 0
    contents: list[tuple[int, Bytes]] = field(default_factory=list)  # for a thread to copy
    actions: list[Action] = field(default_factory=list)  # for the card, once it is filled


class Ring:
    """One thread cannot read the page cache as fast as the bus takes it, so several fill pieces ahead of the card.

    The card gets its work in the order given, and has done it all when the `with` block ends.
    """

    def __init__(self, device: Gpu, memory: Allocation) -> None:
        self._device, self._memory, self.piece_bytes = device, memory, memory.size // PIECES
        self._bytes = memoryview((ctypes.c_uint8 * memory.size).from_address(memory.ptr)).cast("B")
        self._free = deque(map(_Piece, range(memory.ptr, memory.ptr + memory.size, self.piece_bytes)))
        self._filling = deque[tuple[_Piece, Future[None]]]()
        self._open = self._free.popleft()
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, PIECES))

    def stage(self, data: Bytes) -> int:
        """Where the next action finds these bytes, at most a piece of them."""
        self._put(address := self._reserve(data.size), data)
        return address

    def then(self, action: Action) -> None:
        self._open.actions.append(action)

    def copy(self, target: int, parts: Sequence[tuple[int, Bytes]]) -> None:
        """Parts at rising offsets from the target. They go as one, so any bytes between them are overwritten."""
        if not parts:
            return
        pending, done, end = deque(parts), parts[0][0], parts[-1][0] + parts[-1][1].size
        while done < end:
            size = min(end - done, self.piece_bytes - self._open.used or self.piece_bytes)
            source, stop = self._reserve(size), done + size
            while pending and pending[0][0] < stop:
                offset, data = pending.popleft()
                if offset + data.size > stop:
                    pending.appendleft((stop, data[stop - offset :]))
                    data = data[: stop - offset]
                self._put(source + offset - done, data)
            self.then(partial(self._device.copy, target + done, source, size))
            done = stop

    def _reserve(self, size: int) -> int:
        if self._open.used + size > self.piece_bytes:
            self._close_piece()
            self._open = self._free.popleft()
            if self._open.await_last_use:
                self._open.await_last_use()
        address = self._open.start + self._open.used
        self._open.used += round_up(size, ALIGNMENT)
        return address

    def _put(self, address: int, data: Bytes) -> None:
        if data.size > SMALL_BYTES:
            self._open.contents.append((address, data))
        else:
            self._bytes[address - self._memory.ptr :][: data.size] = data.data

    def _close_piece(self) -> None:
        self._filling.append((self._open, self._pool.submit(_fill, self._open)))
        while self._filling and (len(self._free) < PIECES_ON_THE_BUS or self._filling[0][1].done()):
            self._send_oldest()

    def _send_oldest(self) -> None:
        piece, filled = self._filling.popleft()
        filled.result()
        for action in piece.actions:
            action()
        self._free.append(_Piece(piece.start, self._device.record_event()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if failure is None:
                self._close_piece()
                while self._filling:
                    self._send_oldest()
        finally:
            self._pool.shutdown()
            self._device.synchronize()  # also since products read their weights without waiting for other kernels
            del self._memory


def _fill(piece: _Piece) -> None:
    for address, data in piece.contents:
        ctypes.memmove(address, data.ctypes.data, data.size)
