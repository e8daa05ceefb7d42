"""The safetensors container: a header's length, the header in JSON, then the tensors' bytes.

The library of that name cannot give NumPy BF16 or FP8, and it copies each tensor, where we need views of the file.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from mmap import mmap

from sdcli.kernels.weights import Stored
from sdcli.models.containers.contents import (
    CUT_OFF,
    MAX_ENTRIES,
    MAX_HEADER_BYTES,
    Contents,
    Damage,
    block_of,
    check_count,
    check_name,
    check_total,
    checked_sizes,
    mapped,
)


def read(file: mmap) -> Contents:
    length = int.from_bytes(file[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise Damage(f"is damaged: it claims a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if 8 + length > len(file):
        raise Damage(CUT_OFF)
    text = file[8 : 8 + length]
    if text.count(b"[") + text.count(b"{") > 10 * MAX_ENTRIES:  # each would take 30 times its size in memory
        raise Damage(f"is damaged: its header is past the limit of {MAX_ENTRIES} entries")
    try:
        header = json.loads(text)
        check_count(len(header))
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        tensors = {}
        for name, entry in header.items():
            check_name(name)
            shape, format = checked_sizes(name, entry["shape"]), f"{entry['dtype']!a:.40}".strip("'")
            start, end = checked_sizes(name, entry["data_offsets"])
            if (block := block_of(format)) and (end - start) * block[0] != prod(shape) * block[1]:
                raise Damage(f"is damaged: the tensor {name} claims {end - start} bytes for the shape {list(shape)}")
            tensors[name] = mapped(file, 8 + length + start, name, shape, format)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damage("is damaged: its safetensors header cannot be read") from None
    check_total(file, tensors.values())
    return Contents("safetensors", tensors, metadata)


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
