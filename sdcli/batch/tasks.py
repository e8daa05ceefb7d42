"""From jobs to single pictures, each with a key that changes whenever its pixels could."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from sdcli.batch.jobs import Line
from sdcli.kernels.errors import Error
from sdcli.pictures.hashes import stamp
from sdcli.request import RANDOM_SEEDS, Request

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


def expand(
    lines: Sequence[Line], files: Callable[[Request], list[Path]], *, run: str, salt: str, extension: str
) -> Iterator[Task | Failure]:
    """`run` stands for the options that all jobs share. Random seeds follow from `salt`, so a rerun draws the same.

    A key leaves out the line number: adding or moving jobs does not make the others new.
    """
    repeats: Counter[str] = Counter()
    for place, line in enumerate(lines, 1):
        request = line.request
        try:
            stamps = [(path.name, *stamp(path)[1:]) for path in files(request)]
        except Error as error:
            yield Failure(line.number, str(error))
            continue
        settings = [(name, str(value)) for name, value in vars(request.single(0)).items() if value != _DEFAULTS[name]]
        job = _digest(run, sorted(settings), stamps, line.output or extension)
        repeats[job] += 1
        if request.seed is None:
            request = replace(request, seed=int(_digest(salt, job, repeats[job]), 16) % RANDOM_SEEDS)
        for index in range(request.batch_count):
            key = _digest(job, repeats[job], index)
            name = PurePosixPath(line.output or f"{place:05}{extension}")
            number = f"-{index + 1:05}" if request.batch_count > 1 else ""
            mark = "" if line.output else f"-{key[:8]}"  # an edited job gets a new name, and the old picture stays
            yield Task(line.number, key, str(name.with_stem(name.stem + number + mark)), request.single(index))
