"""Errors in a job file, gathered by line and reported together."""

from collections.abc import Iterator
from contextlib import contextmanager

from sdcli.errors import FileError
from sdcli.kernels.errors import Error

_MOST_SHOWN = 10


class LineErrors:
    def __init__(self) -> None:
        self._messages: list[tuple[int, str]] = []

    def add(self, line: int, error: Error | str) -> None:
        self._messages.append((line, f"line {line}: {error}"))
        if len(self._messages) == _MOST_SHOWN:
            self.raise_any()

    @contextmanager
    def on_line(self, line: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.add(line, error)

    def raise_any(self) -> None:
        if self._messages:
            raise FileError("\n".join(["No job was run, because of:", *(text for _, text in sorted(self._messages))]))
