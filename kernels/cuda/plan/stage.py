"""The plan of one graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from sdcli.kernels.backend import Layer, Method, Precision, Stage
from sdcli.kernels.cuda.plan.batch import Widened, retiled, run_us
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.choose import Chooser, live_bytes
from sdcli.kernels.cuda.plan.emit import wanted_moments
from sdcli.kernels.cuda.plan.fuse import fuse, fusions_for
from sdcli.kernels.cuda.plan.int8 import with_int8
from sdcli.kernels.cuda.plan.launch import Launch, Offsets, Transfer, View
from sdcli.kernels.cuda.plan.layouts import Matrix, WeightLayout
from sdcli.kernels.cuda.plan.lower import Lowering
from sdcli.kernels.cuda.plan.nodes import Nodes, Product
from sdcli.kernels.cuda.plan.place import lifetimes, place
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.graph import Graph, Tensor

ANY_SIZE = 2**63


@dataclass(frozen=True, eq=False)
class StagePlan:
    graph: Graph
    choices: Mapping[Tensor, Choice]
    hoisted: Sequence[Launch]
    launches: Sequence[Launch]
    inputs: Mapping[str, View]  # fp32, in the arena
    step_invariant: frozenset[str]
    outputs: Mapping[str, View]
    layouts: Sequence[WeightLayout]
    streamed: frozenset[WeightLayout]
    offsets: Offsets
    arena_bytes: int
    host_offsets: Offsets  # of activations that the kernels reach over the bus
    host_arena_bytes: int
    original: "StagePlan | None" = None  # of a twin, whose launches name that plan's layouts in place of its own

    @cached_property
    def layers(self) -> list[Layer]:
        return list({id(x.layer): x.layer for x in (*self.hoisted, *self.launches) if x.layer}.values())

    @cached_property
    def resident(self) -> list[WeightLayout]:
        return [layout for layout in self.layouts if layout not in self.streamed]

    @cached_property
    def staging_bytes(self) -> int:
        return max((layout.staging_bytes for layout in self.layouts if isinstance(layout, Matrix)), default=0)

    @property
    def array_bytes(self) -> int:
        """The caller's inputs and outputs."""
        return sum(4 * prod(view.shape) for view in (*self.inputs.values(), *self.outputs.values()))


class FusedGraph:
    """A fused graph, which can be planned for any amount of memory."""

    def __init__(
        self, card: Card, name: str, graph: Graph, method: Method, precision: Precision, forces_int8: bool = False
    ) -> None:
        card = card.with_fp32_sums() if precision == "fp32-sums" else card
        self.card, self.name, self._graph = card, name, graph
        self.nodes = fuse(graph, fusions_for(method, precision))
        if precision == "int8":
            self.nodes = with_int8(card, graph, self.nodes, method, forces_int8)
        self.problems = _problems(self.nodes)
        self._chooser = Chooser(card, self.problems, live_bytes(self.nodes), method)

    @cached_property
    def fastest_choices(self) -> dict[Tensor, Choice]:
        return self._chooser.choices(self._chooser.peaks[-1])

    @cached_property
    def fastest(self) -> StagePlan:
        return self.plan(self.fastest_choices)

    @cached_property
    def run_us(self) -> float:
        return run_us(self.card, self.nodes, self.problems, self.fastest_choices)

    @cached_property
    def leanest(self) -> StagePlan:
        return self.fastest if len(self._chooser.peaks) == 1 else self.lean()

    def within(self, arena_bytes: int) -> StagePlan:
        """The fastest plan that fits by its choice of methods alone, or else the leanest."""
        plan, peaks = self.fastest, self._chooser.peaks
        if plan.arena_bytes > arena_bytes and self.leanest.arena_bytes > arena_bytes:
            return self.leanest
        while plan.arena_bytes > arena_bytes:  # placing adds to a peak about what it added to the last one
            goal = peaks[-1] - (plan.arena_bytes - arena_bytes)
            peaks = [peak for peak in peaks if peak <= goal] or peaks[:1]
            plan = self.plan(self._chooser.choices(peaks[-1]))
        return plan

    def lean(
        self, streamed: frozenset[WeightLayout] = frozenset(), window: int = 0, largest: int = ANY_SIZE
    ) -> StagePlan:
        return self.plan(self._chooser.choices(self._chooser.peaks[0]), streamed, window, largest)

    def plan(
        self,
        choices: Mapping[Tensor, Choice],
        streamed: frozenset[WeightLayout] = frozenset(),
        window: int = 0,
        largest: int = ANY_SIZE,
    ) -> StagePlan:
        """`window` bytes of streamed weights may be on their way. Buffers over `largest` bytes stay on the host."""
        lowered = Lowering(self.card, self.name, self._graph, self.nodes, self.problems, choices, streamed)
        return _placed(self._graph, choices, lowered, streamed, window, largest)


