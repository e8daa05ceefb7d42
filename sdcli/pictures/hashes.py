"""The short hashes by which webui and Civitai know a file. They are worked out on a thread, once for each file."""

import hashlib
import os
import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from sdcli.errors import FileError
from sdcli.files import atomic_write, failing_as
from sdcli.kernels.cache import cache_folder


class Stamp(NamedTuple):
    """Changes when the file does."""

    path: str
    size: int
    modified_ns: int


def stamp(path: Path) -> Stamp:
    with failing_as("read", path):
        status = path.stat()
    return Stamp(os.path.realpath(path), status.st_size, status.st_mtime_ns)


def short_hash(path: Path, *, lora: bool = False) -> Future[str]:
    return _started(stamp(path), lora)


@lru_cache(256)
def _started(file: Stamp, lora: bool) -> Future[str]:
    future: Future[str] = Future()

    def work() -> None:
        try:
            future.set_result(_remembered(file, lora)[: 12 if lora else 10])
        except Exception as error:  # noqa: BLE001 - raised again in whoever asks for the result
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # a failed run does not wait for it
    return future


def _remembered(file: Stamp, lora: bool) -> str:
    note = cache_folder() / "hashes" / hashlib.sha256(ascii((*file, lora)).encode()).hexdigest()
    with suppress(OSError):
        if re.fullmatch(b"[0-9a-f]{64}", known := note.read_bytes()):
            return known.decode()
    with failing_as("read", file.path):
        digest = _sha256(Path(file.path), lora)
    with suppress(FileError), atomic_write(note, overwrite=True) as out:
        out.write(digest.encode())
    return digest


def _sha256(path: Path, lora: bool) -> str:
    with path.open("rb") as file:
        if lora and (start := file.read(9))[8:] == b"{":
            from sdcli.models.containers.reader import open_file

            # Trainers edit a LoRA's header, so its hash is the one stated there, or that of the tensors alone.
            if re.fullmatch("[0-9a-f]{64}", stated := open_file(path).metadata.get("sshs_model_hash", "")):
                return stated
            file.seek(8 + int.from_bytes(start[:8], "little"))
        else:
            file.seek(0)
        digest, block = hashlib.sha256(), memoryview(bytearray(1 << 23))  # large, to ask seldom for the interpreter
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()
