"""Running kernel variants against the NumPy back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sdcli.bench.variants import Case
from sdcli.kernels.backend import Array, Backend, Program, Progress, Stage
from sdcli.kernels.cuda.plan.elementwise import WEIGHTED_SUM
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.launch import Kernel
from sdcli.kernels.cuda.runtime.downloads import TO_BYTES
from sdcli.kernels.cuda.runtime.executor import RESCALE
from sdcli.kernels.devices import open_cpu
from sdcli.kernels.errors import DeviceError
from sdcli.kernels.weights import Floats

TOLERANCE = 2**-8  # of a result's largest value: four units in fp16's last place
INT8_TOLERANCE = 2**-6  # in fp16, a few values fall on the other side of a tie, and each is then off by a whole step


def _as_bytes(backend: Backend, x: Array, *_: Array) -> Array:
    with backend.start_bytes(backend.upload(backend.download(x)[:1, ..., :3]), black=-1) as levels:
        return backend.upload(np.full((1, *x.shape[1:]), np.nan if levels is None else levels, np.float32))


# Kernels that are in no graph.
ARRAY_OPERATIONS: dict[Kernel, Callable[..., Array]] = {
    WEIGHTED_SUM: lambda backend, x, y, mask: backend.weighted_sum((0.3, x), (mask, y)),
    RESCALE: lambda backend, x, y, _: backend.rescale(x, y, 0.7),
    TO_BYTES: _as_bytes,
}


@dataclass(frozen=True)
class Outcome:
    case: str
    kernels: set[Kernel]
    error: float = 0.0  # the largest, as a share of the result's largest value
    crash: str = ""
    tolerance: float = TOLERANCE

    @property
    def failure(self) -> str:
        if self.crash or self.error <= self.tolerance:
            return self.crash
        return f"off by {self.error:.2%} of the largest value" if np.isfinite(self.error) else "NaN or infinity"


def check(backend: Backend, cases: Sequence[Case], progress: Progress) -> Iterator[Outcome]:
    """Each case's outcome. It stops at a crash, since CUDA runs nothing more after one."""
    name, kernels, cpu = "compiling and loading", set[Kernel](), open_cpu()
    try:
        plans = {str(index): case.plan for index, case in enumerate(cases)}  # in one job, they compile in parallel
        programs = backend.load(JobPlan(plans, dict.fromkeys(plans, 0)), progress).programs
        backend.synchronize()

        # Each case has inputs of its own, or a kernel that wrote nothing could pass on the last one's result.
        rng = np.random.default_rng(0)
        for done, (case, program) in enumerate(zip(cases, programs.values(), strict=True), 1):
            name, kernels, graph = _describe(case), case.kernels, case.plan.graph
            inputs = {key: _draw(rng, x.shape) for key, x in graph.inputs.items()}
            reference = cpu.load(cpu.plan({"check": Stage(graph, precision=case.precision)})).programs["check"]
            got, want = _run(backend, program, inputs), _run(cpu, reference, inputs)
            error = float(np.max([_error(got[key], want[key]) for key in want]))
            yield Outcome(name, kernels, error, tolerance=INT8_TOLERANCE if case.precision == "int8" else TOLERANCE)
            progress("checking", done, len(cases))

        arrays = [_draw(rng, (2, 9, 17, 4)) * np.float32(scale) for scale in (1, 2, 0.5)]
        for kernel, operation in ARRAY_OPERATIONS.items():
            name, kernels = kernel.name, {kernel}
            ours, theirs = (each.download(operation(each, *map(each.upload, arrays))) for each in (backend, cpu))
            yield Outcome(name, kernels, _error(ours, theirs))
    except DeviceError as error:
        yield Outcome(name, kernels, crash=str(error))


def _describe(case: Case) -> str:
    if not (choice := case.choice):
        return f"{case.name}; {case.precision}"
    tile = f"{choice.tile.form} {choice.tile.rows}x{choice.tile.columns}"
    extras = ["split"] * (choice.splits > 1) + ["fused norm"] * choice.fuses_norm
    return "; ".join([case.name, choice.method, tile, *extras, case.precision])


def _draw(rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    return (rng.standard_normal(shape, np.float32) + 0.5).astype(np.float16).astype(np.float32)


def _run(backend: Backend, program: Program, inputs: Mapping[str, Floats]) -> dict[str, Floats]:
    outputs = program(**{name: backend.upload(values) for name, values in inputs.items()})
    return {name: backend.download(array) for name, array in outputs.items()}


def _error(got: Floats, want: Floats) -> float:
    return float(np.abs(got - want).max() / np.abs(want).max())
