"""What guides a pass: each part of the prompt and the negative prompt, with a weight and a text for every step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isclose
from typing import NamedTuple

from sdcli.errors import RequestError
from sdcli.models.containers.file import WeightsFile
from sdcli.models.model import Model
from sdcli.prompts.chunks import Chunk, PromptReader
from sdcli.prompts.editing import Clock, Edited
from sdcli.prompts.syntax import parse, weighted_parts

MAX_CHUNKS_IN_ALL = 512


@dataclass(frozen=True)
class Text:
    """One version of a prompt, with its edits resolved."""

    words: str | None
    length: int  # in chunks
    chunks: Sequence[Chunk] = field(compare=False)


ZEROS = Text(None, 1, ())  # is not encoded: SDXL was trained on zeros for the empty prompt
_Versions = Sequence[Text]  # one for each step from the first, or one for all


class Guidance(NamedTuple):
    """The denoised latent is the sum of each weight times the estimate under its text."""

    weights: Sequence[float]
    versions: Sequence[_Versions]
    has_negative: bool  # it is then the last of the weights and versions

    @property
    def texts(self) -> list[Text]:
        return [*dict.fromkeys(text for versions in self.versions for text in versions)]

    @property
    def changing_calls(self) -> int:
        """How many calls of the denoiser can differ in their texts. All later ones repeat the last."""
        return max(map(len, self.versions)) + 1

    def at(self, call: int) -> tuple[Text, ...]:
        """As in webui, calls 0 and 1 of the denoiser are both step 1."""
        return tuple(versions[min(max(call, 1), len(versions)) - 1] for versions in self.versions)


class GuidanceReader:
    """Reads the prompts of one request. Each distinct text is tokenized once."""

    def __init__(self, model: Model, reader: PromptReader, notify: Callable[[str], None]) -> None:
        self._model, self._reader, self._notify = model, reader, notify
        self._chunks: dict[str, list[Chunk]] = {}
        self._notices: set[str] = set()
        self.embeddings: list[WeightsFile] = []

    def read(self, prompt: str, negative: str, cfg_scale: float, clock: Clock, *, needs_negative: bool) -> Guidance:
        parts, scale = weighted_parts(prompt), 1.0 if self._model.embeds_guidance else cfg_scale
        weights, versions = [scale * weight for _, weight in parts], [self._versions(text, clock) for text, _ in parts]
        if isclose(sum(weights), 1) and not needs_negative:
            if negative.strip():
                self._notify_once("The negative prompt has no effect, since this run makes no negative pass.")
            return Guidance(weights, versions, has_negative=False)
        is_zeros = self._model.family.zero_empty_negative and not negative.strip()
        versions.append([ZEROS] if is_zeros else self._versions(negative, clock))
        return Guidance([*weights, 1 - sum(weights)], versions, has_negative=True)

    def _versions(self, prompt: str, clock: Clock) -> _Versions:
        """The prompt at each step. As in webui, all versions are padded with empty chunks to the longest one."""
        edited = Edited(prompt)
        if edited.is_turned_off:
            self._notify_once(
                r"A | outside [one|other] makes all the prompt's edits plain text, as in webui. Write it as \|."
            )
        steps = edited.texts(clock)
        chunks = {words: self._tokenized(words) for words in dict.fromkeys(steps)}
        length = max(map(len, chunks.values()))
        texts = {words: Text(words, length, own + [[]] * (length - len(own))) for words, own in chunks.items()}
        return [texts[words] for words in steps]

    def _tokenized(self, words: str) -> list[Chunk]:
        if words not in self._chunks:
            self._chunks[words], embeddings, notices = self._reader.read(parse(words), self._model.loras)
            self.embeddings = [*dict.fromkeys([*self.embeddings, *embeddings])]
            for notice in notices:
                self._notify_once(notice)
            if sum(map(len, self._chunks.values())) > MAX_CHUNKS_IN_ALL:
                raise RequestError(f"The prompts' versions take more than {MAX_CHUNKS_IN_ALL} chunks. Use fewer edits.")
        return self._chunks[words]

    def _notify_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self._notify(notice)
