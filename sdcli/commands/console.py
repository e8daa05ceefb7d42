"""Results go to standard output; notices and progress to standard error."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from tqdm import tqdm

_UNSAFE = ("Cc", "Zl", "Zp")  # control codes and line separators


def printable(text: str) -> str:
    """Text from a prompt, a file or a file's name, with what could steer the terminal spelled out."""
    return "".join(ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in _UNSAFE else c for c in text)


def result(text: str) -> None:
    print(printable(text), flush=True)


def notice(text: str) -> None:
    from tqdm import tqdm

    tqdm.write(printable(text), file=sys.stderr)  # keeps clear of a progress bar


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> str:
    """The first columns are set to the left, and the numbers after them to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


class ProgressBar:
    """A Progress callback that draws one bar for each task in turn. Use it in a `with` block."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._task = ""

    def __call__(self, task: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if self._bar is None or task != self._task or done < self._bar.n:
            self.close()
            self._task = task
            # A log gets a line now and then, and none for work that is over at once.
            pace = 0.1 if sys.stderr.isatty() else 5.0
            self._bar = tqdm(desc=task, total=total, leave=False, delay=pace, mininterval=pace, unit_scale=total > 9999)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
