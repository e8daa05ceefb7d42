"""Generating a batch's pictures in this process."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sdcli.batch.tasks import Failure, Task
from sdcli.kernels.backend import Progress
from sdcli.kernels.errors import Error
from sdcli.pipeline.engine import Engine
from sdcli.pipeline.events import Event, ProgressEvent
from sdcli.pipeline.report import Report


@dataclass(frozen=True)
class Generated:
    task: Task
    encode: Callable[[], bytes]  # to PNG, JPEG or WebP. Another thread calls it, while the device goes on
    pixels: int
    report: Report


def generate_all(
    engine: Engine, tasks: Sequence[Task], *, metadata: bool, progress: Progress | None = None
) -> Generator[Generated | Failure, None, None]:
    """`progress` follows the first task, which includes the loading."""

    def listen(event: Event) -> None:
        if progress and isinstance(event, ProgressEvent) and 0 in event.requests:
            progress(event.task, event.done, event.total)

    for place, result, report in engine.stream_many((task.request for task in tasks), listen=listen):
        task, report.timings["total_s"] = tasks[place], sum(report.timings.values())
        if isinstance(result, Error):
            yield Failure(task.line, str(result))
        else:
            encode = partial(result.encode, Path(task.file).suffix, metadata=metadata)
            yield Generated(task, encode, result.image.width * result.image.height, report)
