"""Putting a command's pictures where its output options say."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from PIL import Image

from sdcli.commands.console import terminal, written
from sdcli.commands.pipes import PIPE, reserve_output, write_piped
from sdcli.errors import RequestError
from sdcli.pictures.formats import check_format, encode
from sdcli.pictures.saving import Destination, NamedFiles, Writer
from sdcli.pictures.sheet import ContactSheet
from sdcli.pipeline.picture import Picture
from sdcli.request import Request
from sdcli.settings.output import OutputSettings

if TYPE_CHECKING:
    from sdcli.commands.sweep import Sweep


class Outputs:
    def __init__(self, settings: OutputSettings, request: Request, sweep: Sweep | None = None) -> None:
        """Fails now, before any work, if the pictures could not be written."""
        self._settings, self._sweep = settings, sweep
        self._count = len(sweep.requests) if sweep else request.batch_count
        self._has_sheet = settings.grid or sweep is not None
        self._destination: Destination | NamedFiles | None = None
        if settings.output == PIPE:
            if self._count > 1 or self._has_sheet or settings.name is not None:
                raise RequestError("-o - takes one picture, with no grid or --name. Name a file or a folder.")
            reserve_output()
            return
        if settings.name is None:
            self._destination = Destination(settings.output, several=self._count > 1, overwrite=settings.overwrite)
        else:
            self._destination = NamedFiles(settings.output, settings.name, overwrite=settings.overwrite)
        for each in sweep.requests if sweep else [request]:
            check_format(self._destination.extension, each, not settings.no_metadata)
        self._destination.check()

    @property
    def extension(self) -> str:
        return self._destination.extension if self._destination else ".png"

    def rehearse(self) -> None:
        """An encoder's first use imports its modules. On a thread, that would hold up the next picture's work."""
        encode(Image.new("RGB", (1, 1)), self.extension, None)

    def write(self, pictures: Iterable[Picture], model: str = "") -> dict[str, Any]:
        """Returns the files, as `--json` lists them. `model` is for `--name`."""
        settings, sweep = self._settings, self._sweep
        sheet = ContactSheet(self._count, *(axis.labels for axis in (sweep.axes if sweep else ())))
        files: dict[str, Any] = {"images": []}

        def store(index: int, picture: Picture, data: bytes) -> None:
            path = self._store(data, picture, index + 1, model)
            swept = {"sweep": sweep.values[index]} if sweep else {}
            seeds: dict[str, int | None] = {"seed": picture.seed}
            if picture.request.subseed_strength:
                seeds["subseed"] = picture.request.subseed
            files["images"].append({"path": path} | seeds | swept)
            written(
                path,
                "  ".join(
                    [*(f"{name} {seed}" for name, seed in seeds.items()), *(sweep.remarks(index) if sweep else ())]
                ),
            )
            if settings.show and not self._has_sheet:
                _show(picture.image)

        with Writer() as writer:
            for index, picture in enumerate(pictures):
                encoder = partial(picture.encode, self.extension, metadata=not settings.no_metadata)
                writer.submit(encoder, partial(store, index, picture), picture.image.width * picture.image.height)
                if self._has_sheet:
                    sheet.add(picture.image)
        if self._has_sheet:
            image, beside = sheet.image, Destination(settings.output, several=True, label="-grid")
            files["grid"] = str(beside.write(encode(image, beside.extension, None)))
            written(files["grid"])
            if settings.show:
                _show(image)
        return files

    def _store(self, data: bytes, picture: Picture, number: int, model: str) -> str:
        if self._destination is None:
            write_piped(data)
            return PIPE
        if isinstance(self._destination, NamedFiles):
            return str(self._destination.write(data, picture.request, seed=picture.seed, number=number, model=model))
        return str(self._destination.write(data))


def _show(image: Image.Image) -> None:
    """In half blocks of colour, which every terminal has, at the size of its window."""
    from rich.console import Console
    from rich_pixels import Pixels
    from tqdm import tqdm

    console = Console(file=terminal.results if terminal.results.isatty() else sys.stderr, force_terminal=True)
    small = image.copy()
    small.thumbnail((console.width, 2 * max(console.height - 2, 1)))
    with tqdm.external_write_mode(sys.stderr):
        console.print(Pixels.from_image(small))
