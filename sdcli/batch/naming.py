"""`batch --name`: file names from a template, for the jobs that name no file."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sdcli.batch.jobs import Job
from sdcli.batch.manifest import Entry
from sdcli.batch.tasks import Task
from sdcli.errors import FileError
from sdcli.pictures.names import FreeNames, NameTemplate
from sdcli.pipeline.checker import Checker
from sdcli.pipeline.choices import templates_of
from sdcli.pipeline.engine import Engine
from sdcli.request import SETTINGS, Request


def template_for(text: str, jobs: Sequence[Job]) -> NameTemplate:
    return NameTemplate(text, {"line", *(name for job in jobs for name in job.extra)})


def renamed(
    tasks: Sequence[Task],
    template: NameTemplate,
    engine: Engine,
    checker: Checker,
    folder: Path,
    entries: Sequence[Entry],
) -> list[Task]:
    """A picture that the manifest lists keeps its name. Any other gets one that is free, also on the disk."""
    names, listed = FreeNames(), {entry["file"]: entry["job"] for entry in entries}
    kept = {key: file for file, key in listed.items()}
    for file in [*listed, *(task.file for task in tasks if task.job.output)]:
        names.reserve(file)
    with_defaults = _defaults_filler(engine, [name for name in template.fields if name in SETTINGS])

    def name(task: Task, number: int) -> str:
        fields = {"seed": task.seed, "number": number, "model": engine.model.name, "line": task.line}
        varies = task.job.request.subseed_strength or templates_of(task.job.request)
        request = checker.chosen(task.request) if varies else task.job.request
        stem = template.stem(with_defaults(request), **(fields | dict(task.job.extra)))
        return names.take(stem, os.path.splitext(task.file)[1], lambda file: os.path.lexists(folder / file))

    return [
        task if task.job.output else replace(task, file=kept.get(task.key) or name(task, number))
        for number, task in enumerate(tasks, 1)
    ]


def _defaults_filler(engine: Engine, fields: Sequence[str]) -> Callable[[Request], Request]:
    """Settling is slow, so it is done only if a name needs one of the model's defaults, and once for like jobs."""
    settle = lru_cache(64)(engine.settle)

    def filled(request: Request) -> Request:
        unset = [name for name in fields if name != "seed" and getattr(request, name) is None]
        if not unset:
            return request
        with suppress(FileError):  # an input picture that cannot be read fails its job later
            settled = settle(replace(request, prompt="", negative_prompt="", hires_prompt=None, seed=0))
            return replace(request, **{name: getattr(settled, name) for name in unset})
        return request

    return filled
