"""Job files: one prompt a line, or JSON Lines."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from sdcli.errors import FileError, RequestError
from sdcli.files import failing_as
from sdcli.kernels.errors import Error
from sdcli.pictures.formats import check_format
from sdcli.request import Request, checked, request_from

MAX_BYTES = 256 * 2**20
MAX_PICTURES = 1_000_000
_ERRORS_SHOWN = 10
_WHOLE_RUN = (
    "model", "vae", "diffusion_model", "prediction", "type", "device", "arch", "max_vram", "lora_model_dir", "embd_dir",
    "format", "overwrite", "no_metadata",
)  # fmt: skip


@dataclass(frozen=True)
class Line:
    number: int
    request: Request
    output: str | None  # relative to the output folder


class Faults:
    """The errors of a file's lines, to be reported together."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    @contextmanager
    def on_line(self, number: int) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._messages.append(f"line {number}: {error}")
        if len(self._messages) == _ERRORS_SHOWN:
            self.raise_any()

    def raise_any(self) -> None:
        if self._messages:
            raise FileError("\n".join(["No job was run, because of:", *self._messages]))


def read_jobs(
    source: str, defaults: Mapping[str, Any], *, extension: str = ".png", metadata: bool = True
) -> list[Line]:
    """All jobs of a file, or of standard input for "-". A fault in any of them is an error."""
    label = "standard input" if source == "-" else source
    text = _read_text(source, label)
    # A prompt may open with a brace, but not with a brace and a quotation mark.
    is_json = source.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(r"\s*+\[?\s*+\{\s*+[\"'“]", text)
    lines, faults, pictures = [], Faults(), 0
    for number, written in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not (written := written.strip()):
            continue
        with faults.on_line(number):
            line = _job(number, _json_object(written) if is_json else {"prompt": written}, defaults)
            check_format(Path(line.output).suffix if line.output else extension, line.request, metadata)
            lines.append(line)
            pictures += line.request.batch_count
        if pictures > MAX_PICTURES:
            raise FileError(f"{label} asks for more than {MAX_PICTURES:,} pictures. Split it.")
    faults.raise_any()
    if not lines:
        raise FileError(f"{label} holds no jobs.")
    return lines


def _read_text(source: str, label: str) -> str:
    with failing_as("read", label), sys.stdin.buffer if source == "-" else open(source, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FileError(f"{label} is larger than {MAX_BYTES >> 20} MiB. Split it.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(f"{label} is not UTF-8 text (line {number}). Save it as UTF-8.") from None
    if "\0" in text:  # UTF-16 with no byte-order mark is valid UTF-8
        raise FileError(f"{label} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\ufeff", "")  # files that were joined have marks in the middle


def _json_object(written: str) -> dict[str, Any]:
    try:
        value = json.loads(written, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise RequestError(f"This is not JSON ({cause}). Write each job as one object on one line.") from None
    if not isinstance(value, dict):
        raise RequestError('Write each job as one object on one line: {"prompt": "a fox"}.')
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        key = "sampler" if key == "sampling_method" else key
        if key in values:
            raise RequestError(f"The key {key[:80]!r} is given twice.")
        values[key] = value
    return values


def _job(number: int, written: Mapping[str, Any], defaults: Mapping[str, Any]) -> Line:
    values = {key: value for key, value in written.items() if value is not None}
    for key in ("init_img", "mask", "output"):
        if isinstance(name := values.get(key), str):
            values[key] = os.fsdecode(name.encode(errors="replace"))  # the same bytes under any locale
    output = values.pop("output", None)
    if shared := next((key for key in _WHOLE_RUN if key in values), None):
        raise RequestError(f"{shared} is the same for all jobs. Give it on the command line.")
    settings = {key: checked(key, value) for key, value in values.items()}
    if "prompt" not in settings and "prompt" not in defaults:
        raise RequestError("The job has no prompt.")
    return Line(number, request_from(settings, defaults), None if output is None else _name_inside(output))


def _name_inside(output: object) -> str:
    if isinstance(output, str) and not re.search(r"[\x00-\x1f]", output):
        path = PureWindowsPath(output)  # which knows both kinds of separator, and drives
        if path.suffix and not path.anchor and ".." not in path.parts:
            return path.as_posix()
    raise RequestError(f'output must be a name inside the output folder, such as "fox.png", not {repr(output)[:80]}.')
