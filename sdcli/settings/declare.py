"""How a setting is declared: `name: Annotated[type, Setting(help, ...)] = default`, in a `Group`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from sdcli.errors import RequestError
from sdcli.library.kinds import Kind

if TYPE_CHECKING:
    from PIL.Image import Image

    from sdcli.library.library import Library


@dataclass(frozen=True)
class EncodedPicture:
    """A picture's file in memory, as a server gets it."""

    data: bytes = field(repr=False)
    name: str  # for messages


InputPicture = Union[Path, "Image", EncodedPicture]
MAX_TEXT = 20_000  # characters
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", Path: "a file's path"}


@dataclass(frozen=True)
class Webui:
    """A setting's place in webui's `parameters` text.

    A width and a height may share one key. So may settings with different `needs`: the first whose need is met has it.
    """

    key: str
    labels: Mapping[str, object] = field(default_factory=dict)  # webui's words for our values
    implied: object = None  # the value that is left out of the text
    theirs: object = None  # the value of webui's own pictures, where their text lacks the key
    unless: Sequence[str] = ()  # settings that overrule this one, and so keep it out of the text


@dataclass(frozen=True, eq=False)
class Setting:
    """The field's type is str, int, float, bool, Path, InputPicture or a Literal. `tuple[X, ...]` makes it repeatable."""

    help: str  # --help adds the range and the default
    flags: Sequence[str] = ()  # by default, the field's name with dashes
    range: tuple[float, float] | None = None
    unset: int | None = None  # this number or a lower one asks for the default, as in other tools
    parse: Callable[[str], str] | None = None  # checks a text, and gives our spelling of it
    names: Literal["picture", "model", "path"] | None = None  # what on the disk it names. That is never recorded
    words: Sequence[str] = ()  # values that name no file after all. A record has the last in place of any file
    holds: Kind | None = None  # of a model, for finding it in the library. Default: any kind
    built_in: Sequence[str] = ()  # models that come with sdcli
    env: str | None = None  # the variable that gives its default
    secret: bool = False
    recorded: bool = True  # in a picture's metadata, for --from
    needs: str | None = None  # the setting without which this one has no effect
    or_needs: str | None = None  # another that will do in its place
    webui: Webui | None = None
    typer: Mapping[str, Any] = field(default_factory=dict)  # more for typer.Option, such as a metavar

    # `settings_of` fills these in from the field.
    name: str = ""
    title: str = ""
    kind: Any = str
    default: Any = None
    repeatable: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def has_effect(self, settings: Mapping[str, object]) -> bool:
        return self.needs is None or bool(settings.get(self.needs) or settings.get(self.or_needs or ""))

    def check(self, value: object) -> Any:
        """A value from any source, as the field holds it."""
        if value is self.default or self._is_unset(value):
            return self.default
        if self.repeatable:
            return tuple(map(self._check_one, value if isinstance(value, list | tuple) else [value]))
        return self._check_one(value)

    def as_recorded(self, value: Any) -> Any:
        return self.words[-1] if self.words and value not in self.words else value

    def _is_unset(self, value: Any) -> bool:
        return self.unset is not None and _is_number(value, int) and value <= self.unset

    def _check_one(self, value: Any) -> Any:
        kind, wanted = self.kind, _KINDS[Path] if self.names else _KINDS.get(self.kind)
        if choices := get_args(kind):
            if isinstance(value, str) and value in choices:
                return value
            wanted = "one of " + ", ".join(choices)
        elif isinstance(value, str) and value.casefold() in self.words:
            return value.casefold()
        elif self.names and isinstance(value, str | os.PathLike):
            if "\0" not in (path := os.fspath(value)) and (path or self.names != "picture"):
                return kind(os.path.expanduser(path))  # Windows' shells leave ~ to the program
        elif self.names == "picture":
            from PIL import Image

            if isinstance(value, Image.Image | EncodedPicture):
                return value
        elif kind is str and isinstance(value, str):
            return (self.parse or str)(_text(self.name, value))
        elif kind is bool and isinstance(value, bool):
            return value
        elif kind in (int, float):
            if _is_number(value, kind) and (not self.range or self.range[0] <= value <= self.range[1]):
                return kind(value)
            wanted = f"{wanted} from {self.range[0]} to {self.range[1]}" if self.range else wanted
        raise RequestError(f"{self.name} must be {wanted}, not {repr(value)[:80]}.")


class Group:
    """Settings that belong together, as a frozen dataclass. Rules between them extend `__post_init__`."""

    title: ClassVar[str]  # their heading in --help

    @property
    def _settings(self) -> Mapping[str, Setting]:
        group: type = type(self)
        return settings_of(group)

    def __post_init__(self) -> None:
        values = vars(self)
        for name, setting in self._settings.items():
            if values[name] is not setting.default:
                values[name] = setting.check(values[name])

    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        settings = self._settings
        return {name: value for name, value in vars(self).items() if value != settings[name].default}

    def recorded(self) -> dict[str, Any]:
        """What a picture's metadata keeps."""
        return {
            name: setting.as_recorded(getattr(self, name))
            for name, setting in self._settings.items()
            if setting.recorded and setting.has_effect(vars(self))
        }

    def named(self, what: str) -> Iterator[Any]:
        """Each "picture", "model" or "path" that these settings name."""
        for name, setting in self._settings.items():
            if setting.names == what and (value := getattr(self, name)) and value not in setting.words:
                yield from value if setting.repeatable else [value]

    def located(self, library: "Library") -> Self:
        """With paths for the models that it names in the library."""
        return self.with_models(lambda setting, name: library.locate(setting.holds, name))

    def with_models(self, change: Callable[[Setting, str], str]) -> Self:
        changes: dict[str, Any] = {}
        settings = self._settings
        for name, value in vars(self).items():
            if (setting := settings[name]).names == "model" and value and setting.has_effect(vars(self)):
                values = value if setting.repeatable else [value]
                new = [
                    each if each in (*setting.words, *setting.built_in) else change(setting, each) for each in values
                ]
                if new != [*values]:
                    changes[name] = new if setting.repeatable else new[0]
        return replace(self, **changes) if changes else self  # type: ignore[type-var]


@cache
def settings_of(group: type) -> Mapping[str, Setting]:
    found = {}
    for each in fields(group):
        kind, setting = get_args(each.type)
        if repeatable := get_origin(kind) is tuple:
            kind = get_args(kind)[0]
        if NoneType in get_args(kind) or get_origin(kind) is Union:
            kind = get_args(kind)[0]
        home: Any = next(base for base in group.__mro__ if each.name in vars(base))
        facts = {"name": each.name, "title": home.title, "kind": kind, "default": each.default}
        recorded = setting.recorded and (not setting.names or bool(setting.words))
        found[each.name] = replace(setting, **facts, repeatable=repeatable, recorded=recorded)
    return found


def _is_number(value: object, kind: type) -> bool:
    if isinstance(value, float):
        return kind is float or (value.is_integer() and value <= 2**53)  # data frames write 20 as 20.0
    return hasattr(value, "__index__") and not isinstance(value, bool)


def _text(name: str, value: str) -> str:
    if len(value) > MAX_TEXT:
        raise RequestError(f"{name} has {len(value):,} characters, and the limit is {MAX_TEXT:,}.")
    try:
        return value.encode(errors="surrogateescape").decode()  # an ASCII locale passes UTF-8 arguments as escapes
    except UnicodeError:
        raise RequestError(f"{name} is not valid UTF-8 text.") from None
