"""Kernel arguments. Their layouts are read from the CUDA source, so the two cannot drift apart."""

import ctypes
import re
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from sdcli.kernels.cuda.plan.launch import Address, Launch, TensorMap

SOURCE_FOLDER = Path(__file__).parents[1] / "src"
SCALARS = {"int": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64, "u64": ctypes.c_uint64,
           "float": ctypes.c_float, "double": ctypes.c_double}  # fmt: skip

Resolve = Callable[[Address], int]
EncodeMap = Callable[[TensorMap, int], bytes]


@cache
def sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cu*"))}


@cache
def _definitions() -> dict[str, str]:
    text = re.sub(r"//.*", "", b"\n".join(sources().values()).decode())
    return dict(re.findall(r"^struct (?:alignas\(\d+\) )?(\w+) \{([^{}]*)\}", text, re.MULTILINE))


@cache
def layout(name: str) -> Any:
    if name.endswith("*"):
        return ctypes.c_uint64
    if name in SCALARS:
        return SCALARS[name]
    fields = {}
    for type_name, members in re.findall(r"(?:const )?(\w+\*?) ([^;]+);", _definitions()[name]):
        for member, count in re.findall(r"(\w+)(?:\[(\d+)\])?", members):
            fields[member] = layout(type_name) * int(count) if count else layout(type_name)
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "types": fields})


def divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return (2**32 * (2**shift - value)) // value + 1, shift, value


def encode(launch: Launch, resolve: Resolve, encode_map: EncodeMap) -> bytes:
    kind = layout(launch.kernel.argument)
    filled = _struct(kind, launch.fields, resolve, encode_map)
    return bytes(filled) + bytes(-ctypes.sizeof(kind) % 64)  # a struct with tensor maps is padded to their alignment


def _struct(kind: Any, fields: dict[str, Any], resolve: Resolve, encode_map: EncodeMap) -> Any:
    filled, types, divisor_kind = kind(), kind.types, layout("Divisor")
    for name, value in fields.items():
        if isinstance(value, int):  # most are, so they take no further call
            setattr(filled, name, _divisor_struct(value) if types[name] is divisor_kind else value)
        elif value is not None:
            setattr(filled, name, _member(types[name], value, resolve, encode_map))
    return filled


def _member(kind: Any, value: Any, resolve: Resolve, encode_map: EncodeMap) -> Any:
    if type(value) is Address:
        return resolve(value)
    if type(value) is list:
        return tuple([_member(kind._type_, item, resolve, encode_map) for item in value])
    if type(value) is TensorMap:
        return kind.from_buffer_copy(encode_map(value, resolve(value.data)))
    if isinstance(value, tuple):  # only its first member may be an address
        return (resolve(value[0]), *value[1:]) if value and type(value[0]) is Address else tuple(value)
    if isinstance(value, dict):
        return _struct(kind, value, resolve, encode_map)
    return _divisor_struct(value) if kind is layout("Divisor") else value


@lru_cache(4096)
def _divisor_struct(value: int) -> Any:
    return layout("Divisor")(*divisor(value))
