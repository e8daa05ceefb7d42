"""Launches of the matrix kernels."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import isqrt
from typing import Any

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import Address, Kernel, Launch, TensorMap, View, ceil_div
from sdcli.kernels.cuda.plan.tiling import Cells, Choice, Problem

JOIN_COLUMNS = 32
THIN_BLOCKS = 8  # resident on a multiprocessor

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
    fields = {**fields, **walk, **_read_by_threads(addends), "sources": sources, "partials": partials, "out": out}

    if tile.kernel == "thin":
        column_tiles = ceil_div(problem.columns, tile.columns)
        shared_bytes = 512 + tile.columns * (24 + 128 * choice.steps(problem))
        blocks = (min(patches, ceil_div(THIN_BLOCKS * card.multiprocessors, column_tiles)), column_tiles)
        fields |= dict(first_item=0, items=patches)
        return [Launch(_kernel("product_thin", tile.columns), blocks, 128, fields, shared_bytes)]
    if tile.kernel == "hopper":
        box = (64, 18, cells.height + 2, 1) if tile.haloed else (64, cells.width * stride, cells.height * stride, 1)
        maps = [TensorMap.of(x.data, _axes(x), box, stride) for x in sources]
        patch = (64, 8, 8, 1) if tile.haloed else (64, cells.width, cells.height, 1)
        fields |= _residual_by_tma(addends, patch) if tile.columns >= 128 else {}
        kernel = _kernel("product_hopper", tile.rows, tile.columns, f"Form::{tile.form}")
        grid = ceil_div(items, ceil_div(items, card.multiprocessors))  # no more blocks than the waves need
        launches = [Launch(kernel, (grid,), 512 if tile.haloed else 384, fields | {"maps": maps}, card.shared_bytes)]
    else:
        parts, slots, shared_bytes, resident = tile.pipeline(card, problem)
        form = f"Form::{tile.form}"
        kernel = _kernel(
            "product_portable", tile.rows, tile.columns, form, tile.half_sums(card), parts, slots, resident
        )
        launches = [Launch(kernel, (items,), 128, fields | {"first_item": 0}, shared_bytes)]
    if choice.splits > 1:
        join_grid = (patches, problem.columns // JOIN_COLUMNS, problem.phases)
        # The join reads none of these, and a buffer stays allocated for as long as a launch names it.
        unread = {"sources", "weights", "bias", "weight_sums", "residual_map"}
        join_fields = {name: value for name, value in fields.items() if name not in unread}
        launches.append(Launch(_kernel("join_splits"), join_grid, 128, join_fields, 512))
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

    patches = batch * cells.patches
    row_tiles = ceil_div(64 * patches, tile.rows)
    column_tiles = ceil_div(problem.columns, tile.columns) * problem.phases
    return dict(
        first_chunk=(*first_chunks[:-1], *[2**30] * (4 - len(channels))), columns=problem.columns,
        taps=taps, window_height=window[0], window_width=window[1], stride=stride, window_chunks=window_chunks,
        steps=steps, phase_bits=problem.phases.bit_length() - 1,
        cells_across=cells.across, cells_in_image=cells.across * cells.down, cell_width=cells.width,
        cell_height=cells.height, cell_patch_bits=cells.patches_each.bit_length() - 1,
        patch_width_bits=3 if tile.haloed else cells.width.bit_length() - 1,
        items=row_tiles * column_tiles * choice.splits, tiles=row_tiles * column_tiles, patches=patches,
        splits=choice.splits, split_steps=ceil_div(steps, choice.splits),
        **_tile_order(card, problem, choice, row_tiles, column_tiles),
    )  # fmt: skip


def _read_by_threads(addends: Sequence[Addend]) -> dict[str, object]:
    return dict(addends=[view for view, _ in addends], gains=tuple(gain for _, gain in addends))


def _residual_by_tma(addends: Sequence[Addend], box: tuple[int, int, int, int]) -> dict[str, object]:
    """The first addend that is no broadcast vector is fetched during the main loop, instead of before it."""
    for index, (view, gain) in enumerate(addends):
        if view.pixel_stride and (view.row_stride or view.height == 1):
            return _read_by_threads([*addends[:index], *addends[index + 1 :]]) | dict(
                residual_map=TensorMap.of(view.data, _axes(view), box),
                residual_gain=gain,
                residual_is_shared=not view.image_stride,
            )
    return {}


def _tile_order(card: Card, problem: Problem, choice: Choice, row_tiles: int, column_tiles: int) -> dict[str, object]:
    """The larger operand is read once for each panel of the smaller, and a panel should stay in L2 meanwhile.

    Where not even that is possible, the blocks that run together form a square, and share what they read as they go.
    """
    tile, depth = choice.tile, 2 * problem.source.channels // choice.splits
    row_bytes, column_bytes = tile.rows * depth, tile.columns * depth * problem.taps * (3 if tile.is_winograd else 1)
    rows_are_minor = column_tiles * column_bytes > row_tiles * row_bytes
    minor, major, nbytes = (
        (row_tiles, column_tiles, row_bytes) if rows_are_minor else (column_tiles, row_tiles, column_bytes)
    )
    widest = max(card.l2_bytes // 2 // max(nbytes, 1), isqrt(2 * card.multiprocessors))
    width = ceil_div(minor, ceil_div(minor, widest))
    last = ceil_div(minor, width) - 1
    return dict(
        rows_are_minor=rows_are_minor,
        panel_tiles=width * major,
        panel_widths=[width, minor - last * width],
        last_panel=last,
    )


def _axes(x: View) -> list[tuple[int, int]]:
    return [(x.channels, 1), (x.width, x.pixel_stride), (x.height, x.row_stride), (x.batch, x.image_stride)]


@lru_cache(1024, typed=True)
def _kernel(name: str, *parameters: int | str) -> Kernel:
    return Kernel.of(f"{name}.cu", name, "Product", *parameters)
