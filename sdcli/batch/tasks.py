"""From jobs to single pictures, each with a key that changes whenever its pixels could.

Keys are stored in manifests, so what goes into them must stay as it is. A setting at its default is left out, which
lets new settings be added.
"""

import hashlib
import json
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from sdcli.batch.jobs import Job
from sdcli.batch.line_errors import LineErrors
from sdcli.kernels.backend import Progress
from sdcli.models.containers.file import stamp
from sdcli.models.model import Model
from sdcli.pipeline.checker import Checker
from sdcli.request import Request
from sdcli.settings.sampling import SEEDS

Stamps = list[tuple[str, int, int]]  # the name, size and modification time of each file that a job uses
_MODEL_SETTINGS = ("prediction", "zero_snr", "size", "latent_scale", "steps", "cfg_scale", "sampler", "scheduler")


@dataclass(frozen=True, slots=True)
class JobKeys:
    """Two identities of a job. Neither holds the line number, so adding or moving jobs changes no other."""

    whole: tuple[str, int]  # a digest of all that the pixels depend on, and the job's count among its equals
    written: str  # a digest of the job's own settings alone, which its random seed follows

    def picture(self, index: int) -> str:
        return digest(*self.whole, index)


@dataclass(frozen=True, slots=True)
class Task:
    """One picture of a job."""

    job: Job
    job_keys: JobKeys
    index: int
    key: str
    file: str  # relative to the output folder
    seed: int

    @property
    def line(self) -> int:
        return self.job.line

    @property
    def request(self) -> Request:
        return replace(self.job.request.single(self.index), seed=self.seed)


@dataclass(frozen=True)
class Failure:
    line: int
    error: str


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def run_key(model: Model, weight_type: str | None, metadata: bool) -> str:
    """Stands for what all jobs share, apart from the model's files."""
    settings = {name: getattr(model.settings, name) for name in _MODEL_SETTINGS}
    record = {"sdcli.format_version": "1", "sdcli.settings": json.dumps(settings)}
    if settings["prediction"] != "x0":
        record["modelspec.prediction_type"] = "v" if settings["prediction"] == "v" else "epsilon"
    return ascii((model.name, record, weight_type, metadata))


def check(jobs: Sequence[Job], checker: Checker, extension: str, progress: Progress) -> list[Stamps]:
    """Tries each job's settings against the model, and finds its files. Input pictures are read only in their turn."""

    @cache
    def stamped(path: Path) -> tuple[str, int, int]:
        return path.name, *stamp(path)[1:]

    stamps, errors = [], LineErrors()
    for done, job in enumerate(jobs, 1):
        with errors.on_line(job.line):
            stamps.append([stamped(path) for path in checker.files(job.request, job.extension(extension))])
        progress("checking jobs", done, len(jobs))
    errors.raise_any()
    return stamps


def expand(
    jobs: Sequence[Job],
    stamps: Sequence[Stamps],
    *,
    run: str,
    extension: str,
    random_seed: Callable[[Job, JobKeys], int],
) -> Iterator[Task]:
    """`random_seed` is asked for the first seed of each job that states none."""
    repeats: Counter[str] = Counter()
    for place, (job, files) in enumerate(zip(jobs, stamps, strict=True), 1):
        whole = digest(run, _as_text(job.request.changed()), files, job.output or extension)
        written = digest(_as_text(job.written), job.output)
        repeats[whole] += 1
        repeats[written] += 1
        keys, count = JobKeys((whole, repeats[whole]), digest(written, repeats[written])), job.request.batch_count
        seed = random_seed(job, keys) if job.request.seed is None else job.request.seed
        stem, suffix = posixpath.splitext(job.output or f"{place:05}{extension}")
        for index in range(count):
            key = keys.picture(index)
            number = f"-{index + 1:05}" if count > 1 else ""
            mark = "" if job.output else f"-{key[:8]}"  # an edited job gets a new name, and the old picture stays
            own_seed = seed if job.request.subseed_strength else (seed + index) % SEEDS
            yield Task(job, keys, index, key, stem + number + mark + suffix, own_seed)


def _as_text(settings: Mapping[str, object]) -> list[tuple[str, str]]:
    """Asking for more pictures keeps those that there are, so their count is left out."""
    return sorted((name, str(value)) for name, value in settings.items() if name != "batch_count")
