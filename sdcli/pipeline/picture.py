"""A finished picture, and how it was made."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from sdcli.files import name_as_text, write_file
from sdcli.pictures import formats
from sdcli.pictures.record import Record, Source
from sdcli.request import Request

if TYPE_CHECKING:
    from sdcli.models.containers.file import WeightsFile


class PendingSource(NamedTuple):
    role: str
    name: str
    hash: Future[str] | None

    def awaited(self) -> Source:
        return Source(self.role, self.name, self.hash.result() if self.hash else "")


class UsedFile(NamedTuple):
    role: str
    files: Sequence["WeightsFile"]  # several for a folder, and none for a seeded model
    name: str | None = None

    def source(self, *, hashed: bool = True) -> PendingSource:
        """Starts the hash. A picture holds the result, since holding this object would keep the file open."""
        digest = self.files[0].short_hash(lora=self.role == "lora") if self.files and hashed else None
        return PendingSource(self.role, name_as_text(self.name or self.files[0].path.stem), digest)


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    seed: int
    request: Request  # makes this picture alone, with every default written out
    _sources: Sequence[PendingSource] = field(repr=False)
    _model_options: Mapping[str, str] = field(repr=False)
    _chose_schedule: bool | None = field(default=None, repr=False)

    def record(self) -> Record:
        """Waits for the hashes of files that are new to sdcli."""
        sources = tuple(source.awaited() for source in self._sources)
        return Record(self.request.recorded(), sources, self._model_options, self._chose_schedule)

    def encode(self, extension: str = ".png", *, metadata: bool = True) -> bytes:
        """The bytes of a .png, .jpg or .webp file."""
        formats.check_format(extension, self.request, metadata)
        return formats.encode(self.image, extension, self.record() if metadata else None)

    def save(self, path: str | os.PathLike[str], *, metadata: bool = True, overwrite: bool = False) -> None:
        write_file(Path(path), self.encode(Path(path).suffix, metadata=metadata), overwrite=overwrite)
