"""Launches of the matrix kernels."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import ceil, isqrt
from typing import Any, cast

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.features import built_for
from sdcli.kernels.cuda.plan.launch import Address, Kernel, Launch, TensorMap, View, ceil_div
from sdcli.kernels.cuda.plan.tiling import Cells, Choice, Problem

JOIN_COLUMNS = 32
PAIRED_FLOP = 2e10  # a shorter launch loses more by waiting for its peers than it gains
THIN_BLOCKS = 8  # resident on a multiprocessor
SHORTCUT_EXTRA = 0.3  # of a step's time, where each of a shortcut's steps needs a halo of its own

Addend = tuple[View, float]  # with its gain


def multiply(
    card: Card,
    problem: Problem,
    choice: Choice,
    windowed: Sequence[View],
    shortcuts: Sequence[View],
    addends: Sequence[Addend],
    out: View,
    fields: dict[str, object],
    partials: Address | None,
) -> list[Launch]:
    """The product over one band, and the join of its splits. `fields` has the weights, padding and epilogue."""
    tile, cells, sources = choice.tile, choice.cells(out.height, out.width), [*windowed, *shortcuts]
    channels = tuple([source.channels for source in sources])
    walk = _walk(card, problem, choice, channels, len(windowed), out.batch, cells)
    stride, patches, items = walk["stride"], walk["patches"], walk["items"]
    fields = {**fields, **walk, "sources": sources, "partials": partials, "out": out}
    fields |= dict(in_runs=cells.in_runs, run_width=out.width if cells.in_runs else 2**30)
    if addends and tile.kernel != "hopper":
        fields |= _read_by_threads(addends)
    variant = f"Form::{tile.form}", f"Math::{tile.math(card, problem)}"

    if tile.kernel == "thin":
        column_tiles = ceil_div(problem.columns, tile.columns)
        shared_bytes = 512 + tile.columns * (24 + 128 * choice.steps(problem))
        blocks = (min(patches, ceil_div(THIN_BLOCKS * card.multiprocessors, column_tiles)), column_tiles)
        fields |= dict(first_item=0, items=patches)
        return [Launch(_kernel("product_thin", tile.columns), blocks, 128, fields, shared_bytes)]
    if tile.kernel == "hopper":
        box = (64, 18, cells.height + 2, 1) if tile.haloed else (64, cells.width * stride, cells.height * stride, 1)
        is_one_row = not tile.haloed and cells.height == cells.down == stride == 1 and not cells.in_runs
        if in_one_box := is_one_row and 64 * cells.across % tile.rows == 0:
            box = (64, tile.rows, 1, 1)
        fields |= dict(in_one_box=in_one_box, weights_pass=items <= card.multiprocessors or walk["rows_are_minor"])
        padding = cast(int, fields.get("pad_left", 0)), cast(int, fields.get("pad_top", 0))
        maps = [_runs(x, 64, out, stride, padding) if cells.in_runs else _boxes(x, box, stride) for x in sources]
        if addends:
            fields |= _hopper_addends(addends, out, None if cells.in_runs else (8, 8) if tile.haloed else cells[:2])
        is_serial, features = choice.serial_splits > 1, built_for(problem, choice, fields)
        kernel = _kernel("product_hopper", tile.rows, tile.columns, *variant, is_serial, features)
        threads = 512 if tile.can_normalize and not problem.int8 else 384
        cluster = 1 + walk["paired"]
        waves = ceil_div(items // cluster, card.multiprocessors // cluster)
        grid = cluster * ceil_div(items // cluster, waves)  # no more blocks than the waves need
        launches = [Launch(kernel, (grid,), threads, fields | {"maps": maps}, card.shared_bytes, cluster=cluster)]
    else:
        parts, slots, shared_bytes, resident = tile.pipeline(card, problem)
        kernel = _kernel("product_portable", tile.rows, tile.columns, *variant, parts, slots, resident)
        launches = [Launch(kernel, (items,), 128, fields | {"first_item": 0}, shared_bytes)]
    if choice.splits > 1:
        join_grid = (patches, problem.columns // JOIN_COLUMNS, problem.phases)
        # The join reads none of these, and a buffer stays allocated for as long as a launch names it.
        unread = {"sources", "weights", "bias", "column_scales", "input_scales", "residual_map", "addends", "vector"}
        join_fields = {name: value for name, value in fields.items() if name not in unread}
        kernel = _kernel("join_splits", 2 if choice.splits == 2 else 6)
        launches.append(Launch(kernel, join_grid, 128, join_fields, 512, is_short=True))
    return launches


@lru_cache(1024)
def _walk(
    card: Card, problem: Problem, choice: Choice, channels: tuple[int, ...], windowed: int, batch: int, cells: Cells
) -> Mapping[str, Any]:
    """The fields that say how a kernel goes through its tiles and steps. So many of the sources are `windowed`."""
    tile = choice.tile
    window, stride = ((1, 1), 1) if choice.band else (problem.window, problem.stride)
    taps, first_chunks = window[0] * window[1], [0, *accumulate(ceil_div(count, 64) for count in channels)]
    window_chunks = first_chunks[windowed]
    steps = window_chunks * (taps - 1) + first_chunks[-1]

    extra = SHORTCUT_EXTRA * (tile.haloed and tile.kernel == "hopper") * (first_chunks[-1] - window_chunks)

    def steps_of_each(splits: int) -> int:
        return steps if splits == 1 else min(ceil((steps + extra) / splits), (steps - 1) // (splits - 1))

    patches = batch * cells.patches
    row_tiles = ceil_div(64 * patches, tile.rows)
    paired = tile.kernel == "hopper" and row_tiles % 2 == 0 and problem.flop >= PAIRED_FLOP
    row_tiles >>= paired
    column_tiles = ceil_div(problem.columns, tile.columns) * problem.phases
    return dict(
        first_chunk=(*first_chunks[:-1], *[2**30] * (4 - len(channels))), columns=problem.columns,
        taps=taps, window_height=window[0], window_width=window[1], stride=stride, window_chunks=window_chunks,
        steps=steps, phase_bits=problem.phases.bit_length() - 1,
        cells_across=cells.across, cells_in_image=cells.across * cells.down, cell_width=cells.width,
        cell_height=cells.height, cell_patch_bits=cells.patches_each.bit_length() - 1,
        patch_width_bits=3 if tile.haloed else cells.width.bit_length() - 1,
        items=row_tiles * column_tiles * choice.splits << paired, paired=paired, tiles=row_tiles * column_tiles, patches=patches,
        splits=choice.splits, split_steps=steps_of_each(choice.splits), serial_steps=steps_of_each(choice.serial_splits),
        **_tile_order(card, problem, choice, row_tiles, column_tiles),
    )  # fmt: skip


def _read_by_threads(addends: Sequence[Addend]) -> dict[str, object]:
    return dict(addends=[view for view, _ in addends], gains=tuple(gain for _, gain in addends))


def _hopper_addends(addends: Sequence[Addend], out: View, patch: tuple[int, int] | None) -> dict[str, object]:
    """A vector joins the bias, a residual comes by TMA in boxes or runs, and the threads read what is left."""
    vectors = [addend for addend in addends if not (addend[0].pixel_stride or addend[0].row_stride)]
    residuals = [addend for addend in addends if addend not in vectors]
    fields = _read_by_threads([*residuals, *vectors[1:]])
    if vectors:
        fields |= dict(vector=vectors[0][0], vector_gain=vectors[0][1])
    if residuals:
        view = residuals[0][0]
        fields["residual_map"] = _boxes(view, (32, *patch, 1)) if patch else _runs(view, 32, out)
    elif vectors[1:]:
        fields |= dict(addends=[(), vectors[1][0]], gains=(0, vectors[1][1]))
    return fields


def _tile_order(card: Card, problem: Problem, choice: Choice, row_tiles: int, column_tiles: int) -> dict[str, object]:
    """The larger operand is read once for each panel of the smaller, and a panel should stay in L2 meanwhile.

    Where not even that is possible, the blocks that run together form a square, and share what they read as they go.
    Hopper has the L2 and the bandwidth to do with one panel, and its kernel starts sooner for knowing that.
    """
    tile, depth = choice.tile, 2 * problem.source.channels // choice.splits
    row_bytes, column_bytes = tile.rows * depth, tile.columns * depth * problem.taps * (3 if tile.is_winograd else 1)
    rows_are_minor = column_tiles * column_bytes > row_tiles * row_bytes
    minor, major, nbytes = (
        (row_tiles, column_tiles, row_bytes) if rows_are_minor else (column_tiles, row_tiles, column_bytes)
    )
    widest = max(card.l2_bytes // 2 // max(nbytes, 1), isqrt(2 * card.multiprocessors))
    width = minor if tile.kernel == "hopper" else ceil_div(minor, ceil_div(minor, widest))
    last = ceil_div(minor, width) - 1
    return dict(
        rows_are_minor=rows_are_minor,
        panel_tiles=width * major,
        panel_widths=[width, minor - last * width],
        last_panel=last,
    )


def _boxes(x: View, box: tuple[int, int, int, int], stride: int = 1) -> TensorMap:
    axes = [(x.channels, 1), (x.width, x.pixel_stride), (x.height, x.row_stride), (x.batch, x.image_stride)]
    return TensorMap.of(x.data, axes, box, stride)


def _runs(x: View, channels: int, out: View, stride: int = 1, padding: tuple[int, int] = (0, 0)) -> TensorMap:
    left, top = padding
    last = (out.width - 1) * stride - left - (x.width - 1), (out.height - 1) * stride - top - (x.height - 1)
    return _boxes(x, (channels, 64, 1, 1), stride)._replace(corners=(-left, -top, *last))


def _kernel(name: str, *parameters: int | str) -> Kernel:
    return Kernel.of(f"{name}.cu", name, "Product", *parameters)