class BatchGraph:
    """A fused graph's fastest plan, for several pictures."""

    def __init__(self, alone: FusedGraph, stage: Stage) -> None:
        self._card, self._name, self._pictures = alone.card, alone.name, stage.pictures
        self._wide = wide = Widened(stage, alone.nodes)
        self._problems = problems = _problems(wide.nodes)
        rows, channels = wanted_moments(wide.nodes)
        normed = {out for out, node in wide.nodes.items() if isinstance(node, Product) and node.layer_norm}
        choices = ((wide.tensors[tensor], choice) for tensor, choice in alone.fastest_choices.items())
        self._choices = {
            out: retiled(self._card, problems[out], choice, out in normed, out in rows, out in channels)
            for out, choice in choices
        }
        self.run_us = run_us(self._card, wide.nodes, problems, self._choices)

    @cached_property
    def fastest(self) -> StagePlan:
        graph, nodes = self._wide.graph, self._wide.nodes
        lowered = Lowering(self._card, self._name, graph, nodes, self._problems, self._choices, (), self._pictures)
        return _placed(graph, self._choices, lowered)


def _problems(nodes: Nodes) -> dict[Tensor, Problem]:
    return {out: Problem.of(node, out) for out, node in nodes.items() if isinstance(node, Product)}


def _placed(
    graph: Graph,
    choices: Mapping[Tensor, Choice],
    lowered: Lowering,
    streamed: frozenset[WeightLayout] = frozenset(),
    window: int = 0,
    largest: int = ANY_SIZE,
) -> StagePlan:
    for launches in (lowered.hoisted, lowered.launches):
        _start_transfers(launches, window)

    step_invariant = frozenset(name for name, x in graph.inputs.items() if x.step_invariant)
    blocks = {name: view.data.block for name, view in lowered.inputs.items()}
    outputs = [view.data.block for view in lowered.outputs.values()]
    spans = lifetimes(
        lowered.hoisted, lowered.launches, [blocks[name] for name in step_invariant], blocks.values(), outputs
    )
    weights = {t.target for launch in (*lowered.hoisted, *lowered.launches) for t in launch.awaits}
    kept = weights | lowered.reread if largest else weights
    on_host = {block: span for block, span in spans.items() if block.nbytes > largest and block not in kept}
    on_card = {block: span for block, span in spans.items() if block not in on_host}
    return StagePlan(
        graph, choices, lowered.hoisted, lowered.launches, lowered.inputs, step_invariant, lowered.outputs,
        list(lowered.layouts), streamed, *place(on_card), *place(on_host),
    )  # fmt: skip


def _start_transfers(launches: Sequence[Launch], window: int) -> None:
    """Start each copy as early as the window allows, so that the bus never idles."""
    on_their_way: list[tuple[Transfer, int]] = []
    start = 0
    for index, launch in enumerate(launches):
        for transfer in launch.awaits:
            on_their_way.append((transfer, index))
            while len(on_their_way) > 1 and sum(t.target.nbytes for t, _ in on_their_way) > window:
                start = on_their_way.pop(0)[1] + 1
            launches[start].starts.append(transfer)
