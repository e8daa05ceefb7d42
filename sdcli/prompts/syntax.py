"""webui's prompt syntax: (emphasis), [de-emphasis], escapes, BREAK, AND and <lora:name:weight>, in linear time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from math import prod
from typing import NamedTuple

from sdcli.errors import RequestError
from sdcli.prompts.templates import has_wildcards

MAX_WEIGHT, MAX_PARTS = 1000, 32
_ROUND_FACTOR = 1.1
NUMBER = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)"
_EMBEDDING_FOLDERS = r"embedding:(?:[^][()\s,:\\]++\\(?![][()\\]))+"  # Windows' slashes there escape nothing
_PLAIN_TEXT = r"(?>(?:(?!BREAK\b|embedding:)\w++|[^][()\\:\w]++)+)"  # as one piece, for speed
_PIECE = re.compile(
    rf"""\\(?P<escaped>[][()\\])? | (?P<open>[(\[]) | (?P<close>[)\]]) | (?P<break>\bBREAK\b)
       | :\s*+(?P<number>{NUMBER})\s*+(?P<numbered>\)) | {_EMBEDDING_FOLDERS} | {_PLAIN_TEXT} | \w+ | .""",
    re.VERBOSE | re.DOTALL,
)
_NUMBERED = re.compile(rf":\s*+({NUMBER})\s*+\)")
_TAG = re.compile(r"<(lora|lyco|hypernet):([^<>]*+)(>?)", re.IGNORECASE)
_EMBEDDING = re.compile(r"\bembedding:((?>(?:[^][()\s,:|<\\]|\\[][()]|:?[\\/])*))")
_AND = re.compile(r"\bAND\b")
_READ_AS_TEXT = {
    _AND.pattern: "AND is read as a word in a negative prompt, as in webui.",
    "#": "# and what follows it are read as words here, where webui would skip the rest of the line.",
}


class Run(NamedTuple):
    text: str
    weight: float


class LoraTag(NamedTuple):
    name: str
    text_strength: float
    unet_strength: float


@dataclass(frozen=True)
class Prompt:
    sections: Sequence[Sequence[Run]]  # BREAK stands between them
    loras: Sequence[LoraTag]
    notices: Sequence[str]


@lru_cache(8)
def parse(text: str) -> Prompt:
    loras = lora_tags(text)
    text = _TAG.sub("", text)
    sections = [
        [Run("".join(run.text for run in runs), weight) for weight, runs in groupby(section, lambda run: run.weight)]
        for section in _weighted_sections(text)
    ]
    return Prompt(sections, loras, [notice for sign, notice in _READ_AS_TEXT.items() if re.search(sign, text)])


def check(text: str) -> list[LoraTag]:
    """Raises as `parse` does, and gives the tags. Few prompts have brackets enough to need parsing for that."""
    loras, plain = lora_tags(text), _TAG.sub("", text)
    factors = [*[_ROUND_FACTOR] * plain.count("("), *(max(abs(float(x)), 1) for x in _NUMBERED.findall(plain))]
    if prod(factors) > MAX_WEIGHT / 2:
        parse(text)
    return loras


def weighted_parts(prompt: str) -> list[Run]:
    """The parts that AND joins, without LoRA tags. Unlike in webui, a lone part has no weight: "at 12:30" is text."""
    texts = _AND.split(_TAG.sub("", prompt))
    if len(texts) > MAX_PARTS:
        raise RequestError(f"AND joins {len(texts)} prompts here, and the limit is {MAX_PARTS}.")
    return [_weighted_part(text) for text in texts] if texts[1:] else [Run(texts[0], 1.0)]


def _weighted_part(text: str) -> Run:
    words, colon, weight = text.rpartition(":")
    if not (colon and re.fullmatch(NUMBER, weight.strip())):
        return Run(text, 1.0)
    if abs(float(weight)) > MAX_WEIGHT:
        raise RequestError(f"A part of the prompt has a weight of over {MAX_WEIGHT}. Usual ones are 0.5 to 1.5.")
    return Run(words, float(weight))


def newly_syntax(prompt: str, negative: str) -> list[str]:
    """The names of what these prompts hold that sdcli 0.1.0 read as text."""
    found = {"AND": _AND.search(_TAG.sub("", prompt)), "wildcards": has_wildcards(prompt) or has_wildcards(negative)}
    return [name for name, is_there in found.items() if is_there]


def lora_tags(text: str) -> list[LoraTag]:
    return [_lora_tag(tag[0]) for tag in _TAG.finditer(text)]


def split_tags(text: str) -> tuple[list[str], str]:
    """Its LoRA tags as typed, and the one that it leaves unfinished at its end."""
    tags = [*_TAG.finditer(text)]
    half = tags.pop()[0] if tags and not tags[-1][3] and tags[-1].end() == len(text) else ""
    return [tag[0] for tag in tags], half


def split_embeddings(text: str) -> tuple[list[str], str]:
    """The names that it gives after `embedding:`, and the mention that may go on past its end."""
    found = [*_EMBEDDING.finditer(text)]
    half = found.pop()[0] if found and found[-1].end() == len(text) else ""
    return [name for each in found if (name := re.sub(r"\\(?=[][()])", "", each[1]).rstrip("."))], half


def with_lora_renamed(text: str, old: str, new: str) -> str:
    def renamed(tag: re.Match[str]) -> str:
        name, colon, strengths = tag[2].partition(":")
        return f"<{tag[1]}:{new}{colon}{strengths}{tag[3]}" if name.strip() == old else tag[0]

    return _TAG.sub(renamed, text)


@lru_cache(1024)
def _lora_tag(typed: str) -> LoraTag:
    tag = _TAG.match(typed)
    assert tag is not None
    if tag[1].lower() == "hypernet":
        raise RequestError(f"Hypernetworks are not supported. Take {tag[0][:80]} out of the prompt.")
    name, *arguments = (part.strip() for part in tag[2].split(":"))
    strengths = {}
    for position, argument in enumerate(arguments):
        key, _, value = argument.rpartition("=")
        key = key.strip() or {0: "te", 1: "unet"}.get(position, "")
        if key not in ("te", "unet") or not re.fullmatch(NUMBER, value.strip()) or abs(float(value)) > MAX_WEIGHT:
            raise RequestError(f"Cannot read {argument[:40]!r} in {tag[0][:80]}. Write <lora:name:0.8>.")
        strengths[key] = float(value)
    if not name or not tag[3]:
        raise RequestError(f"The tag {tag[0][:80]} is incomplete. Write <lora:name:0.8>.")
    text_strength = strengths.get("te", 1.0)
    return LoraTag(name, text_strength, strengths.get("unet", text_strength))


class _Brackets:
    """One kind of bracket. As in webui, the two kinds nest without regard to each other, and need not be closed."""

    def __init__(self, usual_factor: float) -> None:
        self._usual_factor = usual_factor
        self._parents, self._factors = [0], [1.0]
        self.innermost = 0  # a group's number; 0 is outside all of them

    def open(self) -> None:
        self._parents.append(self.innermost)
        self._factors.append(self._usual_factor)
        self.innermost = len(self._parents) - 1

    def close(self, factor: str | None) -> None:
        if factor is not None:
            self._factors[self.innermost] = float(factor)
        self.innermost = self._parents[self.innermost]

    def weights(self) -> list[float]:
        weights = [1.0]
        for parent, factor in zip(self._parents[1:], self._factors[1:], strict=True):
            weights.append(weights[parent] * factor)
        return weights


def _weighted_sections(text: str) -> Iterator[list[Run]]:
    round_, square = _Brackets(_ROUND_FACTOR), _Brackets(1 / _ROUND_FACTOR)
    kinds = {"(": round_, ")": round_, "[": square, "]": square}
    sections: list[list[tuple[str, int, int]]] = [[]]
    for piece in _PIECE.finditer(text):
        closed = kinds.get(piece["close"] or piece["numbered"])
        if piece["open"]:
            kinds[piece["open"]].open()
        elif closed and closed.innermost:
            closed.close(piece["number"])
        elif piece["break"] and not round_.innermost and not square.innermost:
            sections.append([])
        elif piece[0] != "\\":
            sections[-1].append((piece["escaped"] or piece[0], round_.innermost, square.innermost))

    round_weights, square_weights = round_.weights(), square.weights()
    for section in sections:
        runs = [Run(words, round_weights[inner] * square_weights[outer]) for words, inner, outer in section]
        if not all(abs(run.weight) <= MAX_WEIGHT for run in runs):
            raise RequestError(f"The prompt's brackets make a weight of over {MAX_WEIGHT}. Usual ones are 0.5 to 1.5.")
        yield runs
