"""Canny's edges as OpenCV finds them, which is what ControlNets were trained on."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

LOW, HIGH = 100, 200
_TAN_22_5, _TAN_67_5 = 13573, 79109  # in 15 bits

Pixels = NDArray[np.bool_]


def canny(picture: Image.Image, low: int = LOW, high: int = HIGH) -> Image.Image:
    """White edges on black."""
    gx, gy, size = _gradients(np.asarray(picture.convert("RGB")))
    ys, xs = np.nonzero(size > low)
    gx, gy, own = (values[ys, xs].astype(np.int32) for values in (gx, gy, size))
    is_across, is_down = abs(gy) << 15 < _TAN_22_5 * abs(gx), abs(gy) << 15 > _TAN_67_5 * abs(gx)
    dy = np.where(is_across, 0, 1)
    dx = np.where(is_across, 1, np.where(is_down, 0, np.where((gx < 0) == (gy < 0), 1, -1)))
    size, ys, xs = np.pad(size, 1), ys + 1, xs + 1
    # A tie along a row or a column goes to the first of the two pixels.
    is_peak = (own > size[ys - dy, xs - dx]) & (own + (is_across | is_down) > size[ys + dy, xs + dx])
    peaks = np.zeros(size.shape, bool)
    peaks[ys[is_peak], xs[is_peak]] = True
    return Image.fromarray(_connected(peaks, size > high)[1:-1, 1:-1]).convert("RGB")


def _gradients(pixels: NDArray[np.uint8]) -> NDArray[np.int16]:
    """Sobel's two, and the sum of their sizes, in the first channel where that is largest."""
    best = np.zeros((3, *pixels.shape[:2]), np.int16)
    for channel in np.moveaxis(pixels, 2, 0):
        padded = np.pad(channel, 1, "edge").astype(np.int16)
        across, down = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
        gx, gy = across[:-2] + 2 * across[1:-1] + across[2:], down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
        size = abs(gx) + abs(gy)
        np.copyto(best, (gx, gy, size), where=size > best[2])
    return best


def _connected(peaks: Pixels, strong: Pixels) -> Pixels:
    """The peaks that a chain of peaks joins to a strong one. None lies on the border."""
    width = peaks.shape[1]
    neighbours = np.array([-width - 1, -width, -width + 1, -1, 1, width - 1, width, width + 1])
    unreached, front = (peaks & ~strong).reshape(-1), np.flatnonzero(peaks & strong)
    while front.size:
        around = (front[:, None] + neighbours).reshape(-1)
        front = np.unique(around[unreached[around]])
        unreached[front] = False
    return peaks & ~unreached.reshape(peaks.shape)
