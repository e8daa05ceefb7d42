"""A batch's output folder: which pictures are finished, and storing the others.

A picture is entered in the manifest just before it gets its name, and is finished when it has both. So wherever a run
is cut off, the next one finds each picture either done or still to do.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout
from PIL import Image

from sdcli.batch.manifest import NAME, WRITER, Entry, Manifest
from sdcli.batch.tasks import Task
from sdcli.errors import FileError
from sdcli.files import NameTaken, atomic_write, check_writable, failing_as, remove_partial_files
from sdcli.kernels.backend import Progress
from sdcli.kernels.errors import Error
from sdcli.pictures.formats import read_record
from sdcli.pictures.names import folded
from sdcli.pictures.reading import wider_limits

_SAFE_NAME_LENGTH = 60  # characters that fit in a file's name on any disk


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock lies in the folder, where other users and machines see it. A run that makes nothing leaves nothing."""
    check_writable(folder / NAME, overwrite=True)
    created = list(takewhile(lambda each: not os.path.lexists(each), [folder, *folder.parents]))
    path = folder / f".{WRITER}.lock"
    lock = FileLock(path, mode=0o666)  # any user can take over from a run that was killed
    with failing_as("lock", folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FileError(f"Another batch is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses, and there the release removes it
            path.unlink()
        lock.release()
        with suppress(OSError):
            for each in created:
                each.rmdir()


class OutputFolder:
    def __init__(self, path: Path, manifest: Manifest, *, overwrite: bool, metadata: bool) -> None:
        self._path, self._manifest, self._overwrite, self._metadata = path, manifest, overwrite, metadata
        by_file = {entry["file"]: entry for entry in manifest.entries}  # the last one counts, if a file was replaced
        self._finished = {entry["job"]: entry for file, entry in by_file.items() if self._size(file) is not None}
        self._is_rewritten = False
        self._writable: set[str] = set()

    def resume(self, tasks: Sequence[Task], progress: Progress) -> list[Task]:
        """Returns the tasks still to do, having removed what a killed run left and brought the manifest up to date."""
        self._check_names(tasks)
        with failing_as("tidy", self._path):
            missing = []
            for done, task in enumerate(tasks, 1):
                if not self._is_finished(task):
                    missing.append(task)
                progress("checking the folder", done, len(tasks))
            for subfolder in {"", *(posixpath.dirname(task.file) for task in missing)}:
                remove_partial_files(self._path / subfolder, WRITER)
        if self._finished:  # or else the old entries stay until there is a new one, since they hold the seeds' salt
            self._rewrite()
        return missing

    def check(self, task: Task) -> None:
        """Fails now as `store` would later. One trial write answers for all short, free names in a subfolder."""
        subfolder, name = posixpath.split(task.file)
        is_taken = os.path.lexists(os.path.join(self._path, task.file))
        if is_taken or subfolder not in self._writable or len(name) > _SAFE_NAME_LENGTH:
            check_writable(self._path / task.file, overwrite=self._overwrite)
            self._writable.add(subfolder)

    def store(self, task: Task, data: bytes, seconds: float) -> Path:
        path = self._path / task.file
        entry = self._manifest.entry(task, {"seconds": round(seconds, 4), "bytes": len(data)}, metadata=self._metadata)
        with atomic_write(path, writer=WRITER) as file:
            file.write(data)
            file.flush()
            if self._overwrite:
                path.unlink(missing_ok=True)  # or the new entry would count the old picture as finished
            elif os.path.lexists(path):
                raise NameTaken(path)
            if self._is_rewritten:
                self._manifest.append(entry)
            else:
                self._rewrite(entry)
        return path

    def _rewrite(self, *more: Entry) -> None:
        self._manifest.rewrite([*self._finished.values(), *more])
        self._is_rewritten = True

    def _size(self, file: str) -> int | None:
        path = os.path.join(self._path, file)
        return os.path.getsize(path) if os.path.isfile(path) else None

    def _is_finished(self, task: Task) -> bool:
        """Updates the task's entry, or removes its picture if that is empty or cut short."""
        entry = self._finished.get(task.key)
        file = entry["file"] if entry else task.file
        size = self._size(file)
        if size is None:
            return False
        if size and not entry and task.job.output:  # with no entry, only a digest in the name tells whose it is
            return False
        # A picture that the user edited has another size too, and stays.
        written = entry.get("bytes") if entry else None
        may_be_cut = not isinstance(written, int) or size < written
        if may_be_cut and _is_damaged(self._path / file):
            (self._path / file).unlink()
            self._finished.pop(task.key, None)
            return False
        known = entry or {"seed": self._seed_of_unlisted(task)}
        self._finished[task.key] = self._manifest.entry(task, known | {"bytes": size}, metadata=self._metadata)
        return True

    def _seed_of_unlisted(self, task: Task) -> int | None:
        with suppress(Error):
            if found := read_record(self._path / task.file):
                return found[0].settings.get("seed")
        return None if task.job.request.seed is None and not self._manifest.entries else task.seed

    def _check_names(self, tasks: Sequence[Task]) -> None:
        """Raises if a task's file clashes with another's or with an input, or leaves the folder."""
        root = os.path.join(os.path.realpath(self._path), "")
        real_folder = cache(lambda subfolder: os.path.realpath(os.path.join(root, subfolder)))
        inputs = {path for task in tasks if not task.index for path in task.job.request.named("picture")}
        read = {folded(os.path.realpath(path)) for path in inputs}
        owners: dict[str, Task] = {}
        subfolders: dict[str, Task] = {}
        for task in tasks:
            subfolder, name = posixpath.split(self._finished.get(task.key, {"file": task.file})["file"])
            path = os.path.join(real_folder(subfolder), name)
            if name == ".." or os.path.islink(path):
                path = os.path.realpath(path)
            if not path.startswith(root):
                raise FileError(f"Line {task.line}: {task.file} follows a link out of the output folder.")
            if folded(path) in read:  # a rerun would take the result for a new input, and repaint it again
                raise FileError(f"Line {task.line}: {task.file} is also a job's input. Choose another name.")
            owner = owners.setdefault(folded(path), task)
            if owner is not task:
                raise FileError(f"Lines {owner.line} and {task.line} both write {task.file}. Rename one.")
            subfolders[real_folder(subfolder)] = task
        files = {*owners, folded(root + NAME)}
        for subfolder, task in subfolders.items():
            if any(folded(str(each)) in files for each in [subfolder, *Path(subfolder).parents]):
                raise FileError(f"Line {task.line}: {task.file} needs a folder where the batch writes a file.")


def _is_damaged(path: Path) -> bool:
    try:
        with wider_limits, Image.open(path) as image:
            if image.format == "PNG":
                image.verify()  # its checksums make decoding needless
            else:
                image.load()
    except OSError as error:
        return error.errno is None  # the system's errors, such as a denied read, say nothing of the contents
    except (SyntaxError, ValueError):
        return True
    except Image.DecompressionBombError:  # the user's own enlargement
        pass
    return False
