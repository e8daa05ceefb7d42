"""Between Pillow images and the networks' [1, height, width, channels] arrays."""

import numpy as np
from PIL import Image

from sdcli.kernels.weights import Floats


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
