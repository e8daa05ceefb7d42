"""What a plan is made of. Addresses stay symbolic until the plan is loaded.

A plan makes tens of thousands of these tuples, and `tuple.__new__` does so in half the time of their constructors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple, Protocol, Self, cast

from sdcli.kernels.backend import Layer
from sdcli.kernels.graph import Shape, Tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


class Block(Protocol):
    """A run of memory: a buffer, or a weight."""

    @property
    def nbytes(self) -> int: ...


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int


class Address(NamedTuple):
    block: Block
    offset: int = 0

    def plus(self, nbytes: int) -> Self:
        return tuple.__new__(type(self), (self.block, self.offset + nbytes))


class View(NamedTuple):
    """A strided NHWC tensor, as in common.cuh. Strides count elements."""

    data: Address
    image_stride: int
    row_stride: int
    pixel_stride: int
    batch: int
    height: int
    width: int
    channels: int

    @classmethod
    def halves(cls, shape: Shape) -> Self:
        """A new buffer in fp16, with the channels padded to whole vectors of 8."""
        return cls._dense(shape, round_up(shape.channels, 8), 2)

    @classmethod
    def floats(cls, shape: Shape) -> Self:
        return cls._dense(shape, shape.channels, 4)

    @classmethod
    def _dense(cls, shape: Shape, pitch: int, itemsize: int) -> Self:
        batch, height, width, _ = shape
        image = height * width * pitch
        data = tuple.__new__(Address, (Buffer(batch * image * itemsize), 0))
        return tuple.__new__(cls, (data, image, width * pitch, pitch, *shape))

    @property
    def shape(self) -> Shape:
        return tuple.__new__(Shape, self[4:])

    @property
    def is_flat(self) -> bool:
        """An image's pixels are evenly spaced."""
        return self.height == 1 or self.row_stride == self.width * self.pixel_stride

    def flattened(self) -> Self:
        data, image_stride, _, pixel_stride, batch, height, width, channels = self
        return tuple.__new__(type(self), (data, image_stride, 0, pixel_stride, batch, 1, height * width, channels))

    def part(self, start: tuple[int, ...], shape: Shape, step: tuple[int, ...] = (1, 1, 1), itemsize: int = 2) -> Self:
        data, image, row, pixel = self[:4]
        n, y, x, channel = start
        data = data.plus(itemsize * (n * image + y * row + x * pixel + channel))
        return tuple.__new__(type(self), (data, image * step[0], row * step[1], pixel * step[2], *shape))

    def rows(self, first: int, count: int) -> Self:
        return self if count == self.height else self.part((0, first, 0, 0), self.shape._replace(height=count))

    def broadcast(self, shape: Shape) -> Self:
        data, image, row, pixel, batch, height, width, _ = self
        return tuple.__new__(type(self), (data, image * (batch > 1), row * (height > 1), pixel * (width > 1), *shape))


class Moments(NamedTuple):
    """A norm's partial sums and sums of squares, as in product.cuh."""

    data: Address
    image_stride: int
    parts: int


class TensorMap(NamedTuple):
    """Describes fp16 data to Hopper's copy engine (TMA). Axes are listed innermost first."""

    data: Address
    sizes: tuple[int, int, int, int]
    strides: tuple[int, int, int]  # bytes
    box: tuple[int, int, int, int]  # swizzled if it has 64 channels
    steps: tuple[int, int, int, int] = (1, 1, 1, 1)
    # In the im2col mode a box is a run of pixels. This gives how far the first window's corner lies from the first
    # pixel, across and down, and then the last's from the last.
    corners: tuple[int, ...] = ()

    @classmethod
    def of(cls, data: Address, axes: list[tuple[int, int]], box: tuple[int, int, int, int], step: int = 1) -> Self:
        """`axes` are (size, stride in elements). A broadcast axis keeps only its first index."""
        (channels, _), (a, x), (b, y), (c, z) = axes
        sizes = channels, a if x else 1, b if y else 1, c if z else 1
        return cls(data, sizes, (2 * x or 16, 2 * y or 16, 2 * z or 16), box, (1, step, step, 1))


