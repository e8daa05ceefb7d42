"""What Civitai, stable-diffusion.cpp, ComfyUI's savers and older webuis write, respelled as webui writes it today."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from sdcli.errors import RequestError
from sdcli.pictures.infotext import folded
from sdcli.pictures.record import Origin, Source
from sdcli.sampling.names import sampler_named, scheduler_named

Pairs = dict[str, str]  # by folded key

SINGLE_FILES = {
    "model": "Model",
    "diffusion_model": "Diffusion model",
    "vae": "VAE",
    "hires_upscaler": "Hires upscaler",
    "upscale_model": "Postprocess upscaler",
}
LISTED_FILES = {"lora": "Lora hashes", "embedding": "TI hashes"}
ALIASES = {
    "scheduler": "scheduletype", "cfg": "cfgscale", "guidancescale": "cfgscale", "unet": "diffusionmodel",
    "samplingmethod": "sampler", "samplingsteps": "steps", "etaddim": "eta",
}  # fmt: skip
_IGNORED_KEYS = (  # they do not change the picture
    "basemodel", "batchpos", "batchsize", "civitaimetadata", "createddate", "guidance", "quantity", "sdcpp", "user",
)  # fmt: skip
_DEFAULT_VALUES = {  # patterns of values that mean the same as leaving the key out
    "scheduletype": "automatic",
    "vae": "automatic|none",
    "clipskip": "0",
    "hiressampler": "use same sampler",
    "hiresscheduletype": "use same scheduler|automatic",
    "postprocessupscaler": "none",
    "conditionalmaskweight": r"1(\.0)?",
    "betaschedulealpha": r"0\.6",
    "betaschedulebeta": r"0\.6",
}
_NO_FILE = re.compile(r"(?i)latent( \(.*\))?|lanczos|none|nearest")  # upscalers that are no networks
_CIVITAI_ROLES = {"checkpoint": "model", "lora": "lora", "locon": "lora", "lycoris": "lora", "embed": "embedding"}


def origin_of(version: str) -> Origin:
    if version.startswith("sdcli"):
        return "sdcli 0.1.0" if version == "sdcli 0.1.0" else "sdcli"
    return "stable-diffusion.cpp" if version.startswith("stable-diffusion.cpp") else "webui"


def respell(pairs: Pairs) -> None:
    for key in _IGNORED_KEYS:
        pairs.pop(key, None)
    for key, default in _DEFAULT_VALUES.items():
        if re.fullmatch(default, pairs.get(key, ""), re.IGNORECASE):
            del pairs[key]
    if "width" in pairs and "height" in pairs:
        pairs.setdefault("size", f"{pairs.pop('width')}x{pairs.pop('height')}")
    if re.fullmatch("-[2-9]", pairs.get("clipskip", "")):  # ComfyUI counts layers from the end with a minus
        pairs["clipskip"] = pairs["clipskip"][1:]
    if "sampler" in pairs:
        _split_off_schedule(pairs)
    if "firstpasssize" in pairs:
        _respell_first_pass(pairs)


def respell_sdcpp(pairs: Pairs) -> None:
    if "hiresscale" in pairs:
        pairs["hiresupscaler"], pairs["hiresupscale"] = pairs.get("hiresupscale", "Latent"), pairs.pop("hiresscale")
    if pairs.get("eta") in ("0.000000", "inf"):  # its older and newer ways to say that none was given
        del pairs["eta"]
    if pairs.get("samplerrng") == pairs.get("rng", ""):
        del pairs["samplerrng"]
    if "sampler" in pairs:
        pairs["sampler"] = pairs["sampler"].removesuffix(" NONE")


def predates_schedule_types(version: str) -> bool:
    """Before webui 1.9, and in the tools that copy it, a sampler's name without a schedule meant the uniform one."""
    release = re.search(r"v([0-9]{1,3})\.([0-9]{1,3})", version)
    return release is None or (int(release[1]), int(release[2])) < (1, 9)


def _split_off_schedule(pairs: Pairs) -> None:
    """Some tools append it to the sampler's name, as in "DPM++ 2M SGM Uniform" or "dpmpp_2m_karras"."""
    name = pairs["sampler"][:100]
    for gap in re.finditer("[ _]", name):
        with suppress(RequestError):
            scheduler = scheduler_named(name[gap.end() :])
            pairs["sampler"] = sampler_named(name[: gap.start()])[0]
            pairs.setdefault("scheduletype", scheduler)
            return


def _respell_first_pass(pairs: Pairs) -> None:
    """Until 2023, Size was the second pass's. A first pass of 0x0 had about 512x512 pixels."""
    with suppress(KeyError, ValueError, ArithmeticError):
        final, first = ([int(side) for side in pairs[key].split("x")] for key in ("size", "firstpasssize"))
        if not all(first):
            first = [64 * math.ceil(side * 512 / math.sqrt(math.prod(final)) / 64) for side in final]
        pairs["hiresresize"], pairs["size"] = pairs["size"], "x".join(map(str, first))
        del pairs["firstpasssize"]


def take_sources(pairs: Pairs) -> tuple[Source, ...]:
    """Removes the keys that name files. A file that several of them name is listed once."""
    found: dict[tuple[str, str], Source] = {}
    method = pairs.pop("hiresupscaler") if _NO_FILE.fullmatch(pairs.get("hiresupscaler", "")) else None
    if method is None and pairs.get("hiresupscaler"):
        method = "Lanczos"  # a record names no file, so the network's is looked for or given
    for role, name, digest in _named_files(pairs):
        name = re.sub(r"(?is)^.*[\\/]|\.(safetensors|sft|ckpt|gguf|pth?|bin)$", "", name.strip())
        if name or digest:
            key = role, "" if role in SINGLE_FILES else name.casefold()
            first = found.get(key, Source(role, "", ""))
            found[key] = Source(role, first.name or name, first.hash or digest.strip().lower())
    if method:
        pairs["hiresupscaler"] = {"none": "Lanczos", "latent (antialiased)": "Latent"}.get(method.lower(), method)
    return tuple(found.values())


def _named_files(pairs: Pairs) -> Iterator[tuple[str, str, str]]:
    listed = {role for role, key in LISTED_FILES.items() if folded(key) in pairs or "hashes" in pairs}
    for role, key in SINGLE_FILES.items():
        yield role, pairs.pop(folded(key), ""), pairs.pop(folded(f"{key} hash"), "")
    for role, key in LISTED_FILES.items():
        for item in pairs.pop(folded(key), "").split(","):
            name, _, digest = item.rpartition(":")
            yield role, name, digest
    malformed = ValueError, KeyError, TypeError, AttributeError, RecursionError  # such a key stays, and is reported
    with suppress(*malformed):
        for label, digest in json.loads(pairs["hashes"]).items():
            kind, _, name = label.partition(":")
            role = _CIVITAI_ROLES.get(kind.lower(), kind.lower())
            if role in SINGLE_FILES or role in LISTED_FILES:
                # Ten digits for a LoRA are of its whole file, where webui's twelve are of its tensors.
                yield role, name, "" if role == "lora" and len(digest) != 12 else str(digest)
        del pairs["hashes"]
    with suppress(*malformed):
        for resource in json.loads(pairs["civitairesources"]):
            role = _CIVITAI_ROLES.get(resource["type"].lower(), "")
            if role and role not in listed:  # these are the titles of web pages, so files' names are better
                yield role, str(resource.get("modelName") or resource["modelVersionId"]).replace("/", " "), ""
        del pairs["civitairesources"]
