"""From the body of webui's txt2img or img2img to our settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from sdcli.errors import RequestError
from sdcli.pictures import parameters
from sdcli.request import SETTINGS
from sdcli.sampling.names import sampler_named
from sdcli.sampling.traits import TRAITS
from sdcli.server.bodies import given
from sdcli.server.failures import Unsupported
from sdcli.server.pictures import decode_picture, has_clear_part
from sdcli.server.webui.controlnet import control_settings
from sdcli.server.webui.fields import DEFAULTS, NUMBERED, RENAMED, SAME_AS, UNSUPPORTED, Common, Repainting

_ABSENT = "", "Automatic", "automatic", "Use same sampler", "Use same scheduler"  # for anything but a prompt
_UPSCALERS = {"None": "lanczos", "Lanczos": "lanczos", "Latent": "latent", "Latent (antialiased)": "latent"}


def settings_of_body(body: Common, options: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that have an effect, since front ends send every field. `options` are settings too."""
    fields = {
        name: value
        for name, value in given(body).items()
        if value not in _ABSENT or name in ("prompt", "negative_prompt")
    }
    settings = DEFAULTS | dict(options) | _from_infotext(body.infotext) | dict(_translated(fields))
    settings["batch_count"] = body.batch_size * body.n_iter
    if isinstance(body, Repainting):
        settings |= _inputs(body, settings)
    settings |= control_settings(body.alwayson_scripts, settings)

    sampler, joined = sampler_named(settings["sampler"])
    settings |= {"sampler": sampler, "scheduler": joined or settings.get("scheduler")}
    traits = TRAITS[sampler]
    takes = {"scheduler": traits.scheduler, "eta": traits.eta is not None, "sde_noise": traits.is_sde}
    takes |= {"clip_skip": settings.get("clip_skip") != 1}
    for name, setting in SETTINGS.items():
        if setting.names != "picture" and not (takes.get(name, True) and setting.has_effect(settings)):
            settings.pop(name, None)
    if settings.get("only_masked"):
        settings.pop("resize_mode", None)  # as in webui
    _refuse_unsupported(fields, settings)
    return settings


def _translated(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if "sampler_index" in fields:
        yield "sampler", fields["sampler_index"]
    if "denoising_strength" in fields:
        yield from dict.fromkeys(("strength", "hires_denoising_strength"), fields["denoising_strength"]).items()
    for field, value in fields.items():
        if field in NUMBERED:
            name, choices = NUMBERED[field]
            if value not in range(len(choices)):
                raise Unsupported(f"sdcli takes a `{field}` from 0 to {len(choices) - 1}.")
            yield name, choices[value]
        elif field == "hr_upscaler":
            yield RENAMED[field], _UPSCALERS.get(value, value)
        elif field == "hr_cfg":
            yield RENAMED[field], value or None
        elif (name := RENAMED.get(field, field)) in SETTINGS and field not in Common.model_fields:
            yield name, value


def _from_infotext(text: str) -> dict[str, Any]:
    if not text.strip():
        return {}
    if (found := parameters.read(text)) is None:
        raise RequestError("`infotext` holds no settings.")
    if found[1]:
        raise RequestError(f"sdcli cannot honour these settings of `infotext`: {'; '.join(found[1][:20])}.")
    files = {source.role: source.name for source in found[0].sources if source.role in SETTINGS}
    return {**found[0].settings, **files}


def _inputs(body: Repainting, settings: Mapping[str, Any]) -> dict[str, Any]:
    if len(set(body.init_images)) != 1:
        raise Unsupported(f"sdcli takes one picture in `init_images`, and this has {len(body.init_images)}.")
    inputs: dict[str, Any] = {"init_img": decode_picture(body.init_images[0], "init_images")}
    if settings.get("mask"):
        inputs["mask"] = decode_picture(settings["mask"], "mask")
        modes = ("opaque", "transparent") if has_clear_part(inputs["mask"]) else ("white", "black")
        inputs["mask_mode"] = settings.get("mask_mode") or modes[bool(body.inpainting_mask_invert)]
    return inputs


def _refuse_unsupported(fields: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    refused = [
        field
        for field, (neutral, matters) in UNSUPPORTED.items()
        if field in fields and fields[field] not in neutral and matters(settings)
    ]
    for field, (name, needs) in SAME_AS.items():
        if field in fields and settings.get(needs) and fields[field] != settings.get(name):
            refused.append(field)
    if refused:
        raise Unsupported(f"sdcli does not support `{'`, `'.join(refused)}`, which would change the picture.")
