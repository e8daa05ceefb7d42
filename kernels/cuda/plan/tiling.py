"""The shape of a product, and the ways to cut it up. See product.cuh for the terms."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Self

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import ceil_div, round_up
from sdcli.kernels.cuda.plan.nodes import Product
from sdcli.kernels.graph import Shape, Tensor

HALOED_CELLS = {64: (8, 8), 128: (16, 8), 256: (16, 16)}
PORTABLE_SHARED_BYTES = 100 * 1024  # at most, so that a card with more fits two blocks


@dataclass(frozen=True)
class Problem:
    """All of a product that its speed depends on."""

    source: Shape
    out: Shape  # of one phase, with a gate's columns; a linear layer's pixels are in one row
    window: tuple[int, int]
    stride: int
    phases: int
    shortcut_channels: int
    is_linear: bool
    normalizes: bool
    gated: bool
    has_residual: bool

    @classmethod
    def of(cls, node: Product, out: Tensor) -> Self:
        source = node.sources[0].shape._replace(channels=node.conv.weight.shape[1])
        shape = out.shape._replace(channels=out.channels * (2 if node.gated else 1))
        if node.upsamples_2x:
            shape = source._replace(channels=shape.channels)
        if node.is_linear:
            shape = shape._replace(height=1, width=shape.pixels)
        return cls(
            source,
            shape,
            (2, 2) if node.upsamples_2x else node.conv.window,
            node.conv.stride,
            4 if node.upsamples_2x else 1,
            sum(tensor.channels for tensor in node.shortcut_sources),
            node.is_linear,
            node.group_norm is not None,
            node.gated,
            any(addend.shape.pixels > 1 for addend in node.addends),
        )

    @property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    @property
    def columns(self) -> int:
        return round_up(self.out.channels, 32)

    @property
    def unfolded_depth(self) -> int:
        return min(round_up(self.source.channels, 8), 64)

    @property
    def unfolded_channels(self) -> int:
        return round_up(self.source.channels, self.unfolded_depth) * self.taps

    @property
    def flop(self) -> int:
        depth = self.source.channels * self.taps + self.shortcut_channels
        return 2 * self.phases * self.out.rows * self.out.channels * depth


class Tile(NamedTuple):
    kernel: Literal["hopper", "portable", "thin"]
    haloed: bool
    rows: int
    columns: int

    def halo_pixels(self, problem: Problem) -> int:
        width, height = HALOED_CELLS[self.rows]
        return ((height - 1) * problem.stride + problem.window[0]) * ((width - 1) * problem.stride + problem.window[1])

    def shared_bytes(self, problem: Problem, stages: int) -> int:
        """Of a portable kernel."""
        pixels = self.halo_pixels(problem) if self.haloed else self.rows
        return 8 * (self.rows + self.columns) + 128 * stages * (self.columns + pixels)

    def stages(self, card: Card, problem: Problem) -> int:
        """As many as fit, which may be none. Without asynchronous copies, a second block is worth more than a stage."""
        most = 1 if card.arch < 80 else 2 if self.haloed else 4
        room = min(card.shared_bytes, PORTABLE_SHARED_BYTES)
        return next((stages for stages in range(most, 0, -1) if self.shared_bytes(problem, stages) <= room), 0)


class Cells(NamedTuple):
    """How an image is covered."""

    width: int
    height: int
    across: int
    down: int

    @property
    def patches_each(self) -> int:
        return self.width * self.height // 64

    @property
    def patches(self) -> int:
        return self.across * self.down * self.patches_each


@cache
def cover(height: int, width: int, haloed_rows: int = 0) -> Cells:
    shapes = [HALOED_CELLS[haloed_rows]] if haloed_rows else [(w, 64 // w) for w in (64, 16, 8, 4, 2, 1)]
    return min((Cells(w, h, ceil_div(width, w), ceil_div(height, h)) for w, h in shapes), key=lambda c: c.patches)


@dataclass(frozen=True)
class Choice:
    method: str
    tile: Tile
    splits: int = 1
    fuses_norm: bool = False
    band: int = 0  # im2col: output rows unfolded at a time

    def cells(self, height: int, width: int) -> Cells:
        return cover(height, width, self.tile.rows if self.tile.haloed else 0)

    def bands(self, problem: Problem) -> list[tuple[int, int]]:
        """The first row and the number of rows of each."""
        height, band = problem.out.height, self.band or problem.out.height
        return [(first, min(band, height - first)) for first in range(0, height, band)]

    def depth(self, problem: Problem) -> int:
        """Channels under each tap of the packed weights."""
        return problem.unfolded_depth if self.band or self.tile.kernel == "thin" else 64

    def steps(self, problem: Problem) -> int:
        windowed = round_up(problem.source.channels, self.depth(problem)) * problem.taps
        return ceil_div(windowed, 64) + ceil_div(problem.shortcut_channels, 64)

    def tiles(self, problem: Problem) -> int:
        """In a band."""
        rows = ceil_div(64 * self.patches(problem), self.tile.rows)
        return rows * ceil_div(problem.columns, self.tile.columns) * problem.phases

    def patches(self, problem: Problem) -> int:
        """In a band."""
        return problem.out.batch * self.cells(self.band or problem.out.height, problem.out.width).patches

    def partial_bytes(self, problem: Problem) -> int:
        return 0 if self.splits == 1 else self.splits * problem.phases * self.patches(problem) * problem.columns * 256

    def scratch_bytes(self, problem: Problem) -> int:
        source, out = problem.source, problem.out
        normalized = source.rows * round_up(source.channels, 8) if problem.normalizes and not self.fuses_norm else 0
        unfolded = out.batch * self.band * out.width * problem.unfolded_channels
        return 2 * (normalized + unfolded) + self.partial_bytes(problem)
