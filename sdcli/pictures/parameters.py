"""webui's `parameters` text: the prompt, the negative prompt, and one line of settings."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from sdcli import __version__
from sdcli.errors import RequestError
from sdcli.pictures.record import Record, Source
from sdcli.request import checked
from sdcli.sampling.names import SAMPLERS, SCHEDULERS, sampler_named, scheduler_named

_NEGATIVE = "Negative prompt:"
_SINGLE_FILES = {"model": "Model", "diffusion_model": "Diffusion model", "vae": "VAE"}
_LISTED_FILES = {"lora": "Lora hashes", "embedding": "TI hashes"}
CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_PAIR = re.compile(r'\s*+(\w[\w \-/]*+):\s*+("(?:\\.|[^\\"])*+"|[^,]*+)(?:,|$)')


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
    yield "Steps", settings["steps"]
    yield "Sampler", SAMPLERS[settings["sampler"]].label
    yield "Schedule type", SCHEDULERS[settings["scheduler"]].label
    yield "CFG scale", settings["cfg_scale"]
    yield "Seed", settings["seed"]
    yield "Size", f"{settings['width']}x{settings['height']}"
    # Some readers split at every comma and colon, quoted or not.
    sources = [(role, re.sub("[,:]+", "-", name), digest) for role, name, digest in record.sources]
    for role, name, digest in sources:
        if role in _SINGLE_FILES:
            yield f"{_SINGLE_FILES[role]} hash", digest
            yield _SINGLE_FILES[role], name
    yield "Denoising strength", settings.get("hires_denoising_strength", settings.get("strength"))
    yield "Clip skip", settings["clip_skip"] if settings["clip_skip"] != 1 else None
    yield "RNG", {"cuda": "NV", "cpu": "CPU"}[settings["rng"]]
    yield "Tiling", settings["circular"] or None
    if settings["hires"]:
        if settings["hires_width"] or settings["hires_height"]:
            yield "Hires resize", f"{settings['hires_width'] or 0}x{settings['hires_height'] or 0}"
        else:
            yield "Hires upscale", settings["hires_scale"]
        yield "Hires steps", settings["hires_steps"]
        yield "Hires upscaler", "Latent"
    yield "CFG Rescale", settings["cfg_rescale"] or None
    for listed, key in _LISTED_FILES.items():
        yield key, ", ".join(f"{name}: {digest}" for role, name, digest in sources if role == listed)
    yield "Emphasis", "No norm" if settings["emphasis"] == "no_norm" else None
    yield "Version", f"sdcli {__version__}"


def _sides(prefix: str, text: str) -> dict[str, int]:
    width, height = text.split("x")
    return {f"{prefix}width": int(width), f"{prefix}height": int(height)}


def _sampler(text: str) -> dict[str, str]:
    sampler, scheduler = sampler_named(text)
    return {"sampler": sampler} | ({"scheduler": scheduler} if scheduler else {})


_READERS: Mapping[str, Callable[[str], Mapping[str, Any]]] = {
    "Steps": lambda text: {"steps": int(text)},
    "Sampler": _sampler,
    "Schedule type": lambda text: {} if text == "Automatic" else {"scheduler": scheduler_named(text)},
    "CFG scale": lambda text: {"cfg_scale": float(text)},
    "CFG Rescale": lambda text: {"cfg_rescale": float(text)},
    "Seed": lambda text: {"seed": int(text)},
    "Size": lambda text: _sides("", text),
    "Denoising strength": lambda text: {"strength": float(text)},
    "Clip skip": lambda text: {"clip_skip": int(text)},
    "RNG": lambda text: {"rng": {"NV": "cuda", "GPU": "cuda", "CPU": "cpu"}[text]},
    "Tiling": lambda text: {"circular": text == "True"},
    "Hires upscale": lambda text: {"hires": True, "hires_scale": float(text)},
    "Hires resize": lambda text: {"hires": True, **_sides("hires_", text)},
    "Hires steps": lambda text: {"hires_steps": int(text)},
    "Emphasis": lambda text: {"emphasis": {"Original": "original", "No norm": "no_norm"}[text]},
}
_AS_WE_DO = {("Hires upscaler", "Latent"), ("ENSD", "0"), ("Eta", "1"), ("Eta", "1.0")}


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
            settings |= {name: checked(name, part) for name, part in _READERS[key](value).items()}
        except (KeyError, ValueError, RequestError):
            if (key, value) not in _AS_WE_DO:
                unhonoured.append(f"{key}: {value[:60]}")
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
