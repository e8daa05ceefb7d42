"""The server's device and models. All that a client names passes through here, and is looked up in the library."""

import os
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from sdcli.errors import RequestError, suggestion
from sdcli.library.kinds import Kind, title_of
from sdcli.library.library import Entry
from sdcli.library.listing import folded, without_extension
from sdcli.models.load import DEFAULT_MODEL
from sdcli.pipeline.choices import with_seeds
from sdcli.pipeline.device import Device
from sdcli.pipeline.engine import Engine
from sdcli.pipeline.startup import load, load_upscaler
from sdcli.pipeline.upscaling import UpscaleEngine
from sdcli.request import SETTINGS, Request, request_from
from sdcli.server.limits import check_limits
from sdcli.server.pictures import decode_picture
from sdcli.settings.declare import EncodedPicture, Setting, settings_of
from sdcli.settings.load import LoadSettings, ModelSettings

_KEPT = 4  # open models and upscalers. Only their headers and graphs take memory
_FOLDERS = re.compile(r"""(?<![^\s'"(=])(?:[A-Za-z]:)?(?:[\\/]+[^\s\\/]+)+[\\/](?=\S)""")
_MODEL_SETTINGS = settings_of(ModelSettings)


class Described(NamedTuple):
    name: str
    family: str
    description: str
    size: int


