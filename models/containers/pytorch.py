"""What `torch.save` writes (.ckpt, .pt, .pth, .bin): a pickle that describes views, and the storages that they view.

Since PyTorch 1.6 these are members of an uncompressed zip. Before, they lie one after the other.
"""

import struct
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping
from io import BytesIO
from math import prod
from mmap import mmap
from typing import IO, Any, cast

import numpy as np

from sdcli.kernels.weights import Bytes, Stored
from sdcli.models.containers import pickles
from sdcli.models.containers.contents import (
    CUT_OFF,
    MAX_HEADER_BYTES,
    MAX_NAME,
    Contents,
    FormatError,
    block_of,
    check_count,
    check_name,
    checked_sizes,
)
from sdcli.models.containers.file import WeightsFile
from sdcli.models.containers.pickles import Global, Node, Reference

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_FORMATS = {
    "DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16",
    "LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8", "ByteStorage": "U8",
    "BoolStorage": "BOOL", "UntypedStorage": "U8", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
_VIEWS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_DICTIONARIES = {"dict", "collections.OrderedDict", "collections.defaultdict"}
_MAX_DEPTH = 8
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, NotImplementedError, OverflowError, struct.error)

Span = tuple[int, int]  # a storage's first byte in the file, and its length


def read(file: WeightsFile) -> Contents:
    try:
        root, spans = _read_zip(file.data) if file.data[:4] == ZIP_MAGIC else _read_legacy(file.data)
        state = root.items.get("state_dict", root) if isinstance(root, Node) else root
        leaves = dict(_find_tensors(state))
        check_count(len(leaves))
        tensors, offsets = {}, {}
        for name, node in leaves.items():
            tensors[name], offsets[name] = _tensor(file, spans, name, node)
    except zipfile.BadZipFile:
        raise FormatError(CUT_OFF) from None
    except _MALFORMED as error:
        raise FormatError(f"is damaged: its pickle cannot be read ({str(error)[:100]})") from None
    if not tensors and isinstance(state, Node) and state.constructor not in _DICTIONARIES:
        raise FormatError(f"keeps its weights inside {state.constructor}, and sdcli runs no code from a file")
    return Contents(file, "PyTorch pickle", tensors, offsets, {})


def _read_zip(file: bytes | mmap) -> tuple[Any, dict[str, Span]]:
    spans = {}
    for member in zipfile.ZipFile(BytesIO(file) if isinstance(file, bytes) else cast(IO[bytes], file)).infolist():
        if member.compress_type == zipfile.ZIP_STORED:
            name_size, extra_size = struct.unpack_from("<HH", file, member.header_offset + 26)
            start = member.header_offset + 30 + name_size + extra_size
            spans[member.filename.partition("/")[2].removeprefix("data/")] = start, member.file_size
        elif member.filename.endswith("/data.pkl"):
            raise FormatError("is a checkpoint that another program has compressed: zip its contents with `zip -0`")
    if "data.pkl" not in spans:
        raise FormatError("is a zip archive, not a checkpoint: unpack it first")
    start, size = spans["data.pkl"]
    if size > MAX_HEADER_BYTES:
        raise FormatError(f"is damaged: it claims a pickle of {size} bytes, and the limit is {MAX_HEADER_BYTES}")
    return pickles.load(BytesIO(file[start : start + size])), spans


def _read_legacy(file: bytes | mmap) -> tuple[Any, dict[str, Span]]:
    stream = BytesIO(file[:MAX_HEADER_BYTES])
    references: list[Reference] = []
    _magic, _version, _system, root, keys = (pickles.load(stream, references) for _ in range(5))
    formats = dict(map(_storage, references))
    spans, position = {}, stream.tell()
    for key in keys:
        size = int.from_bytes(file[position : position + 8], "little") * _item_size(formats[key])
        spans[key] = position + 8, size
        position += 8 + size
    return root, spans


def _find_tensors(root: Any) -> Iterator[tuple[str, Node]]:
    """The tensors under nested dictionaries, by dotted name. Other objects are a trainer's, and are passed over."""
    pending, seen = deque([("", root, 0)]), set()
    while pending:
        name, node, depth = pending.popleft()
        if not isinstance(node, Node) or depth > _MAX_DEPTH or len(name) > MAX_NAME:
            continue
        if node.constructor in _VIEWS:
            yield name, node
        elif node.constructor in _PARAMETERS:
            pending.append((name, node.arguments[0], depth + 1))
        elif node.constructor.endswith(".ParameterDict"):  # old textual inversion files
            pending.append((name, node.state.items["_parameters"], depth + 1))
        elif node.constructor in _DICTIONARIES and node not in seen:
            seen.add(node)
            prefix = f"{name}." if name else ""
            pending += [(prefix + key[: MAX_NAME + 1], item, depth + 1) for key, item in node.items.items()]
        elif node.constructor not in _DICTIONARIES and name.endswith((".weight", ".bias")):
            raise FormatError(f"needs {node.constructor} to make its tensor {name}, and sdcli runs no code from a file")


def _tensor(file: WeightsFile, spans: Mapping[str, Span], name: str, node: Node) -> tuple[Stored, int]:
    """The tensor, and where it starts in the file."""
    check_name(name)
    reference, offset, shape, strides = node.arguments[:4]
    (offset,), shape, strides = (checked_sizes(name, sizes) for sizes in ([offset], shape, strides))
    key, storage_format = _storage(reference)
    format = _format_of(node.arguments[6]) if node.constructor.endswith("_v3") else storage_format
    item = _item_size(format)
    start, size = spans[key]
    if not 0 <= start <= len(file.data) - size:
        raise FormatError(f"ends before its tensor {name}, so it {CUT_OFF}")
    reach = offset + 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if prod(shape) and max(reach, prod(shape)) * item > size:
        raise FormatError(f"is damaged: the tensor {name} lies outside its storage")

    def read() -> Bytes:
        if not prod(shape):
            return np.empty(0, np.uint8)
        view = np.ndarray(
            shape, f"V{item}", file.view(start, size), offset * item, [stride * item for stride in strides]
        )
        return np.ascontiguousarray(view).reshape(-1).view(np.uint8)

    return Stored(name, shape, format, read), start + offset * item


def _storage(reference: Reference) -> tuple[str, str]:
    """Its key and its format."""
    _, kind, key, *_ = reference.id
    if not isinstance(key, str):
        raise TypeError("a storage has no name")
    return key, _format_of(kind)


def _format_of(kind: Global) -> str:
    name = kind.name.rpartition(".")[2]
    return _FORMATS.get(name, name)


def _item_size(format: str) -> int:
    return (block_of(format) or (1, 1))[1]
