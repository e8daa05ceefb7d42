"""`--name`: file names from a template, which are safe on every system whatever the values hold."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from datetime import datetime
from functools import lru_cache
from os import fsdecode
from pathlib import PurePath, PureWindowsPath
from string import Formatter

from pathvalidate import is_valid_filename

from sdcli.errors import RequestError, suggestion
from sdcli.request import SETTINGS, Request

_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp")
_OTHER_FORMATS = (".gif", ".bmp", ".tif", ".tiff", ".avif")
_BUILT_IN = ("number", "model", "date", "time")
_FORMAT = re.compile(r"(0[1-9][0-9]?)?|\.[1-9][0-9]{0,2}")  # {seed:010} pads with zeros, {prompt:.20} cuts
_VALUE_LENGTH = 60  # characters
_NAME_BYTES = 200  # leaves room for a number and an extension within the 255 of most disks


class NameTemplate:
    """Slashes in the template make folders. Those in a field's value are replaced."""

    def __init__(self, template: str, columns: Collection[str] = ()) -> None:
        """`columns` are fields besides the settings and the built-in ones."""
        parts = re.split(r"[/\\]", template)
        if {"", ".", ".."} & {part.strip() for part in parts}:
            raise RequestError(f"--name must be a name inside the output folder, not {template[:80]!r}.")
        self.extension = extension_of(template)
        parts[-1] = parts[-1].removesuffix(self.extension or "")
        try:
            self._parts = [list(Formatter().parse(part)) for part in parts]
        except ValueError:
            raise RequestError(f"--name has a brace without its partner: {template[:80]!r}.") from None

        known = {_key(name): name for name in (*SETTINGS, *_BUILT_IN, *columns)}
        self.fields = {_key(field) for part in self._parts for _, field, _, _ in part if field is not None}
        for text, field, format, conversion in (piece for part in self._parts for piece in part):
            if not all(map(_is_allowed, text)):
                raise RequestError(f"--name cannot hold {text[:80]!r}: Windows refuses such a name.")
            if field is not None and _key(field) not in known:
                advice = suggestion(field, known.values()) or f" Use a setting, or one of {', '.join(_BUILT_IN)}."
                raise RequestError(f"--name has no field {{{field[:80]}}}.{advice}")
            if conversion or not _FORMAT.fullmatch(format or ""):
                raise RequestError("A field of --name may be padded, as in {seed:010}, or cut, as in {prompt:.20}.")
        self._started = datetime.now().astimezone()

    def stem(self, request: Request, /, **others: object) -> str:
        """The path from the output folder, with no extension. `others` are the seed, number, model and columns."""
        values = {name: getattr(request, name) for name in self.fields & SETTINGS.keys()}
        values |= {name: _file_stem(value) for name, value in values.items() if SETTINGS[name].names}
        values |= {"date": f"{self._started:%Y-%m-%d}", "time": f"{self._started:%H%M%S}"}
        values |= {_key(name): value for name, value in others.items()}
        return "/".join(
            _safe(
                "".join(text + (_text(values.get(_key(key)), form or "") if key else "") for text, key, form, _ in part)
            )
            for part in self._parts
        )


def extension_of(template: str) -> str | None:
    extension = posixpath.splitext(template)[1]
    if extension.lower() in _OTHER_FORMATS:
        raise RequestError(f"Cannot write {extension} files. Use .png, .jpg or .webp.")
    return extension if extension.lower() in _EXTENSIONS else None


class FreeNames:
    """Gives each name once. A name that is taken gets -2, -3 and so on."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._tries: Counter[str] = Counter()

    def reserve(self, name: str) -> None:
        self._given.add(folded(name))

    def take(self, stem: str, extension: str, exists: Callable[[str], bool] = lambda name: False) -> str:
        wanted = folded(stem + extension)
        while True:
            self._tries[wanted] += 1
            name = stem + (f"-{self._tries[wanted]}" if self._tries[wanted] > 1 else "") + extension
            if folded(name) not in self._given and not exists(name):
                self.reserve(name)
                return name


def folded(path: str) -> str:
    """The form in which to compare paths, since some disks ignore case and Unicode normalization."""
    return unicodedata.normalize("NFC", path).casefold()


def _key(field: str) -> str:
    return re.sub(r"[ -]", "_", field.strip().lower())


def _file_stem(value: object) -> object:
    if isinstance(value, tuple):
        return [*map(_file_stem, value)]
    return PureWindowsPath(value).stem if isinstance(value, str | PurePath) else None


def _text(value: object, format: str) -> str:
    if isinstance(value, list | tuple):
        value = "_".join(_text(each, "") for each in value)
    text = "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")
    text = "_".join("".join(each if _is_allowed(each) else " " for each in text[:1000]).split())
    return text[: int(format[1:])] if format.startswith(".") else text[:_VALUE_LENGTH].zfill(int(format or 0))


@lru_cache(4096)
def _is_allowed(character: str) -> bool:
    return character.isprintable() and is_valid_filename(f"a{character}a", platform="universal")


def _safe(name: str) -> str:
    """No hidden file, no name that reads as an option, and none of Windows' devices, such as NUL."""
    name = name.encode()[:_NAME_BYTES].decode(errors="ignore").lstrip(" .-").rstrip(" .") or "_"
    base = name.partition(".")[0].rstrip()  # which is all that Windows looks at
    is_device = not is_valid_filename(base, platform="universal") or base.upper() in ("CONIN$", "CONOUT$")
    return fsdecode((f"_{name}" if is_device else name).encode())
