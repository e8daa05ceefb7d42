"""The ring of pinned memory that uploads pass through."""

import ctypes
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from sdcli.kernels.cuda.plan.card import MIB
from sdcli.kernels.cuda.plan.launch import ceil_div, round_up
from sdcli.kernels.cuda.plan.layouts import ALIGNMENT
from sdcli.kernels.cuda.runtime.gpu import Action, Gpu
from sdcli.kernels.weights import Bytes

PIECE, PIECES = 4 * MIB, 12


@dataclass
class _Piece:
    start: int
    await_last_use: Action | None = None
    used: int = 0
    contents: list[tuple[int, Bytes]] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)  # for the card, once it is filled


class Ring:
    """One thread cannot read the page cache as fast as the bus takes it, so several fill pieces ahead of the card.

    The card gets its work in the order given, and has done it all when the `with` block ends.
    """

    def __init__(self, device: Gpu, expected_bytes: int) -> None:
        self._device = device
        self._memory = memory = device.allocate(min(PIECES, ceil_div(expected_bytes, PIECE)) * PIECE, on_host=True)
        self._free = deque(map(_Piece, range(memory.ptr, memory.ptr + memory.size, PIECE)))
        self._filling = deque[tuple[_Piece, Future[None]]]()
        self._open = self._free.popleft()
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, PIECES))

    def stage(self, data: Bytes) -> int:
        """Where the next action finds these bytes, at most a piece of them."""
        if self._open.used + data.size > PIECE:
            self._close_piece()
            self._open = self._free.popleft()
        address = self._open.start + self._open.used
        self._open.contents.append((address, data))
        self._open.used += round_up(data.size, ALIGNMENT)
        return address

    def then(self, action: Action) -> None:
        self._open.actions.append(action)

    def copy(self, target: int, data: Bytes) -> None:
        while data.size:
            room = PIECE - self._open.used or PIECE
            part, data = data[:room], data[room:]
            self.then(partial(self._device.copy, target, self.stage(part), part.size))
            target += part.size

    def _close_piece(self) -> None:
        self._filling.append((self._open, self._pool.submit(self._fill, self._open)))
        while self._filling and (not self._free or self._filling[0][1].done()):
            self._send_oldest()

    def _fill(self, piece: _Piece) -> None:
        if piece.await_last_use:
            self._device.enter()
            piece.await_last_use()
        for address, data in piece.contents:
            ctypes.memmove(address, data.ctypes.data, data.size)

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
