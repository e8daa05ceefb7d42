"""Results go to standard output; notices and progress to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, TextIO

from sdcli.pictures.parameters import CONTROL_CODES

if TYPE_CHECKING:
    from tqdm import tqdm

_HALF_CHARACTERS = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for a path's bytes


def printable(text: str) -> str:
    """Text from a prompt, a file or a file's name, with what could steer the terminal spelled out."""
    data = _HALF_CHARACTERS.sub(_spelled, text).encode(errors="surrogateescape")  # as the terminal will get it
    return CONTROL_CODES.sub(_spelled, data.decode(errors="surrogateescape"))


def _spelled(character: re.Match[str]) -> str:
    return ascii(character[0])[1:-1]


def result(text: str) -> None:
    write(text, sys.stdout)


def notice(text: str) -> None:
    write(text, sys.stderr)


def write(text: str, stream: TextIO) -> None:
    with ExitStack() as stack:
        if sys.stderr.isatty():
            from tqdm import tqdm

            stack.enter_context(tqdm.external_write_mode(sys.stderr))  # takes the progress bar away meanwhile
        print(printable(text) + "\n", end="", file=stream, flush=True)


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

    _LOG_INTERVAL = 5.0  # seconds between lines, where standard error is no terminal

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._task, self._first, self._started, self._logged = "", 0, 0.0, 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        now = monotonic()
        if task != self._task:
            self.close()
            self._task, self._first, self._started, self._logged = task, done, now, now
        if done >= total:
            self.close()
        elif sys.stderr.isatty():
            from tqdm import tqdm

            if self._bar is None:
                self._bar = tqdm(desc=task, total=total, initial=done, leave=False, delay=0.1, unit_scale=total > 9999)
            self._bar.update(done - self._bar.n)
        elif now - self._logged > self._LOG_INTERVAL and done > self._first:
            self._logged = now
            left = (now - self._started) * (total - done) / (done - self._first)
            notice(f"{task}: {done}/{total}, about {left:.0f} s left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._task = None, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
