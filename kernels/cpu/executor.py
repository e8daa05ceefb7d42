"""Running planned graphs with NumPy."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from time import perf_counter
from typing import assert_never

import numpy as np
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from sdcli.kernels import graph, host
from sdcli.kernels.backend import Array, Duration, Layer, Loaded, Progress, Stage, interleaved
from sdcli.kernels.cpu import int8_product, operations
from sdcli.kernels.cpu.convolution import Lap, convolve
from sdcli.kernels.cpu.durations import durations
from sdcli.kernels.cpu.int8_product import Int8Weight
from sdcli.kernels.cpu.plan import CpuPlan, Schedule, Step, make_plan
from sdcli.kernels.graph import Tensor
from sdcli.kernels.levels import Levels, to_levels
from sdcli.kernels.weights import Floats, Weight

_BLAS = ThreadpoolController().select(user_api="blas")


class CpuBackend:
    name = "CPU"

    def __init__(self) -> None:
        self._weights = _HeldWeights()

    @property
    def budget(self) -> int:
        return host.available_bytes() + self._weights.own_bytes

    def plan(self, stages: Mapping[str, Stage]) -> CpuPlan:
        return make_plan(stages, self.budget)

    def durations(self, plan: CpuPlan) -> dict[str, Duration]:
        return durations(plan)

    def run_seconds(self, name: str, stage: Stage) -> float:
        return 0

    def load(self, plan: CpuPlan, progress: Progress | None = None) -> Loaded:
        """Reads nothing yet: a network's weights are converted when it runs, in place of the last one's."""
        self._weights.keep_only({w for each in plan.schedules.values() for w in (*each.unpacked, *each.int8_weights)})
        programs = {name: CpuProgram(each, self._weights, plan.stages[name]) for name, each in plan.schedules.items()}
        return Loaded(plan, programs, 0.0)

    def upload(self, values: Floats) -> Array:
        return np.array(values, np.float32, order="C")

    def download(self, array: Array) -> Floats:
        return np.array(array)

    def start_download(self, array: Array) -> Callable[[], Floats]:
        return lambda: self.download(array)

    def start_bytes(self, picture: Array, black: float) -> AbstractContextManager[Levels | None]:
        return nullcontext(to_levels(np.asarray(picture), black))

    def weighted_sum(self, *terms: tuple[float | Array, Array]) -> Array:
        total = np.zeros(terms[0][1].shape, np.float32)
        with np.errstate(all="ignore"):
            for weight, array in terms:
                total += np.asarray(weight, np.float32) * np.asarray(array)
        return total

    def rescale(self, values: Array, like: Array, amount: float) -> Array:
        with np.errstate(all="ignore"):
            own, wanted = (np.array([image.std(dtype=np.float64) for image in np.asarray(x)]) for x in (values, like))
            factors = np.where(own > 0, 1 + amount * (wanted / own - 1), 1).astype(np.float32)
            scaled: Floats = np.asarray(values) * factors[:, None, None, None]
        return scaled

    def synchronize(self) -> None:
        """Every call has finished by the time it returns."""

    def close(self) -> None:
        self._weights.keep_only(())


class _HeldWeights:
    """The running network's weights: each in float32, in int8, or with its stored bytes at hand to unpack at every use."""

    def __init__(self) -> None:
        self._held: dict[Weight, Floats | Weight] = {}
        self.int8: dict[Weight, Int8Weight] = {}
        self._schedule: Schedule | None = None

    @property
    def own_bytes(self) -> int:
        return sum(held.nbytes for held in (*self._held.values(), *self.int8.values()) if not isinstance(held, Weight))

    def keep_only(self, wanted: Container[Weight]) -> None:
        self._schedule, self._held = None, {weight: held for weight, held in self._held.items() if weight in wanted}
        self.int8 = {weight: held for weight, held in self.int8.items() if weight in wanted}

    def switch_to(self, schedule: Schedule) -> None:
        if schedule is self._schedule:
            return
        self._schedule, wanted = None, schedule.unpacked
        self._held = {w: held for w, held in self._held.items() if wanted.get(w) == isinstance(held, np.ndarray)}
        self.int8 = {weight: held for weight, held in self.int8.items() if weight in schedule.int8_weights}
        for weight in schedule.int8_weights - self.int8.keys():
            self.int8[weight] = Int8Weight.of(_unpack(weight))
        for weight, unpacked in wanted.items():
            if weight not in self._held:
                self._held[weight] = _unpack(weight) if unpacked else _read_once(weight)
        self._schedule = schedule

    def __getitem__(self, weight: Weight) -> Floats:
        held = self._held[weight]
        return _unpack(held) if isinstance(held, Weight) else held


def _unpack(weight: Weight) -> Floats:
    values = weight.values()
    if values.ndim == 1:
        return values
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1) if values.ndim == 4 else values[:, None, None])


def _read_once(weight: Weight) -> Weight:
    data = weight.stored.read()
    return replace(weight, stored=replace(weight.stored, read=lambda: data))


