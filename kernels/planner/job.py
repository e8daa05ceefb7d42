"""The plan of all of a job's stages under one budget. It gives up speed, rung by rung, and never accuracy."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from sdcli.kernels.backend import Layer, Memory, Method, Stage
from sdcli.kernels.errors import MemoryShortage
from sdcli.kernels.graph import Graph
from sdcli.kernels.planner.card import GIB, MIB
from sdcli.kernels.planner.launch import ceil_div
from sdcli.kernels.planner.recipes import Matrix, Recipe
from sdcli.kernels.planner.stage import ANY_SIZE, Draft, StagePlan

STREAM_WINDOW = 192 * MIB  # covers the stretches of a UNet that have much work and few weights

Drafts = Callable[[str, Graph, Method], Draft]


def total_bytes(recipes: Iterable[Recipe]) -> int:
    return sum(recipe.nbytes for recipe in recipes)


@dataclass(frozen=True, eq=False)
class JobPlan:
    stages: Mapping[str, StagePlan]
    spare_bytes: Mapping[str, int]
    takes_turns: bool = False  # weights share the arena, and are loaded again whenever their stage comes up
    concessions: tuple[str, ...] = ()

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages.values() for layer in stage.layers]

    @cached_property
    def resident(self) -> list[Recipe]:
        """Weights that stay on the card through the whole job."""
        return [] if self.takes_turns else list(dict.fromkeys(r for s in self.stages.values() for r in s.resident))

    @cached_property
    def streamed(self) -> list[Recipe]:
        return list(dict.fromkeys(r for stage in self.stages.values() for r in stage.recipes if r in stage.streamed))

    @cached_property
    def arena_bytes(self) -> int:
        return max(_footprint(stage) if self.takes_turns else _scratch(stage) for stage in self.stages.values())

    @property
    def host_arena_bytes(self) -> int:
        return max(stage.host_arena_bytes for stage in self.stages.values())

    @cached_property
    def memory(self) -> Memory:
        arrays = {name: stage.array_bytes + self.spare_bytes[name] for name, stage in self.stages.items()}
        kept = total_bytes(self.resident)
        weights = max(total_bytes(stage.resident) for stage in self.stages.values()) if self.takes_turns else kept
        stages = {name: stage.arena_bytes + arrays[name] for name, stage in self.stages.items()}
        host = self.host_arena_bytes + total_bytes(self.streamed)
        # Arrays add up: giving a stage's back to the driver would stall the card at every picture.
        return Memory(weights, stages, kept + self.arena_bytes + sum(arrays.values()), host)


def _scratch(plan: StagePlan) -> int:
    """The arena also stages weights while they load."""
    return max(plan.arena_bytes, plan.staging_bytes)


def _footprint(plan: StagePlan) -> int:
    return _scratch(plan) + total_bytes(plan.resident)


def plan_job(draft_of: Drafts, stages: Mapping[str, Stage], budget: int) -> JobPlan:
    drafts = {name: draft_of(name, stage.graph, stage.method) for name, stage in stages.items()}
    spare = {name: stage.spare_bytes for name, stage in stages.items()}
    job = JobPlan({name: draft.fastest for name, draft in drafts.items()}, spare)
    if job.memory.peak <= budget:
        return job

    def fitted(plans: dict[str, StagePlan], takes_turns: bool = False, in_turn: Iterable[str] = ()) -> JobPlan:
        concessions = ["one network on the card at a time"] if takes_turns and len(stages) > 1 else []
        for name, plan in plans.items():
            concessions += [f"{name}: {phrase}" for phrase in _given_up(plan, drafts[name], name in in_turn)]
        return JobPlan(plans, spare, takes_turns, tuple(concessions))

    # Streaming the weights of a small network costs one pass over the bus, and spares reloading the largest.
    room = budget - (job.memory.peak - job.arena_bytes - total_bytes(job.resident))
    largest, *others = sorted(stages, key=lambda name: -total_bytes(job.stages[name].recipes))
    kept, streaming = set(job.stages[largest].recipes), dict[str, StagePlan]()
    for name in [None, *others]:
        if name:
            streamed = frozenset(r for r in drafts[name].leanest.recipes if isinstance(r, Matrix) and r not in kept)
            streaming[name] = drafts[name].lean(streamed, min(STREAM_WINDOW, job.arena_bytes // 3))
        weights = total_bytes(JobPlan({**job.stages, **streaming}, spare).resident)
        lean = fitted({each: streaming.get(each) or draft.within(room - weights) for each, draft in drafts.items()})
        if lean.memory.peak <= budget:
            return lean

    alone = {name: _alone(draft_of, name, stage, room) for name, stage in stages.items()}
    in_turn = [name for name, (_, is_leaner) in alone.items() if is_leaner]
    job = fitted({name: plan for name, (plan, _) in alone.items()}, True, in_turn)
    if job.memory.peak > budget:
        needed, allowed = ceil_div(100 * job.memory.peak, GIB) / 100, 100 * budget // GIB / 100
        raise MemoryShortage(
            f"this job needs at least {needed:.2f} GiB on the card, and {allowed:.2f} GiB may be used: "
            "make the picture smaller, close other programs, or raise --max-vram"
        )
    return job


def _given_up(plan: StagePlan, draft: Draft, in_turn: bool) -> list[str]:
    phrases = {
        "methods with less scratch": not in_turn and plan.choices != draft.fastest.choices,
        "guidance halves in turn": in_turn,
        f"{total_bytes(plan.streamed) / MIB:.0f} MiB of weights streamed from the host": plan.streamed,
        f"{plan.host_arena_bytes / MIB:.0f} MiB of activations kept on the host": plan.host_arena_bytes,
    }
    return [phrase for phrase, applies in phrases.items() if applies]


def _alone(draft_of: Drafts, name: str, stage: Stage, room: int) -> tuple[StagePlan, bool]:
    """The fastest plan that fits the room, or else the smallest that there is; and whether it is the leaner graph's."""
    draft = draft_of(name, stage.graph, stage.method)
    weights = total_bytes(draft.fastest.recipes)
    if _footprint(plan := draft.within(room - weights)) <= room:
        return plan, False

    # Halves in turn would stream every weight twice, so they are taken only where they end the shortage.
    halves = draft_of(name, stage.leaner(), stage.method) if stage.leaner else None
    if halves and _footprint(plan := halves.within(room - weights)) <= room:
        return plan, True
    # Streamed weights cross the bus once; activations kept on the host cross it several times.
    if _footprint(plan := _streaming(draft, room)) <= room:
        return plan, False
    if halves and _footprint(plan := _streaming(halves, room)) <= room:
        return plan, True
    return _spilling(halves or draft, room, weights), halves is not None


