"""A small picture of what the sampler is heading for, made without the VAE and without holding up the device."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from PIL import ExifTags, Image

from sdcli.errors import FileError, RequestError
from sdcli.files import NameTaken, check_writable, write_file
from sdcli.kernels.weights import Floats
from sdcli.pictures.reading import opened
from sdcli.pipeline.events import Event, ProgressEvent

# ComfyUI's linear fits from a latent to RGB in -1..1: a row for each channel, and then the bias.
_SD = [
    (0.3512, 0.2297, 0.3227),
    (0.3250, 0.4974, 0.2350),
    (-0.2829, 0.1762, 0.2721),
    (-0.2120, -0.2616, -0.7177),
    (0, 0, 0),
]
_SDXL = [
    (0.3651, 0.4232, 0.4341),
    (-0.2533, -0.0042, 0.1068),
    (0.1076, 0.1111, -0.0362),
    (-0.3165, -0.2492, -0.2188),
    (0.1084, -0.0175, -0.0011),
]
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_MARK = "sdcli preview"  # in the file's EXIF, so that a later run knows that it may replace it


def project(latent: Floats, family: str) -> Image.Image:
    """One pixel for each cell of the latent."""
    fit = np.array(_SDXL if family == "sdxl" else _SD, np.float32)
    with np.errstate(all="ignore"):  # a picture that overflows is reported when it is finished
        rgb = np.nan_to_num(latent[0] @ fit[:4] + fit[4])
    return Image.fromarray(np.rint(127.5 * (rgb.clip(-1, 1) + 1)).astype(np.uint8))


def check_preview(path: Path, in_use: Iterable[object], *, overwrite: bool) -> None:
    """Fails unless the file is new, or is an earlier preview."""
    if path.suffix.lower() not in _FORMATS:
        raise RequestError(f"--preview takes a .png, .jpg or .webp file, such as preview.png, not {path}.")
    others = [os.path.realpath(os.path.expanduser(each)) for each in in_use if isinstance(each, str | Path)]
    if os.path.normcase(os.path.realpath(path)) in map(os.path.normcase, others):
        raise RequestError(f"--preview {path} is also the output or an input. Give it a file of its own.")
    check_writable(path, overwrite=True)
    if overwrite or not path.exists() or not path.stat().st_size:
        return
    try:
        with opened(path) as image:
            is_preview = image.getexif().get(ExifTags.Base.Software) == _MARK
    except FileError:
        is_preview = False
    if not is_preview:
        raise NameTaken(path)


class PreviewFile:
    """A listener that rewrites a file. It skips the steps that come while it is busy, but not a pass's last."""

    def __init__(self, path: Path, family: str, notify: Callable[[str], None]) -> None:
        self._path, self._family, self._notify = path, family, notify
        self._worker, self._frames = ThreadPoolExecutor(1), deque[Future[None]]()
        self._has_failed = False
        self._encode(Image.new("RGB", (1, 1)))  # Pillow imports its encoders now, and not amid the steps

    def __call__(self, event: Event) -> None:
        if isinstance(event, ProgressEvent) and event.start_estimate:
            while self._frames and self._frames[0].done():
                self._frames.popleft().result()
            if len(self._frames) < (3 if event.done == event.total else 1):
                self._frames.append(self._worker.submit(self._write, event.start_estimate()))

    def _write(self, estimate: Callable[[], Floats]) -> None:
        data = self._encode(project(estimate(), self._family))
        try:
            write_file(self._path, data, overwrite=True)
        except FileError as error:  # as on Windows while a viewer has it open. The pictures matter more
            if not self._has_failed:
                self._notify(f"A preview was skipped. {error}")
            self._has_failed = True

    def _encode(self, image: Image.Image) -> bytes:
        exif, file = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Software] = _MARK
        image.save(file, _FORMATS[self._path.suffix.lower()], exif=exif, compress_level=1, quality=90)
        return file.getvalue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._worker.shutdown()
        for frame in self._frames if failure is None else ():
            frame.result()
