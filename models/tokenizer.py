"""CLIP's byte-pair encoding, which every family shares.

The vocabulary follows from the merge list: 256 bytes, the same again at the end of a word, then one token a merge.
So there is nothing to build but one dictionary: the first prompt takes 15 ms, against 160 ms with `tokenizers`.
Text is first repaired by ftfy, as in CLIP's training and in webui. For clean text the ids are that library's, except
that a word's last capital sigma becomes a final sigma, as in CLIP's own code.
"""

import re
import unicodedata
from functools import cache, lru_cache
from heapq import heapify, heappop, heappush
from itertools import count
from pathlib import Path

COMMA, START, END = 267, 49406, 49407
VOCABULARY = 49408
CHUNK_TOKENS = 75
POSITIONS = CHUNK_TOKENS + 2

_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)|[a-z]+|[0-9]|[^\sa-z0-9]+", re.ASCII)
_ASCII_TO_REPAIR = re.compile(r"&#?\w+;|[\x00-\x08\x0b\x0e-\x1f\x7f]")  # HTML entities and control characters
_WORD_END = "</w>"

# The merge list spells printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_ORDER = _PRINTABLE + sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_IDS = {byte: token for token, byte in enumerate(_BYTE_ORDER)}
_ALPHABET = [chr(code) for code in _PRINTABLE + list(range(256, 512 - len(_PRINTABLE)))]


def tokenize(text: str) -> list[int]:
    """The ids of the text, with no start or end token."""
    return _ids(clean(text))


def clean(text: str) -> str:
    """Straightens quotes, narrows full-width marks, decodes HTML entities and undoes wrong encodings."""
    if text.isascii() and not _ASCII_TO_REPAIR.search(text):
        return text
    import ftfy  # slow to import, and most prompts do not need it

    return ftfy.fix_text(text)


def is_changed_by_cleaning(text: str) -> bool:
    """Whether sdcli 0.1.0, which did not clean text, read it as other tokens."""
    return (cleaned := clean(text)) != text and _ids(cleaned) != _ids(text)


def _ids(text: str) -> list[int]:
    text = unicodedata.normalize("NFC", text).lower()
    if text.isascii():
        words = _WORD.findall(text)
    else:
        words = [text[slice(*word.span())] for word in _WORD.finditer("".join(map(_ascii_of_same_class, text)))]
    return [token for word in words for token in _merge(word)]


def _ascii_of_same_class(character: str) -> str:
    """`re` has no classes for Unicode's letters and numbers."""
    if character.isascii():
        return character
    return "a" if character.isalpha() else "0" if character.isnumeric() else " " if character.isspace() else "!"


@cache
def _merges() -> dict[str, int]:
    """From "left right" to the id of the joined token. Lower ids merge first."""
    lines = (Path(__file__).parent / "data" / "clip_merges.txt").read_text(encoding="utf-8").splitlines()
    return dict(zip(lines, count(512)))


@lru_cache(1 << 15)
def _merge(word: str) -> list[int]:
    """Join neighbours, best pair first. A linked list and a heap keep a very long word fast."""
    ids = [_BYTE_IDS[byte] for byte in word.encode(errors="replace")]
    merges, size = _merges(), len(ids)
    pieces = [_ALPHABET[token] for token in ids] + [""]  # an empty piece was merged away, or lies past either end
    ids[-1] += 256
    pieces[size - 1] += _WORD_END
    before, after = list(range(-1, size)), [*range(1, size + 1), size]

    def joined(left: int) -> int | None:
        return merges.get(f"{pieces[left]} {pieces[after[left]]}")

    pairs = [(token, left) for left in range(size) if (token := joined(left))]
    heapify(pairs)
    while pairs:
        token, left = heappop(pairs)
        if joined(left) != token:
            continue
        right = after[left]
        ids[left], pieces[left], pieces[right] = token, pieces[left] + pieces[right], ""
        after[left], before[after[right]] = after[right], left
        for neighbour in (before[left], left):
            if token := joined(neighbour):
                heappush(pairs, (token, neighbour))
    return [token for token, piece in zip(ids, pieces, strict=False) if piece]
