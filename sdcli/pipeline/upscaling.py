"""An upscaler on a device, with no diffusion model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from PIL import Image

from sdcli.errors import NumericError, RequestError
from sdcli.files import name_as_text, write_file
from sdcli.kernels.backend import Progress
from sdcli.models.upscaler import Upscaler
from sdcli.pictures import formats
from sdcli.pictures.carrying import Carried
from sdcli.pictures.reading import name_of, opened, read_input
from sdcli.pipeline.device import Device
from sdcli.pipeline.events import Event, ProgressEvent
from sdcli.pipeline.job import Job, Step, graph_cache
from sdcli.pipeline.report import Report
from sdcli.pipeline.steps.upscale import Resize, Upscale, checked_size
from sdcli.request import checked
from sdcli.settings.declare import InputPicture
from sdcli.settings.speed import SpeedSettings
from sdcli.settings.upscale import ScaleSettings


@dataclass(frozen=True)
class Upscaled:
    image: Image.Image
    report: Report
    _carried: Carried = field(repr=False)
    _note: str = field(repr=False)

    @classmethod
    def of(cls, source: InputPicture, image: Image.Image, report: Report, upscaler: str, scale: float) -> Self:
        note = f"Postprocess upscale by: {scale:g}, Postprocess upscaler: {name_as_text(upscaler)}"
        return cls(image, report, Carried.read(source), note)

    def encode(self, extension: str = ".png", *, metadata: bool = True) -> bytes:
        """The bytes of a .png, .jpg or .webp file, with the input's metadata."""
        return formats.encode_with(
            self.image, extension, self._carried.options(extension, self._note) if metadata else {}
        )

    def save(self, path: str | os.PathLike[str], *, metadata: bool = True, overwrite: bool = False) -> None:
        write_file(Path(path), self.encode(Path(path).suffix, metadata=metadata), overwrite=overwrite)


class UpscaleEngine:
    """Made by `sdcli.load_upscaler`. Use it from one thread at a time."""

    def __init__(self, model: Upscaler, device: Device, notify: Callable[[str], None]) -> None:
        self.model, self.device, self._notify, self._graphs = model, device, notify, graph_cache()

    def result_size(self, source: InputPicture, scale: float | None = None) -> tuple[int, int]:
        """Before it is turned upright. Reads only the header, and raises if it is past the limit."""
        return result_size(source, self.model.name, self.model.scale, scale)

    def job(
        self, size: tuple[int, int], speed: SpeedSettings, scale: float | None = None, image: Image.Image | None = None
    ) -> Job:
        steps: list[Step] = [Upscale("upscale", self.model, size, speed)]
        if scale and scale != self.model.scale:
            steps.append(Resize(checked_size(size, scale, f"--scale {scale:g}")))
        return Job(steps, self._graphs, image)

    def upscale(
        self, picture: str | InputPicture, scale: float | None = None, progress: Progress | None = None, **options: Any
    ) -> Upscaled:
        """`options` are `conv_method` and `precision`."""
        source, speed, report = checked("init_img", picture), SpeedSettings(**options), Report()
        if source is None:
            raise RequestError("Give the picture to enlarge.")

        def emit(event: Event) -> None:
            if progress and isinstance(event, ProgressEvent):
                progress(event.task, event.done, event.total)

        def run(speed: SpeedSettings) -> Image.Image:
            with report.timing("compile"):
                job = self.job(image.size, speed, scale, image)
            try:
                return job.run(job.load(self.device, report, emit))
            finally:
                for file in self.model.files:
                    file.check()

        with report.timing("total"):
            self.result_size(source, scale)
            (image, _, profile), result = read_input(source), None
            try:
                result = run(speed)
            except NumericError as error:  # it holds arrays on the device, so the second try waits until it is gone
                if not error.low_precision:
                    raise
                self._notify(
                    f"The picture {name_of(source)} overflowed sums in fp16, so it is made again in fp32 sums."
                )
            result = result or run(replace(speed, precision="fp32-sums"))
        result.info = {"icc_profile": profile} if profile else {}
        return Upscaled.of(source, result, report, self.model.name, scale or self.model.scale)


def result_size(source: InputPicture, upscaler: str, own_scale: int, scale: float | None) -> tuple[int, int]:
    with opened(source) as image:
        size = image.size
    natural = checked_size(size, own_scale, f"{upscaler}, on the picture {name_of(source)},")
    return checked_size(size, scale, f"--scale {scale:g}") if ScaleSettings(scale=scale).scale and scale else natural
