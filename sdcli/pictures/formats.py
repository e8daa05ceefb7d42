"""Writing PNG, JPEG and WebP, with metadata where webui and Civitai look for it."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, TiffTags

from sdcli.errors import RequestError
from sdcli.pictures import parameters
from sdcli.pictures.metadata import OURS, UNICODE, read_metadata
from sdcli.pictures.reading import flattened
from sdcli.pictures.record import Record
from sdcli.request import Request

_JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
_ENCODERS: Mapping[str, Mapping[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 1},  # higher levels take longer than a GPU takes to draw the picture
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": {"format": "WEBP", "quality": 95},
}
_JPEG_ROOM = 56_000  # bytes for prompts in its 64 KiB of EXIF


def check_format(extension: str, request: Request, metadata: bool) -> None:
    """Raises the errors of `encode`, so that they can come before sampling."""
    if extension.lower() not in _ENCODERS:
        raise RequestError(f"Cannot write {extension} files. Use .png, .jpg or .webp, or end a folder's name with /.")
    prompts = request.prompt + request.negative_prompt
    size = len(prompts.encode("utf-16")) + len(json.dumps(prompts, ensure_ascii=False).encode())
    if metadata and _ENCODERS[extension.lower()] is _JPEG and size > _JPEG_ROOM:
        raise RequestError("The prompts are too long for a JPEG's metadata. Use PNG or WebP, or --no-metadata.")


def encode(image: Image.Image, extension: str, record: Record | None) -> bytes:
    options = {**_ENCODERS[extension.lower()], "icc_profile": image.info.get("icc_profile")}
    if record is not None and options["format"] == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("parameters", parameters.write(record))
        options["pnginfo"].add_text("sdcli", record.to_json())
    elif record is not None:
        comment, note = UNICODE + parameters.write(record).encode("utf-16-be"), OURS + record.to_json().encode()
        options["exif"] = _exif({ExifTags.Base.UserComment: comment, ExifTags.Base.MakerNote: note})
    file = io.BytesIO()
    (flattened(image) if options["format"] == "JPEG" else image).save(file, **options)
    return file.getvalue()


def _exif(tags: Mapping[int, bytes]) -> bytes:
    """Image.Exif would store these with the type BYTE, and webui reads only UNDEFINED."""
    inner, outer = (TiffImagePlugin.ImageFileDirectory_v2(prefix=b"MM") for _ in range(2))
    for tag, value in tags.items():
        inner.tagtype[tag] = TiffTags.UNDEFINED
        inner[tag] = value
    header, inner_at = b"MM\0*\0\0\0\x08", 26  # after the header and a directory of one entry
    outer[ExifTags.IFD.Exif] = inner_at
    return b"Exif\0\0" + header + outer.tobytes(len(header)) + inner.tobytes(inner_at)


def read_texts(path: Path) -> tuple[str, str]:
    """A picture's `parameters` text and its JSON record. Either may be empty."""
    return read_metadata(path)[:2]


def read_record(path: Path) -> tuple[Record, list[str]] | None:
    return read_metadata(path).record()
