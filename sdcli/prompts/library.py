"""Finding LoRAs and embeddings by name. Names are matched against a listing, so none can lead out of its folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from sdcli.errors import FileError, suggestion
from sdcli.files import name_as_text

_EXTENSIONS = (".safetensors", ".gguf", ".pt", ".ckpt", ".bin")  # the first wins where files share a name
_DEPTH = 5


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name_as_text(name)).replace("\\", "/").casefold()


class Library:
    def __init__(self, kind: str, option: str, folder: Path | None) -> None:
        self._kind, self._option, self._folder = kind, option, folder
        self._found: dict[str, Path] = {}
        if folder is not None and not os.path.isdir(folder):
            raise FileError(f"{option} names {folder}, which is not a folder.")

    def files(self) -> list[Path]:
        return [path for level in self._levels() for path in level]

    def find(self, name: str) -> Path:
        """By its bare name, or with the folders above it. The file nearest to the top wins."""
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> Path:
        if self._folder is None:
            raise FileError(f"The prompt calls for the {self._kind} {name!r}. Give its folder with {self._option}.")
        wanted, seen = "/" + _folded(name), []
        for level in self._levels():
            spelled = {path: "/" + _folded(path.relative_to(self._folder).as_posix()) for path in level}
            matches = [path for path in level if spelled[path].endswith((wanted, wanted + path.suffix.lower()))]
            if len({path.parent for path in matches}) > 1:
                choices = " and ".join(path.relative_to(self._folder).with_suffix("").as_posix() for path in matches)
                raise FileError(f"The {self._kind} {name!r} could be {choices}. Name it with its folder.")
            if matches:
                return min(matches, key=lambda path: (path.stem != name, _EXTENSIONS.index(path.suffix.lower())))
            seen += [path.stem for path in level]
        remedy = suggestion(name, seen) or f" Give its folder with {self._option}."
        raise FileError(f"There is no {self._kind} {name!r} under {self._folder.absolute()}.{remedy}")

    def _levels(self) -> Iterator[list[Path]]:
        folders = [] if self._folder is None else [self._folder]
        for _ in range(_DEPTH):
            listings = [listing for folder in folders if (listing := next(os.walk(folder), None))]
            folders = [Path(top, name) for top, names, _ in listings for name in sorted(names) if name[0] != "."]
            yield [
                Path(top, name)
                for top, _, names in listings
                for name in sorted(names)
                if name[0] != "." and name.lower().endswith(_EXTENSIONS)
            ]
