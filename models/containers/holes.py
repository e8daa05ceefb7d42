"""Finding the zeros that a download leaves where it reserved room and never wrote.

Sound files hold zeros too: untrained LoRA layers, ranks padded by a merge, unused rows of an embedding table. But those
keep to the tensors' bounds, and a download stops anywhere.
"""

from mmap import mmap

from sdcli.kernels.formats import BLOCKS
from sdcli.models.containers.contents import UNFINISHED, Contents, FormatError

_SAMPLES = 127  # a prime, so as not to keep step with a download's equal segments
_ZEROS = bytes(4096)
_MIN_TAIL, _MIN_HOLE = 16 << 10, 256 << 10  # a few dead channels in a row are shorter
_SLACK = 1024  # zeros at a tensor's edge may be its own values, or padding


def refuse_holes(contents: Contents) -> None:
    """Looks at the file's end and at evenly spaced places, so a lone hole under 1% of the file may be missed."""
    data, end = contents.file.data, 0
    for sample in range(1, _SAMPLES + 1):
        place = (len(data) - len(_ZEROS)) * sample // _SAMPLES
        if place >= end and data[place : place + len(_ZEROS)] == _ZEROS:
            start, end = _zeros_around(data, place)
            if _is_hole(contents, start, end):
                raise FormatError(f"is damaged: it has {end - start:,} zero bytes from byte {start:,} on. {UNFINISHED}")


def _zeros_around(data: bytes | mmap, place: int) -> tuple[int, int]:
    start = end = place
    step = len(_ZEROS)
    while start >= step and data[start - step : start] == _ZEROS:
        start -= step
    while data[end : end + step] == _ZEROS:
        end += step
    before, after = data[max(start - step, 0) : start], data[end : end + step]
    return start - len(before) + len(before.rstrip(b"\0")), end + len(after) - len(after.lstrip(b"\0"))


def _is_hole(contents: Contents, start: int, end: int) -> bool:
    is_tail = end == len(contents.file.data)
    if end - start < (_MIN_TAIL if is_tail else _MIN_HOLE):
        return False
    for name, first in contents.offsets.items():
        if (tensor := contents.tensors[name]).format not in BLOCKS:
            continue
        last = first + tensor.nbytes
        if first < start < last - _SLACK:
            is_padding = abs(end - last) < _SLACK or (end < last and "token_embedding" in name)
            if is_tail or not is_padding:
                return True
        elif is_tail and first >= start and len(tensor.shape) == 1 and name.endswith(".weight"):
            return True  # a norm's gain is never zero
    return False
