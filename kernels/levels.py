"""A network's picture as bytes: red, green, blue and 255, which is how Pillow keeps RGB."""

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels.weights import Floats

Levels = NDArray[np.uint8]  # [height, width, 4]
_ROWS = 16  # at a time: the pages of a second picture in floats cost more than the arithmetic


def scale_for(black: float) -> tuple[float, float]:
    """A gain and an offset. White is 1, and a half in the offset turns truncation into rounding."""
    gain = 255 / (1 - black)
    return gain, 0.5 - black * gain


def to_levels(picture: Floats, black: float) -> Levels | None:
    """None if a value is not finite."""
    gain, offset = map(np.float32, scale_for(black))
    levels = np.full((*picture.shape[1:3], 4), 255, np.uint8)
    for top in range(0, len(levels), _ROWS):
        if not np.isfinite(rows := picture[0, top : top + _ROWS]).all():
            return None
        with np.errstate(over="ignore"):
            levels[top : top + _ROWS, :, :3] = (rows * gain + offset).clip(0, 255)
    return levels
