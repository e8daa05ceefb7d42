"""From the rows of a job file to checked requests."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any

from sdcli.batch.columns import check_extra, setting_named
from sdcli.batch.job_files import label_of, read_rows
from sdcli.batch.line_errors import LineErrors
from sdcli.errors import FileError, RequestError
from sdcli.kernels.backend import Progress
from sdcli.pictures.formats import check_format
from sdcli.request import SETTINGS, Request, request_from

MAX_PICTURES = 1_000_000


@dataclass(frozen=True, slots=True)
class Job:
    line: int
    request: Request
    written: Mapping[str, Any]  # the settings that the file gives, without the command line's
    output: str | None  # relative to the output folder
    extra: Mapping[str, object]  # columns that are no settings

    def extension(self, usual: str) -> str:
        return os.path.splitext(self.output)[1] if self.output else usual


def read_jobs(
    source: str,
    defaults: Mapping[str, Any],
    *,
    extension: str,
    metadata: bool,
    notify: Callable[[str], None],
    progress: Progress,
    typed: Collection[str] = (),
) -> list[Job]:
    """All jobs of a file, or of standard input for "-". An error in any of them is an error of the whole.

    `typed` names the defaults that are from the command line.
    """
    label, errors = label_of(source), LineErrors()
    rows = list(islice(read_rows(source, errors, notify), MAX_PICTURES + 1))
    jobs, pictures = [], len(rows)
    for done, (line, row) in enumerate(rows, 1):
        with errors.on_line(line):
            job = _job(line, row, defaults, typed)
            check_format(job.extension(extension), job.request, metadata)
            jobs.append(job)
            pictures += job.request.batch_count - 1
        if pictures > MAX_PICTURES:
            raise FileError(f"{label} asks for more than {MAX_PICTURES:,} pictures. Split it.")
        progress("reading jobs", done, len(rows))
    errors.raise_any()
    if not jobs:
        raise FileError(f"{label} holds no jobs.")
    if "prompt" in defaults and all("prompt" in job.written for job in jobs):
        raise RequestError(f"--prompt has no effect, since every job in {label} has its own. Leave it out.")
    if extra := dict.fromkeys(name for job in jobs for name in job.extra):
        notify(f"Not settings, and only kept in the manifest: {', '.join(extra)[:200]}.")
    return jobs


def _job(line: int, row: Mapping[str, object], defaults: Mapping[str, Any], typed: Collection[str]) -> Job:
    settings, extra, output = {}, {}, None
    for name, value in row.items():
        if value is None:
            continue
        if not setting_named(name):
            extra[name] = _extra(name, value)
        elif name == "output":
            output = _name_inside(value)
        else:
            is_file = SETTINGS[name].names and isinstance(value, str)
            settings[name] = SETTINGS[name].check(_system_name(str(value)) if is_file else value)
    if "prompt" not in settings and "prompt" not in defaults:
        raise RequestError("The job has no prompt.")
    asked = {"hires": defaults["hires"]} | settings if "hires" in typed else settings  # so that it does not give way
    return Job(line, request_from(asked, defaults), settings, output, extra)


def _extra(name: str, value: object) -> object:
    check_extra(name)
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict | list):
            raise RequestError(f"{name[:80]} is nested. Give each setting as a key of the job itself.")
        if isinstance(item, float) and not math.isfinite(item):
            raise RequestError(f"{name[:80]} is {item}, which JSON cannot hold. Write null.")
    return value


def _system_name(name: str) -> str:
    """Names the same bytes under any locale."""
    return os.fsdecode(name.encode(errors="replace"))


def _name_inside(output: object) -> str:
    if isinstance(output, str) and not re.search(r"[\x00-\x1f]", output):
        path = PureWindowsPath(_system_name(output))  # which knows both kinds of separator, and drives
        if path.suffix and not path.anchor and ".." not in path.parts:
            return path.as_posix()
    raise RequestError(f'output must be a name inside the output folder, such as "fox.png", not {repr(output)[:80]}.')
