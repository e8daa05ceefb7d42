"""Putting a command's pictures where its output options say."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from sdcli.commands.console import written
from sdcli.commands.pipes import PIPE, reserve_output, write_piped
from sdcli.errors import RequestError
from sdcli.pictures.formats import check_format, encode
from sdcli.pictures.saving import ContactSheet, Destination, Writer
from sdcli.pipeline.picture import Picture
from sdcli.request import Request
from sdcli.settings.output import OutputSettings


class Outputs:
    def __init__(self, settings: OutputSettings, request: Request) -> None:
        """Fails now, before any work, if the pictures could not be written."""
        self._settings, self._count = settings, request.batch_count
        self._destination = None
        if settings.output == PIPE:
            if self._count > 1 or settings.grid:
                raise RequestError("-o - takes one picture, and no grid. Name a file or a folder.")
            reserve_output()
            return
        self._destination = Destination(settings.output, several=self._count > 1, overwrite=settings.overwrite)
        check_format(self._destination.extension, request, not settings.no_metadata)
        self._destination.check()

    def write(self, pictures: Iterable[Picture]) -> dict[str, Any]:
        """Returns the files, as `--json` lists them."""
        settings, destination, sheet = self._settings, self._destination, None
        extension = destination.extension if destination else ".png"
        files: dict[str, Any] = {"images": []}

        def store(seed: int, data: bytes) -> None:
            if destination is None:
                write_piped(data)
            path = destination.write(data) if destination else PIPE
            files["images"].append({"path": str(path), "seed": seed})
            written(path, f"seed {seed}")

        with Writer() as writer:
            for picture in pictures:
                encoder = partial(picture.encode, extension, metadata=not settings.no_metadata)
                writer.submit(encoder, partial(store, picture.seed), picture.image.width * picture.image.height)
                if settings.grid:
                    sheet = sheet or ContactSheet(self._count, *picture.image.size)
                    sheet.add(picture.image)
        if sheet is not None:
            beside = Destination(settings.output, several=True, label="-grid")
            files["grid"] = str(beside.write(encode(sheet.image, extension, None)))
            written(files["grid"])
        return files
