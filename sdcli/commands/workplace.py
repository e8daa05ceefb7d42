"""Where a command's work is done: in this process, or by `sdcli serve`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sdcli.commands.common import open_engine
from sdcli.commands.console import notice
from sdcli.commands.options import Given
from sdcli.commands.saved import Saved
from sdcli.pictures.record import Source
from sdcli.settings.load import LoadSettings
from sdcli.settings.server import ClientSettings

if TYPE_CHECKING:
    from sdcli import Engine, UpscaleEngine
    from sdcli.client.workplace import Remote


class Here:
    _is_tidy = False

    def defaults(self, saved: Mapping[str, Any]) -> Given:
        return dict(saved)

    def recall(self, sources: Sequence[Source], prompts: Mapping[str, str], usual: Given) -> dict[str, Any]:
        from sdcli.pipeline.recall import recall

        library = LoadSettings(**usual).library()
        return recall(library, sources, prompts, usual, notice) if library.folders else {}

    def engine(self, loading: Given, *, previews: bool) -> "Engine":
        return open_engine(loading)

    def tidy_up(self) -> None:
        """Once, while the device samples, so that the process ends sooner."""
        from sdcli.models.containers.file import start_releasing_pages

        if not self._is_tidy:
            self._is_tidy = True
            start_releasing_pages()

    def upscaler(self, name: str, loading: Given) -> "UpscaleEngine":
        from sdcli import load_upscaler

        return load_upscaler(name, **loading, notify=notice)


def workplace(client: Given, saved: Saved, typed: Given) -> "Here | Remote":
    """`typed` are the command line's settings of the request, the model and the device."""
    settings = ClientSettings(**saved.of(ClientSettings) | client)
    if not settings.server:
        return Here()
    from sdcli.client.workplace import Remote

    return Remote(settings, typed, notice)
