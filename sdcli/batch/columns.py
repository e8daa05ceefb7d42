"""What the name of a job file's column or key stands for, and what a spreadsheet's cell means for its setting."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import get_args

from sdcli.errors import RequestError
from sdcli.request import SETTINGS
from sdcli.settings.declare import settings_of
from sdcli.settings.load import LoadSettings

_BY_SPELLING = {"output": "output"} | {
    re.sub("[-_]", "", spelling): name
    for name, setting in SETTINGS.items()
    for spelling in [name, *(flag for flag in setting.flags if re.fullmatch(r"--[\w-]+", flag))]
}
_WHOLE_RUN = (*settings_of(LoadSettings), "format", "overwrite", "no_metadata", "checkpoint")
# What people and other tools call our settings. Each is an error with a hint, since the meanings differ in detail.
_OTHER_NAMES = {
    "prompt": "positive",
    "negative_prompt": "negative neg uc",
    "cfg_scale": "cfg guidance scale",
    "width and height": "w h size resolution aspect ar",
    "batch_count": "batch count n_iter num_images",
    "strength": "denoise denoising",
    "circular": "tiling",
    "init_img": "image init input",
    "output": "file filename out",
    "a <lora:name:0.8> tag in the prompt": "lora loras",
}
_NEAR = 0.75  # difflib's ratio for one wrong letter in four
_TRUTHS = dict.fromkeys(["true", "yes", "y", "on", "1"], True) | dict.fromkeys(["false", "no", "n", "off", "0"], False)
_NO_VALUE = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)|N/?A|n/a|NULL|null|NaN|nan")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(\1\d{3})*")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:100]).casefold())


@lru_cache(1024)
def setting_named(column: str) -> str | None:
    """Case, spaces and punctuation do not count. A name that starts with an underscore is never a setting."""
    return None if column.startswith("_") else _BY_SPELLING.get("".join(_words(column)))


@lru_cache(1024)
def check_extra(column: str) -> None:
    """Raises if a column that is no setting looks as if it were meant for one."""
    words = _words(column)
    if column.startswith("_") or words[-1:] == ["id"]:
        return
    keep = f"To keep it as a note, name it _{column[:80]}."
    if "_".join(words) in _WHOLE_RUN or words[:1] == ["model"]:
        raise RequestError(f"{column[:80]} is the same for all jobs. Give it on the command line. {keep}")
    hints = {name.replace("_", ""): hint for hint, names in _OTHER_NAMES.items() for name in names.split()}
    hints |= _BY_SPELLING
    near = get_close_matches("".join(words), _BY_SPELLING, n=1, cutoff=_NEAR)
    if found := next((name for name in ["".join(words), *near, *words] if name in hints), None):
        raise RequestError(f"There is no setting {column[:80]!r}. Did you mean {hints[found]}? {keep}")


def cell_value(setting: str, cell: str) -> object:
    """A cell that does not fit the setting's type stays text, for the request to refuse."""
    if _NO_VALUE.fullmatch(cell):
        raise RequestError(f"{setting} is {cell}, which marks a missing value. Fill the cell in, or empty it.")
    kind = SETTINGS[setting].kind if setting in SETTINGS else str
    if kind is bool:
        return _TRUTHS.get(cell.casefold(), cell)
    if kind in (int, float):
        # Spreadsheets write '123 or ="123" to keep a long number as text.
        number = re.sub(r"""^'|^="(.*)"$""", r"\1", cell).replace("\N{MINUS SIGN}", "-")
        return _whole_number(setting, number) if kind is int else _fraction(number)
    return cell.casefold() if get_args(kind) else cell


def _whole_number(setting: str, cell: str) -> int | str:
    if re.fullmatch(r"\d+([.,]\d+)?[eE]\+?\d+", cell):
        raise RequestError(f"{setting} is {cell[:40]}, which has lost digits. Format the column as text, and enter it.")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
        raise RequestError(
            f"{setting} is {cell}, which could be {cell[:-4]} or {cell[:-4]}000. Write it in digits alone."
        )
    if _GROUPED.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    whole = re.fullmatch(r"([+-]?\d{1,30})([.,]0*)?", cell)
    return int(whole[1]) if whole else cell


def _fraction(cell: str) -> float | str:
    """No such setting reaches a thousand, so a comma is a decimal comma."""
    try:
        value = float(cell.removesuffix("%").replace(",", "."))
    except ValueError:
        return cell
    return value / 100 if cell.endswith("%") else value
