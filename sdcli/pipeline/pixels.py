"""Between Pillow images and the networks' [1, height, width, channels] arrays."""

import numpy as np
from PIL import Image

from sdcli.kernels.weights import Floats

_ROWS = 16  # at a time: the pages of a second picture in floats cost more than the arithmetic


def _padded(image: Image.Image, canvas: tuple[int, int]) -> Floats:
    values = np.atleast_3d(np.asarray(image, np.float32))
    return np.pad(values, [(0, canvas[0] - image.height), (0, canvas[1] - image.width), (0, 0)], "edge")[None]


def picture_values(image: Image.Image, canvas: tuple[int, int]) -> Floats:
    return _padded(image, canvas) / np.float32(127.5) - np.float32(1)


def mask_values(mask: Image.Image, canvas: tuple[int, int]) -> Floats:
    return _padded(mask, canvas) / np.float32(255)


def latent_mask(mask: Floats) -> Floats:
    """A latent cell is repainted if any of its 8x8 pixels is, so that thin strokes count."""
    _, height, width, _ = mask.shape
    return np.asarray(mask.reshape(1, height // 8, 8, width // 8, 8, 1).max(axis=(2, 4)))


def to_image(values: Floats, size: tuple[int, int], black: float = -1) -> Image.Image:
    """White is 1."""
    gain = 255 / (1 - black)
    pixels = np.empty((size[1], size[0], 3), np.uint8)
    for top in range(0, size[1], _ROWS):
        levels = values[0, top : min(top + _ROWS, size[1]), : size[0]] * np.float32(gain)
        levels += np.float32(0.5 - black * gain)  # the half turns truncation into rounding
        pixels[top : top + _ROWS] = levels.clip(0, 255, out=levels)
    return Image.fromarray(pixels)


def enlarge(latent: Floats, height: int, width: int) -> Floats:
    """Bilinear, between the cells' centres and with no antialiasing: webui's "Latent" upscaler."""
    for axis, size in ((1, height), (2, width)):
        last = latent.shape[axis] - 1
        position = ((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
        before = position.astype(int)
        share = (position - before).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        near, far = latent.take(before, axis), latent.take(np.minimum(before + 1, last), axis)
        latent = near + share * (far - near)
    return latent