def _spilling(draft: Draft, room: int, weights: int) -> StagePlan:
    """Keep as few activations on the host as will make it fit, the largest first."""

    @cache
    def attempt(largest: int) -> StagePlan:
        return _streaming(draft, room, largest) if weights > room / 2 or not largest else draft.lean(largest=largest)

    if _footprint(attempt(0)) > room:
        return attempt(0)
    sizes = sorted({0, *(block.nbytes for block in draft.leanest.offsets)})
    return attempt(sizes[bisect_left(sizes, True, 1, key=lambda size: _footprint(attempt(size)) > room) - 1])


def _streaming(draft: Draft, room: int, largest: int = ANY_SIZE) -> StagePlan:
    """Stream as few weights as will make it fit, spread evenly so that copies and kernels overlap."""
    plan = draft.leanest if largest == ANY_SIZE else draft.lean(largest=largest)
    matrices = [recipe for recipe in plan.recipes if isinstance(recipe, Matrix)]
    total = total_bytes(matrices)
    window = max(0, min(STREAM_WINDOW, (room - plan.arena_bytes) // 3))
    wanted = 0
    while _footprint(plan) > room and wanted < total:
        wanted = total_bytes(plan.streamed) + _footprint(plan) - room + (0 if plan.streamed else window)
        streamed, owed = set[Recipe](), 0.0
        for matrix in matrices:
            if (owed := owed + matrix.nbytes * wanted / total) > 0:
                streamed.add(matrix)
                owed -= matrix.nbytes
        plan = draft.lean(frozenset(streamed), window, largest)
    return draft.lean(frozenset(matrices), 0, largest) if window and _footprint(plan) > room else plan
