"""One pass of the sampler."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from sdcli.errors import NumericError
from sdcli.kernels.backend import Array, Stage, interleaved
from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning
from sdcli.models.tokenizer import POSITIONS
from sdcli.pipeline.controls import Unit
from sdcli.pipeline.events import ProgressEvent
from sdcli.pipeline.job import Graphs, JointStep, Runner, State
from sdcli.pipeline.settle import Pass
from sdcli.pipeline.steps.control import control_inputs
from sdcli.prompts.guidance import Text
from sdcli.sampling import samplers
from sdcli.sampling.brownian import brownian_draws
from sdcli.sampling.denoiser import Denoiser, Guide
from sdcli.sampling.noise import joint_draws, varied
from sdcli.sampling.schedules import Schedule
from sdcli.sampling.traits import TRAITS
from sdcli.settings.sampling import SEEDS

_LATENTS_HELD = 10  # by the most demanding sampler of second order, with a mask
_OUTPUTS = ("positive", "negative")  # the UNet's names for its rows
_PER_PICTURE = frozenset({"latent", "context", "key_counts", "vector"})

_Row = tuple[Text, int]  # a text, and the chunks that it is stretched to
_Seeds = tuple[tuple[int, ...], tuple[int, ...]]  # of a group's pictures, then their subseeds
_Noise = tuple[Floats, Iterator[Floats]]


@dataclass(frozen=True)
class Sample(JointStep):
    category = "sampling"
    name: str
    of: Pass
    _prepared_noise: dict[_Seeds, Future[_Noise]] = field(default_factory=dict, init=False, compare=False)

    @property
    def _rows(self) -> int:
        return 2 if self.of.guidance.has_negative else 1

    @cached_property
    def _schedule(self) -> Schedule:
        return self.of.schedule()

    @cached_property
    def _runs(self) -> list[list[tuple[_Row, ...]]]:
        """For each call of the denoiser until they stop changing, the rows of each run of the UNet."""
        guidance, calls = self.of.guidance, []
        for call in range(guidance.changing_calls):
            texts = guidance.at(call)
            parts = texts[: len(texts) - guidance.has_negative]
            longest = max(text.length for text in parts)
            rows = [(text, longest) for text in parts] + [(text, text.length) for text in texts[len(parts) :]]
            rows += rows[-1:] * (len(rows) % self._rows)
            calls.append([tuple(rows[first : first + self._rows]) for first in range(0, len(rows), self._rows)])
        return calls

    @cached_property
    def _stage_names(self) -> dict[tuple[Unit, ...], str]:
        """A graph for each set of ControlNets that some step has on. The fullest has the pass's own name."""
        sets = dict.fromkeys(self.of.units_by_step or [()])
        names = {on: "_".join([self.name, *([f"control{unit.slot + 1}" for unit in on] or ["plain"])]) for on in sets}
        return names | {max(sets, key=len): self.name}

    @cached_property
    def _distinct_runs(self) -> list[tuple[_Row, ...]]:
        return [*dict.fromkeys(rows for runs in self._runs for rows in runs)]

    @property
    def likeness(self) -> Hashable:
        """The prompts have the same weights, and change at the same calls."""
        numbers = {rows: number for number, rows in enumerate(self._distinct_runs)}
        return *self.of.guidance.weights, *(tuple(numbers[rows] for rows in runs) for runs in self._runs)

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        return {name: self._stage(graphs, units) for units, name in self._stage_names.items()}

    def _stage(self, graphs: Graphs, units: tuple[Unit, ...]) -> Stage:
        of, guided = self.of, self.of.guidance.has_negative
        addons = {"controls": tuple(unit.control(guided=guided) for unit in units), "adapter": of.adapter}
        network = of.model.networks["unet"]
        unet = partial(graphs, network, *of.canvas, self._tokens, circular=of.request.circular, **addons)
        leaner = unet(guided=True, sequential_cfg=True) if guided else None
        graph, spare_bytes = unet(guided=guided)(), self._spare_bytes()
        return Stage(graph, of.request.conv_method, leaner, spare_bytes, of.request.precision, _PER_PICTURE)

    def runs(self, stage: str) -> int:
        steps = zip(self._schedule.sigmas[1:], self.of.units_by_step, strict=True)
        targets = [target for target, units in steps if self._stage_names[units] == stage]
        return len(self._runs[0]) * sum(TRAITS[self.of.sampler].calls if target else 1 for target in targets)

    @cached_property
    def _tokens(self) -> int:
        return POSITIONS * max(text.length for text in self.of.guidance.texts)

    def _spare_bytes(self) -> int:
        of = self.of
        extras = TRAITS[of.sampler].is_third_order + bool(of.request.cfg_rescale) + len(self._runs[0]) - 1
        latents = (_LATENTS_HELD + 2 * extras) * of.cells[0] * of.cells[1] * 4
        other_runs = len(self._distinct_runs) - 1
        return 4 * (latents + other_runs * self._rows * (self._tokens + 2) * of.model.architecture.unet.context)

    def prepare(self, members: Sequence[tuple[Self, State]], pool: Executor) -> None:
        if (seeds := _seeds_of(members)) not in self._prepared_noise:
            self._prepared_noise[seeds] = pool.submit(self._noise, *seeds)

    def run_together(self, members: Sequence[tuple[Self, State]], runner: Runner) -> list[State | NumericError]:
        of, backend, schedule, count = self.of, runner.backend, self._schedule, len(members)
        members = [*members, *[members[-1]] * (runner.pictures - count)]
        states, seeds = [state for _, state in members], _seeds_of(members)
        start = _joined([state.values for state in states])
        denoiser = self._denoiser(members, start, runner)
        prepared = self._prepared_noise.pop(seeds, None)
        first, noise = prepared.result() if prepared else self._noise(*seeds)
        process = samplers.Process(
            denoiser,
            denoiser.unguided,
            backend.weighted_sum,
            lambda: backend.upload(next(noise)),
            TRAITS[of.sampler].eta_from(of.request.eta),
        )
        first *= np.float32(schedule.of_noise)
        x = backend.upload(first if start is None else first + np.float32(schedule.of_input) * start)
        steps = len(schedule.sigmas) - 1
        estimates = partial(denoiser.estimate, count), partial(denoiser.start_estimate, count)
        runner.emit(ProgressEvent(self.name, 0, steps))
        for done, latest in enumerate(samplers.sample(of.sampler, process, x, schedule.sigmas), 1):
            x = latest
            runner.emit(ProgressEvent(self.name, done, steps, *estimates))
        runner.report.steps += count * steps
        latents = backend.download(x[:count])[:, None] * np.float32(schedule.of_result)
        return [
            replace(state, values=latent) if np.isfinite(latent).all() else runner.overflow(self.name)
            for state, latent in zip(states, latents, strict=False)
        ]

    def _noise(self, seeds: Sequence[int], subseeds: Sequence[int]) -> _Noise:
        """For one picture after another on the first axis: the noise to start from, and that of the steps."""
        request, cells, schedule = self.of.request, self.of.cells, self._schedule
        draws = joint_draws(request.rng, seeds, cells)
        first = next(draws)
        if request.subseed_strength:
            first = varied(first, next(joint_draws(request.rng, subseeds, cells)), request.subseed_strength)
        if request.sde_noise == "brownian" and TRAITS[self.of.sampler].is_sde:
            levels = samplers.noise_levels(self.of.sampler, schedule.sigmas)
            draws = brownian_draws(request.rng, seeds, cells, schedule.extremes, levels)
        elif request.ensd:
            draws = joint_draws(request.rng, [(seed + request.ensd) % SEEDS for seed in seeds], cells)
        return first, draws

    def _denoiser(self, members: Sequence[tuple[Self, State]], start: Floats | None, runner: Runner) -> Denoiser:
        of, upload = self.of, runner.backend.upload
        masked, repaint = None, _joined([state.repaint for _, state in members])
        if repaint is not None and start is not None:
            masked = upload(repaint.repeat(4, axis=3)), upload(np.where(repaint > 0, np.float32(0), start))
        guides, prediction = self._guides(members, runner), of.model.settings.prediction
        return Denoiser(runner.backend, guides, of.levels, prediction, of.request.cfg_rescale, masked)

    def _prompt_inputs(self, state: State, number: int) -> dict[str, Floats]:
        """For one of the distinct runs."""
        prompts = [_stretched(state.prompts[text], POSITIONS * chunks) for text, chunks in self._distinct_runs[number]]
        own = self.of.model.step_invariant_inputs(prompts, *self.of.canvas, self.of.cfg_scale)
        return own | {"context": _with_room(own["context"], self._tokens)}

    def _guides(self, members: Sequence[tuple[Self, State]], runner: Runner) -> Callable[[int], list[Guide]]:
        """All go to the device now, so that a change of text costs only the UNet's work on its step-invariant inputs."""
        of, state = self.of, members[0][1]

        def upload(values: Floats) -> Array:
            """What is the same for all pictures. A single row serves them all."""
            return runner.backend.upload(interleaved([values] * len(members)) if len(values) > 1 else values)

        shared, inputs = {name: upload(values) for name, values in state.unet_inputs.items()}, {}
        for number, rows in enumerate(self._distinct_runs):
            each = [step._prompt_inputs(own, number) for step, own in members]
            inputs[rows] = shared | {
                name: runner.backend.upload(interleaved([own[name] for own in each]))
                if name in _PER_PICTURE
                else upload(values)
                for name, values in each[0].items()
            }
        starts = range(0, len(of.guidance.weights), self._rows)
        weights = [
            dict(zip(_OUTPUTS, of.guidance.weights[start : start + self._rows], strict=False)) for start in starts
        ]
        controls = control_inputs(of, state, self._rows, upload)

        def guides(call: int) -> list[Guide]:
            step = min(call // TRAITS[of.sampler].calls, len(of.units_by_step) - 1)
            unet = runner.programs[self._stage_names[of.units_by_step[step]]]
            runs = zip(self._runs[min(call, len(self._runs) - 1)], controls, weights, strict=True)
            return [Guide(unet, inputs[rows] | more, own) for rows, more, own in runs]

        return guides


def _seeds_of(members: Sequence[tuple[Sample, State]]) -> _Seeds:
    return tuple(state.seed for _, state in members), tuple(state.subseed for _, state in members)


def _joined(pictures: Sequence[Floats | None]) -> Floats | None:
    return None if pictures[0] is None else np.concatenate([values for values in pictures if values is not None])


def _stretched(prompt: Conditioning, tokens: int) -> Conditioning:
    """As in webui, the shorter of the parts that AND joins repeat their last row."""
    missing = tokens - len(prompt.context)
    return replace(prompt, context=np.pad(prompt.context, ((0, missing), (0, 0)), "edge")) if missing else prompt


def _with_room(context: Floats, tokens: int) -> Floats:
    """All runs share one graph. Its attention ignores the rows past each prompt's own."""
    missing = tokens - context.shape[2]
    return np.pad(context, ((0, 0), (0, 0), (0, missing), (0, 0))) if missing else context
