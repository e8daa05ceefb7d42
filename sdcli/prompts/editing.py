"""webui's prompt editing: [before:after:when], [added:when], [removed::when] and [one|other].

A prompt is parsed in linear time and without recursion, into a flat list of texts, forks and jumps.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from math import lcm
from typing import NamedTuple

from sdcli.errors import RequestError
from sdcli.prompts.syntax import NUMBER

MAX_VERSIONS = 256
_PIECE = re.compile(r"(?>(?:\bembedding:|\\.?|[^][():|\\])+)|.", re.DOTALL)
_WHEN = re.compile(rf"\s*+{NUMBER}\s*+")
_OPENER = {"]": "[", ")": "("}


class Clock(NamedTuple):
    """The steps that an edit's `when` refers to. They count from 1, and double for a sampler with two calls a step."""

    steps: int
    earlier: int = 0  # the first pass's steps, if this is the second pass

    def last_before(self, when: str) -> int:
        """The last step before an edit switches.

        A `when` with a dot is a fraction: 0 to 1 in the first pass, and 1 to 2 in the second. A whole number is a
        step, counted through both passes.
        """
        step = (float(when) - bool(self.earlier)) * self.steps if "." in when else float(when) - self.earlier
        return int(min(max(step, 0), self.steps))


class _Fork(NamedTuple):
    branches: list[int]  # the index of each one's first piece. Each ends in a jump: the index of the piece after the ]
    when: str | None  # None for [one|other], which alternates


@dataclass
class _Bracket:
    start: int
    separators: list[int] = field(default_factory=list)


class Edited:
    """As in webui, an edit holds only brackets that are well formed. All else stays as typed."""

    def __init__(self, text: str) -> None:
        self._typed: list[str] = _PIECE.findall(text) if "[" in text else [text]
        self._pieces: list[str | int | _Fork] = [*self._typed]
        still_open: list[_Bracket] = []
        for place, piece in enumerate(self._typed):
            if piece in ("[", "("):
                still_open.append(_Bracket(place))
            elif still_open and piece in (":", "|"):
                still_open[-1].separators.append(place)
            elif still_open and piece in _OPENER and not self._close(still_open.pop(), place):
                still_open.clear()
        self._forks = [piece for piece in self._pieces if isinstance(piece, _Fork)]
        self.is_turned_off = bool(self._forks) and "|" in self._pieces  # by a | that is in no edit, as in webui
        if self.is_turned_off:
            self._pieces, self._forks = [text], []

    def _close(self, bracket: _Bracket, end: int) -> bool:
        """Says whether the brackets are well formed."""
        start, separators = bracket.start, bracket.separators
        marks = "".join(self._typed[place] for place in separators)
        if self._typed[start] != _OPENER[self._typed[end]]:
            return False
        if self._typed[end] == ")" or not marks:
            return marks in ("", ":")
        starts = [place + 1 for place in (start, *separators)]
        if ":" not in marks:
            fork = _Fork(starts, None)
        elif marks in (":", "::") and starts[-1] == end - 1 and _WHEN.fullmatch(self._typed[end - 1]):
            fork = _Fork([end, *starts[:-1]][-2:], self._typed[end - 1])
            self._pieces[end - 1] = ""
        else:
            return False
        self._pieces[start] = fork
        for place in (*separators, end):
            self._pieces[place] = end + 1
        return True

    def all_branches(self) -> str:
        """One text with every word that any step can have."""
        return "".join(piece if isinstance(piece, str) else " " for piece in self._pieces)

    def texts(self, clock: Clock) -> list[str]:
        """The text of each step, or just one if there are no edits."""
        lasts = {fork.when: clock.last_before(fork.when) for fork in self._forks if fork.when}
        changes, period = sorted(lasts.values()), lcm(*(len(fork.branches) for fork in self._forks if not fork.when))
        steps = range(1, 1 + (clock.steps if self._forks else 1))
        versions = [(bisect_left(changes, step), step % period) for step in steps]
        step_of = dict(zip(versions, steps, strict=True))
        if len(step_of) > MAX_VERSIONS:
            raise RequestError(f"The prompt's edits make more than {MAX_VERSIONS} versions of it. Use fewer.")
        texts = {version: self._at(step, lasts.__getitem__) for version, step in step_of.items()}
        return [texts[version] for version in versions]

    def _at(self, step: int, last_before: Callable[[str], int]) -> str:
        words, place = [], 0
        while place < len(self._pieces):
            match self._pieces[place]:
                case _Fork(branches, when):
                    place = branches[step > last_before(when) if when else (step - 1) % len(branches)]
                case int(jump):
                    place = jump
                case str(text):
                    words.append(text)
                    place += 1
        return "".join(words)
