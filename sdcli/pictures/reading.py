"""Input pictures, as cameras and editors save them."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from sdcli.errors import FileError
from sdcli.settings.declare import EncodedPicture, InputPicture
from sdcli.settings.sampling import MAX_SIDE
from sdcli.settings.upscale import MAX_UPSCALED_SIDE

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")


class _WiderLimits:
    """Pillow would refuse a calibrated display's colour profile, and the header of an upscaled picture.

    Its limits are global, so the host program gets its own back when the last thread has read.
    """

    def __init__(self) -> None:
        self._lock, self._readers = Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._usual = chunk, pixels = PngImagePlugin.MAX_TEXT_CHUNK, Image.MAX_IMAGE_PIXELS
                PngImagePlugin.MAX_TEXT_CHUNK = max(chunk, 32 << 20)
                Image.MAX_IMAGE_PIXELS = pixels and max(pixels, MAX_UPSCALED_SIDE**2)
            self._readers += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                PngImagePlugin.MAX_TEXT_CHUNK, Image.MAX_IMAGE_PIXELS = self._usual


wider_limits = _WiderLimits()


def is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in _FORMATS


@contextmanager
def opened(source: InputPicture | io.BytesIO, *, side: int = MAX_SIDE) -> Iterator[Image.Image]:
    """The picture with only its header read. A failure to read more of it inside the block is a FileError too."""
    path = "standard input" if isinstance(source, io.BytesIO) else name_of(source)
    too_large = FileError(f"The picture {path} has more pixels than the limit of {side}x{side}. Scale it down first.")
    try:
        with wider_limits, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            # Given a path, Pillow maps a raw TIFF, and gets a rotated one's rows wrong.
            image = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            image = io.BytesIO(image.data) if isinstance(image, EncodedPicture) else image
            if not isinstance(image, Image.Image):
                image = stack.enter_context(Image.open(image, "r", _FORMATS))
            if image.width * image.height > side**2:
                raise too_large
            yield image.copy() if image is source else image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise FileError(f"{path} is not a picture that sdcli reads ({', '.join(_FORMATS)}).") from None
    except (OSError, ValueError, SyntaxError, RuntimeError, struct.error) as error:  # all mean a damaged file
        raise FileError(f"Cannot read the picture {path}: {getattr(error, 'strerror', None) or error}.") from error


class Input(NamedTuple):
    image: Image.Image  # upright, in RGB, or in RGBA if it has transparent parts
    size: tuple[int, int]  # the file's, which is larger if a JPEG was decoded at a fraction of it
    profile: bytes | None  # of its RGB colours


def read_input(source: InputPicture, width: int | None = None, height: int | None = None) -> Input:
    """Given the size that it will be shrunk to, a JPEG is decoded at a fraction of its own, which is much faster."""
    with opened(source) as image:
        size = None
        if image.format in ("JPEG", "MPO") and (width or height):
            size = image.size
            if _exif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # it is stored on its side
                size, width, height = size[::-1], height, width
            image.draft(None, (width or 1, height or 1))
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        picture = upright(image)
    return Input(picture, size or picture.size, profile or None)


def flattened(image: Image.Image, background: str = "white") -> Image.Image:
    if image.mode != "RGBA":
        return image
    flat = Image.new("RGB", image.size, background)
    flat.paste(image, mask=image)
    return flat


def name_of(source: InputPicture) -> str:
    if isinstance(source, EncodedPicture):
        return source.name
    return str(source) if isinstance(source, Path) else "that was passed"


def _exif(image: Image.Image) -> Image.Exif:
    with suppress(SyntaxError, struct.error):  # viewers pass over a damaged block
        return image.getexif()
    return Image.Exif()


def upright(image: Image.Image) -> Image.Image:
    """As a viewer shows it: in RGB, or in RGBA if it has transparent parts."""
    image.load()
    _exif(image)
    # Pillow keeps what it has just parsed. With the raw blocks there it would rewrite them, and fail on a mistyped tag.
    image.info = {key: value for key, value in image.info.items() if key not in ("exif", "Raw profile type exif")}
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        image = ImageCms.ImageCmsTransform(
            inks, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), "CMYK", "RGB"
        ).apply(image)
    if image.has_transparency_data and (image := image.convert("RGBA")).getchannel("A").getextrema()[0] != 255:
        return image
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow would clip wide levels to 255. Floats and 32-bit integers state no white, so the brightest pixel tells."""
    import numpy as np  # `--server` does without it

    levels = np.asarray(grey, np.float32)
    whites = [65535] if grey.mode.startswith("I;16") else [1, 255, 65535]
    white = next((white for white in whites if levels.max() <= 2 * white), None)  # with room for overshoot
    if white is None or levels.min() < -white / 2:
        raise ValueError(f"its levels go from {levels.min():g} to {levels.max():g}. Save it with 8 or 16 bits")
    return Image.fromarray((levels * (255 / white) + 0.5).clip(0, 255).astype(np.uint8))
