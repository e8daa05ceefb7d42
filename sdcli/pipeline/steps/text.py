"""From the prompts' tokens to what the UNet is told about each."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from sdcli.kernels.backend import Stage
from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning, Token
from sdcli.pipeline.job import Graphs, QueuedStep, Runner, State
from sdcli.pipeline.settle import Pass
from sdcli.prompts.chunks import Chunk
from sdcli.prompts.guidance import ZEROS, Text

_MAX_DISAGREEMENT = 1.5


@dataclass(frozen=True)
class EncodeText(QueuedStep):
    """Leaves the conditioning for every text of the passes. Each distinct chunk of tokens is encoded once."""

    category = "text"
    name: str
    of: Pass
    second: Pass | None = None  # on the same model
    _prepared: list[Future[dict[str, Floats]]] = field(default_factory=list, init=False, compare=False)  # one at most

    @cached_property
    def _texts(self) -> list[Text]:
        return [*dict.fromkeys(text for each in (self.of, self.second) if each for text in each.guidance.texts)]

    @cached_property
    def _tokens(self) -> dict[Hashable, list[Token]]:
        rows = {_key(chunk): [token for token, _ in chunk] for text in self._texts for chunk in text.chunks}
        if len(rows) == 1 and self.of.guidance.has_negative and ZEROS not in self._texts:
            rows[None] = []  # two empty prompts keep the graph of two short ones, which saves a new plan
        return rows

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        graph = graphs(self.of.model.networks["text"], len(self._tokens), self.of.request.clip_skip)
        return {self.name: Stage(graph(), precision="fp32-sums")}

    def _inputs(self) -> dict[str, Floats]:
        return self.of.model.text_inputs([*self._tokens.values()])

    def prepare(self, members: Sequence[tuple[Self, State]], pool: Executor) -> None:
        for step, _ in members:
            if not step._prepared:
                step._prepared.append(pool.submit(step._inputs))

    def start(self, state: State, runner: Runner) -> Callable[[], State]:
        outputs = runner.start_call(self.name, **self._prepared[0].result() if self._prepared else self._inputs())
        return lambda: self._with_prompts(state, outputs())

    def _with_prompts(self, state: State, outputs: Mapping[str, Floats]) -> State:
        encoded = {key: {name: rows[i, 0] for name, rows in outputs.items()} for i, key in enumerate(self._tokens)}
        prompts = {text: self._conditioning(text.chunks, encoded) for text in self._texts if text.chunks}
        if ZEROS in self._texts:
            model = self._conditioning(self._texts[0].chunks[:1], encoded)
            pooled = None if model.pooled is None else np.zeros_like(model.pooled)
            prompts[ZEROS] = Conditioning(np.zeros_like(model.context), pooled)
        return replace(state, prompts=prompts)

    def _conditioning(self, chunks: Sequence[Chunk], encoded: Mapping[Hashable, Mapping[str, Floats]]) -> Conditioning:
        restore_mean = self.of.request.emphasis == "original"
        blocks = [
            [
                emphasize(encoded[_key(chunk)][name], [weight for _, weight in chunk], restore_mean=restore_mean)
                for name in self.of.model.encoder_names
            ]
            for chunk in chunks
        ]
        pooled = encoded[_key(chunks[0])].get("pooled")
        return Conditioning(np.block(blocks), None if pooled is None else pooled[1 + len(chunks[0])])


def _key(chunk: Chunk) -> Hashable:
    return tuple(token if isinstance(token, int) else -id(token) for token, _ in chunk)


def emphasize(rows: Floats, weights: Sequence[float], *, restore_mean: bool) -> Floats:
    """webui's weighting of one chunk's [77, channels] output, whose first row is the start token's."""
    if all(weight == 1 for weight in weights):
        return rows
    weighted = rows.copy()
    weighted[1 : 1 + len(weights)] *= np.array(weights, np.float32)[:, None]
    if not restore_mean:
        return weighted
    # The change in the mean stands for the change in size. Near zero it is arbitrary, so the size itself is restored.
    old_mean, new_mean = float(rows.mean(dtype=np.float64)), float(weighted.mean(dtype=np.float64))
    by_size = float(np.abs(rows).mean() / np.abs(weighted).mean())
    by_mean = old_mean / new_mean if new_mean else 0.0
    is_sane = 1 / _MAX_DISAGREEMENT <= by_mean / by_size <= _MAX_DISAGREEMENT
    return weighted * np.float32(by_mean if is_sane else by_size)
