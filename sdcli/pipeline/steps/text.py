"""From the prompts' tokens to what the UNet is told about each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sdcli.kernels.backend import Stage
from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning
from sdcli.pipeline.job import Graphs, Runner, State, Step
from sdcli.pipeline.settle import Pass

_MAX_DISAGREEMENT = 1.5


@dataclass(frozen=True)
class EncodeText(Step):
    """Leaves the positive prompt, then the negative if the pass is guided."""

    category = "text"
    name: str
    of: Pass

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        graph = graphs(self.of.model.networks["text"], sum(map(len, self.of.prompts)), self.of.request.clip_skip)
        return {self.name: Stage(graph(), precision="fp32-sums")}

    def run(self, state: State, runner: Runner) -> State:
        model, restore_mean = self.of.model, self.of.request.emphasis == "original"
        tokens = [[token for token, _ in chunk] for chunks in self.of.prompts for chunk in chunks]
        outputs = runner.call(self.name, **model.text_inputs(tokens))
        prompts, first = [], 0
        for chunks in self.of.prompts:
            blocks = [
                [
                    emphasize(outputs[name][index, 0], [weight for _, weight in chunk], restore_mean=restore_mean)
                    for name in model.encoder_names
                ]
                for index, chunk in enumerate(chunks, first)
            ]
            pooled = outputs["pooled"][first, 0, 1 + len(chunks[0])] if "pooled" in outputs else None
            prompts.append(Conditioning(np.block(blocks), pooled))
            first += len(chunks)
        if self.of.guided and len(prompts) == 1:  # SDXL was trained on zeros for the empty prompt
            pooled = None if pooled is None else np.zeros_like(pooled)
            prompts.append(Conditioning(np.zeros_like(np.block(blocks[:1])), pooled))
        return replace(state, prompts=prompts)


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
