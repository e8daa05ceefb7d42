"""Timing one run of a whole network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from sdcli.bench.inputs import random_inputs
from sdcli.kernels.backend import Backend, Layer, Progress, Stage

SAMPLES = 9
BUDGET_S = 3.0  # for all samples together. A network that takes longer, as on a CPU, gets one
QUEUE_S = 0.05  # a sample queues calls for about this long, so that launch latency does not count


@dataclass(frozen=True)
class Measurement:
    ms: float  # the median of the samples
    spread_ms: float | None  # half their range, if there were several
    scratch_bytes: int
    concessions: Sequence[str]
    profile: Sequence[tuple[Layer, float]]


def measure(backend: Backend, name: str, stage: Stage, progress: Progress, *, profile: bool) -> Measurement:
    loaded = backend.load(backend.plan({name: stage}), progress)
    plan, program = loaded.plan, loaded.programs[name]
    inputs = random_inputs(backend, stage.graph)

    def seconds_per_call(calls: int) -> float:
        start = perf_counter()
        for _ in range(calls):
            program(**inputs)
        backend.synchronize()
        return (perf_counter() - start) / calls

    samples = [1000 * seconds for seconds in samples_after_warm_up(seconds_per_call)]
    spread = (max(samples) - min(samples)) / 2 if samples[1:] else None
    layers = program.profile(**inputs) if profile else []
    return Measurement(median(samples), spread, plan.memory.stages[name], plan.concessions, layers)


def samples_after_warm_up(seconds_per_call: Callable[[int], float]) -> list[float]:
    seconds_per_call(1)  # also does the step-invariant work
    alone = seconds_per_call(1)
    if alone > BUDGET_S:
        return [alone]
    calls = max(1, round(QUEUE_S / alone))
    return [seconds_per_call(calls) for _ in range(min(SAMPLES, int(BUDGET_S / (calls * alone))))]
