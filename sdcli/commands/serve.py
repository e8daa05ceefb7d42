"""`sdcli serve`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from sdcli.commands.console import notice, print_json, result, status
from sdcli.commands.options import Given, Json, LoadOptions, Preset, offer, spread
from sdcli.commands.saved import Saved
from sdcli.errors import RequestError
from sdcli.request import Request
from sdcli.settings.load import LoadSettings
from sdcli.settings.server import ListenSettings
from sdcli.settings.speed import SpeedSettings

if TYPE_CHECKING:
    from sdcli.server.resident import Resident


@spread
def serve(
    listening: Annotated[Given, offer(ListenSettings)],
    loading: LoadOptions,
    speed: Annotated[Given, offer(SpeedSettings)],
    preset: Preset = None,
    json: Json = False,
) -> None:
    """Keep models on the card, for front ends and --server."""
    saved = Saved.read(preset)
    listen = ListenSettings(**saved.of(ListenSettings) | listening)
    settings = LoadSettings(**saved.of(LoadSettings) | loading)
    if "lora_model_dir" in loading:  # the current folder counts only if it is named
        settings = replace(settings, lora_model_dir=settings.lora_model_dir.absolute())
    speed = SpeedSettings(**saved.of(SpeedSettings) | speed).changed()
    try:
        import python_multipart  # noqa: F401 - FastAPI's own message for it is a traceback

        from sdcli.server import app
    except ModuleNotFoundError as error:
        raise RequestError(f'sdcli serve needs {error.name}. Install it with: pip install "sdcli[serve]"') from None

    def on_ready(url: str, resident: "Resident") -> None:
        first = resident.first_described
        status(f"{first.name}: {first.description}\nServing on the {resident.device.backend.name}. Ctrl-C stops it.")
        print_json({"url": url}) if json else result(url)

    app.serve(listen, settings, speed, saved.of(Request), notify=notice, on_ready=on_ready)
