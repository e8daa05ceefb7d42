"""The file that lists a folder's finished pictures, and keeps their random seeds."""

import json
import os
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sdcli.batch.jobs import Job
from sdcli.batch.tasks import JobKeys, Task, digest
from sdcli.errors import FileError
from sdcli.files import atomic_write, failing_as, write_file
from sdcli.settings.sampling import RANDOM_SEEDS

Entry = dict[str, Any]

VERSION = 2  # version 1 derives a random seed from the whole job. A folder keeps the version that it began with
NAME = "manifest.jsonl"
WRITER = "sdcli-batch"  # in the names of a batch's hidden files
_REQUIRED = {"version": int, "salt": str, "job": str, "file": str}


class Manifest:
    def __init__(self, folder: Path, notify: Callable[[str], None]) -> None:
        self._path = folder / NAME
        self.entries = self._read(notify)
        self._version, self._salt = VERSION, secrets.token_hex(8)
        if self.entries:
            self._version, self._salt = self.entries[0]["version"], self.entries[0]["salt"]
        self._seeds = {entry["job"]: entry["seed"] for entry in self.entries if _is_seed(entry.get("seed"))}
        self._first_seeds = {
            str(entry.get("written")): entry["first_seed"]
            for entry in self.entries
            if _is_seed(entry.get("first_seed"))
        }
        self._matched: set[int] = set()
        # Entries as 0.1.0 wrote them tell no more of their job's own settings than its line and prompt.
        self._seeds_by_line: dict[str, dict[int, None]] = {}
        for entry in self.entries:
            if "bytes" not in entry and _is_seed(entry.get("seed")):
                self._seeds_by_line.setdefault(repr((entry.get("line"), entry.get("prompt"))), {})[entry["seed"]] = None

    def random_seed(self, job: Job, keys: JobKeys) -> int:
        """A job's first seed: the one that it had before, or else one that follows from the folder's salt."""
        for index in range(job.request.batch_count if self._seeds else 0):
            if (seed := self._seeds.get(keys.picture(index))) is not None:
                self._matched.add(seed - index)
                return int(seed) - index
        if keys.written in self._first_seeds:
            return int(self._first_seeds[keys.written])
        if seeds := self._seeds_by_line.get(repr((job.line, job.request.prompt))):
            first = next(seed for seed in reversed(seeds) if seed - 1 not in seeds)  # of the latest run
            if first not in self._matched:  # or else its job has moved to another line
                return first
        source = keys.whole if self._version == 1 else (keys.written,)
        return int(digest(self._salt, *source), 16) % RANDOM_SEEDS

    def entry(self, task: Task, known: Entry, *, metadata: bool) -> Entry:
        """`known` is what was learned of the picture when it was made. The rest follows the job file as it is now."""
        entry: Entry = {"version": self._version, "line": task.line, "prompt": task.job.request.prompt}
        entry |= {"file": task.file, "seed": task.seed, "seconds": None, "job": task.key, "salt": self._salt}
        entry |= {name: known[name] for name in ("file", "seed", "seconds", "bytes") if name in known}
        if not metadata:
            del entry["prompt"]
        if task.job.request.seed is None and _is_seed(entry["seed"]):
            entry |= {"written": task.job_keys.written, "first_seed": entry["seed"] - task.index}
        if task.job.extra:
            entry["extra"] = task.job.extra
        return entry

    def rewrite(self, entries: Iterable[Entry]) -> None:
        with atomic_write(self._path, overwrite=True, writer=WRITER) as file:
            file.writelines(map(_line, entries))

    def append(self, entry: Entry) -> None:
        length = self._path.stat().st_size
        try:
            with self._path.open("ab") as file:
                file.write(_line(entry))
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(self._path, length)  # or the next entry would join a line that a full disk cut off
            raise

    def _read(self, notify: Callable[[str], None]) -> list[Entry]:
        with failing_as("read", self._path):
            data = self._path.read_bytes() if self._path.exists() else b""
        *lines, last = data.decode(json.detect_encoding(data), "replace").split("\n")
        if _parsed(last) or not '{"version"'.startswith(last[:10]):  # or else a crash cut it off, before its picture
            lines.append(last)
        values = [_parsed(line) for line in lines if line.strip()]
        if any(type(value.get("version")) is int and value["version"] > VERSION for value in values):
            raise FileError(f"{self._path} was written by a later sdcli. Upgrade, or choose another folder.")
        entries = [value for value in values if all(type(value.get(key)) is kind for key, kind in _REQUIRED.items())]
        if not entries and any(value and "salt" not in value for value in values):
            raise FileError(f"{self._path} is not a manifest that sdcli wrote. Move it, or choose another folder.")
        if damaged := len(values) - len(entries):
            copy = self._path.with_name(f"manifest-damaged-{digest(data)[:8]}.jsonl")
            write_file(copy, data, overwrite=True, writer=WRITER)
            notify(f"{damaged} of {len(values)} lines in {self._path} are damaged, and are skipped. {copy} is a copy.")
        return entries


def _parsed(line: str) -> Entry:
    """Empty if the line is no JSON object."""
    try:
        value = json.loads(line.strip("\0"))  # a power cut can leave zeros in place of what came before
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_seed(value: object) -> bool:
    return type(value) is int and 0 <= value < 2 * RANDOM_SEEDS


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"
