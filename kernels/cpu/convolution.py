"""Convolution three ways, each through BLAS, over bands of output rows so that scratch stays bounded.

Weights are [out, window height, window width, in].
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sdcli.kernels.graph import Conv, Shape
from sdcli.kernels.weights import Floats

SCRATCH_FLOATS = 4 << 20

Lap = Callable[[str], None]  # books the time since the last call to the pass of that name


@dataclass(frozen=True)
class Band:
    """How much of the output is computed at once: some whole images, or some rows of one."""

    images: int
    rows: int
    scratch_floats: int


def band_of(op: Conv, shape: Shape, method: str) -> Band:
    (window_height, window_width), channels = op.window, op.weight.shape[1]
    tile_width = (shape.width - 1) * op.stride + window_width
    tile_row = op.stride * tile_width * channels
    halo = window_height * tile_width * channels
    per_row, per_image = {
        "gemm": (0, 0),
        "im2col": (tile_row + shape.width * window_height * window_width * channels, halo),
        "direct": (tile_row + 2 * tile_width * shape.channels, halo),
        "implicit": (shape.width * (channels + shape.channels), 0),
    }[method]
    rows = max(1, SCRATCH_FLOATS // max(per_row, 1))
    images, rows = min(shape.batch, max(1, rows // shape.height)), min(rows, shape.height)
    return Band(images, rows, images * (rows * per_row + per_image))


def convolve(op: Conv, shape: Shape, method: str, x: Floats, weight: Floats, bias: Floats | None, lap: Lap) -> Floats:
    out = np.empty(shape, np.float32)
    band = band_of(op, shape, method)
    for image, row in product(range(0, shape.batch, band.images), range(0, shape.height, band.rows)):
        source = x[image : image + band.images]
        target = out[image : image + band.images, row : row + band.rows]
        top = row * op.stride - op.padding.top
        match method:
            case "gemm":
                _multiply(target, source[:, row : row + band.rows], weight)
            case "im2col":
                _im2col(op, target, _haloed_tile(op, target, source, top), weight, lap)
            case "direct":
                _direct(op, target, _haloed_tile(op, target, source, top), weight)
            case "implicit":
                _implicit(op, target, source, top, weight)
        if bias is not None:
            target += bias
        lap(method)
    return out


def _multiply(out: Floats, rows: Floats, weight: Floats) -> None:
    matrix = weight.reshape(len(weight), -1)
    np.matmul(rows.reshape(-1, matrix.shape[1]), matrix.T, out=out.reshape(-1, len(matrix)))


def _im2col(op: Conv, out: Floats, tile: Floats, weight: Floats, lap: Lap) -> None:
    """Every output pixel's patch is copied into a row of a buffer; one product does the rest."""
    windows = sliding_window_view(tile, op.window, axis=(1, 2))[:, :: op.stride, :: op.stride]
    patches = np.ascontiguousarray(windows.transpose(0, 1, 2, 4, 5, 3))
    lap("unfold")
    _multiply(out, patches, weight)


def _direct(op: Conv, out: Floats, tile: Floats, weight: Floats) -> None:
    """One tile serves every tap in place: with its pixels in a line, a tap is only an offset into it.

    Windows that wrap round the tile's edge are computed too, and dropped.
    """
    images, height, width, channels = out.shape
    pitch = tile.shape[2]
    pixels = tile.reshape(images, -1, tile.shape[3])
    length = (height - 1) * pitch + width
    sums = np.zeros((images, height * pitch, channels), np.float32)
    for y, x in np.ndindex(op.window):
        sums[:, :length] += pixels[:, y * pitch + x :: op.stride][:, :length] @ weight[:, y, x].T
    out[:] = sums.reshape(images, height, pitch, channels)[:, :, :width]


def _implicit(op: Conv, out: Floats, source: Floats, top: int, weight: Floats) -> None:
    """The product walks along its depth a tap at a time, and gathers only that slice of the patches."""
    out[:] = 0
    for y, x in np.ndindex(op.window):
        to_rows, from_rows = _overlap(top + y, op.stride, out.shape[1], source.shape[1])
        to_columns, from_columns = _overlap(x - op.padding.left, op.stride, out.shape[2], source.shape[2])
        target = out[:, to_rows, to_columns]
        gathered = source[:, from_rows, from_columns]
        target += (gathered.reshape(-1, source.shape[3]) @ weight[:, y, x].T).reshape(target.shape)


def _haloed_tile(op: Conv, out: Floats, source: Floats, top: int) -> Floats:
    """All of the zero-padded input that `out` depends on."""
    height, width = ((size - 1) * op.stride + extent for size, extent in zip(out.shape[1:3], op.window, strict=True))
    to_rows, from_rows = _overlap(top, 1, height, source.shape[1])
    to_columns, from_columns = _overlap(-op.padding.left, 1, width, source.shape[2])
    tile = np.zeros((len(source), height, width, source.shape[3]), np.float32)
    tile[:, to_rows, to_columns] = source[:, from_rows, from_columns]
    return tile


def _overlap(start: int, step: int, count: int, size: int) -> tuple[slice, slice]:
    """The i below `count` for which start + i * step lies in range(size), and those positions."""
    first, stop = max(0, -(start // step)), min(count, -((start - size) // step))
    if first >= stop:
        return slice(0), slice(0)
    return slice(first, stop), slice(start + first * step, start + stop * step, step)
