"""Between a record and webui's `parameters` text, by each setting's `Webui` declaration."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sdcli import __version__
from sdcli.errors import RequestError
from sdcli.pictures import control_units, dialects, infotext
from sdcli.pictures.infotext import folded
from sdcli.pictures.record import Record, Source
from sdcli.request import SETTINGS
from sdcli.sampling.traits import TRAITS
from sdcli.settings.declare import Setting, Webui

_FIRST = ("Steps", "Sampler", "Schedule type", "CFG scale", "Seed", "Size")  # where readers expect them

Fields = list[tuple[Setting, Webui]]  # what one key's value holds: a setting, or a width and a height
_BY_KEY: dict[str, dict[str | None, Fields]] = {}  # by folded key, then by the setting that they need
for _setting in SETTINGS.values():
    if _webui := _setting.webui:
        _BY_KEY.setdefault(folded(_webui.key), {}).setdefault(_setting.needs, []).append((_setting, _webui))
_FIRST_STRENGTH = "First pass strength"  # of an input, where a second pass has taken its key. webui has no such case
_BY_KEY[folded(_FIRST_STRENGTH)] = {None: [(SETTINGS["strength"], Webui(_FIRST_STRENGTH))]}
_KNOWN = {*_BY_KEY, *dialects.ALIASES, "model", "modelhash", "width", "height"}


def _fields_for(key: str, settings: Mapping[str, Any]) -> Fields:
    """Settings may share a key, such as "Denoising strength". It means the first whose need is met, or else the last."""
    by_need = _BY_KEY[key]
    return next((fields for needs, fields in by_need.items() if settings.get(needs or "")), [*by_need.values()][-1])


def write(record: Record) -> str:
    return infotext.join(record.settings["prompt"], record.settings["negative_prompt"], _pairs(record))


def _pairs(record: Record) -> Iterator[tuple[str, object]]:
    values = dict(_written(_fields_for(key, record.settings), record.settings) for key in _BY_KEY)
    if record.settings.get("sampler") == "ddim":
        values["Eta DDIM"] = values.pop("Eta")
    if not record.settings.get("hires"):
        del values[_FIRST_STRENGTH]
    for key in _FIRST:
        yield key, values.pop(key)
    # Some readers split at every comma and colon, quoted or not.
    sources = [Source(role, re.sub("[,:]+", "-", name), digest) for role, name, digest in record.sources]
    for role, name, digest in sources:
        if role in dialects.SINGLE_FILES:
            yield f"{dialects.SINGLE_FILES[role]} hash", digest
            yield dialects.SINGLE_FILES[role], name
            values.pop(dialects.SINGLE_FILES[role], None)
    yield from values.items()
    yield from control_units.written(record.settings, sources)
    for listed, key in dialects.LISTED_FILES.items():
        yield key, ", ".join(f"{name}: {digest}" for role, name, digest in sources if role == listed)
    yield "Version", f"sdcli {__version__}"


def _written(fields: Fields, settings: Mapping[str, Any]) -> tuple[str, object]:
    (value, *height), webui = (settings.get(setting.name) for setting, _ in fields), fields[0][1]
    if height:
        return webui.key, f"{value or 0}x{height[0] or 0}" if value or height[0] else None
    if value == webui.implied or any(settings.get(name) for name in webui.unless):
        return webui.key, None
    return webui.key, next((label for label, ours in webui.labels.items() if ours == value), value)


def read(text: str) -> tuple[Record, list[str]] | None:
    """The record, and the settings that sdcli cannot honour. None if the text has no settings."""
    if (parts := infotext.split(text, _KNOWN)) is None:
        return None
    pairs: dialects.Pairs = {}
    spellings: dict[str, str] = {}
    for spelled, value in parts.pairs:  # the first counts, since extensions repeat keys such as Model for their own
        key = dialects.ALIASES.get(folded(spelled), folded(spelled))
        pairs.setdefault(key, value)
        spellings.setdefault(key, spelled)
    version = pairs.pop("version", "")
    origin = dialects.origin_of(version)
    may_be_uniform = "scheduletype" not in pairs and dialects.predates_schedule_types(version)
    if origin == "stable-diffusion.cpp":
        dialects.respell_sdcpp(pairs)
    dialects.respell(pairs)
    controls, networks, unhonoured = control_units.take(pairs)
    sources = (*dialects.take_sources(pairs), *networks)

    settings: dict[str, Any] = {"prompt": parts.prompt, "negative_prompt": parts.negative_prompt} | controls
    for key in sorted(pairs, key=lambda key: len(_BY_KEY.get(key, ())) > 1):  # shared keys wait for the switches
        try:
            settings |= _parsed(_fields_for(key, settings), pairs[key], settings)
        except (KeyError, ValueError, RequestError):
            unhonoured.append(f"{spellings.get(key, key)[:60]}: {pairs[key][:60]}")
    if origin == "webui":
        settings = dict(_as_webui_does(settings)) | settings
        settings |= {side: settings[side] // 8 * 8 for side in ("width", "height") if side in settings}
    is_uniform = may_be_uniform and "scheduletype" not in pairs and settings.get("sampler") not in (None, "lcm")
    if is_uniform:
        settings["scheduler"] = "discrete"
    if traits := TRAITS.get(settings.get("sampler", "")):  # other tools also write what their sampler ignored
        takes = {"scheduler": traits.scheduler, "eta": traits.eta is not None, "sde_noise": traits.is_sde}
        settings = {name: value for name, value in settings.items() if takes.get(name, True)}
    return Record(settings, sources, {}, False if is_uniform else None, origin), unhonoured


def _parsed(fields: Fields, text: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {}
    for (setting, webui), part in zip(fields, re.split("[xX×]", text) if fields[1:] else [text], strict=True):
        words = webui.labels or ({"True": True, "False": False} if setting.kind is bool else {})
        labels = {folded(label): value for label, value in words.items()}
        if setting.names and folded(part) not in labels:
            raise ValueError("a picture does not get to name files")
        parsed[setting.name] = setting.check(labels[folded(part)] if folded(part) in labels else _typed(setting, part))
        if setting.needs and SETTINGS[setting.needs].kind is bool and setting.needs not in settings:
            parsed[setting.needs] = True  # webui writes no key for the switch itself
    return parsed


def _typed(setting: Setting, text: str) -> object:
    if setting.kind in (int, float):
        return int(text) if text.strip().isdecimal() else float(text)  # a seed has more digits than a float keeps
    return text if setting.kind is str else text.lower()


def _as_webui_does(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, setting in SETTINGS.items():
        if setting.webui and setting.webui.theirs is not None and setting.has_effect(settings):
            yield name, setting.webui.theirs
