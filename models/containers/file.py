"""A file of weights as it was when opened, whatever happens to its name afterwards."""

import ctypes
import hashlib
import mmap
import os
import re
import sys
import threading
import weakref
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sdcli.kernels.cache import cached
from sdcli.kernels.weights import Bytes
from sdcli.models.containers import sigbus
from sdcli.models.errors import ModelError

MAX_COPIED_BYTES = 8 << 20  # smaller files are read and closed, since Windows cannot replace one that is mapped
_HASH_BLOCK = 8 << 20  # large, so that the hashing thread seldom needs the GIL
_RELEASED_BLOCK = 64 << 20  # small, since no thread can map memory meanwhile
_STATED_HASH = re.compile(rb'"sshs_model_hash"\s*:\s*"([0-9a-f]{64})"')
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Stamp(NamedTuple):
    """Changes when the file does."""

    path: str
    size: int
    modified_ns: int


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    return Stamp(os.path.realpath(path), status.st_size, status.st_mtime_ns)


def _has_changed(stream: BinaryIO, opened: Stamp) -> bool:
    status = os.fstat(stream.fileno())
    return (status.st_size, status.st_mtime_ns) != (opened.size, opened.modified_ns)


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self.path, self._stream = path, path.open("rb")
        status = os.fstat(self._stream.fileno())
        self.stamp, self._inode = Stamp(os.path.realpath(path), status.st_size, status.st_mtime_ns), status.st_ino
        self._hashes: dict[bool, Future[str]] = {}
        self._seeking = threading.Lock()
        self.data: bytes | mmap.mmap
        if status.st_size <= MAX_COPIED_BYTES:
            self.data = self._stream.read()
            self._stream.close()
        else:
            self.data = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ)
            _maps.add(self.data)
            weakref.finalize(self.data, self._stream.close)  # views keep the map after this object has gone
            sigbus.guard(self.data, partial(_has_changed, self._stream, self.stamp))

    def check(self) -> None:
        """Raise if the mapped bytes are no longer those that were opened. Renaming or deleting does no harm."""
        if not self._stream.closed and _has_changed(self._stream, self.stamp):
            raise ModelError(f"{self.path} was overwritten or cut short while in use: load it again once it is whole")

    def view(self, start: int, size: int) -> Bytes:
        self.check()
        return np.frombuffer(self.data, np.uint8)[start : start + size]

    def short_hash(self, *, lora: bool = False) -> Future[str]:
        """The hash by which webui and Civitai know the file, computed once, on a thread."""

        def work() -> None:
            try:
                future.set_result(self._sha256(lora)[: 12 if lora else 10])
            except Exception as error:  # noqa: BLE001 - raised again in whoever asks for the result
                future.set_exception(error)

        future: Future[str] = Future()
        if self._hashes.setdefault(lora, future) is future:
            threading.Thread(target=work, daemon=True).start()  # a failed run does not wait for it
        return self._hashes[lora]

    def _sha256(self, lora: bool) -> str:
        start = 0
        if lora and self.data[8:9] == b"{":
            # Trainers edit a LoRA's safetensors header, so its hash is the one stated there, or the tensors' alone.
            start = 8 + int.from_bytes(self.data[:8], "little")
            if stated := _STATED_HASH.search(self.data[:start]):
                return stated[1].decode()
        if self._stream.closed:
            return hashlib.sha256(self.data[start:]).hexdigest()
        return cached("hashes", (*self.stamp, self._inode, start), lambda: self._digest_from(start)).hex()

    def _digest_from(self, start: int) -> bytes:
        """Reading through the map would count the whole file as this process's memory."""
        digest, block = hashlib.sha256(), memoryview(bytearray(_HASH_BLOCK))
        with self._seeking:
            self._stream.seek(start)
            while count := self._stream.readinto(block):
                digest.update(block[:count])
        self.check()
        return digest.digest()


def release_pages() -> None:
    """What was read so far stops counting as this process's memory. Views of it stay valid."""
    if sys.platform != "win32":
        for data in list(_maps):
            data.madvise(mmap.MADV_DONTNEED)


def start_releasing_pages() -> None:
    """The same on a thread. Left to the process's end, it would delay that by 15 ms or more for each gigabyte."""

    def work(maps: list[Bytes]) -> None:
        advise = ctypes.CDLL(None).madvise  # the map's own method keeps the GIL
        for data in maps:
            for start in range(0, data.size, _RELEASED_BLOCK):
                block = data[start : start + _RELEASED_BLOCK]
                advise(ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.size), mmap.MADV_DONTNEED)

    if sys.platform != "win32":
        threading.Thread(target=work, args=[[np.frombuffer(data, np.uint8) for data in _maps]], daemon=True).start()
