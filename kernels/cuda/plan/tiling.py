"""The shape of a product, and the ways to cut it up. See product.cuh for the terms."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import prod
from typing import Literal, NamedTuple

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import ceil_div, round_up
from sdcli.kernels.cuda.plan.nodes import Product
from sdcli.kernels.graph import Shape, Tensor

HALOED_CELLS = {64: (8, 8), 128: (16, 8), 256: (16, 16)}
Form = Literal["gathered", "haloed", "winograd", "upsampling"]  # see product.cuh
Math = Literal["float_sums", "half_sums", "int8"]


@dataclass(frozen=True)
class Problem:
    """The sizes and features of a product that its speed depends on."""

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
    int8: bool  # then the source's channels count pairs
    sensitive: bool  # it takes neither fp16 sums nor Winograd

    @staticmethod
    def of(node: Product, out: Tensor) -> "Problem":
        is_linear, (batch, height, width, channels) = node.is_linear, out.shape
        source = Shape(*node.sources[0].shape[:3], node.sources[0].channels if node.int8 else node.conv.weight.shape[1])
        if node.upsamples_2x:
            batch, height, width, _ = source
        if is_linear:
            height, width = 1, height * width
        return _shared_problem(
            source,
            Shape(batch, height, width, channels * (2 if node.gated else 1)),
            (2, 2) if node.upsamples_2x else (1, 3) if node.stacks_rows else node.conv.window,
            node.conv.stride,
            4 if node.upsamples_2x else 1,
            sum([tensor.channels for tensor in node.shortcut_sources]),
            is_linear,
            node.group_norm is not None,
            node.gated,
            any(addend.shape.pixels > 1 for addend in node.addends),
            node.int8,
            node.conv.sensitive,
        )

    @cached_property
    def by_window_columns(self) -> "Problem":
        return replace(self, window=(1, 3))

    @cached_property
    def with_row_phases_joined(self) -> "Problem":
        return replace(self, out=self.out._replace(height=2 * self.out.height), window=(1, 2), phases=2)

    @cached_property
    def taps(self) -> int:
        return self.window[0] * self.window[1]

    @cached_property
    def columns(self) -> int:
        return round_up(self.out.channels, 32)

    @cached_property
    def unfolded_depth(self) -> int:
        return min(round_up(self.source.channels, 8), 64)

    @cached_property
    def unfolded_channels(self) -> int:
        return round_up(self.source.channels, self.unfolded_depth) * self.taps

    @cached_property
    def moved_bytes(self) -> int:
        weights = self.phases * self.columns * (self.source.channels * self.taps + self.shortcut_channels)
        out = self.phases * self.out.rows * self.out.channels * (0.5 if self.gated else 1 + self.has_residual)
        return int(2 * (weights + out + self.source.rows * (self.source.channels + self.shortcut_channels)))

    @cached_property
    def plain_steps(self) -> int:
        return self.steps(64)

    def steps(self, depth: int) -> int:
        """With so many channels under each tap."""
        return ceil_div(round_up(self.source.channels, depth) * self.taps, 64) + ceil_div(self.shortcut_channels, 64)

    @cached_property
    def flop(self) -> int:
        depth = self.source.channels * self.taps + self.shortcut_channels
        return 2 * self.phases * self.out.rows * self.out.channels * depth


_shared_problem = lru_cache(4096)(Problem)  # a network repeats a few of them many times


class Pipeline(NamedTuple):
    """How a portable kernel's weights come through shared memory."""

    parts: int  # of a tile's columns, each a stage
    slots: int
    shared_bytes: int
    blocks: int  # that share a multiprocessor