class Kernel(NamedTuple):
    file: str
    name: str  # with its template arguments
    argument: str  # the struct that it takes

    @classmethod
    @lru_cache(1024, typed=True)
    def of(cls, file: str, name: str, argument: str, *parameters: int | str) -> Self:
        spelled = ", ".join(str(p).lower() if isinstance(p, bool) else str(p) for p in parameters)
        return cls(file, f"{name}<{spelled}>" if parameters else name, argument)


@dataclass(frozen=True, eq=False)
class Transfer:
    """A streamed weight's copy from the host, which runs beside the kernels."""

    source: Block
    target: Buffer


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    fields: dict[str, object]  # of the kernel's struct; those left out are zero
    shared_bytes: int = 0
    is_short: bool = False  # a pass of a few microseconds, which is `spread` where it may start early
    cluster: int = 1  # blocks that run together, and can reach one another's shared memory
    layer: Layer | None = None
    result: Tensor | None = None  # the graph's tensor that it helps to compute
    starts: list[Transfer] = field(default_factory=list)  # copies to begin once the earlier launches are done
    awaits: list[Transfer] = field(default_factory=list)  # copies that must arrive before it runs
    # A repeat shares an earlier launch's fields. For each block that those name, it has its own and a further offset.
    moved: Mapping[Block, tuple[Block, int]] | None = None

    def repeated(self, moved: Mapping[Block, tuple[Block, int]]) -> "Launch":
        repeat = Launch(
            self.kernel,
            self.grid,
            self.threads,
            self.fields,
            self.shared_bytes,
            self.is_short,
            self.cluster,
            self.layer,
        )
        repeat.moved, repeat.named_blocks = moved, [moved[block][0] for block in self.named_blocks]
        return repeat

    def resolved(self, address: Address) -> tuple[Block, int]:
        """Where an address of its fields lies."""
        block, further = self.moved[address.block] if self.moved else (address.block, 0)
        return block, further + address.offset

    def spread(self, multiprocessors: int, shared_bytes: int) -> None:
        """Asks for shared memory that it does not need, or its blocks would crowd the first multiprocessors to be free."""
        if (each := ceil_div(prod(self.grid), multiprocessors)) <= 8:
            self.shared_bytes = max(self.shared_bytes, shared_bytes // each - 2048)

    def in_pieces(self, count: int, wave: int) -> list[Self]:
        """The same work in up to so many launches of whole waves, if the kernel takes a `first_item`."""
        if count < 2 or "first_item" not in self.fields:
            return [self]
        items = cast(int, self.fields["items"])
        size = ceil_div(items, count * wave) * wave
        return [
            replace(
                self, grid=(min(self.grid[0], size, items - first), *self.grid[1:]), starts=[],
                fields=self.fields | {"first_item": first, "items": min(first + size, items)},
                awaits=[] if first else self.awaits,
            )
            for first in range(0, items, size)
        ]  # fmt: skip

    def blocks(self) -> list[Block]:
        """All that it reads or writes."""
        return (
            [*(transfer.target for transfer in self.starts), *self.named_blocks] if self.starts else self.named_blocks
        )

    @cached_property
    def named_blocks(self) -> list[Block]:
        found: list[Block] = []
        pending: list[Any] = [value for value in self.fields.values() if type(value) in _MAY_NAME_BLOCKS]
        while pending:
            kind = type(value := pending.pop())
            if kind is Address:
                found.append(value.block)
            elif kind is View or kind is TensorMap or kind is Moments:
                found.append(value.data.block)
            elif kind in (list, dict):
                pending += value.values() if kind is dict else value
        return found


_MAY_NAME_BLOCKS = frozenset({Address, View, Moments, TensorMap, list, dict})

Offsets = Mapping[Block, int]
