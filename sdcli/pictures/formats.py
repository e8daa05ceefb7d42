"""Writing PNG, JPEG and WebP, with metadata where webui and Civitai look for it."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from sdcli.errors import RequestError
from sdcli.pictures import parameters
from sdcli.pictures.metadata import OURS, UNICODE, read_metadata
from sdcli.pictures.reading import flattened
from sdcli.pictures.record import Record
from sdcli.request import Request

_JPEG = {"format": "JPEG", "quality": 95, "subsampling": 0}
_ENCODERS: Mapping[str, Mapping[str, Any]] = {
    ".png": {"format": "PNG"},
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": {"format": "WEBP", "quality": 95},
}
_JPEG_ROOM = 56_000  # bytes for prompts in its 64 KiB of EXIF
_JPEG_BLOCK, _WEBP_SIDE = 65_504, 16_383


def check_format(extension: str, request: Request, metadata: bool) -> None:
    """Raises the errors of `encode`, so that they can come before sampling."""
    prompts = "".join(request.prompts) + request.negative_prompt
    size = len(prompts.encode("utf-16")) + len(json.dumps(prompts, ensure_ascii=False).encode())
    if _encoder(extension) is _JPEG and metadata and size > _JPEG_ROOM:
        raise RequestError("The prompts are too long for a JPEG's metadata. Use PNG or WebP, or --no-metadata.")


def limits_size(extension: str) -> bool:
    return extension.lower() == ".webp"


def check_size(extension: str, size: tuple[int, int]) -> None:
    if limits_size(extension) and max(size) > _WEBP_SIDE:
        raise RequestError(f"A WebP holds up to {_WEBP_SIDE} pixels a side, not {max(size)}. Use PNG or JPEG.")


def _encoder(extension: str) -> Mapping[str, Any]:
    if extension.lower() not in _ENCODERS:
        raise RequestError(f"Cannot write {extension} files. Use .png, .jpg or .webp, or end a folder's name with /.")
    return _ENCODERS[extension.lower()]


def encode(image: Image.Image, extension: str, record: Record | None) -> bytes:
    if record is None:
        return encode_with(image, extension, {})
    text, ours = parameters.write(record), record.to_json()
    if extension.lower() == ".png":
        return encode_with(image, extension, {"pnginfo": png_texts({"parameters": text, "sdcli": ours})})
    return encode_with(image, extension, {"exif": exif_texts(text, ours)})


def encode_with(image: Image.Image, extension: str, metadata: Mapping[str, Any]) -> bytes:
    """`metadata` is as Pillow takes it."""
    check_size(extension, image.size)
    options = {**_encoder(extension), "icc_profile": image.info.get("icc_profile"), **metadata}
    if options["format"] == "PNG":
        from sdcli.pictures import png  # with NumPy, which `--server` does without

        return png.encode(image, **options)
    is_jpeg = options["format"] == "JPEG"
    if is_jpeg and any(len(metadata.get(block, b"")) > _JPEG_BLOCK for block in ("exif", "xmp")):
        raise RequestError("The metadata is too long for a JPEG. Use PNG or WebP, or --no-metadata.")
    file = io.BytesIO()
    (flattened(image) if is_jpeg else image).save(file, **options)
    return file.getvalue()


def png_texts(texts: Mapping[str, str | bytes]) -> PngImagePlugin.PngInfo:
    chunks = PngImagePlugin.PngInfo()
    for name, text in texts.items():
        (chunks.add_itxt if isinstance(text, bytes) else chunks.add_text)(name, text)
    return chunks


def exif_texts(text: str, ours: str) -> bytes:
    """webui's `parameters`, and our record if there is one."""
    note = {ExifTags.Base.MakerNote.value: OURS + ours.encode()} if ours else {}
    return _exif({ExifTags.Base.UserComment: UNICODE + text.encode("utf-16-be"), **note})


def _exif(tags: Mapping[int, bytes]) -> bytes:
    """Image.Exif would store these with the type BYTE, and webui reads only UNDEFINED."""
    from PIL import TiffImagePlugin, TiffTags

    inner, outer = (TiffImagePlugin.ImageFileDirectory_v2(prefix=b"MM") for _ in range(2))
    for tag, value in tags.items():
        inner.tagtype[tag] = TiffTags.UNDEFINED
        inner[tag] = value
    header, inner_at = b"MM\0*\0\0\0\x08", 26  # after the header and a directory of one entry
    outer[ExifTags.IFD.Exif] = inner_at
    return b"Exif\0\0" + header + outer.tobytes(len(header)) + inner.tobytes(inner_at)


def read_record(path: Path) -> tuple[Record, list[str]] | None:
    return read_metadata(path).record()
