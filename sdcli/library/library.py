"""Finding a file of some kind by its name or its hash."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from threading import RLock
from typing import NamedTuple

from sdcli.errors import FileError, suggestion
from sdcli.files import name_as_text
from sdcli.library.catalog import Catalog, Facts
from sdcli.library.kinds import USUAL_FOLDERS, WEBUI_NAMES, Kind, layout_of, title_of
from sdcli.library.listing import EXTENSIONS, Listing, check_folder, folded, is_diffusers_folder, without_extension

Prefer = Callable[[Path], bool] | None
_OPTIONS: dict[Kind | None, str] = {"lora": "--lora-model-dir", "embedding": "--embd-dir"}
_MAX_EMBEDDING_BYTES = 16 << 20


class Entry(NamedTuple):
    name: str  # fits no other file of its kind
    kind: Kind
    family: str | None
    path: str
    remark: str | None


class _Place(NamedTuple):
    listing: Listing
    catalog: Catalog
    kind: Kind | None = None  # of all its files, where the user says so

    def facts(self, paths: Sequence[str]) -> list[Facts]:
        return [Facts(self.kind)] * len(paths) if self.kind else self.catalog.facts(paths)


class Library:
    """The model folders, and the folders for LoRAs or embeddings alone, which come first. Threads may share it."""

    def __init__(
        self,
        folders: Sequence[Path] = (),
        *,
        loras: Path | None = None,
        embeddings: Path | None = None,
        last_loras: Path | None = None,
    ) -> None:
        """`last_loras` is searched after all others, and never listed."""
        for option, folder in [("--lora-model-dir", loras), ("--embd-dir", embeddings)]:
            check_folder(option, folder)
        for folder in folders:
            check_folder("--models-dir", folder)
        layouts = [layout_of(Path(os.path.abspath(folder))) for folder in folders]
        roots = [*dict.fromkeys(root for layout in layouts for root in layout.folders)]
        self.wildcards = next((layout.wildcards for layout in layouts if layout.wildcards), None)
        self._mixed = [_Place(Listing(root, _label(root, roots), diffusers=True), Catalog(root)) for root in roots]
        self._own = _places("lora", loras) + _places("embedding", embeddings)
        self._last = _places("lora", last_loras)
        self._lock = RLock()
        self._embeddings: tuple[list[Sequence[str]], list[Path]] = [], []

    @property
    def folders(self) -> list[Path]:
        return [place.listing.folder for place in self._own + self._mixed]

    def find(self, kind: Kind | None, name: str, prefer: Prefer = None) -> Path:
        """By its file's name, with or without the folders above it, or a LoRA by the name that its trainer gave it.

        Of several, those that `prefer` accepts come first.
        """
        if (path := self.search(kind, name, prefer)) is not None:
            return path
        title, option = title_of(kind), _OPTIONS.get(kind, "--models-dir")
        if not (places := self._places(kind)):
            raise FileError(f"The prompt calls for the {title} {name[:200]!r}. Give its folder with {option}.")
        with self._lock:
            stems = {_stem(path) for place in places for path in place.listing.files()}
        remedy = suggestion(name.replace("\\", "/").rpartition("/")[2], stems) or f" Give its folder with {option}."
        folders = " or ".join(str(place.listing.folder.absolute()) for place in places)
        raise FileError(f"There is no {title} {name[:200]!r} under {folders}.{remedy}")

    def search(self, kind: Kind | None, name: str, prefer: Prefer = None) -> Path | None:
        """As `find`, but None if nothing has that name."""
        name = WEBUI_NAMES.get(folded(name), name)
        with self._lock:
            self._refresh(kind)
            with suppress(FileError):
                if (path := self._search(kind, name, prefer)) and path.exists():
                    return path
            self._refresh(kind, now=True)
            return self._search(kind, name, prefer)

    def locate(self, kind: Kind | None, source: str) -> str:
        """What an option takes, with a path in place of a name. A path, a seeded model and a hub id stay as they are."""
        if not self._mixed or source.startswith((".", "seeded:", "hf://")) or os.path.isabs(source):
            return source
        if os.path.isfile(source) or is_diffusers_folder(next(os.walk(source), ("", [], []))[2]):
            return source
        if path := self.search(kind, source):
            return str(path)
        top, slash, _ = folded(source).partition("/")
        with self._lock:
            names = (listing.full_name(path) for listing, *_ in self._mixed for path in listing.files())
            is_inside = not slash or any(top in folded(name).split("/")[:-1] for name in names)
        return str(self.find(kind, source)) if is_inside and not os.path.exists(source) else source

    def embeddings(self) -> Sequence[Path]:
        """The same object for as long as no file comes or goes."""
        with self._lock:
            self._refresh("embedding")
            places = self._places("embedding")
            listed, (before, _) = [place.listing.files() for place in places], self._embeddings
            if [*map(id, listed)] != [*map(id, before)]:
                self._embeddings = listed, [Path(path) for place in places for path in _embeddings_in(place)]
            return self._embeddings[1]

    def entries(self, kind: Kind | None = None, progress: Callable[[str, int, int], None] | None = None) -> list[Entry]:
        """All files, by kind and name. `progress` hears of the headers that are read for the first time."""
        with self._lock:
            places = self._own + self._mixed
            for place in places:
                place.listing.refresh(now=True)
            total, found = sum(len(place.listing.files()) for place in places), list[tuple[Listing, str, Facts]]()
            read = iter(range(1, total + 1))
            for listing, catalog, only in places:
                facts = catalog.facts(listing.files(), lambda: progress and progress("reading", next(read), total))
                pairs = zip(listing.files(), facts, strict=True)
                found += [(listing, path, each) for path, each in pairs if not only or each.kind in (only, "damaged")]
        entries = _named([each for each in found if kind in (None, each[2].kind)])
        return sorted(entries, key=lambda entry: (entry.kind, entry.name.casefold()))

    def _places(self, kind: Kind | None) -> list[_Place]:
        return [place for place in self._own + self._mixed + self._last if place.kind in (None, kind)]

    def _refresh(self, kind: Kind | None, *, now: bool = False) -> None:
        for place in self._places(kind):
            place.listing.refresh(now=now)

    def _search(self, kind: Kind | None, name: str, prefer: Prefer) -> Path | None:
        own, last = ([place for place in places if place.kind == kind] for places in (self._own, self._last))
        named = [(place, [*chain(*place.listing.matches(name))]) for place in self._mixed]

        def candidates() -> Iterator[list[tuple[_Place, str]]]:
            yield from (_nearest(place, name, prefer) for place in own)
            yield _of_kind(named, kind, prefer)
            yield from (_nearest(place, name, prefer) for place in last)
            if kind != "embedding":
                for places in own, self._mixed if kind == "lora" else [], last:
                    yield [(place, path) for place in places for path in place.listing.with_alias(name)]
            yield _of_kind(named, None, None)  # whoever opens it will say what it is

        found = next(filter(None, candidates()), None)
        return _the_one(found, kind, name) if found else None


def _the_one(found: list[tuple[_Place, str]], kind: Kind | None, name: str) -> Path:
    """Links to one file count once, and a whole name beats those that end in it."""
    distinct: dict[str, tuple[_Place, str]] = {}
    for place, path in found:
        distinct.setdefault(os.path.realpath(path), (place, path))
    names = {path: place.listing.full_name(path) for place, path in distinct.values()}
    names = {path: whole for path, whole in names.items() if folded(whole) == folded(name)} or names
    is_own_folder = found[0][0].kind is not None
    are_twins = len({folded(without_extension(path)) for path in names}) == 1  # one file in two containers
    if len(names) > 1 and not (are_twins and (is_own_folder or kind == "embedding")):
        choices = [without_extension(whole) if is_own_folder else whole for whole in names.values()][:5]
        raise FileError(
            f"The {title_of(kind)} {name[:200]!r} could be {' and '.join(choices)}. Use one of these names."
        )

    places = {extension: place for place, extension in enumerate(EXTENSIONS)}
    return min(map(Path, names), key=lambda path: (path.stem != name, places.get(path.suffix.lower(), 0)))


def _places(kind: Kind, folder: Path | None) -> list[_Place]:
    return [] if folder is None else [_Place(Listing(folder), Catalog(folder), kind)]


def _label(root: Path, roots: Sequence[Path]) -> str:
    """As few of its last names as tell it from the other folders."""
    tails = (root.parts[-length:] for length in range(1, len(root.parts)))
    own = (tail for tail in tails if sum(other.parts[-len(tail) :] == tail for other in roots) == 1)
    return "/".join(next(own, root.parts[1:]))


def _stem(path: str) -> str:
    return without_extension(os.path.basename(path))


def _nearest(place: _Place, name: str, prefer: Prefer) -> list[tuple[_Place, str]]:
    """The search goes no deeper than it must, since the folder may be a home folder."""
    nearest: list[str] = []
    for matches in place.listing.matches(name):
        if preferred := [path for path in matches if not prefer or prefer(Path(path))]:
            return [(place, path) for path in preferred]
        nearest = nearest or matches
    return [(place, path) for path in nearest]


def _of_kind(named: Sequence[tuple[_Place, list[str]]], kind: Kind | None, prefer: Prefer) -> list[tuple[_Place, str]]:
    found = [
        (place, path)
        for place, paths in named
        for path, facts in zip(paths, place.facts(paths) if paths else (), strict=True)
        if kind in (None, facts.kind)
    ]
    return [each for each in found if prefer and prefer(Path(each[1]))] or found


def _embeddings_in(place: _Place) -> list[str]:
    listing, sure, unsure = place.listing, [], []
    for path in listing.files():
        top = listing.inside(path).partition("/")[0].lower()
        if place.kind or "embeddings" in (top, listing.folder.name):
            sure.append(path)
        elif top not in USUAL_FOLDERS and os.path.isfile(path) and os.path.getsize(path) <= _MAX_EMBEDDING_BYTES:
            unsure.append(path)
    return sure + [path for _, path in _of_kind([(place, unsure)], "embedding", None)]


def _named(found: Sequence[tuple[Listing, str, Facts]]) -> Iterator[Entry]:
    """A file goes by its path below the usual folder for its kind, or by a longer name if that fits others too."""
    stems = [(facts.kind, folded(_stem(path))) for _, path, facts in found]
    namesakes, fits = Counter(stems), Counter[tuple[Kind, str]]()
    reals = [
        os.path.realpath(path) if namesakes[stem] > 1 else "" for stem, (_, path, _) in zip(stems, found, strict=True)
    ]
    found = [*dict(zip(zip(stems, reals, strict=True), found, strict=True)).values()]  # links to one file count once
    for listing, path, facts in found:
        parts = folded(listing.full_name(path)).split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        fits.update((facts.kind, spelling) for spelling in {*tails, *map(without_extension, tails)})
    for listing, path, (kind, family, remark) in found:
        inside, full = listing.inside(path), listing.full_name(path)
        top, _, below = inside.partition("/")
        usual = (below if top.lower() in USUAL_FOLDERS else "") or inside or full
        names = (name for each in (usual, inside or full, full) for name in (without_extension(each), each))
        name = next((name for name in names if fits[kind, folded(name)] == 1 and name != "demo"), full)
        yield Entry(name_as_text(name), kind, family, os.path.abspath(path), remark)
