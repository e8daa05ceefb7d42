"""What `sdcli upscale` uses of an UpscaleEngine, done by a server."""

from dataclasses import dataclass
from typing import Any

from sdcli.client.connection import Server
from sdcli.client.engine import read_png
from sdcli.pipeline.report import Report
from sdcli.pipeline.upscaling import Upscaled, result_size
from sdcli.settings.declare import InputPicture


@dataclass(frozen=True)
class _Described:
    name: str
    scale: int
    description: str

    def __str__(self) -> str:
        return self.description


class RemoteUpscaler:
    def __init__(self, server: Server, name: str) -> None:
        self._server, self._name = server, name
        self.model = _Described(**server.ask("upscale", {"upscale_model": name}))

    def result_size(self, source: InputPicture, scale: float | None = None) -> tuple[int, int]:
        return result_size(source, self.model.name, self.model.scale, scale)

    def upscale(self, picture: InputPicture, scale: float | None, progress: object, **speed: Any) -> Upscaled:
        asked = {"upscale_model": self._name, "picture": picture, "scale": scale, "speed": speed}
        answer = self._server.ask("upscale", asked)
        image, _ = read_png(answer["png"])
        return Upscaled.of(picture, image, Report(**answer["report"]), self.model.name, scale or self.model.scale)
