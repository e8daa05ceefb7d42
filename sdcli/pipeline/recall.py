"""Finding in a library the files that an earlier picture was made with: by hash, and then by name."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sdcli.kernels.errors import Error
from sdcli.library.kinds import WEBUI_NAMES, Kind
from sdcli.library.library import Library
from sdcli.library.listing import folded, without_extension
from sdcli.pictures.record import Source
from sdcli.prompts.syntax import lora_tags, with_lora_renamed
from sdcli.request import SETTINGS
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import ModelSettings

_BY_ROLE = {**settings_of(ModelSettings), **SETTINGS}


def recall(
    library: Library,
    sources: Sequence[Source],
    prompts: Mapping[str, str],
    usual: Mapping[str, object],
    notify: Callable[[str], None],
) -> dict[str, Any]:
    """The settings that name those files, and those of the prompts whose LoRAs have other names here.

    `usual` has the files that would be used otherwise. One of them that fits spares the search, and stays as it is.
    """
    found: dict[str, Any] = {}
    for role in dict.fromkeys(source.role for source in sources):
        used, setting = [source for source in sources if source.role == role], _BY_ROLE.get(role)
        if role == "lora":
            found |= _with_loras_found(library, used, prompts, notify)
        elif setting and setting.holds:
            names = [_name_for(library, setting, source, str(usual.get(role) or ""), notify) for source in used]
            if all(names):
                found[role] = names if setting.repeatable else names[0]
    return found


def _with_loras_found(
    library: Library, sources: Sequence[Source], prompts: Mapping[str, str], notify: Callable[[str], None]
) -> dict[str, str]:
    changed: dict[str, str] = {}
    for source in sources:
        for key, tag in [(key, tag) for key, text in prompts.items() for tag in lora_tags(text)]:
            if _stem(tag.name) == _stem(source.name):
                tagged = _attempt(library, "lora", tag.name)
                if name := _find(library, "lora", source, tag.name, tagged, notify):
                    changed[key] = with_lora_renamed(changed.get(key, prompts[key]), tag.name, name)
    return changed


def _name_for(
    library: Library, setting: Setting, source: Source, usual: str, notify: Callable[[str], None]
) -> str | None:
    assert setting.holds
    path = Path(usual) if os.path.exists(usual) else _attempt(library, setting.holds, usual)
    if path is None and usual and _stem(usual) == _stem(source.name):  # on the hub, or built in
        return usual
    if source.name in setting.built_in and not _attempt(library, setting.holds, source.name):
        return source.name
    return _find(library, setting.holds, source, usual, path, notify)


def _find(
    library: Library, kind: Kind, source: Source, usual: str, usual_path: Path | None, notify: Callable[[str], None]
) -> str | None:
    def fits(path: str | Path) -> bool:
        return _hash(path, kind) == source.hash[:10]

    def is_namesake(path: str | Path) -> bool:
        return _stem(str(path)) == _stem(source.name)

    has_hash = len(source.hash) >= 10
    if usual_path and is_namesake(usual_path) and (not has_hash or fits(usual_path)):
        return usual
    entries = library.entries(kind)
    namesakes = [entry for entry in entries if is_namesake(entry.path)]
    if has_hash and entries:
        if same := next((entry for entry in namesakes if fits(entry.path)), None):
            return same.name
        if usual_path and fits(usual_path):
            return usual
        notify(f"Looking for {source} among {len(entries)} files. Each that is new to sdcli is read once, in full.")
        if same := next((entry for entry in entries if entry not in namesakes and fits(entry.path)), None):
            return same.name
    if usual_path and is_namesake(usual_path):
        return usual
    return namesakes[0].name if len(namesakes) == 1 else source.name if namesakes else None  # which lists them all


def _hash(path: str | Path, kind: Kind) -> str | None:
    from sdcli.models.identify.checkpoint import open_checkpoint

    with suppress(Error, IndexError):
        return open_checkpoint(os.path.abspath(path)).files[0].short_hash(lora=kind == "lora").result()[:10]
    return None


def _attempt(library: Library, kind: Kind, name: str) -> Path | None:
    """A name that fits two files is settled by the hash."""
    try:
        return library.search(kind, name)
    except Error:
        return None


def _stem(name: str) -> str:
    return without_extension(folded(WEBUI_NAMES.get(folded(name), name)).rstrip("/").rpartition("/")[2])
