"""How a picture was made, in full: webui's text cannot hold every prompt or setting."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from sdcli.errors import FileError, RequestError
from sdcli.request import SETTINGS
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import LoadSettings

VERSION = 1


class Source(NamedTuple):
    """A file of weights, by its name alone."""

    role: str  # "model", "diffusion_model", "vae", "lora" or "embedding"
    name: str
    hash: str  # empty for a seeded model


@dataclass(frozen=True)
class Record:
    settings: Mapping[str, Any]  # fields of a Request, without its files. `strength` marks a repainted picture
    sources: tuple[Source, ...] = ()
    model_options: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        sources = [source._asdict() for source in self.sources]
        whole = {"version": VERSION, "settings": self.settings, "sources": sources, "model": self.model_options}
        return json.dumps(whole, ensure_ascii=False)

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
        return cls(settings, sources, options), unhonoured

    def differences(self, later: "Record") -> Iterator[str]:
        """A sentence for each of this picture's files that the later picture was not made with."""
        for role, name, digest in self.sources:
            rivals = [source for source in later.sources if source.role == role]
            # Tools cut the same SHA-256 at 10 or 12 digits.
            if not any(other.hash[:10] == digest[:10] if digest else other.name == name for other in rivals):
                used = ", ".join(f"{other.name} ({other.hash or 'no hash'})" for other in rivals) or "none"
                yield f"The {role} differs: that picture used {name} ({digest or 'no hash'}), and this run {used}."


def _honoured(values: Mapping[str, Any], known: Mapping[str, Setting], others: list[str]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        try:
            if known[name].recorded:  # a picture does not get to name files, or to order more pictures
                yield name, known[name].check(value)
        except (KeyError, RequestError):
            others.append(f"{name[:60]}: {str(value)[:60]}")
