"""Writing files so that they appear whole or not at all, and never in place of another."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sdcli.errors import FileError


class NameTaken(FileError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} exists already. Choose another name, or pass --overwrite.")


def name_as_text(name: str) -> str:
    """A file's name as UTF-8 would read it. Under other locales Python escapes the bytes that it cannot decode."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def failing_as(action: str, path: Path | str) -> Iterator[None]:
    """Turns an OSError into "Cannot ACTION PATH: the reason"."""
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot {action} {path}: {error.strerror or error}.") from error


@contextmanager
def _partial_file_in(folder: Path, writer: str) -> Iterator[Path]:
    partial = folder / f".{writer}.{secrets.token_hex(8)}.part"
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path, writer: str) -> None:
    """Removes what `atomic_write` left when a process that gave this `writer` was killed."""
    for partial in folder.glob(f".{writer}.*.part"):
        partial.unlink(missing_ok=True)


def check_writable(path: Path, *, overwrite: bool = False) -> None:
    """Fails now as `atomic_write` would later. Leaves nothing behind, not even a folder."""
    with failing_as("write", path):
        nearest = next(filter(os.path.lexists, path.absolute().parents), None)
        if nearest is None:
            raise FileError(f"Cannot write {path}: there is no drive or share {path.absolute().anchor}.")
        names = path.absolute().relative_to(nearest).parts
        # Of these two, Windows would only say that the path does not exist.
        if nearest.is_file():
            raise OSError(errno.ENOTDIR, "Not a directory")
        if any(len(name) > 255 for name in names):
            raise OSError(errno.ENAMETOOLONG, "File name too long")
        with _partial_file_in(nearest, "sdcli") as probe:
            probe.touch()
        for name in names:
            with suppress(FileNotFoundError):
                (nearest / name).lstat()  # raises if this file system cannot hold the name
    if path.is_dir():
        raise FileError(f"Cannot write {path}: it is a folder.")
    if os.path.lexists(path) and not overwrite:
        raise NameTaken(path)


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = False, writer: str = "sdcli") -> Iterator[BinaryIO]:
    """Writes a hidden file beside `path`, with `writer` in its name, and renames it if the block succeeds."""
    with failing_as("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _partial_file_in(path.parent, writer) as partial:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if overwrite:
                partial.replace(path)
                return
            try:
                _rename_if_free(partial, path)
            except FileExistsError:
                raise NameTaken(path) from None


def write_file(path: Path, data: bytes, *, overwrite: bool = False, writer: str = "sdcli") -> Path:
    with atomic_write(path, overwrite=overwrite, writer=writer) as file:
        file.write(data)
    return path


def _rename_if_free(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)  # unlike a rename, this fails if the name is taken
    except OSError:  # FAT and some network disks have no links, so claim the name first
        path.touch(exist_ok=False)
        partial.replace(path)
