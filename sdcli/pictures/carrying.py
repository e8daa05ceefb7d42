"""Carrying a picture's metadata over to an enlarged copy of it, in any of the formats that we write."""

import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from PIL import ExifTags

from sdcli.pictures import formats
from sdcli.pictures.metadata import texts_of
from sdcli.pictures.reading import opened
from sdcli.settings.declare import InputPicture

_EXIF, _XMP = b"Exif\0\0", "XML:com.adobe.xmp"
_XMP_ORIENTATION = re.compile(rb'(tiff:Orientation(?:="|>))[2-8]')


@dataclass(frozen=True)
class Carried:
    """For pixels that have been turned upright."""

    texts: Mapping[str, str] = field(default_factory=dict)  # under the names that a PNG gives them
    exif: bytes = b""
    xmp: bytes = b""
    dpi: tuple[float, float] | None = None

    @classmethod
    def read(cls, source: InputPicture) -> Self:
        with opened(source) as image:
            texts, info = texts_of(image) | {_XMP: "", "Raw profile type exif": ""}, image.info
        xmp = _XMP_ORIENTATION.sub(rb"\g<1>1", info["xmp"]) if isinstance(info.get("xmp"), bytes) else b""
        exif = _upright(info["exif"]) if isinstance(info.get("exif"), bytes) else b""
        return cls({name: text for name, text in texts.items() if text}, exif, xmp, info.get("dpi"))

    def options(self, extension: str, note: str) -> dict[str, Any]:
        """For Pillow. A PNG also gets the note, where webui says how it enlarged a picture."""
        options: dict[str, Any] = {"exif": self.exif, "xmp": self.xmp} | ({"dpi": self.dpi} if self.dpi else {})
        if extension.lower() == ".png":
            texts = {**self.texts, "postprocessing": note} | ({_XMP: self.xmp} if self.xmp else {})
            return options | {"pnginfo": formats.png_texts(texts)}
        parameters, ours = self.texts.get("parameters", ""), self.texts.get("sdcli", "")
        is_there = any(parameters.encode(each) in self.exif for each in ("utf-16-be", "utf-16-le", "utf-8"))
        return options if is_there else options | {"exif": formats.exif_texts(parameters, ours)}


def _upright(exif: bytes) -> bytes:
    """Without its orientation and thumbnail. Parsing and rewriting all tags would break makers' notes."""
    data = bytearray(exif.removeprefix(_EXIF))
    order = "<" if data.startswith(b"II") else ">"
    with suppress(struct.error):  # viewers pass over a damaged block too
        (start,) = struct.unpack_from(f"{order}I", data, 4)
        end = start + 2 + 12 * struct.unpack_from(f"{order}H", data, start)[0]
        for entry in range(start + 2, end, 12):
            if struct.unpack_from(f"{order}H", data, entry) == (ExifTags.Base.Orientation,):
                struct.pack_into(f"{order}HIHH", data, entry + 2, 3, 1, 1, 0)  # one SHORT, which is 1
        struct.pack_into(f"{order}I", data, end, 0)
    return _EXIF + data
