"""Finding LoRAs and embeddings by name. Names are matched against a listing, so none can lead out of its folder."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from sdcli.errors import FileError, suggestion
from sdcli.files import name_as_text

_EXTENSIONS = (".safetensors", ".sft", ".gguf", ".pt", ".pth", ".ckpt", ".bin")  # the first wins among namesakes
_DEPTH = 5
_CHECK_SHARE = 0.1  # of the time that may go to looking for changes, however many prompts come in a row

Index = dict[str, list[str]]  # paths by a folded name


def folded(name: str) -> str:
    return re.sub(r"[\\/]+", "/", unicodedata.normalize("NFC", name_as_text(name))).casefold()


def check_folder(option: str, folder: Path | None) -> None:
    if folder is not None and not os.path.isdir(folder):
        raise FileError(f"{option} names {folder}, which is not a folder.")


class _Listing(NamedTuple):
    modified_ns: int | None
    folders: list[str]
    files: list[str]


def _modified_ns(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def _list(folder: str) -> _Listing:
    def paths(names: Sequence[str]) -> list[str]:
        return [os.path.join(folder, name) for name in sorted(names) if name[0] != "."]

    modified_ns = _modified_ns(folder)
    _, folders, files = next(os.walk(folder), ("", [], []))
    return _Listing(modified_ns, paths(folders), paths([name for name in files if name.lower().endswith(_EXTENSIONS)]))


class Library:
    """A folder is listed when a search first reaches it, and again only when its time of modification changes."""

    def __init__(self, kind: str, option: str, folder: Path | None) -> None:
        check_folder(option, folder)
        self._kind, self._option, self._folder = kind, option, folder
        self._listings: dict[str, _Listing] = {}
        self._next_check = 0.0
        self._forget()

    def _forget(self) -> None:
        self._indexes: list[Index] = []
        self._unindexed = [] if self._folder is None else [str(self._folder)]
        self._files: list[Path] | None = None
        self._aliases: Index | None = None

    def files(self) -> Sequence[Path]:
        """The same object for as long as no file comes or goes."""
        self._refresh()
        if self._files is None:
            self._files = [Path(path) for level in self._levels() for path in _paths_in(level)]
        return self._files

    def find(self, name: str, prefer: Callable[[Path], bool] | None = None) -> Path:
        """By its file's name, with or without the folders above it, or else by the name that its trainer gave it.

        Of several, those that `prefer` accepts come first, and then the one nearest to the top.
        """
        if self._folder is None:
            raise FileError(f"The prompt calls for the {self._kind} {name!r}. Give its folder with {self._option}.")
        self._refresh()
        if not (found := self._search(name, prefer)) or not os.path.exists(found[0]):
            self._refresh(now=True)
            found = self._search(name, prefer)
        if not found:
            remedy = suggestion(name, (path.stem for path in self.files())) or f" Give its folder with {self._option}."
            raise FileError(f"There is no {self._kind} {name!r} under {self._folder.absolute()}.{remedy}")
        if len(found) > 1 and len({(path.parent, folded(path.stem)) for path in found}) > 1:
            choices = " and ".join(path.relative_to(self._folder).with_suffix("").as_posix() for path in found[:5])
            raise FileError(f"The {self._kind} {name!r} could be {choices}. Use one of these names.")
        return min(found, key=lambda path: (path.stem != name, _EXTENSIONS.index(path.suffix.lower())))

    def _search(self, name: str, prefer: Callable[[Path], bool] | None) -> list[Path]:
        wanted, nearest = "/" + folded(name).removeprefix("./").strip("/"), None
        below = len(os.path.join(self._folder or "", ""))
        for level in self._levels():
            matches = []
            for path in level.get(wanted.rpartition("/")[2], ()):
                spelled = "/" + folded(path[below:])
                if spelled.endswith(wanted) or spelled.rpartition(".")[0].endswith(wanted):
                    matches.append(Path(path))
            if preferred := list(filter(prefer, matches)):
                return preferred
            nearest = nearest or matches
        return nearest or list(map(Path, self._by_alias().get(wanted[1:], ())))

    def _levels(self) -> Iterator[Index]:
        """Each depth's files, under their names with and without the extension."""
        for depth in range(_DEPTH):
            if depth == len(self._indexes):
                listings = [self._listing(folder) for folder in self._unindexed]
                self._unindexed = [folder for listing in listings for folder in listing.folders]
                index: Index = defaultdict(list)
                for path in (path for listing in listings for path in listing.files):
                    name = folded(os.path.basename(path)).rpartition("/")[2]
                    index[name].append(path)
                    index[name.rpartition(".")[0]].append(path)
                self._indexes.append(index)
            yield self._indexes[depth]

    def _listing(self, folder: str) -> _Listing:
        if folder not in self._listings:
            self._listings[folder] = _list(folder)
        return self._listings[folder]

    def _by_alias(self) -> Index:
        """webui and Forge write a LoRA's `ss_output_name` into prompts, in place of its file's name."""
        from sdcli.models.containers.safetensors import peek_metadata

        if self._aliases is None:
            self._aliases = defaultdict(list)
            for path in (path for level in self._levels() for path in _paths_in(level)):
                if alias := peek_metadata(path, "ss_output_name"):
                    self._aliases[folded(alias)].append(path)
        return self._aliases

    def _refresh(self, *, now: bool = False) -> None:
        if (start := perf_counter()) < self._next_check and not now:
            return
        changed = [folder for folder, old in self._listings.items() if _modified_ns(folder) != old.modified_ns]
        self._next_check = start + (perf_counter() - start) / _CHECK_SHARE
        for folder in changed:
            old = self._listings.pop(folder)
            if self._listing(folder)[1:] != old[1:]:  # saving a picture there changes nothing
                self._forget()


def _paths_in(index: Index) -> list[str]:
    return list(dict.fromkeys(path for paths in index.values() for path in paths))
