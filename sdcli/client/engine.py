"""What the commands use of an Engine, done by a server."""

import base64
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from PIL import Image, PngImagePlugin

from sdcli.client.connection import Server, ServerError
from sdcli.pictures.reading import wider_limits
from sdcli.pictures.record import Record
from sdcli.pipeline.choices import with_seeds
from sdcli.pipeline.events import Listener, ProgressEvent
from sdcli.pipeline.picture import Picture
from sdcli.pipeline.report import Report
from sdcli.request import SETTINGS, Request

_SLICE = 8  # pictures in one request, which keeps any count within the server's limits, and lets others have a turn


@dataclass(frozen=True, kw_only=True)
class _Received(Picture):
    png: bytes = field(repr=False)
    received: Record = field(repr=False)

    def record(self) -> Record:
        return self.received

    def encode(self, extension: str = ".png", *, metadata: bool = True) -> bytes:
        return self.png if extension.lower() == ".png" and metadata else super().encode(extension, metadata=metadata)


class _Outcome(NamedTuple):
    result: Picture
    report: Report

    def picture(self, total: Report) -> Picture:
        total.add(self.report)
        return self.result


class RemoteEngine:
    def __init__(
        self, server: Server, model: Mapping[str, Any], notify: Callable[[str], None], *, latents: bool
    ) -> None:
        self._wants_latents = latents
        self._server, self._model, self._notify = server, dict(model), notify
        described = server.ask("model", self._model)
        self.model = SimpleNamespace(name=described["name"], family=SimpleNamespace(name=described["family"]))
        notify(f"{described['name']}: {described['description']}")

    def checker(self) -> Self:
        return self

    def files(self, request: Request, extension: str) -> None:
        """Raises if the request cannot run, or be saved in that format."""
        self._server.ask("record", self._job(request) | {"hashes": False, "extension": extension})

    def record(self, request: Request, *, hashes: bool = True) -> Record:
        return Record.from_json(json.dumps(self._server.ask("record", self._job(request) | {"hashes": hashes})))[0]

    def stream_many(self, requests: Iterable[Request], *, listen: Listener) -> Iterator[_Outcome]:
        for request in map(with_seeds, requests):
            for first in range(0, request.batch_count, _SLICE):
                part = replace(request.single(first), batch_count=min(_SLICE, request.batch_count - first))
                yield from self._draw(part, listen)

    def _draw(self, request: Request, listen: Listener) -> Iterator[_Outcome]:
        count = 0
        for line in self._server.follow("draw", self._job(request) | {"latents": self._wants_latents}):
            if "notice" in line:
                self._notify(line["notice"])
            elif "progress" in line:
                listen(_progress(**line["progress"]))
            else:
                count += 1
                yield _Outcome(_picture(line["picture"], request), Report(**line["picture"]["report"]))
        if count < request.batch_count:
            raise ServerError("The server stopped before it had sent all pictures.")

    def _job(self, request: Request) -> dict[str, Any]:
        changed = {name: value for name, value in request.changed().items() if SETTINGS[name].has_effect(vars(request))}
        # Left out, fp16 would give way to the server's own --precision, and so to another picture.
        return {"model": self._model, "settings": changed | {"precision": request.precision}}


def read_png(text: str) -> tuple[Image.Image, bytes]:
    data = base64.b64decode(text)
    with wider_limits:
        image = PngImagePlugin.PngImageFile(io.BytesIO(data))  # Image.open would import every other reader
        image.load()
    image.info = {key: value for key, value in image.info.items() if key == "icc_profile"}
    return image, data


def _picture(sent: Mapping[str, Any], asked: Request) -> Picture:
    (image, png), (record, _) = read_png(sent["png"]), Record.from_json(sent["record"])
    settings = {name: value for name, value in record.settings.items() if not SETTINGS[name].names}
    return _Received(image, sent["seed"], replace(asked, **settings, batch_count=1), (), {}, png=png, received=record)


def _progress(task: str, done: int, total: int, pictures: int, latent: Mapping[str, Any] | None) -> ProgressEvent:
    if latent is None:
        return ProgressEvent(task, done, total, requests=(0,) * pictures)
    import numpy as np

    values = np.frombuffer(base64.b64decode(latent["float32"]), "<f4").reshape(latent["shape"])
    return ProgressEvent(task, done, total, lambda: values, lambda: lambda: values, (0,) * pictures)
