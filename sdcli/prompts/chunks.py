"""Tokens in chunks that fit the text encoder, cut where webui cuts them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from sdcli.errors import RequestError
from sdcli.files import name_as_text
from sdcli.library.library import Library
from sdcli.models.adapters.embeddings import WrongFamily, bundles, read_embedding
from sdcli.models.containers.contents import Contents
from sdcli.models.containers.file import WeightsFile
from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from sdcli.models.model import Model, Token
from sdcli.models.tokenizer import CHUNK_TOKENS, COMMA, tokenize
from sdcli.prompts.syntax import Prompt, parse

MAX_CHUNKS = 64
# No shorter prompt passes MAX_CHUNKS: a token takes at least a byte, and chunks are over half full.
_SAFE_BYTES = MAX_CHUNKS * CHUNK_TOKENS // 2
_COMMA_BACKTRACK = 20  # a cut moves back to a comma among a full chunk's last so many tokens
_KEPT_EMBEDDINGS = 256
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
    for end in range(len(chunk), len(chunk) - _COMMA_BACKTRACK, -1):
        if chunk[end - 1].token == COMMA:
            phrase, chunk[end:] = chunk[end:], []
            return phrase
    return []


class Tokenized(NamedTuple):
    chunks: list[Chunk]
    embeddings: list[WeightsFile]
    notices: list[str]  # the prompt's own, and those about its embeddings


class _Name(NamedTuple):
    """A word that stands for an embedding: a file's name, or one that a LoRA bundles."""

    ids: list[int]
    word: str
    lora: Contents | None = None


class PromptReader:
    """Tokenizes prompts for one model, putting embeddings in the place of their names."""

    def __init__(self, model: Model, library: Library, *, remembers: bool = False) -> None:
        """If it `remembers`, it looks for each file once, and so misses later changes."""
        self._model, self._library = model, library
        self._listed = cache(library.embeddings) if remembers else library.embeddings
        self._contents = lru_cache(_KEPT_EMBEDDINGS * remembers)(self._open)
        self._vectors = lru_cache(_KEPT_EMBEDDINGS)(partial(read_embedding, model=model))
        self._files: Sequence[Path] | None = None
        self._names: dict[int, list[_Name]] = {}

    def read(self, prompt: Prompt, loras: Sequence[Contents] = ()) -> Tokenized:
        """The embeddings bundled in `loras` count too. As in webui, a file of the same name comes first."""
        self._refresh_names()
        bundled = _by_first_token((word, lora) for lora in loras for word in bundles(lora))
        result = Tokenized([], [], list(prompt.notices))

        def units(runs: Iterable[tuple[str, float]]) -> Iterator[list[Weighted]]:
            for text, weight in runs:
                for unit in self._units(text, bundled, result):
                    yield [Weighted(token, weight) for token in unit]

        return result._replace(chunks=pack([units(runs) for runs in prompt.sections]))

    def embeddings_in(self, text: str) -> list[WeightsFile]:
        """As `read` finds them, with its errors, but with no chunks for a prompt that is plainly short enough."""
        if len(text.encode()) + text.count("BREAK") * CHUNK_TOKENS > _SAFE_BYTES:
            return self.read(parse(text)).embeddings
        self._refresh_names()
        result = Tokenized([], [], [])
        if self._names or "embedding:" in text:
            for run in chain(*parse(text).sections):
                self._units(run.text, {}, result)
        return result.embeddings

    def find(self, name: str) -> Path:
        return self._library.find("embedding", name, prefer=self._fits)

    def _refresh_names(self) -> None:
        if (files := self._listed()) is not self._files:
            self._files, self._names = files, _by_first_token((path.stem, None) for path in files)

    def _units(self, text: str, bundled: Mapping[int, list[_Name]], result: Tokenized) -> list[Sequence[Token]]:
        units: list[Sequence[Token]] = []
        for index, part in enumerate(_EXPLICIT_EMBEDDING.split(text) if "embedding:" in text else [text]):
            if index % 2:
                units.append(self._from_file(part, result))
                continue
            ids, done = tokenize(part), 0
            for start in [at for at, first in enumerate(ids) if first in self._names or first in bundled]:
                names = (*self._names.get(ids[start], ()), *bundled.get(ids[start], ()))
                fitting = [name for name in names if start >= done and ids[start : start + len(name.ids)] == name.ids]
                if match := fitting and self._longest(fitting, result):
                    units += [*zip(ids[done:start]), match[0]]
                    done = start + match[1]
            units += zip(ids[done:])
        return units

    def _longest(self, names: list[_Name], result: Tokenized) -> tuple[list[Token], int] | None:
        """The vectors of the longest name that fits the model, and how many tokens it takes."""
        for ids, word, lora in sorted(names, key=lambda name: -len(name.ids)):
            try:
                return read_embedding(lora, self._model, word) if lora else self._from_file(word, result), len(ids)
            except WrongFamily as error:
                if (notice := f"{error}. It is not used, and its name is read as words.") not in result.notices:
                    result.notices.append(notice)
        return None

    def _from_file(self, name: str, result: Tokenized) -> list[Token]:
        contents = self._contents(name)
        vectors = self._vectors(contents)
        result.embeddings.append(contents.file)
        return vectors

    def _open(self, name: str) -> Contents:
        return open_file(self.find(name))

    def _fits(self, path: Path) -> bool:
        """Users keep one name for several families, in a folder for each."""
        try:
            return bool(self._vectors(open_file(path)))
        except ModelError as error:
            return not isinstance(error, WrongFamily)  # a damaged file is reported, not passed over


def _by_first_token(words: Iterable[tuple[str, Contents | None]]) -> dict[int, list[_Name]]:
    names = defaultdict(list)
    for word, lora in dict.fromkeys(words):
        if ids := tokenize(name_as_text(word)):
            names[ids[0]].append(_Name(ids, word, lora))
    return names
