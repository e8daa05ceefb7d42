"""Input pictures and masks, as cameras and editors save them."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from sdcli.errors import FileError
from sdcli.settings.declare import InputPicture
from sdcli.settings.sampling import MAX_SIDE

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")


def is_picture(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in _FORMATS


@contextmanager
def opened(source: InputPicture) -> Iterator[Image.Image]:
    """The picture with only its header read. A failure to read more of it inside the block is a FileError too."""
    path = source if isinstance(source, Path) else "that was passed"
    too_large = FileError(
        f"The picture {path} has more pixels than the limit of {MAX_SIDE}x{MAX_SIDE}. Scale it down first."
    )
    try:
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            image = source
            if isinstance(image, Path):  # given a path, Pillow maps a raw TIFF, and gets a rotated one's rows wrong
                image = stack.enter_context(Image.open(stack.enter_context(image.open("rb")), "r", _FORMATS))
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
    picture = Image.new("RGB", rgba.size, "white")
    picture.paste(rgba, mask=rgba)
    if profile:
        picture.info["icc_profile"] = profile
    return picture


def read_mask(source: InputPicture, size: tuple[int, int]) -> Image.Image:
    """255 where to repaint and 0 elsewhere. As in webui, a mask with transparent parts is read from its alpha."""
    with opened(source) as image:
        rgba = _upright_rgba(image)
    alpha = rgba.getchannel("A")
    levels = alpha if any(alpha.histogram()[:128]) else rgba.convert("L")
    return levels.resize(size, Image.Resampling.BILINEAR).point([0] * 128 + [255] * 128)


def _upright_rgba(image: Image.Image) -> Image.Image:
    image.load()
    image.getexif()  # which Pillow keeps. It would write the blocks below anew, and fail on any mistyped tag
    image.info = {key: value for key, value in image.info.items() if key not in ("exif", "Raw profile type exif")}
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255 instead of scaling them
        scale = 255 if image.mode == "F" else 255 / 65535
        image = image.convert("F").point(lambda level: level * scale + 0.5).convert("L")
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        image = ImageCms.ImageCmsTransform(
            inks, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), "CMYK", "RGB"
        ).apply(image)
    return image.convert("RGBA")
