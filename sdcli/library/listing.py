"""The files of weights under one folder."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from sdcli.errors import FileError
from sdcli.files import name_as_text

EXTENSIONS = (".safetensors", ".sft", ".gguf", ".pt", ".pth", ".ckpt", ".bin")  # the first wins among namesakes
_DEPTH = 5
_CHECK_SHARE = 0.1  # of the time that may go to looking for changes, however many prompts come in a row

Index = dict[str, list[str]]  # paths by a folded name


def folded(name: str) -> str:
    return re.sub(r"[\\/]+", "/", unicodedata.normalize("NFC", name_as_text(name))).casefold()


def without_extension(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(EXTENSIONS) else name


def check_folder(option: str, folder: Path | None) -> None:
    if folder is not None and not os.path.isdir(folder):
        raise FileError(f"{option} names {folder}, which is not a folder.")


def is_diffusers_folder(names: Sequence[str]) -> bool:
    """By the names of the files in it: a whole pipeline, or one network."""
    weights = [name for name in names if name.lower().endswith(EXTENSIONS)]
    is_network = bool(weights) and all(name.startswith("diffusion_pytorch_model") for name in weights)
    return "model_index.json" in names or (is_network and "config.json" in names)


class _Folder(NamedTuple):
    modified_ns: int | None
    folders: list[str]
    files: list[str]


def _modified_ns(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


class Listing:
    """A folder is listed when a search first reaches it, and again only when its time of modification changes."""

    def __init__(self, folder: Path, label: str = "", *, diffusers: bool = False) -> None:
        """`label` stands for the folder in names. With `diffusers`, a folder in that layout counts as one file."""
        self.folder, self._label, self._diffusers = folder, label, diffusers
        self._below = len(os.path.join(folder, ""))
        self._folders: dict[str, _Folder] = {}
        self._next_check = 0.0
        self._forget()

    def _forget(self) -> None:
        self._indexes: list[Index] = []
        self._unindexed = [os.path.join(self.folder, "")]
        self._files: list[str] | None = None
        self._aliases: Index | None = None

    def files(self) -> Sequence[str]:
        """The same object for as long as no file comes or goes."""
        if self._files is None:
            self._files = [*dict.fromkeys(path for level in self._levels() for each in level.values() for path in each)]
        return self._files

    def inside(self, path: str) -> str:
        """The path from the folder, with forward slashes."""
        return path[self._below :].replace(os.sep, "/")

    def full_name(self, path: str) -> str:
        return f"{self._label}/{self.inside(path)}".strip("/")

    def matches(self, name: str) -> Iterator[list[str]]:
        """For each depth, the files with this name, with or without their extension and the folders above them."""
        wanted = "/" + folded(name).removeprefix("./").strip("/")
        for level in self._levels():
            spelled = {path: "/" + folded(self.full_name(path)) for path in level.get(wanted.rpartition("/")[2], ())}
            yield [
                path
                for path, full in spelled.items()
                if full.endswith(wanted) or without_extension(full).endswith(wanted)
            ]

    def with_alias(self, name: str) -> list[str]:
        """webui and Forge write a LoRA's `ss_output_name` into prompts, in place of its file's name."""
        from sdcli.models.containers.safetensors import peek_metadata

        if self._aliases is None:
            self._aliases = defaultdict(list)
            for path in self.files():
                if alias := peek_metadata(path, "ss_output_name"):
                    self._aliases[folded(alias)].append(path)
        return self._aliases.get(folded(name), [])

    def refresh(self, *, now: bool = False) -> None:
        if (start := perf_counter()) < self._next_check and not now:
            return
        changed = [folder for folder, old in self._folders.items() if _modified_ns(folder) != old.modified_ns]
        self._next_check = start + (perf_counter() - start) / _CHECK_SHARE
        for folder in changed:
            old = self._folders.pop(folder)
            if self._listed(folder)[1:] != old[1:]:  # saving a picture there changes nothing
                self._forget()

    def _levels(self) -> Iterator[Index]:
        """Each depth's files, under their names with and without the extension."""
        for depth in range(_DEPTH):
            if depth == len(self._indexes):
                folders = [self._listed(folder) for folder in self._unindexed]
                self._unindexed = [inner for folder in folders for inner in folder.folders]
                index: Index = defaultdict(list)
                for path in (path for folder in folders for path in folder.files):
                    name = folded(os.path.basename(path)).rpartition("/")[2]
                    for spelling in {name, without_extension(name)}:
                        index[spelling].append(path)
                self._indexes.append(index)
            yield self._indexes[depth]

    def _listed(self, folder: str) -> _Folder:
        def paths(names: Sequence[str]) -> list[str]:
            return [os.path.join(folder, name) for name in sorted(names) if name[0] != "."]

        if folder not in self._folders:
            modified_ns = _modified_ns(folder)
            _, folders, files = next(os.walk(folder), ("", [], []))
            weights = paths([name for name in files if name.lower().endswith(EXTENSIONS)])
            if self._diffusers and is_diffusers_folder(files):
                folders, weights = [], [os.path.normpath(folder), *(weights if "model_index.json" in files else ())]
            self._folders[folder] = _Folder(modified_ns, paths(folders), weights)
        return self._folders[folder]
