"""Kernel arguments. Their layouts are read from the CUDA source, so the two cannot drift apart."""

import ctypes
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from sdcli.kernels.cuda.plan.launch import Address, Block, Launch, TensorMap

SOURCE_FOLDER = Path(__file__).parents[1] / "src"
SCALARS = {"int": ctypes.c_int32, "u32": ctypes.c_uint32, "i64": ctypes.c_int64, "u64": ctypes.c_uint64,
           "float": ctypes.c_float, "double": ctypes.c_double}  # fmt: skip
POINTER, MAP_BYTES = struct.Struct("Q"), 128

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
    return Argument(launch).bound(resolve, encode_map)


class Argument:
    """A launch's struct with its addresses left open, so that it serves the launch's repeats too."""

    def __init__(self, launch: Launch) -> None:
        self._open: list[tuple[int, Address | TensorMap]] = []  # by their offsets
        filled = self._struct(layout(launch.kernel.argument), launch.fields, 0)
        self._bytes = bytes(filled) + bytes(-ctypes.sizeof(filled) % 64)  # to the alignment of tensor maps

    def bound(self, resolve: Resolve, encode_map: EncodeMap) -> bytes:
        data = bytearray(self._bytes)
        for at, value in self._open:
            if isinstance(value, TensorMap):
                data[at : at + MAP_BYTES] = encode_map(value, resolve(value.data))
            else:
                POINTER.pack_into(data, at, resolve(value))
        return bytes(data)

    def _struct(self, kind: Any, fields: dict[str, Any], at: int) -> Any:
        filled, types, divisor_kind = kind(), kind.types, layout("Divisor")
        for name, value in fields.items():
            if isinstance(value, int):  # most are, so they take no further call
                setattr(filled, name, _divisor_struct(value) if types[name] is divisor_kind else value)
            elif value is not None:
                setattr(filled, name, self._member(types[name], value, at + getattr(kind, name).offset))
        return filled

    def _member(self, kind: Any, value: Any, at: int) -> Any:
        if type(value) is Address or type(value) is TensorMap:
            self._open.append((at, value))
            return kind()
        if type(value) is list:
            size = ctypes.sizeof(kind._type_)
            return tuple([self._member(kind._type_, item, at + size * index) for index, item in enumerate(value)])
        if isinstance(value, tuple) and value and type(value[0]) is Address:  # no later member may be one
            self._open.append((at, value[0]))
            return 0, *value[1:]
        if isinstance(value, tuple):
            return tuple(value)
        if isinstance(value, dict):
            return self._struct(kind, value, at)
        return _divisor_struct(value) if kind is layout("Divisor") else value


def encode_all(
    launches: Iterable[Launch], addresses: Mapping[Block, int], encode_map: EncodeMap
) -> dict[Launch, bytes]:
    arguments, encoded = dict[int, Argument](), {}  # by the fields, which repeats share

    def resolve(address: Address) -> int:
        block, offset = launch.resolved(address)
        return addresses[block] + offset

    for launch in launches:
        if id(launch.fields) not in arguments:
            arguments[id(launch.fields)] = Argument(launch)
        encoded[launch] = arguments[id(launch.fields)].bound(resolve, encode_map)
    return encoded


@lru_cache(4096)
def _divisor_struct(value: int) -> Any:
    return layout("Divisor")(*divisor(value))
