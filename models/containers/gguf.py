"""The GGUF container, versions 2 and 3: metadata, a list of tensors, then their aligned bytes.

The `gguf` package takes 0.21 s to import and read SDXL's header, against 0.02 s here, and it believes whatever counts
a header claims.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from mmap import mmap
from typing import Any

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Stored
from sdcli.models.containers.contents import (
    CUT_OFF,
    MAX_HEADER_BYTES,
    MAX_RANK,
    Contents,
    FormatError,
    check_count,
    check_name,
    checked_sizes,
    tensor_at,
)
from sdcli.models.containers.file import WeightsFile

MAGIC = b"GGUF"
TYPE_IDS = {
    "F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q8_1": 9,
    "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "Q8_K": 15,
    "IQ2_XXS": 16, "IQ2_XS": 17, "IQ3_XXS": 18, "IQ1_S": 19, "IQ4_NL": 20, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23,
    "I8": 24, "I16": 25, "I32": 26, "I64": 27, "F64": 28, "IQ1_M": 29, "BF16": 30,
    "TQ1_0": 34, "TQ2_0": 35, "MXFP4": 39,
}  # fmt: skip

_TYPE_NAMES = {number: name for name, number in TYPE_IDS.items()}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_ALIGNMENT = 32
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI-GGUF stores tensors in rows of 256, so that any can be quantized


class _Header:
    def __init__(self, file: bytes | mmap) -> None:
        self.file, self.position = file, len(MAGIC)

    def skip(self, size: int) -> int:
        start, self.position = self.position, self.position + size
        if self.position > MAX_HEADER_BYTES:
            raise FormatError(f"is damaged: it claims a header past the limit of {MAX_HEADER_BYTES} bytes")
        if self.position > len(self.file):
            raise FormatError(CUT_OFF)
        return start

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self.file, self.skip(struct.calcsize("<" + layout)))

    def string(self) -> str:
        return self.file[self.skip(*self.numbers("Q")) : self.position].decode(errors="replace")

    def value(self) -> Any:
        """Of the arrays, only those short enough to be a shape are kept."""
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        item, length = self.numbers("IQ")
        if kind != _ARRAY or (item not in _NUMBERS and item != _STRING):
            raise FormatError("is damaged: its GGUF metadata cannot be read")
        if item == _STRING:
            end = self.position + 8 * length  # at the least; checked first, so that an absurd count fails at once
            self.position = self.skip(end - self.position)
            for _ in range(length):
                self.skip(*self.numbers("Q"))
        elif length <= MAX_RANK:
            return self.numbers(_NUMBERS[item] * length)
        else:
            self.skip(length * struct.calcsize(_NUMBERS[item]))
        return None

    def tensor(self) -> tuple[str, tuple[int, ...], str, int]:
        name, (rank,) = self.string(), self.numbers("I")
        check_name(name)
        shape = checked_sizes(name, self.numbers("Q" * rank)[::-1] if rank <= MAX_RANK else None)
        kind, offset = self.numbers("IQ")
        return name, shape, _TYPE_NAMES.get(kind, f"GGUF type {kind}"), offset


def read(file: WeightsFile) -> Contents:
    header = _Header(file.data)
    version, tensor_count, key_count = header.numbers("IQQ")
    if version not in (2, 3):
        raise FormatError(f"is GGUF of version {version}, and sdcli reads versions 2 and 3")
    check_count(max(tensor_count, key_count))
    values = {header.string(): header.value() for _ in range(key_count)}
    listed = [header.tensor() for _ in range(tensor_count)]
    alignment = values.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise FormatError("is damaged: its GGUF alignment is not a positive number")
    start = header.position + -header.position % alignment

    tensors = {}
    for name, stored_shape, format, offset in listed:
        shape = checked_sizes(name, values.get(_TRUE_SHAPE + name, stored_shape))
        if prod(shape) != prod(stored_shape):
            raise FormatError(f"is damaged: the tensor {name} has two shapes of different sizes")
        tensors[name] = tensor_at(file, start + offset, name, shape, format)
    if sum(tensor.nbytes for tensor in tensors.values() if tensor.format in BLOCKS) > len(file.data):
        raise FormatError("is damaged: its tensors overlap")  # which could make a small file a model of any size
    offsets = {name: start + offset for name, *_, offset in listed}
    metadata = {key: value for key, value in values.items() if isinstance(value, str)}
    return Contents(file, "GGUF", tensors, offsets, metadata)


def write(tensors: Sequence[Stored], metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """The file in pieces, reading one tensor at a time."""

    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text.encode())) + text.encode()

    header = bytearray(MAGIC + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += string(key) + struct.pack("<I", _STRING) + string(value)
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        header += string(tensor.name) + struct.pack(f"<I{rank}Q", rank, *reversed(tensor.shape))
        header += struct.pack("<IQ", TYPE_IDS[tensor.format], offset)
        offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    yield bytes(header) + bytes(-len(header) % _ALIGNMENT)
    for tensor in tensors:
        yield tensor.read().data
        yield bytes(-tensor.nbytes % _ALIGNMENT)
