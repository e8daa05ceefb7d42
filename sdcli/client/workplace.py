"""Which of a command's settings go to the server."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sdcli.client.connection import Server
from sdcli.client.engine import RemoteEngine
from sdcli.errors import RequestError
from sdcli.pictures.record import Source
from sdcli.request import SETTINGS
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import LoadSettings, ModelSettings
from sdcli.settings.server import ClientSettings

if TYPE_CHECKING:
    from sdcli.client.upscaler import RemoteUpscaler

_SETTINGS = {**SETTINGS, **settings_of(LoadSettings)}
_SENT = {*SETTINGS, *settings_of(ModelSettings)}  # folders and the device are the server's own


class Remote:
    def __init__(self, settings: ClientSettings, typed: Mapping[str, Any], notify: Callable[[str], None]) -> None:
        self._server, self._notify = Server(settings.server or "", settings.api_key), notify
        for name, value in typed.items():
            flag = _SETTINGS[name].flag
            if name not in _SENT:
                raise RequestError(f"{flag} cannot go with --server or SDCLI_SERVER. Give it to sdcli serve.")
            if path := next(filter(_is_path, _models(_SETTINGS[name], value)), None):
                raise RequestError(f"{flag} {path} is a path, and models are the server's. Give a name in its library.")

    def defaults(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """One config file serves both sides, so a saved path stands for its name."""
        sent = {name: value for name, value in saved.items() if name in _SENT}
        for name, value in sent.items():
            if names := [
                os.path.basename(each) if _is_path(each) else each for each in _models(_SETTINGS[name], value)
            ]:
                sent[name] = names if _SETTINGS[name].repeatable else names[0]
        return sent

    def recall(self, sources: Sequence[Source], prompts: Mapping[str, str], usual: object) -> dict[str, Any]:
        return dict(self._server.ask("recall", {"sources": [each._asdict() for each in sources], "prompts": prompts}))

    def engine(self, model: Mapping[str, Any], *, previews: bool) -> RemoteEngine:
        return RemoteEngine(self._server, model, self._notify, latents=previews)

    def upscaler(self, name: str, loading: object) -> "RemoteUpscaler":
        from sdcli.client.upscaler import RemoteUpscaler

        return RemoteUpscaler(self._server, name)


def _models(setting: Setting, value: Any) -> list[str]:
    values = value if setting.repeatable else [value]
    return (
        [each for each in values if each and each not in (*setting.words, "demo")] if setting.names == "model" else []
    )


def _is_path(name: str) -> bool:
    return os.path.isabs(name) or name.startswith((".", "~")) or os.path.isfile(name)
