"""The safetensors container: a header's length, the header in JSON, then the tensors' bytes.

The library parses and checks the header. It would copy each tensor, and cannot give NumPy BF16 or FP8, so the tensors
are views of our own map.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod

from safetensors import SafetensorError, safe_open

from sdcli.kernels.weights import Stored
from sdcli.models.containers.contents import (
    CUT_OFF,
    MAX_HEADER_BYTES,
    Contents,
    FormatError,
    check_count,
    check_name,
    tensor_at,
)
from sdcli.models.containers.file import WeightsFile


def read(file: WeightsFile) -> Contents:
    tensors, offsets, start = {}, {}, 8 + int.from_bytes(file.data[:8], "little")
    try:
        with safe_open(file.path, "numpy") as header:
            check_count(len(names := header.offset_keys()))
            for name in names:  # the format allows no gaps, so each tensor starts where the last one ends
                check_name(name)
                entry = header.get_slice(name)
                tensors[name] = tensor = tensor_at(file, start, name, tuple(entry.get_shape()), entry.get_dtype())
                offsets[name], start = start, start + prod(tensor.shape) * _bits(tensor.format) // 8
            return Contents(file, "safetensors", tensors, offsets, header.metadata() or {})
    except SafetensorError as error:
        if start > len(file.data) or "not fully covered" in str(error):
            raise FormatError(f"is not as long as its header says, so it probably {CUT_OFF}") from None
        raise FormatError(f"is damaged: its safetensors header cannot be read ({str(error)[:160]!a})") from None


def peek_metadata(path: str, key: str) -> str | None:
    """One value, if the file is readable and has it. For searching thousands of files: parsing each is too slow."""
    try:
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(length) if length <= MAX_HEADER_BYTES else b""
        found = re.search(rb'"%s"\s*:\s*("(?:[^"\\]|\\.)*")' % key.encode(), header)
        return str(json.loads(found[1])) if found else None
    except (OSError, ValueError):
        return None


@cache
def _bits(dtype: str) -> int:
    """The name gives the width, as in BF16 and F8_E4M3, for all but BOOL."""
    return int("".join(filter(str.isdigit, dtype.partition("_")[0])) or 8)


def write(tensors: Sequence[Stored], metadata: Mapping[str, str]) -> Iterator[bytes | memoryview]:
    """The file in pieces, reading one tensor at a time."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.nbytes
        header[tensor.name] = {"dtype": tensor.format, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors:
        yield tensor.read().data
