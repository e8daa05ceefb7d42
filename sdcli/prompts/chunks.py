"""Tokens in chunks that fit the text encoder, cut where webui cuts them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sdcli.errors import RequestError
from sdcli.files import name_as_text
from sdcli.models.adapters.embeddings import read_embedding
from sdcli.models.containers.contents import Contents
from sdcli.models.containers.file import WeightsFile
from sdcli.models.containers.reader import open_file
from sdcli.models.model import Model, Token
from sdcli.models.tokenizer import CHUNK_TOKENS, COMMA, tokenize
from sdcli.prompts.library import Library
from sdcli.prompts.syntax import Prompt

MAX_CHUNKS = 64
_COMMA_REACH = 20
_EXPLICIT_EMBEDDING = re.compile(r"\bembedding:([^\s,]*[^\s,.])")  # ComfyUI's spelling


class Weighted(NamedTuple):
    token: Token
    weight: float


Chunk = list[Weighted]


def pack(sections: Sequence[Iterable[Sequence[Weighted]]]) -> list[Chunk]:
    """Each section is made of units that stay in one piece: a token, or an embedding's vectors."""
    chunks: list[Chunk] = []
    for section in sections:
        chunks.append([])
        for unit in section:
            if len(chunks[-1]) == CHUNK_TOKENS and unit[0].token != COMMA:
                chunks.append(_take_last_phrase(chunks[-1]))
            if chunks[-1] and len(chunks[-1]) + len(unit) > CHUNK_TOKENS:
                chunks.append([])
            for token in unit:
                if len(chunks[-1]) == CHUNK_TOKENS:
                    chunks.append([])
                chunks[-1].append(token)
            if len(chunks) > MAX_CHUNKS:
                break
    if len(chunks) > 1 and not chunks[-1]:
        chunks.pop()
    if len(chunks) > MAX_CHUNKS:
        raise RequestError(f"The prompt takes more than {MAX_CHUNKS} chunks of {CHUNK_TOKENS} tokens. Shorten it.")
    return chunks


def _take_last_phrase(chunk: Chunk) -> Chunk:
    for end in range(len(chunk), len(chunk) - _COMMA_REACH, -1):
        if chunk[end - 1].token == COMMA:
            phrase, chunk[end:] = chunk[end:], []
            return phrase
    return []


class PromptReader:
    """Tokenizes prompts for one model, putting embeddings in the place of their names."""

    def __init__(self, model: Model, embeddings: Library) -> None:
        self._model, self._library = model, embeddings
        self._vectors: dict[Contents, list[Token]] = {}

    def read(self, prompt: Prompt) -> tuple[list[Chunk], list[WeightsFile]]:
        """The chunks, and the embedding files in them."""
        used: list[WeightsFile] = []
        sections = [
            ([Weighted(token, weight) for token in unit] for text, weight in runs for unit in self._units(text, used))
            for runs in prompt.sections
        ]
        return pack(sections), used

    def _units(self, text: str, used: list[WeightsFile]) -> Iterator[Sequence[Token]]:
        for index, part in enumerate(_EXPLICIT_EMBEDDING.split(text)):
            for unit in [self._library.find(part)] if index % 2 else self._with_bare_names(tokenize(part)):
                if isinstance(unit, Path):
                    contents = open_file(unit)
                    used.append(contents.file)
                    yield self._embedding(contents)
                else:
                    yield [unit]

    def _with_bare_names(self, ids: list[int]) -> Iterator[int | Path]:
        position = 0
        while position < len(ids):
            for spelling, name in self._names.get(ids[position], ()):
                if ids[position : position + len(spelling)] == spelling:
                    yield self._library.find(name)
                    position += len(spelling)
                    break
            else:
                yield ids[position]
                position += 1

    @cached_property
    def _names(self) -> dict[int, list[tuple[list[int], str]]]:
        """Embeddings by the first token of their names, longest first."""
        spelled = [(tokenize(name_as_text(path.stem)), path.stem) for path in self._library.files()]
        names = defaultdict(list)
        for spelling, name in sorted(spelled, key=lambda pair: -len(pair[0])):
            if spelling:
                names[spelling[0]].append((spelling, name))
        return names

    def _embedding(self, contents: Contents) -> list[Token]:
        if contents not in self._vectors:
            self._vectors[contents] = read_embedding(contents, self._model)
        return self._vectors[contents]
