"""From the text encoders' outputs to what the UNet is told about each prompt."""

from collections.abc import Mapping, Sequence

import numpy as np

from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning
from sdcli.pipeline.job import Job

_MAX_DISAGREEMENT = 1.5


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


def conditionings(job: Job, outputs: Mapping[str, Floats], encoders: Sequence[str]) -> list[Conditioning]:
    """The positive, then the negative if the job is guided. `outputs` holds all prompts' chunks in a row."""
    restore_mean = job.request.emphasis == "original"
    prompts, first = [], 0
    for chunks in job.prompts:
        blocks = [
            [
                emphasize(outputs[name][first + index, 0], [weight for _, weight in chunk], restore_mean=restore_mean)
                for name in encoders
            ]
            for index, chunk in enumerate(chunks)
        ]
        pooled = outputs["pooled"][first, 0, 1 + len(chunks[0])] if "pooled" in outputs else None
        prompts.append(Conditioning(np.block(blocks), pooled))
        first += len(chunks)
    if job.guided and len(prompts) == 1:  # SDXL was trained on zeros for the empty prompt
        positive, rows = prompts[0], outputs[encoders[0]].shape[2]
        pooled = None if positive.pooled is None else np.zeros_like(positive.pooled)
        prompts.append(Conditioning(np.zeros_like(positive.context[:rows]), pooled))
    return prompts