class Tile(NamedTuple):
    kernel: Literal["hopper", "portable", "thin"]
    form: Form
    rows: int
    columns: int

    @property
    def haloed(self) -> bool:
        return self.form != "gathered"

    @property
    def is_winograd(self) -> bool:
        return self.form in ("winograd", "upsampling")

    @property
    def packs_winograd(self) -> bool:
        """Its weights are stored with Winograd's transform applied, which makes them a third larger."""
        return self.is_winograd and self.kernel == "hopper"

    @property
    def can_normalize(self) -> bool:
        """Hopper's widest Winograd tile has no registers left for it."""
        return self.haloed and not (self.packs_winograd and self.columns > 128)

    def math(self, card: Card, problem: Problem) -> Math:
        if problem.int8:
            return "int8"
        gains = self.is_winograd or (card.gains_by_half_sums and not problem.sensitive)
        return "half_sums" if self.kernel == "portable" and gains else "float_sums"

    def halo_pixels(self, problem: Problem) -> int:
        if self.is_winograd:
            return 18 * (self.rows // 16 + 2) if self.form == "winograd" else 17 * 6
        width, height = HALOED_CELLS[self.rows]
        return ((height - 1) * problem.stride + problem.window[0]) * ((width - 1) * problem.stride + problem.window[1])

    def pipeline(self, card: Card, problem: Problem) -> Pipeline:
        """The deepest that lets two blocks share a multiprocessor, if any does. It may fit no block at all."""
        return _pipeline(self, card, self.halo_pixels(problem) if self.haloed else self.rows, self.math(card, problem))


@cache
def _pipeline(tile: Tile, card: Card, pixels: int, math: Math) -> Pipeline:
    is_large = tile.is_winograd or tile.rows * tile.columns > 8192
    if card.arch < 80:  # the next stage waits in registers, so it must be small
        width = 16 if tile.is_winograd else 32 if tile.rows == 128 and is_large else 80
        shapes = [(ceil_div(tile.columns, width), 1)]
    elif tile.is_winograd and tile.columns == 128 and card.arch >= 100:  # wider stages spill there
        shapes = [(8, 4)]
    elif tile.is_winograd:
        shapes = [(tile.columns // 32, 3), (tile.columns // 32, 2)]
    else:
        shapes = [(1, 4), (1, 3)] * (not tile.haloed) + [(1, 2)] + [(2, 3), (2, 2)] * (tile.columns > 64)
    most = 2 if is_large or (card.arch < 80 and math != "half_sums") else 3  # by registers
    found = []
    for parts, slots in shapes:
        weights = slots * tile.columns // parts * (3 if tile.is_winograd else 1)
        inputs = pixels * ceil_div(max(slots - 1, 1), parts)
        terms = 8 * tile.columns + (128 if tile.haloed else 8 * tile.rows)  # with the `Halo` or the rows' scales
        nbytes = 128 * (weights + inputs) + terms
        found.append(Pipeline(parts, slots, nbytes, min(card.blocks_that_fit(nbytes), most)))
    return max(found, key=lambda pipeline: min(pipeline.blocks, 2))


class Cells(NamedTuple):
    """The grid of equal rectangles that covers an image: their size in pixels, and their counts."""

    width: int
    height: int
    across: int
    down: int
    patches: int  # of 64 pixels
    in_runs: bool = False  # the image is taken as one long row

    @property
    def patches_each(self) -> int:
        return self.width * self.height // 64


@cache
def cover(height: int, width: int, haloed_rows: int, has_runs: bool) -> Cells:
    shapes = [HALOED_CELLS[haloed_rows]] if haloed_rows else [(w, 64 // w) for w in (64, 16, 8, 4)]
    grids = [(w, h, ceil_div(width, w), ceil_div(height, h)) for w, h in shapes]
    runs = ceil_div(height * width, 64)
    covers = [Cells(*grid, prod(grid) // 64) for grid in grids] + [Cells(64, 1, runs, 1, runs, True)] * has_runs
    return min(covers, key=lambda cells: cells.patches)


@cache
def _cells(tile: Tile, height: int, width: int) -> Cells:
    return cover(height, width, tile.rows, False) if tile.haloed else cover(height, width, 0, tile.kernel == "hopper")


@dataclass(slots=True, unsafe_hash=True)  # never changed, and a frozen one is slow to create
class Choice:
    """How one product is run. The methods below take the problem that `recast` gives."""

    method: str
    tile: Tile
    splits: int = 1  # split-K: blocks that each sum a part of the depth
    fuses_norm: bool = False
    band: int = 0  # im2col: output rows unfolded at a time
    serial_splits: int = 1  # in place of `splits`: one block sums them in turn, to the same values

    def recast(self, problem: Problem) -> Problem:
        """The problem as the kernel sees it: a Winograd step takes a whole window column, and both phases of rows."""
        if self.tile.form == "upsampling" and problem.phases == 4:
            return problem.with_row_phases_joined
        return problem.by_window_columns if self.tile.form == "winograd" else problem

    def cells(self, height: int, width: int) -> Cells:
        return _cells(self.tile, height, width)

    def moment_parts(self, height: int, width: int) -> int:
        """How many partial sums an image gives a group norm: one a patch, or one for a warpgroup's two in a cell."""
        joins = (
            self.tile.haloed and self.splits == 1 and self.tile.rows == (256 if self.tile.kernel == "hopper" else 128)
        )
        return self.cells(height, width).patches // (2 if joins else 1)

    def bands(self, problem: Problem) -> list[tuple[int, int]]:
        """The first row and the number of rows of each."""
        height, band = problem.out.height, self.band or problem.out.height
        return [(first, min(band, height - first)) for first in range(0, height, band)]

    def band_count(self, problem: Problem) -> int:
        return ceil_div(problem.out.height, self.band) if self.band else 1

    def depth(self, problem: Problem) -> int:
        """Channels under each tap of the packed weights."""
        return problem.unfolded_depth if self.band or self.tile.kernel == "thin" else 64

    def steps(self, problem: Problem) -> int:
        return problem.plain_steps if (depth := self.depth(problem)) == 64 else problem.steps(depth)

    def tiles(self, problem: Problem) -> int:
        """How many one band has."""
        rows = ceil_div(64 * self.patches(problem), self.tile.rows)
        return rows * ceil_div(problem.columns, self.tile.columns) * problem.phases

    def patches(self, problem: Problem) -> int:
        """How many one band has."""
        return problem.out.batch * _cells(self.tile, self.band or problem.out.height, problem.out.width).patches

    def partial_bytes(self, problem: Problem) -> int:
        return 0 if self.splits == 1 else self.splits * problem.phases * self.patches(problem) * problem.columns * 256

    def scratch_bytes(self, problem: Problem) -> int:
        source, out = problem.source, problem.out
        normalized = source.rows * round_up(source.channels, 8) if problem.normalizes and not self.fuses_norm else 0
        unfolded = out.batch * self.band * out.width * problem.unfolded_channels
        return 2 * (normalized + unfolded) + self.partial_bytes(problem)
