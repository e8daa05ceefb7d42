"""A weight's patches as pack.cu reads them: a struct Patch for each, then their arrays."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sdcli.kernels.cuda.plan.launch import round_up
from sdcli.kernels.weights import Bytes, Decomposed, Factor, Hadamard, Kronecker, LowRank, Patch

HEADER = struct.Struct("2if2i4i")
RESCALE = 3
_FLOATS = {2: np.float16, 4: np.float32}


class Entry(NamedTuple):
    kind: int
    scale: float
    sizes: tuple[int, ...]
    arrays: list[Factor]


def _entries(patch: Patch) -> list[Entry]:
    match patch:
        case LowRank(up, down, scale):
            return [Entry(0, scale, (len(down), 0), [up, down])]
        case Hadamard(a, b):
            return [Entry(1, a.scale * b.scale, (len(a.down), len(b.down)), [a.up, a.down, b.up, b.down])]
        case Kronecker(outer, inner, scale):
            return [Entry(2, scale, inner.shape, [outer, inner])]
        case Decomposed(change, lengths, by_channel, strength):
            return [*_entries(change), Entry(RESCALE, strength, (by_channel, 0), [lengths])]


class PatchTable:
    def __init__(self, patches: Sequence[Patch]) -> None:
        entries = [entry for patch in patches for entry in _entries(patch)]
        self._entries = [(entry, max([array.itemsize for array in entry.arrays]), [0] * 4) for entry in entries]
        self.nbytes = round_up(HEADER.size * len(self), 16)
        for entry, itemsize, offsets in self._entries:
            for index, array in enumerate(entry.arrays):
                offsets[index] = self.nbytes
                self.nbytes += round_up(array.size * itemsize, 16)

    def __len__(self) -> int:
        return len(self._entries)

    def rescalings(self) -> dict[int, bool]:
        """The entries whose gains the card must work out, and whether each goes by channel."""
        return {index: bool(entry.sizes[0]) for index, (entry, *_) in enumerate(self._entries) if entry.kind == RESCALE}

    def pieces(self, start: int) -> Iterator[tuple[int, Bytes]]:
        """Each with its offset, in a table that starts there. Arrays stay views of their file where they can."""
        headers = [
            HEADER.pack(entry.kind, itemsize == 2, entry.scale, *entry.sizes, *offsets)
            for entry, itemsize, offsets in self._entries
        ]
        yield start, np.frombuffer(b"".join(headers), np.uint8)
        for entry, itemsize, offsets in self._entries:
            for array, offset in zip(entry.arrays, offsets, strict=False):
                yield start + offset, np.ascontiguousarray(array, _FLOATS[itemsize]).reshape(-1).view(np.uint8)
