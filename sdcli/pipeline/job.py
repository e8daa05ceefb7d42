"""A job is a list of steps. It plans their graphs together, and runs them for one seed after another."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import ClassVar

import numpy as np
from PIL import Image

from sdcli.errors import NumericError
from sdcli.kernels.backend import Array, Backend, Duration, Plan, Program, Stage
from sdcli.kernels.graph import Graph
from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning
from sdcli.pipeline.device import Device
from sdcli.pipeline.events import Listener, ProgressEvent
from sdcli.pipeline.report import MIB, Report
from sdcli.prompts.guidance import Text

# From a network and its arguments to a function that builds that graph once.
Graphs = Callable[..., Callable[[], Graph]]


def graph_cache() -> Graphs:
    """Keeps recent graphs, since back ends know a plan or a program by its graph's identity."""
    return lru_cache(32)(lambda network, *arguments, **options: cache(partial(network, *arguments, **options)))


@dataclass(frozen=True)
class State:
    """What a step hands to the next. It is on the host, so no stage pays for another's arrays."""

    seed: int = 0
    subseed: int = 0
    image: Image.Image = field(default_factory=Image.Image)  # at first the input picture, at last the result
    values: Floats | None = None  # a latent, or a picture in floats. None while there is only noise to start from
    repaint: Floats | None = None  # 1 on the latent's cells under the mask
    prompts: Mapping[Text, Conditioning] = field(default_factory=dict)
    unet_inputs: Mapping[str, Floats] = field(default_factory=dict)  # step-invariant ones, besides the prompts
    encoded: Mapping[Hashable, Mapping[str, Floats]] = field(default_factory=dict)  # hints and a reference picture


@dataclass(frozen=True)
class Runner:
    """A job's loaded stages, by their names."""

    backend: Backend
    programs: Mapping[str, Program]
    plan: Plan | None
    report: Report
    emit: Listener

    def call(self, stage: str, **inputs: Floats) -> dict[str, Floats]:
        outputs = self.programs[stage](**{name: self.backend.upload(values) for name, values in inputs.items()})
        return {name: self.download(stage, array) for name, array in outputs.items()}

    def download(self, stage: str, array: Array) -> Floats:
        values = self.backend.download(array)
        if not np.isfinite(values).all():
            layers = self.plan.layers if self.plan else ()
            raise NumericError(stage, any(layer.half_sums for layer in layers if layer.stage == stage))
        return values


class Step:
    category: ClassVar[str | None] = None  # the report's row for its time and memory
    uses_seed: ClassVar[bool] = False  # the steps before the first that does run once for all pictures

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        """The graphs that it runs, with how to plan them."""
        return {}

    def runs(self, stage: str) -> int:
        """How often it runs that stage for one picture."""
        return 1

    def run(self, state: State, runner: Runner) -> State:
        raise NotImplementedError


class Job:
    def __init__(self, steps: Sequence[Step], graphs: Graphs, image: Image.Image | None = None) -> None:
        self._steps, self._start = list(steps), State() if image is None else State(image=image)
        needs = [(name, stage, step) for step in steps for name, stage in step.stages(graphs).items()]
        self.stages = {name: stage for name, stage, _ in needs}  # in the order in which they first run
        self._categories = {name: step.category for name, _, step in needs}
        self._uses = [(step, name) for name, _, step in needs]

    def runs(self) -> dict[str, int]:
        """How often each stage runs for one picture."""
        return {stage: sum(step.runs(name) for step, name in self._uses if name == stage) for stage in self.stages}

    def estimate(self, durations: Mapping[str, Duration]) -> dict[str, float]:
        """Each stage's seconds for one picture."""
        return {name: durations[name].setup + runs * durations[name].run for name, runs in self.runs().items()}

    def needs(self, plan: Plan) -> Report:
        """A plan's memory and concessions. The stages of one category count as the largest of them."""
        report, memory = Report(concessions=list(plan.concessions)), plan.memory
        sizes = [(self._categories[name], size) for name, size in memory.stages.items()]
        for name, size in [*sizes, ("weights", memory.weights), ("peak", memory.peak), ("host", memory.host)]:
            report.memory[f"{name}_mib"] = max(round(size / MIB, 2), report.memory.get(f"{name}_mib", 0))
        return report

    def load(self, device: Device, report: Report, emit: Listener) -> Runner:
        """Call it before each `run`, since another job may have used the device meanwhile."""
        with report.timing("load"):
            report.device = device.backend.name
        if not self.stages:
            return Runner(device.backend, {}, None, report, emit)
        plan, programs = device.load(self.stages, report, lambda *progress: _tell(emit, *progress))
        report.add(self.needs(plan))
        return Runner(device.backend, programs, plan, report, emit)

    def run(self, runner: Runner, seed: int, subseed: int = 0) -> Image.Image:
        def take(step: Step, state: State) -> State:
            with runner.report.timing(step.category) if step.category else nullcontext():
                return step.run(state, runner)

        while self._steps[1:] and not self._steps[0].uses_seed:
            self._start = take(self._steps[0], self._start)
            del self._steps[0]
        state = replace(self._start, seed=seed, subseed=subseed)
        for step in self._steps:
            state = take(step, state)
        return state.image


def _tell(emit: Listener, task: str, done: int, total: int) -> None:
    emit(ProgressEvent(task, done, total))
