"""Timing single kernels, from the back end's own profile of a one-operation graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from sdcli.bench.cases import KERNELS, Case
from sdcli.bench.inputs import random_inputs
from sdcli.kernels.backend import Array, Backend, Precision, Program, Progress, Stage
from sdcli.kernels.graph import Graph

SAMPLES = 3
LONG_MS = 200  # a longer run needs no warm-up, and is timed once


@dataclass(frozen=True)
class Row:
    kernel: str
    case: str
    us: float
    tflops: float | None = None
    gib_s: float | None = None


def measure(backend: Backend, kernel: str, progress: Progress, precision: Precision = "fp16") -> Iterator[Row]:
    cases = list(KERNELS[kernel]())
    stages = {case.name: Stage(Graph({"result": case.result}), case.method, precision=precision) for case in cases}
    loaded = backend.load(backend.plan(stages), progress)  # in one plan, they compile in parallel
    in_int8 = {layer.stage for layer in loaded.plan.layers if layer.is_int8}
    element_bytes = 4 if backend.name == "CPU" else 2
    for done, case in enumerate(cases):
        progress(kernel, done, len(cases))
        graph, name = stages[case.name].graph, case.name + (", int8" if case.name in in_int8 else "")
        us = 1000 * milliseconds(case, loaded.programs[case.name], random_inputs(backend, graph))
        if case.traffic:
            yield Row(kernel, name, us, gib_s=case.traffic * element_bytes / 2**30 / us * 1e6)
        else:
            yield Row(kernel, name, us, tflops=graph.flop / us / 1e6)
    progress(kernel, len(cases), len(cases))


def milliseconds(case: Case, program: Program, inputs: Mapping[str, Array]) -> float:
    """The time of all the case's launches, except those that convert its float32 inputs and outputs."""

    def counts(method: str) -> bool:
        return method == case.only if case.only else method != "convert"

    def counted_and_whole() -> tuple[float, float]:
        layers = program.profile(**inputs)
        return sum(ms for layer, ms in layers if counts(layer.method)), sum(ms for _, ms in layers)

    first, whole = counted_and_whole()
    return first if whole > LONG_MS else median(counted_and_whole()[0] for _ in range(SAMPLES))
