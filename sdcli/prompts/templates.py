"""The syntax of wildcards, as in Dynamic Prompts: {a|b}, {3::a|b}, {1-2$$ and $$a|b|c} and __name__.

Parsing takes linear time. Braces that are malformed or hold no | stay text, and so does what follows a backslash.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Union

from sdcli.errors import RequestError

MAX_DEPTH, MAX_PICKS = 32, 100
_NAME = r"__(?:[A-Za-z]:)?(?>(?:[^\W_]|[-./\\* ]|_(?!_))+)__"
_PIECE = re.compile(rf"{_NAME}|(?>(?:\\.?|[^][{{}}|\\_]|(?!{_NAME})_)+)|.", re.DOTALL)
_COUNT = re.compile(r"\s*+(\d{0,9})(-?)(\d{0,9})\$\$(?:([^$]*+)\$\$)?")
_WEIGHT = re.compile(r"\s*+(?:(\d{1,9}(?:\.\d*+)?|\.\d++)::)?")

Template = list[Union[str, "Choice", "Named"]]


class Named(NamedTuple):
    name: str  # of a file, whose lines are the options


class Choice(NamedTuple):
    options: Sequence[Template]
    weights: Sequence[float]
    fewest: int
    most: int
    separator: str


def has_wildcards(text: str) -> bool:
    return not all(isinstance(item, str) for item in parse_template(text))


def with_plain_braces(text: str) -> str:
    """The text with its braces escaped, so that no choice is made. The backslashes add no tokens."""
    if not any(isinstance(item, Choice) for item in parse_template(text)):
        return text
    return "".join("\\{" if piece == "{" else piece for piece in _PIECE.findall(text))


@lru_cache(8)
def parse_template(text: str) -> Template:
    if "{" not in text and "__" not in text:
        return [text]
    pieces = _PIECE.findall(text)
    return _template(pieces, _option_ends(pieces), 0, len(pieces), depth=0)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RequestError(f"The prompt's wildcards are nested more than {MAX_DEPTH} deep.")


def _option_ends(pieces: Sequence[str]) -> dict[int, list[int]]:
    """Maps the index of each choice's { to those of its | and its }. A | in [one|other] belongs to that edit."""
    found: dict[int, list[int]] = {}
    bars: list[int] = []
    braces: list[tuple[int, int]] = []  # each open one's place, and the count of the bars before it
    squares: list[tuple[int, int]] = []
    for place, piece in enumerate(pieces):
        if piece == "|":
            bars.append(place)
        elif piece in ("{", "["):
            (braces if piece == "{" else squares).append((place, len(bars)))
        elif piece == "]" and braces and squares and squares[-1] > braces[-1]:
            del bars[squares.pop()[1] :]
        elif piece == "}" and braces:
            start, before = braces.pop()
            if bars[before:]:
                found[start], bars[before:] = [*bars[before:], place], []
            while squares and squares[-1][0] > start:
                squares.pop()
    return found


def _template(pieces: list[str], ends: Mapping[int, list[int]], place: int, stop: int, depth: int) -> Template:
    check_depth(depth)
    items: Template = []
    while place < stop:
        if place in ends:
            items.append(_choice(pieces, ends, place, depth))
            place = ends[place][-1]
        else:
            items.append(Named(pieces[place][2:-2]) if re.fullmatch(_NAME, pieces[place]) else pieces[place])
        place += 1
    return items


def _choice(pieces: list[str], ends: Mapping[int, list[int]], place: int, depth: int) -> Choice:
    fewest, most, separator = 1, 1, ","
    if count := _COUNT.match(pieces[place + 1]):
        low, dash, high, given = count.groups()
        fewest, separator = int(low or 1), separator if given is None else given
        most = int(high or len(ends[place])) if dash or not low else fewest
        pieces[place + 1] = pieces[place + 1][count.end() :]
    options, weights = [], []
    for start, end in zip([place, *ends[place]], ends[place], strict=False):
        weight = _WEIGHT.match(pieces[start + 1])
        assert weight is not None  # it may be empty
        pieces[start + 1] = pieces[start + 1][weight.end() :]
        if float(weight[1] or 1):
            options.append(_template(pieces, ends, start + 1, end, depth + 1))
            weights.append(float(weight[1] or 1))
    fewest, most = sorted(min(bound, len(options)) for bound in (fewest, most))
    if most > MAX_PICKS:
        raise RequestError(f"A wildcard picks up to {most} options at once, and the limit is {MAX_PICKS}.")
    return Choice(options, weights, fewest, most, separator)
