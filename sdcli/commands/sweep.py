"""`--sweep KEY=VALUES`: one request for each value, or for each pair of values."""

import csv
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product
from math import prod
from pathlib import PureWindowsPath
from typing import Any

from sdcli.errors import RequestError, suggestion
from sdcli.request import PROMPTS, SETTINGS, Request
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import LoadSettings
from sdcli.settings.sampling import RANDOM_SEEDS

MAX_PICTURES = 1000

_NUMBER = r"[+-]?(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_RANGE = re.compile(rf"({_NUMBER})\s*-\s*({_NUMBER})\s*(?:\(\s*({_NUMBER})\s*\)|\[\s*([0-9]{{1,20}})\s*\])?")
_TRUTH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_MAY_BE_EMPTY = (*PROMPTS, "upscale_model")


@dataclass(frozen=True)
class Axis:
    key: str  # a setting, or "prompt"
    values: Sequence[Any]
    word: str | None = None  # the text in the prompts that each value replaces

    def label(self, value: object) -> str:
        text = PureWindowsPath(str(value)).name if SETTINGS[self.key].names else _as_text(value)  # sheets get shared
        return ("" if self.word else f"{self.key} ") + (text or "(nothing)")

    @property
    def labels(self) -> list[str]:
        return [*map(self.label, self.values)]


@dataclass(frozen=True)
class Sweep:
    axes: Sequence[Axis]  # across the sheet, then down it
    requests: Sequence[Request]  # row by row
    values: Sequence[Mapping[str, Any]]  # what each request was given, by setting or by replaced word
    settings: Sequence[dict[str, Any]]  # the same as options, with whole prompts

    def remarks(self, index: int) -> list[str]:
        """The labels of one picture, but for its seed."""
        places = reversed(divmod(index, len(self.axes[0].values)))
        return [axis.label(axis.values[at]) for axis, at in zip(self.axes, places, strict=False) if axis.key != "seed"]


def sweep(
    typed: Sequence[str],
    asked: Mapping[str, Any],
    defaults: Mapping[str, Any],
    build: Callable[[Mapping[str, Any]], Request],
) -> Sweep:
    """`build` makes a request of options, over those defaults. All pictures share one seed, unless that is swept."""
    if len(typed) > 2:
        raise RequestError("--sweep may be given once or twice: a sheet has columns and rows.")
    if asked.get("batch_count", 1) > 1:
        raise RequestError("--sweep cannot go with --batch-count. Sweep the seed too, as in --sweep seed=1-4.")
    base = Request(**{name: value for name, value in {**defaults, **asked}.items() if name in (*PROMPTS, "seed")})
    prompts = {name: getattr(base, name) for name in PROMPTS if getattr(base, name) is not None}
    axes = [_axis(text, list(prompts.values())) for text in typed]
    names = [axis.word or axis.key for axis in axes]
    if len(set(names)) < len(names):
        raise RequestError(f"--sweep names {names[0]} twice.")
    if fixed := [axis.key for axis in axes if not axis.word and axis.key in asked]:
        raise RequestError(f"{SETTINGS[fixed[0]].flag} and --sweep both set {fixed[0]}. Leave one out.")
    _check_count(prod(len(axis.values) for axis in axes))

    shared = {**asked, "seed": secrets.randbelow(RANDOM_SEEDS) if base.seed is None else base.seed}
    values, cells = [], []
    for cell in product(*(axis.values for axis in reversed(axes))):
        chosen = list(zip(axes, reversed(cell), strict=True))
        settings = {axis.key: value for axis, value in chosen if not axis.word}
        if words := {axis.word: value for axis, value in chosen if axis.word}:
            settings |= {name: _replaced(settings.get(name, text), words) for name, text in prompts.items()}
        cells.append(settings)
        values.append(dict(zip(names, reversed(cell), strict=True)))
    subseed = secrets.randbelow(RANDOM_SEEDS)
    requests = [
        replace(request, subseed=subseed) if request.subseed_strength and request.subseed is None else request
        for request in (build(shared | cell) for cell in cells)
    ]
    return Sweep(axes, requests, values, cells)


