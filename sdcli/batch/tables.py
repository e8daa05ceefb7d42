"""CSV and TSV, as spreadsheets save them and people type them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from sdcli.batch.columns import cell_value, check_extra, setting_named
from sdcli.batch.line_errors import LineErrors
from sdcli.errors import RequestError

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no text holds
_TITLE_LINES = 30
_TOTALS = ("total", "totals", "grand total", "sum")
_QUOTE_IT = 'Put a cell that holds the delimiter in "quotation marks".'


@dataclass(frozen=True)
class Header:
    index: int  # among the file's lines
    delimiter: str
    names: list[str]
    is_spaced: bool  # "prompt, seed"

    @property
    def settings(self) -> set[str]:
        return set(filter(None, map(setting_named, self.names)))

    @property
    def is_unmistakable(self) -> bool:
        """Whether no one would mean it for a prompt, as they might "writing, prompt, paper"."""
        if len(self.names) == 1:
            return self.index == 0 and self.settings == {"prompt"}
        if not self.is_spaced:
            return "prompt" in self.settings or len(self.settings) > 1
        others = [name for name in self.names if not setting_named(name) and name.casefold() != "id"]
        return not others or ("prompt" in self.settings and len(self.settings) > 1)


def find_header(lines: Sequence[str]) -> Header | None:
    """The line near the top, and the delimiter, that name the most settings."""
    headers = []
    for index, line in enumerate(lines[:_TITLE_LINES]):
        if len(line) > csv.field_size_limit() or re.match(r"\s*(# |#[^\W_]|\|)", line):  # a comment, or Markdown
            continue
        for delimiter in [each for each in _DELIMITERS if each in line] or [_ONE_COLUMN]:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            headers.append(Header(index, delimiter, names, f"{delimiter} " in line))
    best = max(headers, key=lambda header: ("prompt" in header.settings, len(header.settings)), default=None)
    return best if best and best.settings else None


def read_table(lines: Sequence[str], header: Header, errors: LineErrors) -> Iterator[tuple[int, dict[str, object]]]:
    """Each row's line number, and its cells that are not empty."""
    settings = [setting_named(name) for name in header.names]
    columns = [setting or name for setting, name in zip(settings, header.names, strict=True)]
    places: dict[str, int] = {}
    for place, column in enumerate(columns):
        with errors.on_line(header.index + 1):
            if column and places.setdefault(column, place) != place:
                raise RequestError(f"Two columns are named {column[:80]}.")
            if not settings[place]:
                check_extra(column)
    errors.raise_any()

    for number, cells in _rows(lines, header, errors):
        if [cell.strip() for cell in cells] == header.names:  # files were joined
            continue
        row: dict[str, object] = {}
        try:
            for place, written in enumerate(cells):
                if not (cell := written.strip()) or place == 0 and not columns[0]:  # a data frame's index
                    continue
                if place >= len(columns) or not columns[place]:
                    raise RequestError(f"Column {place + 1} holds {cell[:40]!r}, and has no header. {_QUOTE_IT}")
                setting = settings[place]
                row[columns[place]] = value = cell_value(setting, cell) if setting else cell
                follows_prompt = place > 0 and (settings[place - 1] or "").endswith("prompt")
                if follows_prompt and written[0] == " " and header.delimiter == "," and isinstance(value, str):
                    raise RequestError(f"{cell[:40]!r} could be the rest of the cell before it. {_QUOTE_IT}")
        except RequestError as error:
            errors.add(number, error)
        else:
            if str(row.get("prompt")).casefold() in _TOTALS:
                errors.add(number, "This looks like a row of totals. Delete it.")
            elif row:
                yield number, row


def _rows(lines: Sequence[str], header: Header, errors: LineErrors) -> Iterator[tuple[int, list[str]]]:
    numbered = enumerate(lines[header.index + 1 :], header.index + 2)
    starts_with_note = not setting_named(header.names[0])
    for number, line in numbered:
        if line.lstrip().startswith("#") and not re.match(r"#[A-Z/0]+[!?]|#N/A", line):  # not a formula's error
            if starts_with_note and header.delimiter in line.rstrip(header.delimiter + "\n") and line[1] != " ":
                errors.add(number, 'This could be a job or a comment. Start a comment with "# ", or quote the cell.')
            continue
        rest = (line for _, line in numbered)  # read only if a quoted cell goes on
        reader = csv.reader(
            chain([line], rest), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        )
        try:
            yield number, next(reader)
        except csv.Error as error:
            errors.add(number, f'The quotation marks do not pair up ({error}). Inside a quoted cell, write "" for ".')
