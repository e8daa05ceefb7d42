"""Pictures that share the card: which may, how many should, and how their steps run side by side."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from math import ceil
from typing import cast

from PIL import Image

from sdcli.errors import OUT_OF_MEMORY, Cancelled, NumericError
from sdcli.kernels.backend import Planner
from sdcli.kernels.errors import Error, MemoryShortage
from sdcli.pipeline.device import Device
from sdcli.pipeline.events import Event, Listener
from sdcli.pipeline.job import Job, JointStep, QueuedStep, Runner, State
from sdcli.pipeline.report import Report
from sdcli.request import PROMPTS_AND_SEEDS, Request
from sdcli.settings.load import MAX_BATCH_SIZE

_MOST_AT_ONCE = 2, 4, 8
# A group needs more memory, and its first picture comes later. So it must save a share of the time.
_GAIN_OVER_ONE, _GAIN_OVER_FEWER = 0.1, 0.02
_PLANNING_S = 0.03  # that another plan must save


@dataclass(frozen=True)
class _Held:
    """Keeps a picture alive, so that no other gets its id. All are equal."""

    picture: Image.Image = field(compare=False)


def group_key(request: Request) -> Hashable:
    """Requests can share the card only if this is equal. So must be their LoRAs and their prompts' chunks."""

    def plain(value: object) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return (id(value), _Held(value)) if isinstance(value, Image.Image) else value

    return tuple((name, plain(value)) for name, value in request.changed().items() if name not in PROMPTS_AND_SEEDS)


def group_size(job: Job, planner: Planner, count: int, forced: int | None = None) -> int:
    """For so many pictures like this job's. A short last group is filled with copies, so sizes share them evenly."""
    joint = [name for name, stage in job.stages.items() if stage.per_picture]
    if forced or count == 1 or not joint:
        return min(forced or 1, count) if joint else 1
    runs, count = job.runs(), min(count, MAX_BATCH_SIZE)

    def seconds(size: int) -> float:
        stages = job.stages_for(size)
        return ceil(count / size) * sum(runs[name] * planner.run_seconds(name, stages[name]) for name in joint)

    sizes, alone = [1], seconds(1)
    worthwhile = min(alone - _PLANNING_S, (1 - _GAIN_OVER_ONE) * alone)
    for size in sorted({ceil(count / ceil(count / most)) for most in _MOST_AT_ONCE}) if worthwhile > 0 else ():
        if seconds(size) < min(worthwhile, (1 - _GAIN_OVER_FEWER) * seconds(sizes[-1])):
            sizes.append(size)
    return next(size for size in reversed(sizes) if size == 1 or _fits(job, planner, size))


def _fits(job: Job, planner: Planner, size: int) -> bool:
    try:
        planner.plan(job.stages_for(size))
    except MemoryShortage:
        return False
    return True


@dataclass
class Member:
    """One picture on its way."""

    place: int  # of its request in the call
    job: Job
    seed: int
    subseed: int
    report: Report = field(default_factory=Report)
    state: State = field(default_factory=State)
    error: Error | None = None


@contextmanager
def failing(*members: Member) -> Iterator[None]:
    """An error in the block fails only these."""
    try:
        yield
    except Cancelled:
        raise
    except (Error, MemoryError) as error:
        for member in members:
            member.error = as_failure(error)


def as_failure(error: Error | MemoryError) -> Error:
    if isinstance(error, NumericError):  # its frames hold arrays on the device, and a second try needs that room
        return error.with_traceback(None)
    return error if isinstance(error, Error) else Error(OUT_OF_MEMORY)


def prepare(members: Sequence[Member], size: int, pool: Executor) -> None:
    """Starts the host's part of a group's work, unless it has begun. Its errors come in their steps' turns."""
    members = [member for member in members if not member.error]
    members += members[-1:] * (size - len(members))  # as a joint step fills them
    states = [State(member.seed, member.subseed) for member in members]
    for steps in zip(*(member.job.steps for member in members), strict=True):
        steps[0].prepare([*zip(steps, states, strict=True)], pool)


class Group:
    """Members whose jobs are alike. Joint steps wait for all of them, and the others pass each on at once."""

    def __init__(self, members: Sequence[Member], size: int, device: Device, emit: Listener) -> None:
        self._members, self._size, self._device, self._emit = members, size, device, emit
        self._job = members[0].job
        self._loaded: Runner | None = None

    def load(self) -> None:
        """Each member's report gets the device and the memory, and a share of the time."""
        spent = Report()
        with failing(*self._members):
            self._runner(self._members, spent)
        for member in self._members:
            member.report.add(spent.share(len(self._members)))

    def __iter__(self) -> Iterator[Member]:
        """Each when it is finished or has failed, in order."""
        seeded, leaders = self._job.first_seeded, dict[Job, Member]()
        for member in self._members:
            if member.job.shared is None and leaders.setdefault(member.job, member) is member:
                member.state = member.job.start
        for leader in self._through(leaders.values(), range(seeded)):
            leader.job.shared = None if leader.error else leader.state
        for member in self._members:
            member.error = member.error or leaders.get(member.job, member).error
            member.state = replace(member.job.shared or State(), seed=member.seed, subseed=member.subseed)
        for member in self._through(self._members, range(seeded, len(self._job.steps))):
            yield member
            self._loaded = None  # the caller may have used the device for something else

    def _through(self, members: Iterable[Member], places: range) -> Iterable[Member]:
        for place in places:
            step = self._job.steps[place]
            if isinstance(step, JointStep):
                members = self._together(list(members), place)
            elif isinstance(step, QueuedStep):
                members = self._overlapped(members, place)
            else:
                members = self._in_turn(members, place)
        return members

    def _in_turn(self, members: Iterable[Member], place: int) -> Iterator[Member]:
        for member in members:
            step = member.job.steps[place]
            with failing(member):
                if not member.error:
                    runner = self._runner([member], member.report)
                    with step.timing(member.report):
                        member.state = step.run(member.state, runner)
            yield member

    def _overlapped(self, members: Iterable[Member], place: int) -> Iterator[Member]:
        """A member is waited for once the next one's work is queued."""

        def start(member: Member) -> Callable[[], Member]:
            step = cast(QueuedStep, member.job.steps[place])

            def finish() -> Member:
                with failing(member), step.timing(member.report):
                    member.state = member.state if member.error else await_state()
                return member

            with failing(member):
                if not member.error:
                    runner = self._runner([member], member.report)
                    with step.timing(member.report):
                        await_state = step.start(member.state, runner)
            return finish

        for finish, _ in pairwise(chain(map(start, members), [None])):
            assert finish
            yield finish()

    def _together(self, members: Sequence[Member], place: int) -> Sequence[Member]:
        if not (alive := [member for member in members if not member.error]):
            return members
        steps, spent = [cast(JointStep, member.job.steps[place]) for member in alive], Report()
        with failing(*alive):
            runner = self._runner(alive, spent)
            with steps[0].timing(spent):
                results = steps[0].run_together([*zip(steps, (each.state for each in alive), strict=True)], runner)
            for member, result in zip(alive, results, strict=True):
                member.state, member.error = (result, None) if isinstance(result, State) else (State(), result)
        for member in alive:
            member.report.add(spent.share(len(alive)))
        return members

    def _runner(self, members: Sequence[Member], report: Report) -> Runner:
        requests = tuple(member.place for member in members)

        def emit(event: Event) -> None:
            self._emit(replace(event, requests=requests))

        self._loaded = self._loaded or self._job.load(self._device, report, emit, self._size)
        return replace(self._loaded, report=report, emit=emit)
