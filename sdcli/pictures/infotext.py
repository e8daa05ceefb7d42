"""The syntax of webui's `parameters` text: the prompt, the negative prompt, and a line of `Key: value` pairs."""

import json
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
STEPS_LINE = re.compile(r"^[^\S\n]*+steps:\s*+[0-9]", re.IGNORECASE | re.MULTILINE)
_NEGATIVE = re.compile(r"^negative\sprompt:", re.IGNORECASE | re.MULTILINE)
_TEMPLATE = re.compile(r"^(negative )?template:", re.IGNORECASE | re.MULTILINE)  # the prompts before their wildcards
_KEY = re.compile(r"\s*+(\w[\w \xa0\-/]*+):\s*+")
_MAX_PAIRS = 500


class Infotext(NamedTuple):
    prompt: str
    negative_prompt: str
    pairs: list[tuple[str, str]]


def folded(key: str) -> str:
    """One spelling for "CFG scale", "CFG Scale" and "cfgScale"."""
    return re.sub(r"[\s_-]", "", key.lower())


def join(prompt: str, negative_prompt: str, pairs: Iterable[tuple[str, object]]) -> str:
    negative = [f"Negative prompt: {_escaped(negative_prompt)}"] if negative_prompt else []
    line = ", ".join(f"{key}: {_quoted(value)}" for key, value in pairs if value not in (None, ""))
    return "\n".join([_escaped(prompt), *negative, line])


def _escaped(prompt: str) -> str:
    """Readers would split a prompt at these two labels. A space before the colon stops that, and changes no token."""
    return re.sub(r"(?i)(Negative\sprompt|Steps):", r"\1 :", CONTROL_CODES.sub(" ", prompt))


def _quoted(value: object) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else CONTROL_CODES.sub(" ", str(value))
    return json.dumps(text, ensure_ascii=False) if re.search('[,:\n"]', text) else text


def split(text: str, known: Container[str]) -> Infotext | None:
    """None if the text has no settings. They are told from a prompt by their keys, which `known` holds folded."""
    text = re.sub(r"\r\n?", "\n", text).strip()
    if "\n" not in text and _first_key(text) not in known:  # its line breaks were lost in copying
        text = re.sub(r" (?=Negative prompt:|Steps: [0-9])", "\n", text)
    lines = [line.strip() for line in text.split("\n")]
    keyed = [index for index, line in enumerate(lines) if _first_key(line) in known]
    starts = [index for index in keyed if STEPS_LINE.match(lines[index])]
    starts = starts or [index for index in keyed if _count_known(_pairs(lines[index]), known) >= 3]
    if not starts:
        return None
    start = starts[-1]
    pairs = list(_pairs(_TEMPLATE.split("\n".join(lines[start:]))[0].replace("\n", ", ")))
    while start and _first_key(lines[start - 1]) in {"sampler", "cfgscale", "seed", "size"} - _keys(pairs):
        start -= 1  # settings that were typed one to a line, in any order
        pairs += _pairs(lines[start])
    if _count_known(pairs, known) < 2:
        return None
    prompt, *negative = _NEGATIVE.split("\n".join(lines[:start]), maxsplit=1)
    return Infotext(prompt.strip(), "".join(negative).strip(), pairs)


def _first_key(line: str) -> str:
    return folded(key[1]) if (key := _KEY.match(line)) else ""


def _keys(pairs: Iterable[tuple[str, str]]) -> set[str]:
    return {folded(key) for key, _ in pairs}


def _count_known(pairs: Iterable[tuple[str, str]], known: Container[str]) -> int:
    return sum(key in known for key in _keys(pairs))


def _pairs(line: str) -> Iterator[tuple[str, str]]:
    """A value ends at a comma, unless it is JSON. A string is decoded; a list or an object stays as it is written."""
    position, decoder = 0, json.JSONDecoder(strict=False)
    for _ in range(_MAX_PAIRS):
        key = _KEY.match(line, position)
        start = end = key.end() if key else position
        decoded = None
        if line.startswith(('"', "[", "{"), start):
            with suppress(ValueError, RecursionError):
                decoded, end = decoder.raw_decode(line, start)
        position = line.find(",", end) + 1 or len(line) + 1
        if key:
            yield key[1].strip(), decoded if isinstance(decoded, str) else line[start : position - 1].strip()
        if position > len(line):
            return
