"""The formats of job files: one prompt a line, tables, and JSON. Anything else is refused, by its name or by line."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sdcli.batch.columns import setting_named
from sdcli.batch.line_errors import LineErrors
from sdcli.batch.tables import find_header, read_table
from sdcli.errors import FileError, RequestError
from sdcli.files import failing_as

Row = tuple[int, dict[str, object]]  # the line where a job starts, and its values by setting or extra column

MAX_BYTES = 256 * 2**20
MAX_LINES = 10_000_000
_OTHER_EXTENSIONS = {
    "YAML": ".yaml .yml",
    "TOML": ".toml",
    "INI": ".ini .cfg",
    "Markdown": ".md .markdown",
    "HTML or XML": ".html .htm .xml",
    "rich text (RTF)": ".rtf",
    "JSON with comments": ".json5 .jsonc",
    "a workbook": ".xlsx .xlsm .xls .ods .numbers",
    "a word processor's document": ".docx .doc .odt .pages",
    "Parquet": ".parquet",
    "a script": ".py .sh .bat .ps1",
}
_OTHER_SIGNATURES = {
    "rich text (RTF)": rb"\{\\rtf",
    "PDF": rb"%PDF-",
    "HTML or XML": rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)",
    "a workbook, a document or an archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0|\x1f\x8b",
    "a picture": rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP",
}
_USE_INSTEAD = "Save it as plain text with one prompt a line, as CSV or as JSON."
# A prompt may open with a brace or a bracket, but not with a quotation mark after it.
_JSON_START = re.compile(r"""\s*+(\[\s*+)?\{\s*+["'“]|\s*+\[\s*+"|\s*+\[\s*+\]\s*+\Z""")
_BETWEEN_JOBS = re.compile(r"(?>(?:[\s,]++|(?<![^\s])#[^\n]*+)*)")  # space, commas and comments
_NOT_PROMPTS = {
    "This is JSON, in a file of plain prompts.": re.compile(r"""^[\[{\s]*+(?<=[{\s])["'“]\w+["'”]\s*:"""),
    "Options cannot stand on a prompt's line.": re.compile(r"(?<!\S)--[a-zA-Z][\w-]*+(?![^\s=])"),
    "This is a table's row, and no header names its columns.": re.compile(r"\t|^\|.*\|$"),
    "This is markup, not a prompt.": re.compile(r"^(---+|[\[\]{}],?)$"),
}
_KEY_AND_VALUE = re.compile(r"(?:- )?([\w -]{1,40}?) ?[:=]")


def read_rows(source: str, errors: LineErrors, notify: Callable[[str], None]) -> Iterator[Row]:
    """`source` is a path, or "-" for standard input."""
    label, extension = label_of(source), Path(source).suffix.lower()
    text = _read_text(source, extension)
    if text.count("\n") > MAX_LINES:
        raise FileError(f"{label} has more than {MAX_LINES:,} lines. Split it.")
    is_table = extension in (".csv", ".tsv", ".tab")
    start = _next_job(text, 0)
    if extension in (".json", ".jsonl", ".ndjson") or not is_table and _JSON_START.match(text, start):
        return _json_rows(text, errors)

    lines = [line + "\n" for line in text.split("\n")]
    header = find_header(lines)
    if header and (is_table or header.is_unmistakable):
        if any(re.match(r"\W*\w", line) and not line.startswith(("#", "sep=")) for line in lines[: header.index]):
            notify(f"The header of {label} is line {header.index + 1}. What stands above it is skipped.")
        return read_table(lines, header, errors)
    if is_table and start < len(text):
        raise FileError(f"{label} has no header. Name its columns in the first row, such as prompt,seed,steps.")
    return _prompt_rows(lines, errors)


def label_of(source: str) -> str:
    return "standard input" if source == "-" else source


def _read_text(source: str, extension: str) -> str:
    label = label_of(source)
    with failing_as("read", label), sys.stdin.buffer if source == "-" else open(source, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FileError(f"{label} is larger than {MAX_BYTES >> 20} MiB. Split it.")
    others = [name for name, extensions in _OTHER_EXTENSIONS.items() if extension in extensions.split()]
    others += [name for name, signature in _OTHER_SIGNATURES.items() if re.match(signature, data)]
    if others:
        raise FileError(f"{label} is {others[0]}, which is not a format for jobs. {_USE_INSTEAD}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(f'{label} is not UTF-8 or UTF-16 (line {number}). Save it as UTF-8, or "CSV UTF-8".') from None
    if "\0" in text:
        raise FileError(f"{label} is not text, or mixes encodings. Save it as UTF-8.")
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # joined files keep their marks, and `copy` adds Ctrl-Z
    return re.sub(r"(?m)^```\w*$", "", re.sub(r"\r\n?", "\n", text))  # text copied from a chat has code fences


def _prompt_rows(lines: Sequence[str], errors: LineErrors) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not (prompt := line.strip()) or prompt.startswith("#"):
            continue
        cause = next((cause for cause, pattern in _NOT_PROMPTS.items() if pattern.search(prompt)), None)
        if not cause and (pair := _KEY_AND_VALUE.match(prompt)) and setting_named(pair[1]):
            cause = f"{pair[1]} is a setting, in a file of plain prompts."
        if cause:
            errors.add(number, f"{cause} To give settings, or to draw this very text, write all jobs as CSV or JSON.")
        else:
            yield number, {"prompt": prompt}


def _next_job(text: str, position: int) -> int:
    return _BETWEEN_JOBS.match(text, position).end()  # type: ignore[union-attr]


def _json_rows(text: str, errors: LineErrors) -> Iterator[Row]:
    """Objects one after another, or in an array. Items are decoded one at a time, so that each has a line number."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position = _next_job(text, 0)
    in_array = text.startswith("[", position)
    position, number, counted = position + in_array, 1, 0
    while (position := _next_job(text, position)) < len(text):
        number, counted = number + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
            if in_array and isinstance(value, str):
                value = {"prompt": value}
            if not isinstance(value, dict):
                raise RequestError('Write each job as one object: {"prompt": "a fox"}.')
        except (ValueError, RecursionError, RequestError) as error:
            errors.add(number, error if isinstance(error, RequestError) else _json_error(error))
            if in_array or (position := text.find("\n{", counted)) < 0:  # only JSON Lines shows where a job starts
                return
        else:
            yield number, value
    if in_array:
        errors.add(number, "The array has no closing ]. The file may be cut short.")


def _json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"This is not JSON ({error.msg}, at line {error.lineno}, column {error.colno})."
    return "This is not JSON that can be read: it is nested too deeply, or a number is too long."


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = {}
    for key, value in pairs:
        if (key := setting_named(key) or key) in values:
            raise RequestError(f"The key {key[:80]!r} is given twice.")
        values[key] = value
    return values
