"""The plan of all of a job's stages under one budget. It gives up speed, rung by rung, and never accuracy."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from sdcli.kernels.backend import Layer, Memory, Method, Precision, Stage
from sdcli.kernels.cuda.plan.card import GIB, MIB
from sdcli.kernels.cuda.plan.launch import ceil_div
from sdcli.kernels.cuda.plan.layouts import Matrix, WeightLayout
from sdcli.kernels.cuda.plan.stage import ANY_SIZE, BatchGraph, FusedGraph, StagePlan
from sdcli.kernels.errors import MemoryShortage
from sdcli.kernels.graph import Graph

STREAM_WINDOW = 192 * MIB  # covers the stretches of a UNet that have much work and few weights

Fuser = Callable[[str, Graph, Method, Precision], FusedGraph]


def total_bytes(layouts: Iterable[WeightLayout]) -> int:
    return sum(layout.nbytes for layout in layouts)


@dataclass(frozen=True, eq=False)
class JobPlan:
    stages: Mapping[str, StagePlan]
    spare_bytes: Mapping[str, int]
    swaps_weights: bool = False  # weights share the arena, and are loaded again whenever their stage comes up
    concessions: tuple[str, ...] = ()
    transient: frozenset[str] = frozenset()  # stages whose weights do so in any case

    def swaps(self, name: str) -> bool:
        return self.swaps_weights or name in self.transient

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages.values() for layer in stage.layers]

    @cached_property
    def resident(self) -> list[WeightLayout]:
        """Weights that stay on the card through the whole job."""
        staying = (stage for name, stage in self.stages.items() if not self.swaps(name))
        return list(dict.fromkeys(layout for stage in staying for layout in stage.resident))

    @cached_property
    def streamed(self) -> list[WeightLayout]:
        return list(dict.fromkeys(r for stage in self.stages.values() for r in stage.layouts if r in stage.streamed))

    @cached_property
    def arena_bytes(self) -> int:
        return max(_footprint(stage) if self.swaps(name) else _scratch(stage) for name, stage in self.stages.items())

    @property
    def host_arena_bytes(self) -> int:
        return max(stage.host_arena_bytes for stage in self.stages.values())

    @cached_property
    def memory(self) -> Memory:
        arrays = {name: stage.array_bytes + self.spare_bytes[name] for name, stage in self.stages.items()}
        kept = total_bytes(self.resident)
        weights = max(total_bytes(stage.resident) for stage in self.stages.values()) if self.swaps_weights else kept
        stages = {name: stage.arena_bytes + arrays[name] for name, stage in self.stages.items()}
        stages |= {name: _footprint(self.stages[name]) + arrays[name] for name in self.transient}
        host = self.host_arena_bytes + total_bytes(self.streamed)
        # Arrays add up: giving a stage's back to the driver would stall the card at every picture.
        return Memory(weights, stages, kept + self.arena_bytes + sum(arrays.values()), host)


def _scratch(plan: StagePlan) -> int:
    """The arena also stages weights while they load."""
    return max(plan.arena_bytes, plan.staging_bytes)


def _footprint(plan: StagePlan) -> int:
    return _scratch(plan) + total_bytes(plan.resident)


def plan_batch(graphs: Mapping[str, FusedGraph | BatchGraph], stages: Mapping[str, Stage], budget: int) -> JobPlan:
    """Only the fastest plans will do: under any other budget, a picture alone would be summed in another order."""
    spare = {name: stage.pictures * stage.spare_bytes for name, stage in stages.items()}
    job = JobPlan({name: graph.fastest for name, graph in graphs.items()}, spare, transient=_transient(stages))
    if job.memory.peak > budget:
        raise MemoryShortage(
            f"{max(stage.pictures for stage in stages.values())} pictures at once need {_needed(job)} on the card, "
            f"and {_allowed(budget)} may be used: lower --batch-size, or leave it out"
        )
    return job


def _transient(stages: Mapping[str, Stage]) -> frozenset[str]:
    return frozenset(name for name, stage in stages.items() if stage.transient)


def _needed(job: JobPlan) -> str:
    return f"{ceil_div(100 * job.memory.peak, GIB) / 100:.2f} GiB"


def _allowed(budget: int) -> str:
    return f"{100 * (budget + 1) // GIB / 100:.2f} GiB"  # the cap was rounded down to bytes


def plan_job(fuser: Fuser, stages: Mapping[str, Stage], budget: int, host_budget: int) -> JobPlan:
    graphs = {name: fuser(name, stage.graph, stage.method, stage.precision) for name, stage in stages.items()}
    spare = {name: stage.spare_bytes for name, stage in stages.items()}
    job = JobPlan({name: fused.fastest for name, fused in graphs.items()}, spare, transient=_transient(stages))
    if job.memory.peak <= budget:
        return job

    room = budget - (job.memory.peak - job.arena_bytes - total_bytes(job.resident))
    for plans in _side_by_side(graphs, room):
        job = JobPlan(plans, spare, False, _concessions(plans, graphs))
        if job.memory.peak <= budget and job.memory.host <= host_budget:
            return job

    plans = {name: _alone(fuser, name, stage, room) for name, stage in stages.items()}
    turns = ("one network on the card at a time",) if len(stages) > 1 else ()
    job = JobPlan(plans, spare, True, turns + _concessions(plans, graphs))
    allowed = _allowed(budget)
    if job.memory.peak > budget:
        raise MemoryShortage(
            f"this job needs at least {_needed(job)} on the card, and {allowed} "
            "may be used: make the picture smaller, close other programs, or raise --max-vram"
        )
    if job.memory.host > host_budget:
        raise MemoryShortage(
            f"within {allowed} on the card this job needs {job.memory.host / GIB:.1f} GiB of the host's memory, and "
            f"{host_budget / GIB:.1f} GiB is free: make the picture smaller, close other programs, or raise --max-vram"
        )
    return job


def _concessions(plans: Mapping[str, StagePlan], graphs: Mapping[str, FusedGraph]) -> tuple[str, ...]:
    found = []
    for name, plan in plans.items():
        fastest = graphs[name].fastest
        phrases = {
            "methods with less scratch": plan.graph is fastest.graph and plan.choices != fastest.choices,
            "guidance halves in turn": plan.graph is not fastest.graph,
            f"{total_bytes(plan.streamed) / MIB:.0f} MiB of weights streamed from the host": plan.streamed,
            f"{plan.host_arena_bytes / MIB:.0f} MiB of activations kept on the host": plan.host_arena_bytes,
        }
        found += [f"{name}: {phrase}" for phrase, applies in phrases.items() if applies]
    return tuple(found)


def _side_by_side(graphs: Mapping[str, FusedGraph], room: int) -> Iterator[dict[str, StagePlan]]:
    """Ever leaner plans that keep the largest network on the card. Streaming another costs one pass over the bus."""
    largest, *others = sorted(graphs.values(), key=lambda fused: -total_bytes(fused.fastest.layouts))
    kept, streaming = set(largest.fastest.layouts), dict[FusedGraph, StagePlan]()
    window = min(STREAM_WINDOW, max(fused.leanest.arena_bytes for fused in graphs.values()) // 3)

    def attempt() -> dict[str, StagePlan]:
        weights = total_bytes({r for fused in graphs.values() for r in streaming.get(fused, fused.fastest).resident})
        return {name: streaming.get(fused) or fused.within(room - weights) for name, fused in graphs.items()}

    yield attempt()
    for fused in others:
        plan = fused.within(room - total_bytes(kept))
        if kept.isdisjoint(plan.layouts):  # a second pass runs the largest network again
            streamed = frozenset(layout for layout in plan.layouts if isinstance(layout, Matrix))
            streaming[fused] = fused.plan(plan.choices, streamed, window)
            yield attempt()


def _alone(fuser: Fuser, name: str, stage: Stage, room: int) -> StagePlan:
    """The fastest plan whose weights and scratch fit the room, or else the smallest that there is."""
    fused = fuser(name, stage.graph, stage.method, stage.precision)
    weights = total_bytes(fused.fastest.layouts)
    if _footprint(plan := fused.within(room - weights)) <= room:
        return plan

    # Halves in turn would stream every weight twice, so they are taken only where they end the shortage.
    halves = fuser(name, stage.leaner(), stage.method, stage.precision) if stage.leaner else None
    if halves and _footprint(plan := halves.within(room - weights)) <= room:
        return plan
    # Streamed weights cross the bus once; activations kept on the host cross it several times.
    if _footprint(plan := _streaming(fused, room)) <= room:
        return plan
    if halves and _footprint(plan := _streaming(halves, room)) <= room:
        return plan
    return _spilling(halves or fused, room, weights)


def _spilling(fused: FusedGraph, room: int, weights: int) -> StagePlan:
    """Keep as few activations on the host as will make it fit, the largest first."""

    @cache
    def attempt(largest: int) -> StagePlan:
        return _streaming(fused, room, largest) if weights > room / 2 or not largest else fused.lean(largest=largest)

    if _footprint(attempt(0)) > room:
        return attempt(0)
    sizes = sorted({0, *(block.nbytes for block in fused.leanest.offsets)})
    return attempt(sizes[bisect_left(sizes, True, 1, key=lambda size: _footprint(attempt(size)) > room) - 1])


def _streaming(fused: FusedGraph, room: int, largest: int = ANY_SIZE) -> StagePlan:
    """Stream as few weights as will make it fit, spread evenly so that copies and kernels overlap."""
    plan = fused.leanest if largest == ANY_SIZE else fused.lean(largest=largest)
    matrices = [layout for layout in plan.layouts if isinstance(layout, Matrix)]
    total = total_bytes(matrices)
    window = max(0, min(STREAM_WINDOW, (room - plan.arena_bytes) // 3))
    wanted = 0
    while _footprint(plan) > room and wanted < total:
        wanted = total_bytes(plan.streamed) + _footprint(plan) - room + (0 if plan.streamed else window)
        streamed, owed = set[WeightLayout](), 0.0
        for matrix in matrices:
            if (owed := owed + matrix.nbytes * wanted / total) > 0:
                streamed.add(matrix)
                owed -= matrix.nbytes
        plan = fused.lean(frozenset(streamed), window, largest)
    return fused.lean(frozenset(matrices), 0, largest) if window and _footprint(plan) > room else plan
