"""Finding the settings that a picture, or a text copied from one, holds."""

import html
import io
import json
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin

from sdcli.errors import FileError
from sdcli.pictures import parameters
from sdcli.pictures.infotext import STEPS_LINE
from sdcli.pictures.reading import name_of, opened, wider_limits
from sdcli.pictures.record import Record
from sdcli.settings.declare import InputPicture
from sdcli.settings.upscale import MAX_UPSCALED_SIDE

UNICODE, OURS = b"UNICODE\0", b"sdcli\0"  # the first bytes of EXIF's UserComment and MakerNote
_MAX_TEXT = 1 << 20
# What copying adds: a chat's code fences, a terminal's colours, and Windows' byte-order marks and Ctrl-Z.
_COPYING_MARKS = re.compile(r"^```\w*\r?$|\x1b\[[0-9;]*m|[\ufeff\x1a\0]", re.MULTILINE)
_OTHER_FORMATS = {  # a pattern for each, searched for in "KEY TEXT" of each of a picture's texts
    "SwarmUI's settings": "sui_image_params",
    "InvokeAI's settings": "^(invokeai_|sd-metadata|Dream)",
    "NovelAI's settings": "^Software.*NovelAI",
    "a ComfyUI graph": '^workflow|"class_type"',
    "settings in JSON, as Fooocus writes them": r'^parameters\s*\{\s*"',
}


class Metadata(NamedTuple):
    parameters: str = ""  # webui's text
    ours: str = ""  # the JSON record
    other_format: str = ""  # a name for settings that sdcli does not read
    postprocessing: str = ""  # how a PNG was enlarged after it was drawn
    size: tuple[int, int] = (0, 0)  # of the picture that holds all this

    def record(self) -> tuple[Record, list[str]] | None:
        """How the picture was made, and its settings that sdcli cannot honour."""
        if self.ours:
            return Record.from_json(self.ours)
        return None if _is_json(self.parameters) else parameters.read(self.parameters)


def read_metadata(source: InputPicture) -> Metadata:
    with opened(source, side=MAX_UPSCALED_SIDE) as image:
        return _from_texts(texts_of(image), name_of(source), image.size)


def metadata_from(data: bytes, label: str) -> Metadata:
    """From a picture's bytes, or from its `parameters` text alone."""
    with wider_limits, suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
        return _from_texts(texts_of(image), label, image.size)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise FileError(f"{label} is neither a picture nor text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    text = _COPYING_MARKS.sub("", text).replace("\xa0", " ")
    if len(STEPS_LINE.findall(text)) > 1:
        raise FileError(f"{label} holds the settings of several pictures. Keep those of one.")
    return _from_texts({"parameters": re.sub(r"(?i)^\s*+(positive )?prompt:", "", text)}, label)


def _from_texts(texts: Mapping[str, str], label: str, size: tuple[int, int] = (0, 0)) -> Metadata:
    text, ours = texts.get("parameters", ""), texts.get("sdcli", "")
    if max(len(text), len(ours)) > _MAX_TEXT:
        raise FileError(f"{label} holds over 1 MiB of settings, which is past the limit.")
    starts = [f"{name} {value[:10_000]}" for name, value in texts.items()]
    others = (name for name, sign in _OTHER_FORMATS.items() if any(re.search(sign, start) for start in starts))
    return Metadata(text, ours, next(others, ""), texts.get("postprocessing", ""), size)


def _is_json(text: str) -> bool:
    return (
        bool(re.match(r'\s*[{\[]\s*["{]', text)) and text.rstrip().endswith(("}", "]")) and not STEPS_LINE.search(text)
    )


def texts_of(image: Image.Image) -> dict[str, str]:
    """Its text metadata in any format, under the keys that a PNG would have, such as "parameters"."""
    chunks: Mapping[Any, object] = image.info if image.format in ("PNG", None) else {}  # a copy has no format
    if isinstance(image, PngImagePlugin.PngImageFile) and "sdcli" not in chunks:
        chunks = image.text  # decodes the pixels, since other tools may write after them
    texts = {str(name): text for name, text in chunks.items() if isinstance(text, str)}
    if "parameters" in texts:
        with suppress(UnicodeError):  # stable-diffusion.cpp puts UTF-8 in a chunk that is meant for Latin-1
            texts["parameters"] = texts["parameters"].encode("latin-1").decode()
        return texts
    with suppress(SyntaxError, struct.error):  # a damaged EXIF block
        tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
        comment, note = tags.get(ExifTags.Base.UserComment), tags.get(ExifTags.Base.MakerNote)
        if isinstance(note, bytes) and note.startswith(OURS):
            texts["sdcli"] = note.removeprefix(OURS).decode(errors="replace")
        if isinstance(comment, bytes | str) and (text := _user_comment(comment)):
            return texts | {"parameters": text}
    # stable-diffusion.cpp uses a JPEG's comment, and a WebP's XMP.
    if comment := image.info.get("comment"):
        texts["parameters"] = _as_text(comment).removeprefix("parameters\0").strip("\0")
    elif element := re.search("<sdcpp:parameters>([^<]*)<", _as_text(image.info.get("xmp", ""))):
        texts["parameters"] = html.unescape(element[1])
    return texts


def _as_text(value: bytes | str) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


def _user_comment(comment: bytes | str) -> str:
    """Tools disagree on the encoding of EXIF's "UNICODE". The right one yields the most "key: value" pairs."""
    if isinstance(comment, bytes):
        data = re.sub(rb"^(UNICODE\0|ASCII\0{3}|\0{8})", b"", comment)
        encodings = ["utf-16-be", "utf-16-le", "utf-8"] if comment.startswith(UNICODE) else ["utf-8"]
        comment = max((data.decode(each, "replace") for each in encodings), key=lambda text: text.count(": "))
    return comment.strip("\0\ufeff")