class _Stopwatch:
    def __init__(self) -> None:
        self.milliseconds: dict[str, float] = defaultdict(float)
        self._last = perf_counter()

    def lap(self, name: str) -> None:
        before, self._last = self._last, perf_counter()
        self.milliseconds[name] += 1000 * (self._last - before)


class CpuProgram:
    def __init__(self, schedule: Schedule, weights: _HeldWeights, stage: Stage) -> None:
        self._schedule, self._stage = schedule, stage
        self._weights = weights
        # The last run's step-invariant inputs, and the results that depend on nothing else.
        self._step_invariant: dict[Tensor, Floats] = {}

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        """Several pictures run in turn: BLAS would sum a larger product in another order."""
        if (pictures := self._stage.pictures) == 1:
            return self._outputs(inputs)
        own = [
            name for name, x in self._schedule.graph.inputs.items() if not self._stage.is_shared(name, x.shape.batch)
        ]
        each = [self._outputs(inputs | {name: inputs[name][p::pictures] for name in own}) for p in range(pictures)]
        return {name: interleaved([np.asarray(outputs[name]) for outputs in each]) for name in each[0]}

    def _outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        values, _ = self._run(inputs)
        return {name: values[tensor] for name, tensor in self._schedule.graph.outputs.items()}

    def profile(self, **inputs: Array) -> list[tuple[Layer, float]]:
        self._step_invariant = {}
        return self._run(inputs)[1]

    def _run(self, inputs: Mapping[str, Array]) -> tuple[dict[Tensor, Floats], list[tuple[Layer, float]]]:
        schedule = self._schedule
        values: dict[Tensor, Floats] = {t: np.asarray(inputs[name]) for name, t in schedule.graph.inputs.items()}
        for tensor, given in values.items():
            if given.shape != tensor.shape:
                raise ValueError(f"{tensor.op} takes {tensor.shape}, not {given.shape}")
        step_invariant_inputs = [tensor for tensor in values if tensor.step_invariant]
        if any(self._step_invariant.get(tensor) is not values[tensor] for tensor in step_invariant_inputs):
            self._step_invariant = {}
        values |= self._step_invariant
        self._weights.switch_to(schedule)

        timings = []
        with np.errstate(all="ignore"):  # overflow is expected in exp, and callers look for NaN in the results
            for step in schedule.steps:
                if not (step.tensor.step_invariant and self._step_invariant):
                    timings += self._run_step(step, values)
                for tensor in step.dying:
                    values.pop(tensor, None)
        self._step_invariant = {tensor: values[tensor] for tensor in (*step_invariant_inputs, *schedule.kept)}
        return values, timings

    def _run_step(self, step: Step, values: dict[Tensor, Floats]) -> list[tuple[Layer, float]]:
        tensor, method, watch = step.tensor, step.layers[-1].method, _Stopwatch()
        inputs = [values[source] for source in tensor.inputs]
        weights = [self._weights[weight] for weight in tensor.weights if weight is not step.int8_weight]
        watch.lap("unpack")
        with _BLAS.limit(limits=1) if step.one_thread else nullcontext():
            if step.int8_weight and isinstance(op := tensor.op, graph.Conv):
                rounded, bias = self._weights.int8[step.int8_weight], weights[0] if op.bias else None
                values[tensor] = int8_product.multiply(op, tensor.shape, method, inputs[0], rounded, bias, watch.lap)
            else:
                values[tensor] = _compute(tensor, method, inputs, weights, watch.lap)
        watch.lap(method)
        return [(layer, watch.milliseconds[layer.method]) for layer in step.layers]


def _compute(tensor: Tensor, method: str, inputs: list[Floats], weights: list[Floats], lap: Lap) -> Floats:
    x = inputs[0]
    match op := tensor.op:
        case graph.Conv():
            return convolve(op, tensor.shape, method, x, weights[0], weights[1] if op.bias else None, lap)
        case graph.GroupNorm():
            return operations.group_norm(op, x, *weights)
        case graph.LayerNorm():
            return operations.layer_norm(op.eps, x, *weights)
        case graph.Activation():
            return operations.activate(op.function, x)
        case graph.LeakyRelu(slope):
            return operations.leaky_relu(x, weights[0] if isinstance(slope, Weight) else slope)
        case graph.Geglu():
            return operations.geglu(x)
        case graph.Add():
            return operations.add(op.gain, *inputs)
        case graph.Scale():
            return x * inputs[1]
        case graph.Concat():
            return np.concatenate(inputs, axis=3)
        case graph.Append():
            return np.concatenate(inputs, axis=2)
        case graph.Slice():
            return operations.view(op, tensor.shape, x)
        case graph.Resample():
            return operations.resample(op, tensor.shape, x)
        case graph.Shuffle():
            return operations.shuffle(op, tensor.shape, x)
        case graph.Attention():
            return operations.attention(op, *inputs)
        case graph.Sinusoid():
            return operations.sinusoid(op.width, x)
        case graph.Input():
            raise AssertionError("inputs are given, not computed")
        case _:
            assert_never(op)
