"""The plan of all of a job's stages under one budget. It gives up speed, rung by rung, and never accuracy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from sdcli.kernels.backend import Layer, Memory, Stage
from sdcli.kernels.errors import MemoryShortage
from sdcli.kernels.planner.card import GIB, MIB, Card
from sdcli.kernels.planner.recipes import Matrix, Recipe
from sdcli.kernels.planner.stage import Draft, StagePlan

STREAM_WINDOW = 192 * MIB  # covers the stretches of a UNet that have much work and few weights

_draft = lru_cache(16)(Draft)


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
        return [] if self.takes_turns else list(dict.fromkeys(r for s in self.stages.values() for r in s.recipes))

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
        return Memory(weights, stages, kept + self.arena_bytes + max(arrays.values()), host)


def _scratch(plan: StagePlan) -> int:
    """The arena also stages weights while they load."""
    return max(plan.arena_bytes, plan.staging_bytes)


def _footprint(plan: StagePlan) -> int:
    return _scratch(plan) + total_bytes(plan.resident)


def plan_job(card: Card, stages: Mapping[str, Stage], budget: int) -> JobPlan:
    drafts = {name: _draft(card, name, stage.graph, stage.method) for name, stage in stages.items()}
    spare = {name: stage.spare_bytes for name, stage in stages.items()}
    job = JobPlan({name: draft.fastest for name, draft in drafts.items()}, spare)
    if job.memory.peak <= budget:
        return job

    beside_arena = job.memory.peak - job.arena_bytes
    plans = {name: draft.within(budget - beside_arena) for name, draft in drafts.items()}
    lean = JobPlan(plans, spare, concessions=("methods with less scratch",))
    if lean.memory.peak <= budget:
        return lean

    arrays = beside_arena - total_bytes(job.resident)
    concessions = ["one network on the card at a time"] if len(stages) > 1 else []
    for name, stage in stages.items():
        plans[name], given_up = _alone(card, name, stage, budget - arrays)
        concessions += [f"{name}: {phrase}" for phrase in given_up]
    job = JobPlan(plans, spare, True, tuple(concessions))
    if job.memory.peak > budget:
        raise MemoryShortage(
            f"this job needs at least {job.memory.peak / GIB:.2f} GiB on the card, and {budget / GIB:.2f} GiB may be "
            "used: make the picture smaller, close other programs, or raise --max-vram"
        )
    return job


def _alone(card: Card, name: str, stage: Stage, room: int) -> tuple[StagePlan, list[str]]:
    """The fastest plan whose weights and scratch fit the room, or else the smallest that there is."""
    draft = _draft(card, name, stage.graph, stage.method)
    weights = total_bytes(draft.fastest.recipes)
    plan = draft.within(room - weights)
    given_up = [] if plan is draft.fastest else ["methods with less scratch"]
    if _footprint(plan) <= room:
        return plan, given_up

    # Halves in turn would stream every weight twice, so they are taken only where they end the shortage.
    if stage.leaner:
        halves = _draft(card, name, stage.leaner(), stage.method)
        if _footprint(turns := halves.within(room - weights)) <= room:
            return turns, ["guidance halves in turn"]
        if _footprint(_streaming(draft, room)) > room:
            draft, given_up = halves, ["guidance halves in turn"]

    # Streamed weights cross the bus once; activations kept on the host cross it several times.
    plan = _streaming(draft, room)
    for largest in sorted({block.nbytes for block in draft.leanest.offsets} | {0}, reverse=True)[1:]:
        if _footprint(plan) <= room:
            break
        plan = draft.lean(largest=largest)
        if _footprint(plan) > room and weights > room / 2:
            plan = _streaming(draft, room, largest)
    if _footprint(plan) > room:
        plan = _streaming(draft, room, largest=0)
    if plan.streamed:
        given_up.append(f"{total_bytes(plan.streamed) / MIB:.0f} MiB of weights streamed from the host")
    if plan.host_arena_bytes:
        given_up.append(f"{plan.host_arena_bytes / MIB:.0f} MiB of activations kept on the host")
    return plan, given_up


def _streaming(draft: Draft, room: int, largest: int = 2**63) -> StagePlan:
    """Stream as few weights as will make it fit, spread evenly so that copies and kernels overlap."""
    plan = draft.leanest if largest == 2**63 else draft.lean(largest=largest)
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
        plan = draft.lean(streamed=frozenset(streamed), window=window, largest=largest)
    return plan
