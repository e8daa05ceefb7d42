"""How a picture was made, in full: webui's text cannot hold every prompt or setting.

Version 2 adds `chose_schedule`, and has settings that 0.1.0 would call damaged.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from sdcli.errors import FileError, RequestError
from sdcli.request import SETTINGS
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import LoadSettings

VERSION = 2
Origin = Literal["sdcli", "sdcli 0.1.0", "webui", "stable-diffusion.cpp"]  # "webui" includes the tools that copy it


class Source(NamedTuple):
    """A file of weights, by its name alone."""

    role: str  # "model", "diffusion_model", "vae", "lora", "embedding", "hires_upscaler" or "upscale_model"
    name: str
    hash: str  # empty for a seeded model

    def is_same_file(self, other: "Source") -> bool:
        """Tools cut one SHA-256 at 10 or 12 digits. The 8 digits of early webuis are of another hash."""
        if min(len(self.hash), len(other.hash)) >= 10:
            return self.hash[:10] == other.hash[:10]
        return self.name.casefold() == other.name.casefold()

    def __str__(self) -> str:
        return f"{self.name} ({self.hash or 'no hash'})".strip()


@dataclass(frozen=True)
class Record:
    settings: Mapping[str, Any]  # fields of a Request, without its files. `strength` marks a repainted picture
    sources: tuple[Source, ...] = ()
    model_options: Mapping[str, str] = field(default_factory=dict)
    chose_schedule: bool | None = field(default=None, compare=False)  # False if it was a default; None if not known
    origin: Origin = field(default="sdcli", compare=False)

    def to_json(self) -> str:
        sources = [source._asdict() for source in self.sources]
        whole = {"version": VERSION, "settings": self.settings, "sources": sources, "model": self.model_options}
        return json.dumps(whole | {"chose_schedule": self.chose_schedule}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> tuple[Self, list[str]]:
        """The record, and the settings that this version cannot honour."""
        unhonoured: list[str] = []
        try:
            whole = json.loads(text)
            if whole["version"] > VERSION:
                raise FileError("The picture was made by a later sdcli. Upgrade to read its settings.")
            settings = dict(_honoured(whole["settings"], SETTINGS, unhonoured))
            sources = tuple(Source(*(str(source[key]) for key in Source._fields)) for source in whole["sources"])
            options = dict(_honoured(whole["model"], settings_of(LoadSettings), unhonoured))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise FileError(f"The picture's record of its settings is damaged: {error}") from error
        origin: Origin = "sdcli 0.1.0" if whole["version"] == 1 else "sdcli"
        return cls(settings, sources, options, whole.get("chose_schedule"), origin), unhonoured


def _honoured(values: Mapping[str, Any], known: Mapping[str, Setting], others: list[str]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        try:
            if known[name].recorded:  # a picture does not get to name files, or to order more pictures
                yield name, known[name].as_recorded(known[name].check(value))
        except (KeyError, RequestError):
            others.append(f"{name[:60]}: {str(value)[:60]}")
