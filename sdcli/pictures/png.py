"""Writing PNG quickly. Pillow tries every filter on every row, and its zlib is slow even at level 1."""

import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image

_SIGNATURE_BYTES, _PAETH = 8, 4
_BAND_BYTES = 1 << 20  # filtered at a time: few enough for the cache, and enough that threads seldom swap the GIL


def encode(image: Image.Image, **options: Any) -> bytes:
    """For 8 bits a channel. Pillow still writes all chunks but the pixels, from the options of `Image.save`."""
    assert image.mode in ("L", "LA", "RGB", "RGBA")
    template, file = io.BytesIO(), io.BytesIO()
    image.crop((0, 0, 1, 1)).save(template, **options | {"format": "PNG"})
    template.seek(0)
    file.write(template.read(_SIGNATURE_BYTES))
    while head := template.read(8):
        length, kind = struct.unpack(">I4s", head)
        parts = [template.read(length + 4)[:length]]
        if kind == b"IHDR":
            parts = [struct.pack(">II", *image.size) + parts[0][8:]]
        for data in filter(None, _deflated(image)) if kind == b"IDAT" else parts:
            file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", isal_zlib.crc32(kind + data)))
    return file.getvalue()


def _deflated(image: Image.Image) -> Iterator[bytes]:
    channels, deflater = len(image.mode), isal_zlib.compressobj(2)
    rows = max(1, _BAND_BYTES // (image.width * channels))
    for top in range(0, image.height, rows):
        band = image.crop((-1, top - 1, image.width, min(top + rows, image.height)))  # zeros lie outside, as in PNG
        yield deflater.compress(_filtered(np.asarray(band).reshape(band.height, -1), channels).data)
    yield deflater.flush()


def _filtered(band: NDArray[np.uint8], channels: int) -> NDArray[np.uint8]:
    """Paeth's filter: each byte less the neighbour that is nearest to left + above - corner."""
    left, above, corner = band[1:, :-channels], band[:-1, channels:], band[:-1, :-channels]
    to_left, to_above, to_corner = distances = np.empty((3, *left.shape), np.int16)
    np.subtract(above, corner, to_left, dtype=np.int16)
    np.subtract(left, corner, to_above, dtype=np.int16)
    np.add(to_left, to_above, to_corner)
    np.abs(distances, distances)
    nearest = above + (corner - above) * (to_corner < to_above)  # several times faster than np.where
    nearest += (left - nearest) * (to_left <= np.minimum(to_above, to_corner, out=to_corner))
    rows = np.empty((len(left), 1 + left.shape[1]), np.uint8)
    rows[:, 0] = _PAETH
    np.subtract(band[1:, channels:], nearest, rows[:, 1:])
    return rows
