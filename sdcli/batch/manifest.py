"""A batch's output folder, and the list of finished pictures in it.

A picture is entered just before it gets its name, and is finished when it has both. So wherever a run is cut off,
the next one finds each picture either done or still to do.
"""

import hashlib
import json
import os
import secrets
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sdcli.batch.tasks import Task
from sdcli.errors import FileError
from sdcli.files import NameTaken, atomic_write, check_writable, failing_as, remove_drafts
from sdcli.kernels.cache import cache_folder

VERSION = 1
NAME = "manifest.jsonl"
_WRITER = "sdcli-batch"


class Manifest:
    def __init__(self, folder: Path, *, overwrite: bool = False) -> None:
        self._folder, self._path, self._overwrite = folder, folder / NAME, overwrite
        check_writable(self._path, overwrite=True)
        entries, self._is_tidy = self._read(), False
        self.salt: str = entries[0]["salt"] if entries else secrets.token_hex(8)
        by_file = {entry["file"]: entry for entry in entries}  # the last one counts, if a file was replaced
        self._finished = {entry["job"]: entry for file, entry in by_file.items() if os.path.isfile(folder / file)}

    def _read(self) -> list[dict[str, Any]]:
        with failing_as("read", self._path):
            *lines, cut_off = (self._path.read_bytes() if self._path.exists() else b"").split(b"\n")
        try:
            entries = [json.loads(line) for line in lines if line.strip()]
            if any(entry["version"] > VERSION for entry in entries):
                raise FileError(f"{self._path} was written by a later sdcli. Upgrade, or choose another folder.")
            is_ours = b'{"version"'.startswith(cut_off[:10])
            if is_ours and all(isinstance(entry[key], str) for entry in entries for key in ("salt", "job", "file")):
                return entries
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise FileError(f"{self._path} is not a manifest that sdcli wrote. Move it, or choose another folder.")

    def missing(self, tasks: Sequence[Task]) -> list[Task]:
        """The tasks still to do. Raises if one's file clashes with another's or an input, or leaves the folder."""
        self._check_names(tasks)
        return [task for task in tasks if task.key not in self._finished]

    def _check_names(self, tasks: Sequence[Task]) -> None:
        owners: dict[str, Task] = {}
        folders: dict[str, Task] = {}
        root = self._folder.resolve()
        inputs = {path for task in tasks for path in task.request.named("picture")}
        read = {_spelling(path.resolve()) for path in inputs}
        for task in tasks:
            path = (root / self._finished.get(task.key, {"file": task.file})["file"]).resolve()
            if not path.is_relative_to(root):
                raise FileError(f"Line {task.line}: {task.file} follows a link out of the output folder.")
            if _spelling(path) in read:  # a rerun would take the result for a new input, and repaint it again
                raise FileError(f"Line {task.line}: {task.file} is also a job's input. Choose another name.")
            owner = owners.setdefault(_spelling(path), task)
            if owner is not task:
                raise FileError(f"Lines {owner.line} and {task.line} both write {task.file}. Rename one.")
            folders |= dict.fromkeys(map(_spelling, takewhile(root.__ne__, path.parents)), task)
        for name, task in folders.items():
            if name in owners or name == _spelling(root / NAME):
                raise FileError(f"Line {task.line}: {task.file} needs a folder where the batch writes a file.")

    def renumber(self, tasks: Sequence[Task]) -> None:
        """Finished jobs may have moved to other lines."""
        for task in tasks:
            if task.key in self._finished:
                self._finished[task.key]["line"] = task.line

    def check(self, task: Task) -> None:
        check_writable(self._folder / task.file, overwrite=self._overwrite)

    def tidy(self, tasks: Sequence[Task]) -> None:
        """Removes what a killed run left: drafts, and entries that have no picture."""
        with failing_as("tidy", self._folder):
            for folder in {self._folder, *((self._folder / task.file).parent for task in tasks)}:
                remove_drafts(folder, _WRITER)
        if self._finished:  # or else the old entries stay until there is a new one, since they hold the salt
            self._rewrite(map(_line, self._finished.values()))

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        with atomic_write(self._path, overwrite=True, writer=_WRITER) as file:
            file.writelines(lines)
        self._is_tidy = True

    def store(self, task: Task, data: bytes, seconds: float) -> Path:
        path, request = self._folder / task.file, task.request
        entry = {"version": VERSION, "line": task.line, "prompt": request.prompt, "file": task.file}
        entry |= {"seed": request.seed, "seconds": round(seconds, 4), "job": task.key, "salt": self.salt}
        with atomic_write(path, writer=_WRITER) as file:
            file.write(data)
            file.flush()
            if self._overwrite:
                path.unlink(missing_ok=True)  # or the entry below would vouch for the old picture
            elif os.path.lexists(path):
                raise NameTaken(path)
            self._append(_line(entry))
        return path

    def _append(self, line: bytes) -> None:
        if not self._is_tidy:
            self._rewrite([*map(_line, self._finished.values()), line])
            return
        length = self._path.stat().st_size
        try:
            with self._path.open("ab") as manifest:
                manifest.write(line)
                manifest.flush()
                os.fsync(manifest.fileno())
        except OSError:
            os.truncate(self._path, length)  # or the next entry would join a line that a full disk cut off
            raise


def _spelling(path: Path) -> str:
    """Some disks take these for one name."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


@contextmanager
def sole_batch_in(folder: Path) -> Iterator[None]:
    """The lock lies in the cache, so that the folder holds results alone."""
    lock = FileLock(cache_folder() / "locks" / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest())
    with failing_as("write to the cache folder (SDCLI_CACHE)", cache_folder()):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FileError(f"Another batch is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
