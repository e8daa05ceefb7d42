"""Saved defaults: the config file, under the environment, under a preset."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from sdcli.errors import FileError, RequestError, suggestion
from sdcli.files import failing_as
from sdcli.request import Request, not_overruled
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import LoadSettings
from sdcli.settings.output import ExploreSettings, OutputSettings
from sdcli.settings.server import ClientSettings, ListenSettings
from sdcli.settings.upscale import ScaleSettings

GROUPS = LoadSettings, Request, ScaleSettings, OutputSettings, ExploreSettings, ClientSettings, ListenSettings
KEYS = {name: setting for group in GROUPS for name, setting in settings_of(group).items() if name != "json"}
_MAX_BYTES = 1 << 20


class Value(NamedTuple):
    value: Any
    source: str


def config_path() -> Path:
    if named := os.environ.get("SDCLI_CONFIG"):
        return Path(named).expanduser()
    from platformdirs import user_config_path

    return user_config_path("sdcli", appauthor=False, roaming=True) / "config.toml"


@dataclass(frozen=True)
class Saved:
    values: Mapping[str, Value]
    presets: tuple[str, ...]

    @classmethod
    def read(cls, preset: str | None = None) -> Self:
        """The whole file is checked, with the presets that are not in use."""
        path = config_path()
        table = _table(path)
        presets = table.pop("preset", {})
        if not isinstance(presets, dict) or not all(isinstance(each, dict) for each in presets.values()):
            raise RequestError(f"{path}: a preset is a table of settings, under a line such as [preset.fast].")
        values = dict(_checked(table, path, "file")) | dict(_environment())
        chosen = {name: dict(_checked(each, path, f"preset {name}")) for name, each in presets.items()}
        if preset is not None and preset not in chosen:
            advice = suggestion(preset, chosen) or (f" It has {', '.join(chosen)}." if chosen else "")
            raise RequestError(f"There is no [preset.{preset[:80]}] in {path}.{advice}")
        above = {} if preset is None else chosen[preset]
        return cls(not_overruled(values, {name: each.value for name, each in above.items()}) | above, tuple(chosen))

    def of(self, group: type, *only: str) -> dict[str, Any]:
        return {name: value for name, (value, _) in self.values.items() if name in (only or settings_of(group))}

    def without(self, group: type) -> Self:
        return replace(
            self, values={name: each for name, each in self.values.items() if name not in settings_of(group)}
        )


def _table(path: Path) -> dict[str, Any]:
    if not os.environ.get("SDCLI_CONFIG") and not os.path.lexists(path):
        return {}
    import tomllib

    with failing_as("read the config file", path), path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise FileError(f"The config file {path} is larger than 1 MiB.")
    try:
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeError:
        raise FileError(f"The config file {path} is not UTF-8 or UTF-16. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        advice = r" Write a path with backslashes in single quotes, as in 'C:\models'." if b"\\" in data else ""
        raise RequestError(f"{path} is not valid TOML: {error}.{advice}") from None


def _checked(table: Mapping[str, Any], path: Path, source: str) -> Iterator[tuple[str, Value]]:
    where = str(path) if source == "file" else f"{path}, {source}"
    for name, value in table.items():
        if name not in KEYS:
            advice = " It belongs on the command line." if name == "json" else suggestion(name, [*KEYS, "preset"])
            raise RequestError(f"{where}: there is no key {name[:80]!r}.{advice}")
        setting = KEYS[name]
        try:
            checked = setting.check(_from_folder(setting, value, path.absolute().parent))
            if name in settings_of(LoadSettings):
                LoadSettings(**{name: checked})
            elif name == "name":
                from sdcli.pictures.names import NameTemplate

                NameTemplate(checked)
        except RequestError as error:
            cause = "it must be text, in quotes." if setting.secret else error
            raise RequestError(f"{where}: {name} is wrong: {cause}") from None
        yield name, Value(checked, source)


def _from_folder(setting: Setting, value: object, folder: Path) -> object:
    """A model that is not beside the file stays a name, for the library or the hub."""
    if isinstance(value, list):
        return [_from_folder(setting, each, folder) for each in value]
    if not setting.names or not isinstance(value, str) or value in ("", "-", *setting.built_in, *setting.words):
        return value
    if setting.names != "model" and any(character < " " for character in value):
        raise RequestError(r"its backslashes were read as escapes. Write it in single quotes, as in 'C:\new'.")
    path = os.path.join(folder, os.path.expanduser(value))
    return path if setting.names != "model" or value.startswith(".") or os.path.exists(path) else value


def _environment() -> Iterator[tuple[str, Value]]:
    for name, setting in KEYS.items():
        if setting.env and (text := os.environ.get(setting.env)):
            value = [*filter(None, text.split(os.pathsep))] if setting.repeatable else text
            yield name, Value(setting.check(value), setting.env)
