"""Writing files so that they appear whole or not at all, and never in place of another."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sdcli.errors import FileError

DRAFTS = ".sdcli-*.part"


class NameTaken(FileError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} exists already. Choose another name, or pass --overwrite.")


@contextmanager
def failing_as(action: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot {action} {path}: {error.strerror or error}.") from error


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    draft = path.with_name(DRAFTS.replace("*", secrets.token_hex(8)))
    with failing_as("make the folder", path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with failing_as("write", path):
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def check_writable(path: Path, *, overwrite: bool = False) -> None:
    """Fails now as `atomic_write` would later. Leaves nothing behind, not even a folder."""
    with failing_as("write", path):
        try:
            path.lstat()  # also meets a name that is too long, or a file where a folder should be
        except FileNotFoundError:
            pass
        else:
            if not overwrite:
                raise NameTaken(path)
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        probe = nearest / DRAFTS.replace("*", secrets.token_hex(8))
        probe.touch()
        probe.unlink()


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    with _draft_beside(path) as draft:
        with draft.open("xb") as file:
            yield file
        if not overwrite:
            try:
                os.link(draft, path)  # unlike a rename, this fails if the name is taken
                return
            except FileExistsError:
                raise NameTaken(path) from None
            except OSError:
                _claim(path)  # FAT and some network disks have no links
        draft.replace(path)


def _claim(path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise NameTaken(path) from None
