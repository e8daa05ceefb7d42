"""One pass of the sampler."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sdcli.kernels.backend import Stage
from sdcli.models.tokenizer import POSITIONS
from sdcli.pipeline.events import ProgressEvent
from sdcli.pipeline.job import Graphs, Runner, State, Step
from sdcli.pipeline.settle import Pass
from sdcli.sampling import noise, samplers
from sdcli.sampling.denoiser import Denoiser, Guide

_LATENTS_HELD = 10  # by the most demanding sampler, with a mask


@dataclass(frozen=True)
class Sample(Step):
    category, uses_seed = "sampling", True
    name: str
    of: Pass

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        of, tokens = self.of, POSITIONS * max(map(len, self.of.prompts))
        unet = partial(graphs, of.model.networks["unet"], *of.canvas, tokens, circular=of.request.circular)
        leaner = unet(guided=True, sequential_cfg=True) if of.guided else None
        spare_bytes = _LATENTS_HELD * of.cells[0] * of.cells[1] * 4 * 4
        return {
            self.name: Stage(
                unet(guided=of.guided)(), of.request.conv_method, leaner, spare_bytes, of.request.precision
            )
        }

    def run(self, state: State, runner: Runner) -> State:
        backend, sigmas = runner.backend, self.of.sigmas()
        denoiser = self._denoiser(state, runner)
        draws = noise.draws(self.of.request.rng, state.seed, *self.of.cells)
        process = samplers.Process(denoiser, backend.weighted_sum, lambda: backend.upload(next(draws)))
        first = next(draws) * np.float32(sigmas[0])
        x, steps = backend.upload(first if state.values is None else first + state.values), len(sigmas) - 1
        runner.emit(ProgressEvent(self.name, 0, steps))
        for done, latest in enumerate(samplers.BY_NAME[self.of.sampler](process, x, sigmas), 1):
            x = latest
            runner.emit(ProgressEvent(self.name, done, steps, denoiser.estimate))
        runner.report.steps += steps
        return replace(state, values=runner.download(self.name, x))

    def _denoiser(self, state: State, runner: Runner) -> Denoiser:
        of, upload = self.of, runner.backend.upload
        inputs = {**of.model.step_invariant_inputs(state.prompts, *of.canvas, of.cfg_scale), **state.unet_inputs}
        weights = {"positive": of.cfg_scale, "negative": 1 - of.cfg_scale} if of.guided else {"positive": 1.0}
        guide = Guide(runner.programs[self.name], {name: upload(values) for name, values in inputs.items()}, weights)
        masked = None
        if state.repaint is not None and state.values is not None:
            kept = np.where(state.repaint > 0, np.float32(0), state.values)
            masked = upload(state.repaint.repeat(4, axis=3)), upload(kept)
        prediction = of.model.settings.prediction
        return Denoiser(runner.backend, lambda call: [guide], of.levels, prediction, of.request.cfg_rescale, masked)
