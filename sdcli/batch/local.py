"""Generating a batch's pictures in this process."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sdcli.batch.tasks import Failure, Task
from sdcli.errors import OUT_OF_MEMORY
from sdcli.kernels.backend import Progress
from sdcli.kernels.errors import Error
from sdcli.pipeline.engine import Engine
from sdcli.pipeline.report import Report


@dataclass(frozen=True)
class Generated:
    task: Task
    encode: Callable[[], bytes]  # to PNG, JPEG or WebP. Another thread calls it, while the device goes on
    pixels: int
    report: Report


def generate(engine: Engine, task: Task, *, metadata: bool, progress: Progress | None = None) -> Generated | Failure:
    try:
        result = engine.generate(task.request, progress)
    except Error as error:
        return Failure(task.line, str(error))
    except MemoryError:
        return Failure(task.line, OUT_OF_MEMORY)
    (picture,) = result.pictures
    encode = partial(picture.encode, Path(task.file).suffix, metadata=metadata)
    return Generated(task, encode, picture.image.width * picture.image.height, result.report)


def generate_all(
    engine: Engine, tasks: Sequence[Task], *, metadata: bool, progress: Progress
) -> Generator[Generated | Failure, None, None]:
    """`progress` follows the first task, which includes the loading."""
    for task in tasks:
        yield generate(engine, task, metadata=metadata, progress=progress if task is tasks[0] else None)
