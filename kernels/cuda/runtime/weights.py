"""Puts weights on the card: their stored bytes go up as they are, and are packed there."""

import ctypes
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.plan.card import KIB, MIB
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, ceil_div
from sdcli.kernels.cuda.plan.layouts import COLUMN_SUMS, Matrix, WeightLayout
from sdcli.kernels.cuda.runtime.gpu import Action, Gpu
from sdcli.kernels.cuda.runtime.structs import encode
from sdcli.kernels.weights import Bytes

ABSOLUTE = Buffer(0)  # offsets into it are plain addresses
PIECE, PIECES = 4 * MIB, 12  # the ring of pinned memory that uploads pass through
SMALL = 64 * KIB  # an upload up to this size skips the ring

Upload = tuple[int, Bytes]


def packing_kernels(layouts: Iterable[WeightLayout]) -> set[Kernel]:
    parts = [part for layout in layouts if isinstance(layout, Matrix) for part in layout.parts]
    gains = {part.gains_kernel for part in parts if part.table.rescalings()}
    return {COLUMN_SUMS, *gains, *(part.kernel for part in parts)}


def load_weights(
    device: Gpu, addresses: Mapping[WeightLayout, int], staging: int, progress: Progress | None = None
) -> None:
    """`staging` is the address of scratch memory on the card."""
    total = sum(layout.nbytes for layout in addresses)

    def steps() -> Iterator[Upload | Action]:
        done = 0
        for layout, address in addresses.items():
            yield address, layout.head().view("u1")
            if isinstance(layout, Matrix):
                payloads, launches = layout.installation(Address(ABSOLUTE, address), Address(ABSOLUTE, staging))
                for part, start in zip(layout.parts, layout.payload_offsets, strict=False):
                    yield from ((payloads.offset + start + offset, data) for offset, data in part.payload())
                for launch in launches:
                    argument = encode(launch, lambda at: at.offset, device.encode_map)
                    yield partial(device.launch, launch, argument, early=False)
            done += layout.nbytes
            if progress:
                progress("loading", done, total)

    ring = device.allocate(min(PIECES, ceil_div(total, PIECE)) * PIECE, on_host=True)
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, PIECES)) as pool:
            _run_in_order(device, steps(), pool, range(ring.ptr, ring.ptr + ring.size, PIECE))
    finally:
        device.synchronize()  # for the ring, and since products read their weights without waiting for other kernels


def _run_in_order(device: Gpu, steps: Iterable[Upload | Action], pool: ThreadPoolExecutor, pieces: range) -> None:
    """One thread cannot read the page cache as fast as the bus takes it, so several fill pinned pieces ahead."""
    free: deque[tuple[int, Action | None]] = deque((piece, None) for piece in pieces)
    queued = deque[Action]()

    def fill(piece: int, data: Bytes, await_last_use: Action | None) -> None:
        if await_last_use:
            device.enter()
            await_last_use()
        ctypes.memmove(piece, data.ctypes.data, data.size)

    def send(target: int, piece: int, size: int, filled: Future[None]) -> None:
        filled.result()
        device.copy(target, piece, size)
        free.append((piece, device.record_event()))

    def send_small(target: int, data: Bytes) -> None:
        device.copy(target, data.ctypes.data, data.size)

    for step in steps:
        if callable(step):
            queued.append(step)
        elif step[1].size <= SMALL:
            queued.append(partial(send_small, *step))
        else:
            for start in range(0, step[1].size, PIECE):
                while not free:
                    queued.popleft()()
                (piece, await_last_use), data = free.popleft(), step[1][start : start + PIECE]
                filled = pool.submit(fill, piece, data, await_last_use)
                queued.append(partial(send, step[0] + start, piece, data.size, filled))
    for action in queued:
        action()
