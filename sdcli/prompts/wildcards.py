"""Choosing among a prompt's wildcards by a seed, with the draws that Dynamic Prompts makes."""

import json
import os
from collections.abc import Callable, Sequence
from fnmatch import filter as matching
from functools import cached_property
from pathlib import Path, PureWindowsPath
from random import Random
from typing import NamedTuple

from sdcli.errors import FileError, RequestError, suggestion
from sdcli.files import failing_as
from sdcli.library.listing import folded
from sdcli.prompts.possible_tags import TagFinder
from sdcli.prompts.syntax import split_embeddings, split_tags
from sdcli.prompts.templates import Choice, Named, Template, check_depth, parse_template

MAX_GROWTH = 20_000  # characters, as for a typed prompt
_MAX_FILE_MIB = 64


class _Bounds(NamedTuple):
    """The worst case of a template over all seeds: its size, its nesting and the files that it reads."""

    size: int = 0  # its characters, and one for each wildcard, so that empty ones cannot multiply without end
    depth: int = 0
    files: frozenset[Path] = frozenset()


def _joined(bounds: Sequence[_Bounds], count: int) -> _Bounds:
    size = sum(sorted((each.size for each in bounds), reverse=True)[:count])
    files = frozenset[Path]().union(*{each.files for each in bounds})
    return _Bounds(size, max((each.depth for each in bounds), default=0), files)


class Wildcards:
    """It remembers the files that it has read, so use a new one for each request or set of requests."""

    def __init__(self, folder: Path | None, notify: Callable[[str], None]) -> None:
        self._folder, self._notify = folder, notify
        self._lines: dict[str, list[Template]] = {}
        self._file_bounds: dict[str, _Bounds] = {}
        self._tag_finder = TagFinder(self._lines, split_tags)
        self._embedding_finder = TagFinder(self._lines, split_embeddings)

    def telling(self, notify: Callable[[str], None]) -> "Wildcards":
        """For the next request of a set. It starts afresh only if that request could otherwise miss a notice."""
        self._notify = notify
        return self if all(self._lines.values()) else Wildcards(self._folder, notify)

    def files(self, text: str) -> list[Path]:
        """The files that any seed can read. Raises if any seed would fail."""
        return sorted(self._bounds(parse_template(text), (), 0).files)

    def tags(self, text: str) -> str:
        """The LoRA tags that any seed can give, one after another."""
        return "".join(sorted(self._tag_finder.tags(self._checked(text))))

    def embeddings(self, text: str) -> list[str]:
        """The names that any seed can give after `embedding:`."""
        return sorted(self._embedding_finder.tags([*self._checked(text), " "]))  # the space ends the last name

    def choose(self, text: str, seed: int) -> str:
        return self._chosen(self._checked(text), Random(seed))

    def _checked(self, text: str) -> Template:
        """With its files read. Raises if any seed would fail."""
        self._bounds(template := parse_template(text), (), 0)
        return template

    def _chosen(self, template: Template, random: Random) -> str:
        words = []
        for item in template:
            match item:
                case Named(name):
                    lines = self._lines[name]
                    words.append(self._chosen(random.choice(lines), random) if lines else f"__{name}__")
                case Choice(options, weights, fewest, most, separator):
                    left, picked = dict(enumerate(weights)), []
                    for _ in range(random.randint(fewest, most)):
                        picked += random.choices([*left], [*left.values()])
                        del left[picked[-1]]
                    words.append(separator.join(self._chosen(options[index], random) for index in picked))
                case str():
                    words.append(item)
        return "".join(words)

    def _bounds(self, template: Template, within: tuple[str, ...], depth: int) -> _Bounds:
        check_depth(depth)
        bounds = []
        for item in template:
            match item:
                case Named(name):
                    inner, gaps = self._bounds_of_file(name, within, depth + 1), 0
                case Choice(options, most=most, separator=separator):
                    inner = _joined([self._bounds(option, within, depth + 1) for option in options], most)
                    gaps = len(separator) * max(most - 1, 0)
                case str():
                    bounds.append(_Bounds(len(item)))
                    continue
            bounds.append(_Bounds(inner.size + gaps + 1, inner.depth + 1, inner.files))
        whole = _joined(bounds, len(bounds)) if len(bounds) != 1 else bounds[0]
        check_depth(depth + whole.depth)
        if whole.size > MAX_GROWTH:
            subject = f"The wildcard __{within[-1]}__" if within else "With its wildcards, the prompt"
            raise RequestError(f"{subject} can come to more than {MAX_GROWTH:,} characters.")
        return whole

    def _bounds_of_file(self, name: str, within: tuple[str, ...], depth: int) -> _Bounds:
        if name in within:
            loop = " -> ".join(f"__{each}__" for each in (*within[within.index(name) :], name))
            raise RequestError(f"The wildcard __{name}__ refers to itself: {loop}.")
        if name not in self._file_bounds:
            paths = self._paths(name)
            lines = [parse_template(line) for line in sorted({line for path in paths for line in _read_lines(path)})]
            if not lines:
                self._notify(f"__{name[:80]}__ is read as text. {self._why_empty(name, paths)}")
            own = _Bounds(0 if lines else len(name) + 3, 0, frozenset(paths))
            bounds = [own, *(self._bounds(line, (*within, name), depth) for line in lines)]
            self._lines[name], self._file_bounds[name] = lines, _joined(bounds, 1)
        return self._file_bounds[name]

    def _why_empty(self, name: str, paths: Sequence[Path]) -> str:
        if self._folder is None:
            return "If it is a wildcard, give its folder with --wildcards-dir."
        if paths:
            return f"{paths[0]} has no lines to choose from."
        return f"There is no such .txt file under {self._folder}.{suggestion(name, self._listing)}"

    def _paths(self, name: str) -> list[Path]:
        """The files of that name, relative to the folder or else to any below it. A * stands for any characters."""
        if self._folder is None:
            return []
        wanted, top = folded(name), os.path.realpath(self._folder)
        names = [wanted] if wanted in self._listing else matching(self._listing, wanted)
        paths = [self._listing[each] for each in names or matching(self._listing, f"*/{wanted}")]
        real_paths = (Path(os.path.realpath(path)) for path in paths or [self._folder / name])
        if (
            ".." in wanted.split("/")
            or PureWindowsPath(name).anchor
            or not all(p.is_relative_to(top) for p in real_paths)
        ):
            raise RequestError(f"The wildcard __{name[:80]}__ leads out of its folder, {self._folder}.")
        return paths

    @cached_property
    def _listing(self) -> dict[str, Path]:
        assert self._folder is not None
        paths = (Path(top, name) for top, _, names in os.walk(self._folder) for name in names if name[0] != ".")
        texts = sorted(path for path in paths if path.suffix.lower() == ".txt" and path.is_file())
        return {folded(str(path.relative_to(self._folder).with_suffix(""))): path for path in texts}


def _read_lines(path: Path) -> list[str]:
    with failing_as("read", path), open(path, "rb") as file:
        data = file.read((_MAX_FILE_MIB << 20) + 1)
    if len(data) > _MAX_FILE_MIB << 20:
        raise FileError(f"The wildcard file {path} is larger than {_MAX_FILE_MIB} MiB.")
    try:
        lines = map(str.strip, data.decode(json.detect_encoding(data)).splitlines())
    except UnicodeDecodeError:
        raise FileError(f"The wildcard file {path} is not UTF-8 or UTF-16. Save it as UTF-8.") from None
    return [line for line in lines if line and not line.startswith("#")]
