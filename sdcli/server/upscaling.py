"""Enlarging a picture for a client."""

from collections.abc import Mapping
from math import prod
from typing import Any

from sdcli.pipeline.events import Listener, ProgressEvent
from sdcli.pipeline.upscaling import Upscaled, UpscaleEngine
from sdcli.server.limits import check_total
from sdcli.server.pictures import size_of
from sdcli.server.waiting import Desk
from sdcli.settings.declare import InputPicture


async def upscale(
    desk: Desk, path: str, picture: InputPicture, scale: float | None, speed: Mapping[str, Any]
) -> Upscaled:
    def run(listen: Listener) -> Upscaled:
        engine: UpscaleEngine = desk.resident.upscaler(path)
        check_total(prod(size_of(picture)) * max(engine.model.scale, scale or 0) ** 2)

        def progress(task: str, done: int, total: int) -> None:
            listen(ProgressEvent(task, done, total))

        return engine.upscale(picture, scale, progress, **{**desk.resident.speed, **speed})

    upscaled: Upscaled = await desk.call(run)
    return upscaled