def _axis(text: str, prompts: Sequence[str]) -> Axis:
    typed_key, _, listed = (part.strip() for part in text.partition("="))
    if not typed_key or not listed:
        raise RequestError(f"--sweep takes KEY=VALUES, such as cfg_scale=3,7,11, not {text[:80]!r}.")
    items = [item.strip() for item in next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))]
    _check_count(len(items))
    key = typed_key.lstrip("-").replace("-", "_").lower()
    if key == "prompt":  # webui's "Prompt S/R"
        if not items[0] or not any(_finder([items[0]]).search(prompt) for prompt in prompts):
            raise RequestError(f"--sweep prompt=... replaces its first value, and {items[0]!r} is not in the prompts.")
        return Axis(key, items, items[0])
    if key in SETTINGS:
        setting = SETTINGS[key]
        if key == "batch_count" or setting.names == "picture":
            raise RequestError(f"{key} cannot be swept. Use a job file with sdcli batch.")
        values = [value for item in items if item or key in _MAY_BE_EMPTY for value in _values(setting, item)]
        if not values:
            raise RequestError(f"--sweep {key} has no values.")
        if key in ("seed", "subseed"):  # a random one is drawn now, so that its whole row or column shares it
            values = [secrets.randbelow(RANDOM_SEEDS) if setting.check(seed) is None else seed for seed in values]
        return Axis(key, values)
    if any(_finder([typed_key]).search(prompt) for prompt in prompts):
        return Axis("prompt", items, typed_key)
    if key in settings_of(LoadSettings):
        raise RequestError(f"{key} cannot be swept, since a sweep loads one model on one device.")
    raise RequestError(f"--sweep: {typed_key[:80]!r} is no setting or word of the prompt.{suggestion(key, SETTINGS)}")


def _values(setting: Setting, item: str) -> list[Any]:
    if setting.kind is bool:
        return [setting.check(_TRUTH.get(item.lower(), item))]
    if setting.kind not in (int, float):
        return [item]
    if match := _RANGE.fullmatch(item):
        numbers = _range(*match.groups())
        if setting.kind is int and match[4]:  # evenly spaced whole numbers are rounded down, as in webui
            return [int(number) for number in numbers]
    elif re.fullmatch(_NUMBER, item):
        numbers = [Fraction(item)]
    else:
        raise RequestError(f"--sweep {setting.name} takes numbers and ranges such as 1-5, not {item[:80]!r}.")
    return [int(number) if setting.kind is int and number.denominator == 1 else float(number) for number in numbers]


def _range(start: str, stop: str, step: str | None, count: str | None) -> list[Fraction]:
    """`1-3`, `1-10 (+4)` or `0-1 [3]`. Fractions are exact, so a range never passes or misses its end."""
    first, last = Fraction(start), Fraction(stop)
    if count is not None:
        length, stride = int(count), (last - first) / max(int(count) - 1, 1)
    else:
        stride = Fraction(step or (1 if last >= first else -1))
        length = (last - first) // stride + 1 if stride else 0
    if length < 1:
        raise RequestError(f"--sweep: that step or count does not lead from {start} to {stop}.")
    if length == 1 and first != last and step is None and count is None:
        raise RequestError(f"--sweep: give {start}-{stop} a step or a count, as in 0-1 (+0.25) or 0-1 [5].")
    _check_count(length)
    return [first + index * stride for index in range(length)]


def _check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise RequestError(f"The sweep makes {count:,} pictures, and the limit is {MAX_PICTURES:,}.")


def _finder(words: Sequence[str]) -> re.Pattern[str]:
    """Finds whole words, so that "cat" is not in "cathedral". Scripts without spaces match anywhere."""
    either = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    boundary = r"(?!(?<=[a-zA-Z0-9À-ԯ])[a-zA-Z0-9À-ԯ])"
    return re.compile(f"{boundary}(?:{either}){boundary}")


def _replaced(prompt: str, words: Mapping[str, str]) -> str:
    """In one pass, so that neither axis replaces the other's value."""
    return _finder(list(words)).sub(lambda match: words[match[0]], prompt)


def _as_text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
