"""Results go to standard output; notices and progress to standard error."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import TYPE_CHECKING, Any, Self, TextIO

from sdcli.pictures.infotext import CONTROL_CODES

if TYPE_CHECKING:
    from tqdm import tqdm

_HALF_CHARACTERS = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for a path's bytes


class Terminal:
    """What the running command was asked to print."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.quiet = self.json = self.pipes_picture = False
        self.notices: dict[str, None] = {}  # an ordered set

    @property
    def results(self) -> TextIO:
        """Standard output, unless that is kept for JSON or a picture."""
        return sys.stderr if self.json or self.pipes_picture else sys.stdout


terminal = Terminal()


def printable(text: str) -> str:
    """Text from a prompt, a file or a file's name, with what could steer the terminal spelled out."""
    data = _HALF_CHARACTERS.sub(_spelled, text).encode(errors="surrogateescape")  # as the terminal will get it
    return CONTROL_CODES.sub(_spelled, data.decode(errors="surrogateescape"))


def _spelled(character: re.Match[str]) -> str:
    return ascii(character[0])[1:-1]


def result(text: str) -> None:
    write(text, terminal.results)


def written(path: object, remark: str = "", stream: TextIO | None = None) -> None:
    """A file that the command has made."""
    if not terminal.quiet:
        write(f"{path}  {remark}" if remark else str(path), stream or terminal.results)
    elif not terminal.json and not terminal.pipes_picture:
        write(str(path), stream or terminal.results)


def summary(text: str) -> None:
    """A result that `--quiet` leaves out."""
    if not terminal.quiet:
        result(text)


def notice(text: str) -> None:
    """Something that the user should know. It is given once, and `--json` lists it too."""
    if text not in terminal.notices:
        terminal.notices[text] = None
        status(text)


def status(text: str) -> None:
    if not terminal.quiet:
        failure(text)


def failure(text: str) -> None:
    """Printed even with `--quiet`. In a log, each message stays on its own line."""
    write(wrapped(printable(text)) if sys.stderr.isatty() else text, sys.stderr)


def write(text: str, stream: TextIO) -> None:
    with ExitStack() as stack:
        if sys.stderr.isatty():
            from tqdm import tqdm

            stack.enter_context(tqdm.external_write_mode(sys.stderr))  # takes the progress bar away meanwhile
        print(printable(text) + "\n", end="", file=stream, flush=True)


def print_json(value: Mapping[str, object]) -> None:
    print(json.dumps({**value, "notices": list(terminal.notices)}), flush=True)


def wrapped(text: str) -> str:
    """To the terminal's width, and only at spaces, so that paths and options stay whole."""
    wrapper = textwrap.TextWrapper(shutil.get_terminal_size().columns, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n")))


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
        self._task, self._first, self._started, self._logged = "", 0.0, 0.0, 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        self._show(task, done, total)

    def _show(self, task: str, done: float, total: int, **style: Any) -> None:
        now = monotonic()
        if task != self._task:
            self.close()
            self._task, self._first, self._started, self._logged = task, done, now, now
        if done >= total or terminal.quiet:
            self.close()
        elif sys.stderr.isatty():
            from tqdm import tqdm

            if self._bar is None:
                style |= {"leave": False, "delay": 0.1, "unit_scale": total > 9999, "dynamic_ncols": True}
                self._bar = tqdm(desc=task, total=total, initial=done, **style)
            self._bar.update(done - self._bar.n)
        elif now - self._logged > self._LOG_INTERVAL and done > self._first:
            self._logged = now
            left = (now - self._started) * (total - done) / (done - self._first)
            status(f"{task}: {int(done)}/{total}, about {left:.0f} s left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._task = None, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PicturesBar(ProgressBar):
    """One bar for several pictures. It moves at each step, and its estimate is for all of them."""

    def __init__(self, count: int, *, hires: bool) -> None:
        super().__init__()
        self.at_once = 1  # pictures that the steps are about
        self._count, self._finished, self._reached = count, 0, 0.0
        self._passes = ("sampling", "hires") if hires else ("sampling",)

    def __call__(self, task: str, done: int, total: int) -> None:
        if self._count > 1 and task in self._passes:
            part = (self._passes.index(task) + done / total) / len(self._passes)
            self._show_pictures(self.at_once * min(part, 0.99))
        elif self._task != "pictures":  # one picture's steps, or loading before the first of several
            self._show(task, done, total)

    def finish_one(self) -> None:
        self._finished += 1
        self._show_pictures(0)

    def _show_pictures(self, part: float) -> None:
        layout = "{l_bar}{bar}| " + f"{self._finished}/{self._count}" + " [{elapsed}<{remaining}]"
        if self._bar is not None and self._task == "pictures":
            self._bar.bar_format = layout  # tqdm's own count would round a picture that is under way
        self._reached = max(self._reached, self._finished + part)  # a group's pictures end after all their steps
        self._show("pictures", self._reached, self._count, bar_format=layout, smoothing=0, miniters=0)
