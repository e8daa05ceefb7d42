"""From jobs to single pictures, each with a key that changes whenever its pixels could."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePosixPath

from sdcli.batch.jobs import Faults, Line
from sdcli.models.containers.file import stamp
from sdcli.pipeline.engine import Engine
from sdcli.request import Request
from sdcli.settings.sampling import RANDOM_SEEDS

Stamps = list[tuple[str, int, int]]  # the name, size and time of each file that a job uses
_DEFAULTS = vars(Request())


@dataclass(frozen=True)
class Task:
    line: int
    key: str
    file: str  # relative to the output folder
    request: Request  # for one picture, with its seed


@dataclass(frozen=True)
class Failure:
    line: int
    error: str


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def check(lines: Sequence[Line], engine: Engine) -> list[Stamps]:
    """Tries each job's settings against the model, and finds its files. Input pictures are read only in their turn."""
    stamps, faults, text_graph = [], Faults(), cache(engine.model.text_graph)
    for line in lines:
        with faults.on_line(line.number):
            engine.settle(replace(line.request, init_img=None, mask=None))
            if line.request.clip_skip:
                text_graph(1, line.request.clip_skip)  # raises if the encoder has too few layers
            stamps.append([(path.name, *stamp(path)[1:]) for path in engine.files(line.request)])
    faults.raise_any()
    return stamps


def expand(lines: Sequence[Line], stamps: Sequence[Stamps], *, run: str, salt: str, extension: str) -> Iterator[Task]:
    """`run` stands for the options that all jobs share. Random seeds follow from `salt`, so a rerun draws the same.

    A key leaves out the line number: adding or moving jobs does not make the others new.
    """
    repeats: Counter[str] = Counter()
    for place, (line, files) in enumerate(zip(lines, stamps, strict=True), 1):
        request = line.request
        settings = [(name, str(value)) for name, value in vars(request.single(0)).items() if value != _DEFAULTS[name]]
        job = _digest(run, sorted(settings), files, line.output or extension)
        repeats[job] += 1
        if request.seed is None:
            request = replace(request, seed=int(_digest(salt, job, repeats[job]), 16) % RANDOM_SEEDS)
        for index in range(request.batch_count):
            key = _digest(job, repeats[job], index)
            name = PurePosixPath(line.output or f"{place:05}{extension}")
            number = f"-{index + 1:05}" if request.batch_count > 1 else ""
            mark = "" if line.output else f"-{key[:8]}"  # an edited job gets a new name, and the old picture stays
            yield Task(line.number, key, str(name.with_stem(name.stem + number + mark)), request.single(index))
