"""Where pictures go, and the threads that put them there while the device makes the next one."""

import os
import re
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from sdcli.errors import FileError, RequestError
from sdcli.files import NameTaken, check_writable, failing_as, write_file
from sdcli.request import Request


def is_folder(output: str) -> bool:
    return not Path(output).suffix or output.endswith(("/", os.sep)) or os.path.isdir(output)


class Destination:
    """What `--output` means: one file, or numbered names that carry on from the highest in their folder."""

    def __init__(self, output: str, *, several: bool, overwrite: bool = False, label: str = "") -> None:
        path, in_folder = Path(output), is_folder(output)
        self._path = path / "sdcli.png" if in_folder else path
        self._path = self._path.with_stem(self._path.stem + label)
        self._numbered, self._overwrite = in_folder or several, overwrite
        self._number = 0
        self.extension = self._path.suffix

    def check(self) -> None:
        if self._numbered:
            check_writable(self._numbered_path(), overwrite=True)
        else:
            check_writable(self._path, overwrite=self._overwrite)

    def write(self, data: bytes) -> Path:
        if not self._numbered:
            return write_file(self._path, data, overwrite=self._overwrite)
        self._number = self._number or self._highest_number()
        while True:  # another run may take a number first
            self._number += 1
            with suppress(NameTaken):
                return write_file(self._numbered_path(), data)

    def _numbered_path(self) -> Path:
        return self._path.with_stem(f"{self._path.stem}-{self._number:05}")

    def _highest_number(self) -> int:
        pattern = re.compile(re.escape(self._path.stem) + r"-([0-9]{5,9})\.\w+")
        with failing_as("list", self._path.parent):
            names = os.listdir(self._path.parent) if self._path.parent.exists() else []
        return max((int(match[1]) for name in names if (match := pattern.fullmatch(name))), default=0)


class NamedFiles:
    """What `--name` means: names from a template, in the folder of `--output`."""

    def __init__(self, output: str, template: str, *, overwrite: bool = False) -> None:
        from sdcli.pictures.names import FreeNames, NameTemplate

        if not is_folder(output):
            raise RequestError(f"-o {output} and --name both name the file. Give -o a folder.")
        self._folder, self._overwrite = Path(output), overwrite
        self._template, self._names = NameTemplate(template), FreeNames()
        self.extension = self._template.extension or ".png"

    def check(self) -> None:
        check_writable(self._folder / f"sdcli{self.extension}", overwrite=True)

    def write(self, data: bytes, request: Request, **fields: object) -> Path:
        stem = self._template.stem(request, **fields)
        if not (self._folder / stem).parent.resolve().is_relative_to(self._folder.resolve()):
            raise FileError(f"{self._folder / stem} follows a link out of the output folder.")
        while True:  # another run may take a name first
            path = self._folder / self._names.take(stem, self.extension, self._is_taken)
            with suppress(NameTaken):
                return write_file(path, data, overwrite=self._overwrite)

    def _is_taken(self, name: str) -> bool:
        return (os.path.isdir if self._overwrite else os.path.lexists)(self._folder / name)


class Writer:
    """Encodes several pictures at once, and stores them one by one, in order. Leaving its `with` block waits for all."""

    _THREADS = 4
    _BACKLOG_PIXELS = 10 * 2**20  # lets drawing go on while the first picture waits for a new model's hash
    _HUGE_PIXELS = 2**25

    def __init__(self) -> None:
        self._encoders, self._storer = ThreadPoolExecutor(self._THREADS), ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def submit(self, encode: Callable[[], bytes], store: Callable[[bytes], None], pixels: int) -> None:
        """Raises an earlier picture's failure. Waits if the threads are far behind, which keeps memory flat."""
        encoded = self._encoders.submit(encode)
        self._pending.append(self._storer.submit(lambda: store(encoded.result())))
        most = max(self._THREADS, self._BACKLOG_PIXELS // max(pixels, 512 * 512))
        most = most if pixels <= self._HUGE_PIXELS else 1
        while self._pending and (self._pending[0].done() or len(self._pending) > most):
            self._pending.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._storer.shutdown()
        self._encoders.shutdown()
        if failure is None:
            for stored in self._pending:
                stored.result()