class Resident:
    def __init__(self, settings: LoadSettings, speed: Mapping[str, Any], notify: Callable[[str], None]) -> None:
        """`speed` has defaults for every request."""
        self.library, self._settings, self.speed = settings.library(current_folder=False), settings, speed
        self.device = Device(settings.device, arch=settings.arch, max_vram=settings.max_vram, notify=notify)
        self._open: OrderedDict[object, Any] = OrderedDict()
        self._described: dict[object, Described] = {}
        first = ModelSettings(**{name: getattr(settings, name) for name in _MODEL_SETTINGS})
        if first.model is None:
            first = replace(first, model=next((each.path for each in self.library.entries("model")), DEFAULT_MODEL))
        self.first = first.located(self.library).with_models(
            lambda _, name: os.path.abspath(name) if os.path.exists(name) else name
        )
        self.first_described = self.describe(self.first)
        self._first_names = {role: self._names_outside_library(role) for role in self.first.changed()}

    def engine(self, model: ModelSettings) -> Engine:
        """For the worker alone, like all that uses the device."""
        options: dict[str, Any] = vars(model) | {
            "wildcards_dir": self._settings.wildcards_dir,
            "batch_size": self._settings.batch_size,
        }
        engine: Engine = self._kept(
            _identity(model), lambda: load(**options, device=self.device, library=self.library, notify=_unheard)
        )
        return engine

    def upscaler(self, path: str) -> UpscaleEngine:
        """For the worker alone."""
        engine: UpscaleEngine = self._kept(
            _stamp(path), lambda: load_upscaler(path, device=self.device, notify=_unheard)
        )
        return engine

    def describe(self, model: ModelSettings) -> Described:
        """For the worker alone. Raises if the model cannot run."""
        if (described := self.known(model)) is None:
            opened = self.engine(model).model
            described = Described(opened.name, opened.family.name, opened.settings.describe(), opened.settings.size)
            self._described[_identity(model)] = described
        return described

    def known(self, model: ModelSettings) -> Described | None:
        return self._described.get(_identity(model))

    def _kept(self, key: object, make: Callable[[], object]) -> Any:
        if key not in self._open:
            self._open[key] = make()
        self._open.move_to_end(key)
        if len(self._open) > _KEPT:
            self._described.pop(self._open.popitem(last=False)[0], None)
        return self._open[key]

    def entries(self, kind: Kind) -> list[Entry]:
        """The models include the one that the server started with."""
        entries = self.library.entries(kind)
        if kind == "model" and not any(entry.path == self.first.model for entry in entries):
            name, family, *_ = self.first_described
            entries = [Entry(name, kind, family, self.first.model or "", None), *entries]
        return entries

    def model(self, asked: Mapping[str, Any]) -> ModelSettings:
        """The options that the server started with belong to its first model, but for `type`."""
        chosen = {name: self._confined(_MODEL_SETTINGS[name], value) for name, value in asked.items()}
        if chosen.get("model", self.first.model) == self.first.model:
            return replace(self.first, **chosen)
        return replace(ModelSettings(type=self.first.type), **chosen)

    def request(
        self, asked: Mapping[str, Any], model: ModelSettings, saved: Mapping[str, Any] | None = None
    ) -> Request:
        """With its seeds drawn. `saved` are the owner's defaults, which may name any file."""
        chosen = {name: self._confined(SETTINGS[name], value) for name, value in asked.items()}
        request = request_from(chosen, {**(saved or {}), **self.speed})
        check_limits(request, (self.known(model) or self.first_described).size)
        return with_seeds(request)

    def _confined(self, setting: Setting, value: Any) -> Any:
        if not setting.names or value is None:
            return value
        if setting.repeatable and isinstance(value, list):
            return [self._confined(setting, each) for each in value]
        if setting.names == "picture":
            return value if isinstance(value, EncodedPicture) else decode_picture(value, setting.name)
        if setting.names == "model" and isinstance(value, str):
            return self.locate(setting, value)
        raise RequestError(f"A client cannot set {setting.name}.")

    def locate(self, setting: Setting, name: str) -> str:
        """The path for a client's name. It is never opened as a path, or sent to the hub."""
        name, kind = re.sub(r" \[[0-9a-f]{8,64}\]$", "", name), setting.holds  # as in webui's titles
        if setting.name in _MODEL_SETTINGS:
            if folded(name) in map(folded, self._first_names.get(setting.name, ())):
                return str(getattr(self.first, setting.name))
        elif name.casefold() in setting.words or name in setting.built_in:
            return name
        if path := self.library.search(kind, name):
            return str(path)
        entries = self.entries(kind) if kind else []
        if flat := [entry for entry in entries if entry.name.replace("/", "_") == name]:  # webui's `model_name`
            return flat[0].path
        raise RequestError(
            f"The server has no {title_of(kind)} {name[:200]!r}. A client can name only what is in "
            f"the server's library, and no path, URL or hub id.{suggestion(name, (entry.name for entry in entries))}"
        )

    def _names_outside_library(self, role: str) -> list[str]:
        """Of a file that the server started with."""
        first, described = getattr(self.first, role), [self.first_described.name] * (role == "model")
        if os.path.isabs(first) and any(entry.path == first for entry in self.library.entries()):
            return []
        name = os.path.basename(first) if os.path.isabs(first) else first  # or else demo, seeded:sd1 or a hub id
        return [name, without_extension(name), *described]

    def name_of_first(self, role: str) -> str:
        """By which a client can ask for it."""
        listed = (each.name for each in self.library.entries() if each.path == getattr(self.first, role))
        return next(chain(self._first_names.get(role, ()), listed), "")

    def without_paths(self, text: str) -> str:
        """A message for a client, which learns nothing of this machine's folders."""
        named = (os.path.dirname(each) for each in self.first.named("model") if os.path.isabs(each))
        folders = [*self.library.folders, self.library.wildcards, self._settings.wildcards_dir, *named]
        for folder in sorted({os.path.abspath(each) for each in folders if each}, key=len, reverse=True):
            if os.path.basename(folder):  # whole, since a folder's name may hold spaces
                text = text.replace(folder, os.path.basename(folder))
        return _FOLDERS.sub("", text.replace(os.path.join(Path.home(), ""), "~/"))


def _identity(model: ModelSettings) -> object:
    """A file that is replaced is opened again."""
    return model, *map(_stamp, model.named("model"))


def _stamp(path: str) -> object:
    try:
        return path, (status := os.stat(path)).st_size, status.st_mtime_ns
    except OSError:
        return path


def _unheard(notice: str) -> None:
    """Notices may quote a prompt, so they go to its client as events, and not to the log."""
