"""webui's rules for fitting a picture to a size, blurring a mask, and choosing the region around it."""

import numpy as np
from PIL import Image

from sdcli.settings.repaint import ResizeMode

Size = tuple[int, int]  # width and height
Box = tuple[int, int, int, int]  # left, top, right and bottom


def fitted(
    image: Image.Image,
    size: Size,
    mode: ResizeMode,
    shape: Size | None = None,
    resample: Image.Resampling = Image.Resampling.LANCZOS,
) -> Image.Image:
    """`shape` gives the image's true proportions, where it is a mask or a draft of another size."""
    if mode == "stretch":
        return image.resize(size, resample)
    (width, height), (wide, high) = size, shape or image.size
    if (wide * height > high * width) == (mode == "fill"):
        wide, high = width, max(1, high * width // wide)
    else:
        wide, high = max(1, wide * height // high), height
    left, top = width // 2 - wide // 2, height // 2 - high // 2
    if mode == "fill":
        return extended(image.resize((wide, high), resample), (left, top, width - wide - left, height - high - top))
    x, y = image.width / wide, image.height / high
    box = -left * x, -top * y, min((width - left) * x, image.width), min((height - top) * y, image.height)
    return image.resize(size, resample, box)


def extended(image: Image.Image, margins: Box) -> Image.Image:
    """Repeats the edge pixels."""
    left, top, right, bottom = margins
    pixels = np.asarray(image)
    return Image.fromarray(np.pad(pixels, [(top, bottom), (left, right), (0, 0)][: pixels.ndim], "edge"))


def blurred(mask: Image.Image, sigma: int) -> Image.Image:
    """A Gaussian that ends at 2.5 sigma, where Pillow's is a stack of boxes."""
    if not sigma:
        return mask
    radius = int(2.5 * sigma + 0.5)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / sigma) ** 2)
    for _ in "xy":
        levels = np.asarray(mask)
        is_new = np.r_[True, (levels[1:] != levels[:-1]).any(axis=1)]  # most rows of a mask repeat the one above
        rows = np.pad(levels[is_new], [(0, 0), (radius, radius)], "reflect").astype(np.float32)
        sums = np.convolve(rows.ravel(), kernel / kernel.sum(), "same").reshape(rows.shape)
        levels = sums[:, radius:-radius].round().astype(np.uint8)[is_new.cumsum() - 1]
        mask = Image.fromarray(levels).transpose(Image.Transpose.TRANSPOSE)
    return mask


def region_around(marked: Box, padding: int, proportions: Size, limits: Size) -> Box:
    """The padded box, grown to those proportions as far as the picture's size allows."""
    left, top = max(marked[0] - padding, 0), max(marked[1] - padding, 0)
    right, bottom = min(marked[2] + padding, limits[0]), min(marked[3] + padding, limits[1])
    ratio = proportions[0] / proportions[1]
    if (right - left) / (bottom - top) > ratio:
        top, bottom = _grown(top, bottom, (right - left) / ratio, limits[1])
    else:
        left, right = _grown(left, right, (bottom - top) * ratio, limits[0])
    return left, top, right, bottom


def _grown(start: int, end: int, length: float, limit: int) -> tuple[int, int]:
    more = int(length - (end - start))
    length = min(end - start + more, limit)
    start = max(0, min(start - more // 2, limit - length))
    return start, start + length
