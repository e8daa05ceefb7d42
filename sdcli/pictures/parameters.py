"""webui's `parameters` text: the prompt, the negative prompt, and one line of settings."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sdcli import __version__
from sdcli.errors import RequestError
from sdcli.pictures.record import Record, Source
from sdcli.request import SETTINGS
from sdcli.sampling.names import SAMPLERS
from sdcli.settings.declare import Setting, Webui

_NEGATIVE = "Negative prompt:"
_SINGLE_FILES = {"model": "Model", "diffusion_model": "Diffusion model", "vae": "VAE"}
_LISTED_FILES = {"lora": "Lora hashes", "embedding": "TI hashes"}
CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_PAIR = re.compile(r'\s*+(\w[\w \-/]*+):\s*+("(?:\\.|[^\\"])*+"|[^,]*+)(?:,|$)')
_AS_WE_DO = {("Schedule type", "Automatic"), ("Hires upscaler", "Latent"), ("ENSD", "0"), ("Eta", "1"), ("Eta", "1.0")}

_BY_KEY: dict[str, list[tuple[Setting, Webui]]] = {}
for _setting in SETTINGS.values():
    if _setting.webui:
        _BY_KEY.setdefault(_setting.webui.key, []).append((_setting, _setting.webui))


def write(record: Record) -> str:
    prompt, negative = (_defused(record.settings[name]) for name in ("prompt", "negative_prompt"))
    line = ", ".join(f"{key}: {_quoted(value)}" for key, value in _pairs(record) if value not in (None, ""))
    return "\n".join([prompt, *([f"{_NEGATIVE} {negative}"] if negative else []), line])


def _defused(prompt: str) -> str:
    """Readers look for these two labels. A space before the colon hides them, and leaves the tokens as they are."""
    return re.sub("(Negative prompt|Steps):", r"\1 :", CONTROL_CODES.sub(" ", prompt))


def _quoted(value: object) -> str:
    text = str(value).removesuffix(".0") if isinstance(value, float) else CONTROL_CODES.sub(" ", str(value))
    return json.dumps(text, ensure_ascii=False) if re.search('[,:\n"]', text) else text


def _pairs(record: Record) -> Iterator[tuple[str, object]]:
    settings = record.settings
    values = {key: _written(key, settings) for key in _BY_KEY}
    if settings["hires"]:
        values |= {"Denoising strength": settings["hires_denoising_strength"], "Hires upscaler": "Latent"}
        if values["Hires resize"]:
            del values["Hires upscale"]
    for key in ("Steps", "Sampler", "Schedule type", "CFG scale", "Seed", "Size"):  # readers expect these first
        yield key, values.pop(key)
    # Some readers split at every comma and colon, quoted or not.
    sources = [(role, re.sub("[,:]+", "-", name), digest) for role, name, digest in record.sources]
    for role, name, digest in sources:
        if role in _SINGLE_FILES:
            yield f"{_SINGLE_FILES[role]} hash", digest
            yield _SINGLE_FILES[role], name
    yield from values.items()
    for listed, key in _LISTED_FILES.items():
        yield key, ", ".join(f"{name}: {digest}" for role, name, digest in sources if role == listed)
    yield "Version", f"sdcli {__version__}"


def _written(key: str, settings: Mapping[str, Any]) -> object:
    value, *others = (settings.get(setting.name) for setting, _ in _BY_KEY[key])
    if others:  # a size
        return f"{value or 0}x{others[0] or 0}" if value or others[0] else None
    [(_, webui)] = _BY_KEY[key]
    label = next((label for label, ours in webui.labels.items() if ours == value), value)
    return None if value == webui.implied else label


def _parsed(key: str, text: str) -> dict[str, Any]:
    settings = {}
    for (setting, webui), part in zip(_BY_KEY[key], text.split("x") if _BY_KEY[key][1:] else [text], strict=True):
        value = part == "True" if setting.kind is bool else setting.kind(part) if setting.kind in (int, float) else part
        settings[setting.name] = setting.check(webui.labels.get(part, value))
        if setting.needs and SETTINGS[setting.needs].kind is bool:  # webui writes no key for the switch itself
            settings[setting.needs] = True
    return settings


def read(text: str) -> tuple[Record, list[str]] | None:
    """The record, and the settings that sdcli cannot honour. None if the text ends in no line of settings."""
    *lines, last = re.split(r"\r?\n", text.strip())
    pairs = dict(_split(last))
    if len(pairs) < 3:
        return None
    lines = [line.strip() for line in lines]
    divide = next((index for index, line in enumerate(lines) if line.startswith(_NEGATIVE)), len(lines))
    settings: dict[str, Any] = {
        "prompt": "\n".join(lines[:divide]),
        "negative_prompt": "\n".join(lines[divide:]).removeprefix(_NEGATIVE).strip(),
    }
    sources = tuple(_take_sources(pairs))
    is_ours = pairs.pop("Version", "").startswith("sdcli")
    unhonoured = []
    for key, value in pairs.items():
        try:
            settings |= _parsed(key, value)
        except (KeyError, ValueError, RequestError):
            if (key, value) not in _AS_WE_DO:
                unhonoured.append(f"{key}: {value[:60]}")
    if " " in settings.get("sampler", ""):  # older names include the schedule
        settings["sampler"], joined = settings["sampler"].split()
        settings.setdefault("scheduler", joined)
    if settings.get("sampler", "").endswith("sde") and not is_ours:
        unhonoured.append(f"the Brownian noise of {SAMPLERS[settings['sampler']].label}")
    if settings.get("hires") and "strength" in settings:
        settings["hires_denoising_strength"] = settings.pop("strength")
    return Record(settings, sources), unhonoured


def _split(line: str) -> Iterator[tuple[str, str]]:
    position = 0
    while position < len(line):
        if pair := _PAIR.match(line, position):
            value, position = pair[2].strip(), pair.end()
            if value.startswith('"'):
                with suppress(ValueError):
                    value = json.loads(value)
            yield pair[1], value
        else:
            position = line.find(",", position) + 1 or len(line)


def _take_sources(pairs: dict[str, str]) -> Iterator[Source]:
    for role, key in _SINGLE_FILES.items():
        name, digest = pairs.pop(key, ""), pairs.pop(f"{key} hash", "")
        if name or digest:
            yield Source(role, name, digest)
    for role, key in _LISTED_FILES.items():
        for item in filter(None, pairs.pop(key, "").split(",")):
            name, _, digest = item.rpartition(":")
            yield Source(role, name.strip(), digest.strip())
