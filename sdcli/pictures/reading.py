"""Input pictures and masks, as cameras and editors save them."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageOps, ImageStat, PngImagePlugin, UnidentifiedImageError

from sdcli.errors import FileError, RequestError
from sdcli.settings.declare import InputPicture
from sdcli.settings.repaint import MaskMode
from sdcli.settings.sampling import MAX_SIDE

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_OPAQUE = 250  # editors' resampling leaves a solid layer's alpha a little under 255
_ONE_COLOUR = 32  # how far the levels of a brush's colour may spread

# Pillow's limit of 1 MiB for a compressed chunk refuses the colour profiles of calibrated displays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 << 20)


def is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in _FORMATS


@contextmanager
def opened(source: InputPicture | io.BytesIO) -> Iterator[Image.Image]:
    """The picture with only its header read. A failure to read more of it inside the block is a FileError too."""
    path = "standard input" if isinstance(source, io.BytesIO) else name_of(source)
    too_large = FileError(
        f"The picture {path} has more pixels than the limit of {MAX_SIDE}x{MAX_SIDE}. Scale it down first."
    )
    try:
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            # Given a path, Pillow maps a raw TIFF, and gets a rotated one's rows wrong.
            image = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            if not isinstance(image, Image.Image):
                image = stack.enter_context(Image.open(image, "r", _FORMATS))
            if image.width * image.height > MAX_SIDE**2:
                raise too_large
            yield image.copy() if image is source else image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise FileError(f"{path} is not a picture that sdcli reads ({', '.join(_FORMATS)}).") from None
    except (OSError, ValueError, SyntaxError, RuntimeError, struct.error) as error:  # all mean a damaged file
        raise FileError(f"Cannot read the picture {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_picture(source: InputPicture) -> Image.Image:
    """Upright RGB, with transparency on white. An RGB colour profile stays in `info`, and nothing else does."""
    with opened(source) as image:
        rgba = _upright_rgba(image)
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
    picture = _flattened(rgba, "white")
    if profile:
        picture.info["icc_profile"] = profile
    return picture


def read_mask(source: InputPicture, size: tuple[int, int], mode: MaskMode | None = None) -> Image.Image:
    """255 where to repaint and 0 elsewhere."""
    with opened(source) as image:
        rgba = _upright_rgba(image)
    alpha, name = rgba.getchannel("A"), name_of(source)
    is_solid = not any(alpha.histogram()[:_OPAQUE])
    if mode is None and not is_solid and not _is_strokes(rgba):
        raise RequestError(
            f"The mask {name} has transparent parts, and tools disagree on what they mean. "
            "Say which part to repaint with --mask-mode white, black, opaque or transparent."
        )
    mode = mode or ("white" if is_solid else "opaque")
    if mode in ("white", "black"):
        red, green, blue = _flattened(rgba, "black" if mode == "white" else "white").split()
        levels = ImageChops.lighter(ImageChops.lighter(red, green), blue)
    elif is_solid:
        raise RequestError(f"The mask {name} has no transparent part, so --mask-mode must be white or black.")
    else:
        levels = alpha
    if mode in ("black", "transparent"):
        levels = ImageChops.invert(levels)
    return levels.resize(size, Image.Resampling.BILINEAR).point([0] * 128 + [255] * 128)


def _is_strokes(layer: Image.Image) -> bool:
    """Paint of one colour on a clear layer. A hole erased from a filled layer leaves most of its border opaque."""
    alpha = np.asarray(layer.getchannel("A"))
    border = np.concatenate([alpha[0], alpha[-1], alpha[:, 0], alpha[:, -1]])
    painted = Image.fromarray(alpha > alpha.max() // 2)  # the colours of faint pixels are mostly rounding
    spread = max(high - low for low, high in ImageStat.Stat(layer, painted).extrema[:3])
    return spread <= _ONE_COLOUR and bool(np.mean(border == 0) > 1 / 4)


def _flattened(rgba: Image.Image, background: str) -> Image.Image:
    flat = Image.new("RGB", rgba.size, background)
    flat.paste(rgba, mask=rgba)
    return flat


def name_of(source: InputPicture) -> str:
    return str(source) if isinstance(source, Path) else "that was passed"


def _upright_rgba(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(SyntaxError, struct.error):  # viewers pass over a damaged EXIF block
        image.getexif()
    # Pillow keeps what it has just parsed. With the raw blocks there it would rewrite them, and fail on a mistyped tag.
    image.info = {key: value for key, value in image.info.items() if key not in ("exif", "Raw profile type exif")}
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_bytes(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        image = ImageCms.ImageCmsTransform(
            inks, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), "CMYK", "RGB"
        ).apply(image)
    return image.convert("RGBA")


def _in_bytes(grey: Image.Image) -> Image.Image:
    """Pillow would clip wide levels to 255. Floats and 32-bit integers state no white, so the brightest pixel tells."""
    levels = np.asarray(grey, np.float32)
    whites = [65535] if grey.mode.startswith("I;16") else [1, 255, 65535]
    white = next((white for white in whites if levels.max() <= 2 * white), None)  # with room for overshoot
    if white is None or levels.min() < -white / 2:
        raise ValueError(f"its levels go from {levels.min():g} to {levels.max():g}. Save it with 8 or 16 bits")
    return Image.fromarray((levels * (255 / white) + 0.5).clip(0, 255).astype(np.uint8))
