"""Weights as a graph sees them: lazily read tensors, and the changes to make to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels import formats

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Factor = NDArray[np.float16] | Floats  # as the file has it: converting a LoRA takes longer than applying it


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor as its file holds it. Back ends recognise a weight that they have loaded by this object's identity."""

    name: str
    shape: tuple[int, ...]  # in PyTorch's order
    format: str  # a key of formats.BLOCKS; blocks run through the flattened tensor
    read: Callable[[], Bytes]  # the flat, contiguous bytes: a view of a mapped file where possible

    @classmethod
    def of(cls, name: str, array: NDArray[np.float16] | Floats) -> Self:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls(name, array.shape, {2: "F16", 4: "F32"}[array.itemsize], lambda: data)

    @property
    def nbytes(self) -> int:
        return formats.size_in_bytes(self.format, prod(self.shape))

    def values(self) -> Floats:
        return formats.decode(self.format, self.read()).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Converted(Stored):
    """Reading converts it on the host, or raises if its values do not fit. A back end may convert the source itself."""

    source: Stored


# Patches treat a weight as the matrix [shape[0], the rest flattened]; a vector is one column.


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds scale * up @ down."""

    up: Factor
    down: Factor
    scale: float = 1.0

    def change(self) -> Floats:
        change: Floats = (np.float32(self.scale) * self.up.astype(np.float32)) @ self.down.astype(np.float32)
        return change

    def apply(self, matrix: Floats) -> Floats:
        return matrix + self.change()


@dataclass(frozen=True, eq=False)
class Hadamard:
    """Adds the elementwise product of two low-rank matrices."""

    first: LowRank
    second: LowRank

    def apply(self, matrix: Floats) -> Floats:
        return matrix + self.first.change() * self.second.change()


@dataclass(frozen=True, eq=False)
class Kronecker:
    """Adds scale * kron(outer, inner). With a 1x1 `outer` this is a dense difference."""

    outer: Factor
    inner: Factor
    scale: float = 1.0

    def apply(self, matrix: Floats) -> Floats:
        outer = np.float32(self.scale) * self.outer.astype(np.float32)
        return matrix + np.kron(outer, self.inner).astype(np.float32, copy=False)


Change = LowRank | Hadamard | Kronecker


@dataclass(frozen=True, eq=False)
class Decomposed:
    """DoRA: makes a change, gives each row or input channel a learned length, and blends that with what was there."""

    change: Change
    lengths: Floats
    by_channel: bool
    strength: float

    def apply(self, matrix: Floats) -> Floats:
        changed = self.change.apply(matrix).reshape(len(matrix), len(self.lengths) if self.by_channel else 1, -1)
        lengths = np.sqrt(np.square(changed).sum((0, 2) if self.by_channel else (1, 2), keepdims=True))
        changed *= self.lengths.reshape(lengths.shape) / np.maximum(lengths, 1e-12)
        return matrix + np.float32(self.strength) * (changed.reshape(matrix.shape) - matrix)


Patch = Change | Decomposed


@dataclass(frozen=True)
class Weight:
    """A stored tensor, patched in order and then scaled."""

    stored: Stored
    patches: tuple[Patch, ...] = ()
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def scaled(self, factor: float) -> Self:
        return type(self)(self.stored, self.patches, self.scale * factor)

    def values(self) -> Floats:
        """May be a read-only view of the file."""
        matrix = self.stored.values().reshape(self.shape[0], -1)
        for patch in self.patches:
            matrix = patch.apply(matrix)
        return (matrix if self.scale == 1 else matrix * np.float32(self.scale)).reshape(self.shape)

    def times(self, other: "Weight", *, transposed: bool = False, plus: "Weight | None" = None) -> "Weight":
        """The matrix product, computed on the host when it is read. `transposed` applies to this matrix."""

        def read() -> Bytes:
            left, right = (weight.values().reshape(weight.shape[0], -1) for weight in (self, other))
            product = ((left.T if transposed else left) @ right).reshape(-1)
            return (product + plus.values().reshape(-1) if plus else product).view(np.uint8)

        shape = (self.shape[transposed], *other.shape[1:2])
        return Weight(_Derived(self.stored.name, shape, "F32", read, (self, other, transposed, plus)))


@dataclass(frozen=True)
class _Derived(Stored):
    """Recognised by what it is made from."""

    read: Callable[[], Bytes] = field(compare=False)
    sources: object
