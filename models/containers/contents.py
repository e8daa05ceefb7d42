"""The result of reading any container, and the checks that the readers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Stored
from sdcli.models.containers.file import WeightsFile

MAX_HEADER_BYTES = 32 << 20  # SDXL's takes 0.4 MiB; trainers add a few more in tag counts and thumbnails
MAX_ENTRIES = 50_000  # of tensors, and of metadata; SDXL has 2641 tensors, and a LoRA for it up to 10,000
MAX_NAME = 300
MAX_RANK = 8

# Checkpoints hold integer tensors too, such as step counters and position ids.
INTEGER_BYTES = {"I64": 8, "U64": 8, "I32": 4, "U32": 4, "I16": 2, "U16": 2, "I8": 1, "U8": 1, "BOOL": 1}


@dataclass(frozen=True, eq=False)
class Contents:
    file: WeightsFile
    container: str
    tensors: Mapping[str, Stored]  # by the file's own names
    offsets: Mapping[str, int]  # where each starts in the file
    metadata: Mapping[str, str]


class FormatError(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


CUT_OFF = "is cut off: download it again"
UNFINISHED = "Its download never finished: resume it, or download it again"


def block_of(format: str) -> tuple[int, int] | None:
    """Elements and bytes in a block, or None for a type that we do not know."""
    return (1, INTEGER_BYTES[format]) if format in INTEGER_BYTES else BLOCKS.get(format)


def check_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise FormatError(f"is damaged: it claims {count} entries, and the limit is {MAX_ENTRIES}")


def check_name(name: str) -> None:
    if len(name) > MAX_NAME or name.encode(errors="replace").decode() != name:
        raise FormatError(f"is damaged: the tensor name {name[:40]!a} is not text of up to {MAX_NAME} characters")


def checked_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    """A shape, or a list of strides or offsets, as a header gives it."""
    match sizes:
        case [*listed] if len(listed) <= MAX_RANK and all(type(size) is int and 0 <= size < 2**48 for size in listed):
            return tuple(listed)
    raise FormatError(f"is damaged: the tensor {name} has impossible sizes")


def tensor_at(file: WeightsFile, start: int, name: str, shape: tuple[int, ...], format: str) -> Stored:
    """A contiguous tensor. One of an unknown type is listed, and refused only if a network needs it."""
    elements, size = block_of(format) or (1, 0)
    blocks, remainder = divmod(prod(shape), elements)
    if remainder:
        raise FormatError(f"is damaged: the tensor {name} does not fill whole {format} blocks")
    if blocks and start + blocks * size > len(file.data):
        raise FormatError(f"ends before its tensor {name}, so it {CUT_OFF}")
    return Stored(name, shape, format, lambda: file.view(start, blocks * size))
