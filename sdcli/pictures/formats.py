"""PNG, JPEG and WebP, with metadata where webui and Civitai look for it."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from sdcli.errors import FileError, RequestError
from sdcli.pictures import parameters
from sdcli.pictures.reading import opened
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
_UNICODE, _OURS = b"UNICODE\0", b"sdcli\0"
_MAX_TEXT = 1 << 20


def check_format(extension: str, request: Request, metadata: bool) -> None:
    """Fails now as `encode` would after sampling."""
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
        import piexif  # Pillow would give the comment a field type that webui cannot read

        comment, note = _UNICODE + parameters.write(record).encode("utf-16-be"), _OURS + record.to_json().encode()
        options["exif"] = piexif.dump({"Exif": {ExifTags.Base.UserComment: comment, ExifTags.Base.MakerNote: note}})
    file = io.BytesIO()
    image.save(file, **options)
    return file.getvalue()


def read_texts(path: Path) -> tuple[str, str]:
    """A picture's `parameters` text and its JSON record. Either may be empty."""
    with opened(path) as image:
        if isinstance(image, PngImagePlugin.PngImageFile):
            texts = image.text.get("parameters", ""), image.text.get("sdcli", "")
        else:
            tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
            comment, note = (tags.get(tag) for tag in (ExifTags.Base.UserComment, ExifTags.Base.MakerNote))
            texts = _after(_UNICODE, comment, "utf-16-be") or _after(b"ASCII\0\0\0", comment), _after(_OURS, note)
    if max(map(len, texts)) > _MAX_TEXT:
        raise FileError(f"{path} holds over 1 MiB of settings, which is past the limit.")
    return texts


def _after(prefix: bytes, value: object, encoding: str = "utf-8") -> str:
    if isinstance(value, bytes) and value.startswith(prefix):
        return value.removeprefix(prefix).decode(encoding, "replace")
    return ""


def read_record(path: Path) -> tuple[Record, list[str]] | None:
    """How a picture was made, and its settings that sdcli cannot honour."""
    text, ours = read_texts(path)
    return Record.from_json(ours) if ours else parameters.read(text)
