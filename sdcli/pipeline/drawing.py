"""From a stream of pictures to draw to their outcomes: in groups where that pays, and again after an overflow."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby, islice
from typing import NamedTuple, cast

from sdcli.errors import NumericError
from sdcli.kernels.errors import Error
from sdcli.pipeline.device import Device
from sdcli.pipeline.events import Event, Listener
from sdcli.pipeline.groups import Group, Member, failing, group_size, prepare
from sdcli.pipeline.job import Job
from sdcli.pipeline.picture import Picture, UsedFile
from sdcli.pipeline.report import Report
from sdcli.request import Request
from sdcli.settings.load import MAX_BATCH_SIZE


class Outcome(NamedTuple):
    place: int  # of its request in the call
    result: Picture | Error
    report: Report  # with this picture's share of what its group took

    def picture(self, total: Report | None = None) -> Picture:
        """Or raises its error. What it took is added to `total` either way."""
        if total:
            total.add(self.report)
        if isinstance(self.result, Error):
            raise self.result
        return self.result


@dataclass(kw_only=True)
class Drawing(Member):
    request: Request  # makes this picture alone
    used: Sequence[UsedFile]
    chose_schedule: bool
    job_for: Callable[[Request], Job]
    notify: Callable[[str], None]


@dataclass(frozen=True)
class Drawer:
    device: Device
    batch_size: int | None
    model_options: Mapping[str, str]
    emit: Listener

    def outcomes(self, drawings: Iterable[Drawing | Outcome]) -> Iterator[Outcome]:
        """In their order. Neighbours may share the card if their jobs are alike."""
        for likeness, alike in groupby(drawings, lambda each: isinstance(each, Drawing) and each.job.likeness):
            if likeness:
                yield from self._in_groups(cast(Iterator[Drawing], alike))
            else:
                yield from cast(Iterator[Outcome], alike)

    def _in_groups(self, alike: Iterator[Drawing]) -> Iterator[Outcome]:
        """One size serves them all, so that a short last group needs no plan and no kernels of its own."""
        waiting = deque(islice(alike, MAX_BATCH_SIZE))
        size = self._size(waiting[0], len(waiting))
        with ThreadPoolExecutor(1) as ahead:
            while waiting:
                drawings = [waiting.popleft() for _ in range(min(size, len(waiting)))]
                prepare_once = cache(partial(prepare, drawings, size, ahead))
                group = self._loaded(drawings, size, prepare_once)
                prepare_once()
                prepare([*islice(waiting, size)], size, ahead)
                for outcome in self._draw(drawings, group):
                    yield outcome
                    waiting += islice(alike, 1)  # settled while the card decodes the next picture

    def _size(self, first: Drawing, count: int) -> int:
        with failing(first):
            with first.report.timing("load"):
                backend = self.device.backend
            with first.report.timing("compile"):
                return group_size(first.job, backend, count, self.batch_size)
        return 1

    def _loaded(self, drawings: Sequence[Drawing], size: int, when_planned: Callable[[], None] = lambda: None) -> Group:
        """A thread would slow planning down, so it waits for the first event, such as the progress of loading."""

        def emit(event: Event) -> None:
            when_planned()
            self.emit(event)

        group = Group(drawings, size, self.device, emit)
        group.load()
        return group

    def _draw(self, drawings: Sequence[Drawing], group: Group) -> Iterator[Outcome]:
        # Hashing starts now that the files are in the page cache.
        sources = [[] if each.error else [file.source() for file in each.used] for each in drawings]
        for drawing, own, _ in zip(drawings, sources, group, strict=True):
            with failing(drawing):  # a file that is overwritten gives wrong values, so that is the error to report
                for file in (file for each in drawing.used for file in each.files):
                    file.check()
            if isinstance(drawing.error, NumericError) and drawing.error.low_precision:
                again = [_in_fp32_sums(drawing)]
                yield from self._draw(again, self._loaded(again, 1))
                continue
            record = drawing.request, own, self.model_options, drawing.chose_schedule
            result = drawing.error or Picture(drawing.state.image, drawing.seed, *record)
            yield Outcome(drawing.place, result, drawing.report)


def _in_fp32_sums(drawing: Drawing) -> Drawing:
    """Also from int8: one more try, in the precision that is least likely to fail."""
    way = "under --precision int8" if drawing.request.precision == "int8" else "with sums in fp16"
    drawing.notify(f"Seed {drawing.seed} gave NaN or infinity {way}, so it is drawn again in fp32 sums.")
    drawing.report.int8_layers = 0
    drawing.report.add(Report(concessions=["drew again with --precision fp32-sums after an overflow"]))
    again = replace(drawing, request=replace(drawing.request, precision="fp32-sums"), error=None)
    with failing(again), again.report.timing("compile"):
        again.job = again.job_for(again.request)
    return again
