"""`-` as an option's value: standard input or output."""

import io
import json
import sys
from typing import TYPE_CHECKING, Any

from sdcli.commands.console import status, terminal
from sdcli.errors import FileError, RequestError
from sdcli.request import SETTINGS
from sdcli.settings.declare import MAX_TEXT

if TYPE_CHECKING:
    from PIL.Image import Image

PIPE = "-"
_MAX_PICTURE_BYTES = 2**30


def read_piped(options: dict[str, Any], *, taken_by: str | None = None) -> dict[str, Any]:
    """The options, with standard input in place of a prompt or a picture of `-`."""
    names = [name for name in options if name == "prompt" or SETTINGS[name].names == "picture"]
    piped = [name for name in names for each in _listed(options[name]) if str(each) == PIPE]
    readers = [*(SETTINGS[name].flag for name in piped), *filter(None, [taken_by])]
    if len(readers) > 1:
        raise RequestError(f"{readers[0]} and {readers[1]} cannot both be read from standard input.")
    for name in piped:
        read = _prompt() if name == "prompt" else read_piped_picture()
        values = [read if str(each) == PIPE else each for each in _listed(options[name])]
        options = options | {name: values if SETTINGS[name].repeatable else read}
    return options


def _listed(value: object) -> list[object]:
    return [*value] if isinstance(value, list | tuple) else [value]


def _prompt() -> str:
    data = _read("prompt", 4 * MAX_TEXT)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeError:
        raise RequestError("The prompt on standard input is not UTF-8 text.") from None


def read_piped_picture() -> "Image":
    from sdcli.pictures.reading import opened

    with opened(io.BytesIO(_read("picture", _MAX_PICTURE_BYTES))) as image:
        return image.copy()


def _read(what: str, limit: int) -> bytes:
    if sys.stdin and sys.stdin.isatty():
        status(f"Reading the {what} from standard input, until its end.")
    data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
    if not data:  # as when the command before it in the pipe has failed
        raise FileError(f"There is no {what} on standard input.")
    if len(data) > limit:
        raise FileError(f"The {what} on standard input is past the limit of {limit:,} bytes.")
    return data


def reserve_output() -> None:
    """For `-o -`. All text goes to standard error from now on."""
    if terminal.json:
        raise RequestError("-o - and --json cannot both have standard output.")
    if sys.stdout.isatty():
        raise RequestError("-o - writes a PNG's bytes, and standard output is a terminal. Redirect it, or name a file.")
    terminal.pipes_picture = True


def write_piped(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def refuse_pipe(value: object, flag: str, command: str) -> None:
    if PIPE in map(str, _listed(value)):
        raise RequestError(f"{command} needs a path for {flag}, and cannot use a pipe.")
