"""A job is a list of steps. It plans their graphs together."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import ClassVar, Self

import numpy as np
from PIL import Image

from sdcli.errors import NumericError
from sdcli.kernels.backend import Array, Backend, Duration, Plan, Program, Stage
from sdcli.kernels.graph import Graph
from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning
from sdcli.pictures.geometry import Box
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
    pictures: int = 1  # that the stages of joint steps take at once

    def start(self, stage: str, **inputs: Floats) -> dict[str, Array]:
        return self.programs[stage](**{name: np.ascontiguousarray(x, np.float32) for name, x in inputs.items()})

    def call(self, stage: str, **inputs: Floats) -> dict[str, Floats]:
        return self._finite(stage, {name: self.backend.download(x) for name, x in self.start(stage, **inputs).items()})

    def start_call(self, stage: str, **inputs: Floats) -> Callable[[], dict[str, Floats]]:
        """The same with the waiting left for later, for outputs that are small."""
        pending = {name: self.backend.start_download(array) for name, array in self.start(stage, **inputs).items()}
        return lambda: self._finite(stage, {name: finish() for name, finish in pending.items()})

    def start_image(self, stage: str, picture: Array, box: Box, black: float = -1) -> Callable[[], Image.Image]:
        """That part of a network's picture, where white is 1."""
        pending, (left, top, right, bottom) = self.backend.start_bytes(picture, black), box

        def finish() -> Image.Image:
            image = Image.new("RGB", (right - left, bottom - top))  # its pages are faulted in while the card works
            with pending as levels:
                if levels is not None:
                    image.frombytes(levels[top:].reshape(-1)[4 * left :].data, "raw", "RGBX", levels.strides[0])
                    return image
            raise self.overflow(stage)

        return finish

    def _finite(self, stage: str, outputs: dict[str, Floats]) -> dict[str, Floats]:
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise self.overflow(stage)
        return outputs

    def overflow(self, stage: str) -> NumericError:
        layers = self.plan.layers if self.plan else ()
        return NumericError(stage, any(layer.half_sums or layer.is_int8 for layer in layers if layer.stage == stage))


class Step:
    category: ClassVar[str | None] = None  # the report's row for its time and memory
    uses_seed: ClassVar[bool] = False  # the steps before the first that does run once for all pictures

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        """The graphs that it runs, with how to plan them."""
        return {}

    def runs(self, stage: str) -> int:
        """How often it runs that stage for one picture."""
        return 1

    def prepare(self, members: Sequence[tuple[Self, State]], pool: Executor) -> None:
        """May give the pool the host's part of a group's work, ahead of its turn. The states hold only seeds."""

    def run(self, state: State, runner: Runner) -> State:
        raise NotImplementedError

    def timing(self, report: Report) -> AbstractContextManager[None]:
        return report.timing(self.category) if self.category else nullcontext()


class QueuedStep(Step):
    """Leaves the waiting for later, so that the device can work on the next picture of a group meanwhile."""

    def start(self, state: State, runner: Runner) -> Callable[[], State]:
        raise NotImplementedError

    def run(self, state: State, runner: Runner) -> State:
        return self.start(state, runner)()


class JointStep(Step):
    """Can take the pictures of a group at once, in those of its stages that have inputs for each picture."""

    uses_seed = True

    @property
    def likeness(self) -> Hashable:
        """What must be equal for that, besides the stages and all settings but the prompts and seeds."""
        raise NotImplementedError

    def run_together(self, members: Sequence[tuple[Self, State]], runner: Runner) -> list[State | NumericError]:
        """There may be fewer members than `runner.pictures`. This step is the first one's."""
        raise NotImplementedError

    def run(self, state: State, runner: Runner) -> State:
        (result,) = self.run_together([(self, state)], runner)
        if isinstance(result, NumericError):
            raise result
        return result


class Job:
    def __init__(self, steps: Sequence[Step], graphs: Graphs, image: Image.Image | None = None) -> None:
        self.steps, self.start = steps, State() if image is None else State(image=image)
        self.first_seeded = next((place for place, step in enumerate(steps) if step.uses_seed), len(steps) - 1)
        self.shared: State | None = None  # what the steps before that one gave, which is the same for every seed
        needs = [(name, stage, step) for step in steps for name, stage in step.stages(graphs).items()]
        self.stages = {name: stage for name, stage, _ in needs}  # in the order in which they first run
        self._categories = {name: step.category for name, _, step in needs}
        self._needs: tuple[Plan, Report] | None = None  # of the last load, which a group repeats for each picture
        self._uses = [(step, name) for name, _, step in needs]

    @cached_property
    def likeness(self) -> Hashable:
        joint = (step.likeness for step in self.steps if isinstance(step, JointStep))
        return *self.stages.items(), *map(type, self.steps), *joint

    def stages_for(self, pictures: int) -> dict[str, Stage]:
        return {
            name: replace(stage, pictures=pictures) if stage.per_picture and pictures > 1 else stage
            for name, stage in self.stages.items()
        }

    def runs(self) -> dict[str, int]:
        """How often each stage runs for one picture."""
        return {stage: sum(step.runs(name) for step, name in self._uses if name == stage) for stage in self.stages}

    def estimate(self, durations: Mapping[str, Duration], pictures: int = 1) -> dict[str, float]:
        """Each stage's seconds for one picture, from a plan for so many at once."""
        return {
            name: (durations[name].setup + runs * durations[name].run) / stage.pictures
            for (name, stage), runs in zip(self.stages_for(pictures).items(), self.runs().values(), strict=True)
        }

    def needs(self, plan: Plan) -> Report:
        """A plan's memory, concessions and int8 layers. The stages of one category count as the largest of them."""
        report, memory = Report(concessions=list(plan.concessions)), plan.memory
        report.int8_layers = max(Counter(layer.stage for layer in plan.layers if layer.is_int8).values(), default=0)
        sizes = [(self._categories[name], size) for name, size in memory.stages.items()]
        for name, size in [*sizes, ("weights", memory.weights), ("peak", memory.peak), ("host", memory.host)]:
            report.memory[f"{name}_mib"] = max(round(size / MIB, 2), report.memory.get(f"{name}_mib", 0))
        return report

    def load(self, device: Device, report: Report, emit: Listener, pictures: int = 1) -> Runner:
        """Call it before each picture, since another job may have used the device meanwhile."""
        with report.timing("load"):
            report.device = device.backend.name
        if not self.stages:
            return Runner(device.backend, {}, None, report, emit)
        plan, programs = device.load(self.stages_for(pictures), report, lambda *fields: emit(ProgressEvent(*fields)))
        if self._needs is None or self._needs[0] is not plan:
            self._needs = plan, self.needs(plan)
        report.add(self._needs[1])
        return Runner(device.backend, programs, plan, report, emit, pictures)

    def run(self, runner: Runner) -> Image.Image:
        """For a job that has no seed. Others run in groups."""
        state = self.start
        for step in self.steps:
            with step.timing(runner.report):
                state = step.run(state, runner)
        return state.image
