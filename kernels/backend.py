"""What every back end offers: plan some graphs together, load them, run them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from sdcli.kernels.graph import Graph
from sdcli.kernels.levels import Levels
from sdcli.kernels.weights import Floats

Method = Literal["auto", "im2col", "direct", "implicit"]
# The first allows short sums in fp16, where those are faster. The last also allows the products of `int8.py`.
Precision = Literal["fp16", "fp32-sums", "int8"]
Progress = Callable[[str, int, int], object]  # "compiling" or "loading", units done, units in all


class Array(Protocol):
    """An immutable float32 array of four dimensions, where the back end computes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, images: slice, /) -> Self: ...


@dataclass(frozen=True)
class Stage:
    """With several `pictures`, each gets exactly the values that it has alone.

    The graph is still that of one. The outputs, and inputs that are `per_picture` or have several rows, hold row r of
    picture p at r * pictures + p. The other inputs serve all pictures.
    """

    graph: Graph
    method: Method = "auto"
    leaner: Callable[[], Graph] | None = None  # the same function in less memory, built only if that is short
    spare_bytes: int = 0  # arrays that the caller holds meanwhile, besides one set of inputs and outputs
    precision: Precision = "fp16"
    per_picture: frozenset[str] = frozenset()
    pictures: int = 1
    transient: bool = False  # it runs seldom, so its weights are loaded for each run and then give their room up

    def is_shared(self, name: str, rows: int) -> bool:
        return rows == 1 and name not in self.per_picture


def interleaved(pictures: Sequence[Floats]) -> Floats:
    """Each picture's rows, in the order that a stage of several pictures has them."""
    return np.stack(pictures, axis=1).reshape(-1, *pictures[0].shape[1:]) if len(pictures) > 1 else pictures[0]


class Layer(NamedTuple):
    stage: str
    name: str
    method: str  # a convolution method, "gemm", "attention", or the name of a pass over memory
    detail: str  # the tile, and what was fused
    scratch_bytes: int
    estimate_ms: float
    floor_ms: float  # operations or bytes at the device's peak rate
    flop: int
    half_sums: bool = False  # it sums partly in fp16, which can overflow where fp32 would not
    is_int8: bool = False  # a product of eight-bit operands. A pass that only rounds them is none


@dataclass(frozen=True)
class Memory:
    weights: int  # bytes on the device at one time
    stages: Mapping[str, int]  # all that each stage needs there besides weights
    peak: int
    host: int = 0  # pinned host memory that stands in for the card's


@dataclass(frozen=True)
class Duration:
    """A stage's estimated seconds."""

    setup: float  # once for each picture: step-invariant work, and loading weights that had been swapped out
    run: float


class Plan(Protocol):
    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def memory(self) -> Memory: ...

    @property
    def concessions(self) -> Sequence[str]:
        """What was given up to fit the budget, as phrases."""


class Program(Protocol):
    def __call__(self, **inputs: Array) -> dict[str, Array]:
        """Start a run. Work on step-invariant inputs is reused while they are the same objects as last time.

        An input that serves one run may be NumPy's own, which saves uploading it first.
        """

    def profile(self, **inputs: Array) -> list[tuple[Layer, float]]:
        """Each layer with its measured milliseconds."""


@dataclass(frozen=True)
class Loaded:
    plan: Plan  # the one given or, if its host memory could not be pinned, one that needs less
    programs: Mapping[str, Program]
    compile_s: float  # the part of loading that went into building kernels and capturing launches


class Planner(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def budget(self) -> int:
        """The bytes that a plan may take."""

    def durations(self, plan: Any) -> Mapping[str, Duration]:
        """For each stage of a plan that this planner made."""

    def run_seconds(self, name: str, stage: Stage) -> float:
        """A rough estimate that needs no plan, to compare numbers of pictures by. 0 where several gain nothing."""

    def plan(self, stages: Mapping[str, Stage]) -> Plan:
        """Settle methods and memory, or raise MemoryShortage. Reads no weights. Cheap for recently seen graphs.

        The budget is what is free now, and what the back end holds already. Nothing is given up to fit several pictures.
        """


class Backend(Planner, Protocol):
    def load(self, plan: Any, progress: Progress | None = None) -> Loaded:
        """Make one of its own plans runnable, in place of the last. Weights that both use stay, and the rest are freed."""

    def upload(self, values: Floats) -> Array: ...

    def download(self, array: Array) -> Floats:
        """Waits for the array's values."""

    def start_download(self, array: Array) -> Callable[[], Floats]:
        """Queues the copy, and does not wait. Any thread may call the result, once, to wait for the values."""

    def start_bytes(self, picture: Array, black: float) -> AbstractContextManager[Levels | None]:
        """Queues the same for a picture's rounded bytes. Entering waits for them, and they last until the block ends.

        None if a value is not finite.
        """

    def weighted_sum(self, *terms: tuple[float | Array, Array]) -> Array:
        """The sum of weight * array, over up to six terms. All arrays have one shape."""

    def rescale(self, values: Array, like: Array, amount: float) -> Array:
        """Scales each image so that its standard deviation goes that share of the way to its counterpart's in `like`."""

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Free all memory but the caller's arrays, and let go of every model. A later `load` starts afresh."""
