"""Masks as editors save them, read as levels: 255 is repainted, and 0 is kept."""

import numpy as np
from PIL import Image, ImageChops, ImageStat

from sdcli.errors import RequestError
from sdcli.pictures.geometry import Size, fitted
from sdcli.pictures.reading import flattened, name_of, opened, upright
from sdcli.settings.declare import InputPicture
from sdcli.settings.repaint import MaskMode, ResizeMode

_OPAQUE = 250  # editors' resampling leaves a solid layer's alpha a little under 255
_ONE_COLOUR = 32  # how far the levels of a brush's colour may spread
_BLACK, _LOSSY_BLACK, _WHITE = 16, 64, 192  # compression rings around edges, and a brush's red is not quite full
_THRESHOLD = [0] * 128 + [255] * 128  # a lookup table that cuts at middle grey


def read_mask(source: InputPicture, mode: MaskMode | None = None) -> Image.Image:
    with opened(source) as image:
        black = _LOSSY_BLACK if image.format in ("JPEG", "WEBP", "AVIF") else _BLACK
        levels = _levels(upright(image).convert("RGBA"), mode, name_of(source))
    counts = levels.histogram()
    is_binary = any(counts[_WHITE:]) and not any(counts[black:_WHITE])
    return levels.point(_THRESHOLD if is_binary else [0] * _BLACK + [*range(_BLACK, 256)])


def fitted_mask(mask: Image.Image, size: Size, mode: ResizeMode = "stretch", shape: Size | None = None) -> Image.Image:
    """A mask with no grey in it gets none from being resized."""
    resized = fitted(mask, size, mode, shape, Image.Resampling.BILINEAR)
    return resized if any(mask.histogram()[1:255]) else resized.point(_THRESHOLD)


def _levels(rgba: Image.Image, mode: MaskMode | None, name: str) -> Image.Image:
    alpha = rgba.getchannel("A")
    is_solid = not any(alpha.histogram()[:_OPAQUE])
    if mode is None and not is_solid and not _is_strokes(rgba):
        raise RequestError(
            f"The mask {name} has transparent parts, and tools disagree on what they mean. "
            "Say which part to repaint with --mask-mode white, black, opaque or transparent."
        )
    mode = mode or ("white" if is_solid else "opaque")
    if mode in ("white", "black"):
        red, green, blue = flattened(rgba, "black" if mode == "white" else "white").split()
        levels = ImageChops.lighter(ImageChops.lighter(red, green), blue)
    elif is_solid:
        raise RequestError(f"The mask {name} has no transparent part, so --mask-mode must be white or black.")
    else:
        levels = alpha
    return ImageChops.invert(levels) if mode in ("black", "transparent") else levels


def _is_strokes(layer: Image.Image) -> bool:
    """Paint of one colour on a clear layer. A hole erased from a filled layer leaves most of its border opaque."""
    alpha = np.asarray(layer.getchannel("A"))
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    painted = Image.fromarray(alpha > alpha.max() // 2)  # the colours of faint pixels are mostly rounding
    spread = max(high - low for low, high in ImageStat.Stat(layer, painted).extrema[:3])
    return spread <= _ONE_COLOUR and bool(np.mean(border == 0) > 1 / 4)
