"""The fields of webui's txt2img and img2img. A setting that is not renamed here is a field under its own name."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field, create_model

from sdcli.request import SETTINGS
from sdcli.server.bodies import Lenient, Whole, field_of
from sdcli.settings.declare import settings_of
from sdcli.settings.repaint import RepaintSettings

RENAMED = {
    "sampler_name": "sampler", "tiling": "circular", "enable_hr": "hires", "hr_scale": "hires_scale",
    "hr_resize_x": "hires_width", "hr_resize_y": "hires_height", "hr_second_pass_steps": "hires_steps",
    "hr_upscaler": "hires_upscaler", "hr_prompt": "hires_prompt", "hr_sampler_name": "hires_sampler",
    "hr_scheduler": "hires_scheduler", "hr_cfg": "hires_cfg_scale", "inpaint_full_res": "only_masked", "inpaint_full_res_padding": "mask_padding",
}  # fmt: skip
NUMBERED = {  # webui sends the place in these lists
    "resize_mode": ("resize_mode", ["stretch", "crop", "fill"]),
    "inpainting_fill": ("masked_content", ["fill", "original", "noise", "nothing"]),
}
DEFAULTS = {  # webui's, where they are not ours
    "sampler": "euler", "steps": 50, "cfg_scale": 7, "width": 512, "height": 512, "hires_denoising_strength": 0.75,
    "mask_blur": 4, "masked_content": "fill", "only_masked": True, "mask_padding": 0,
} | {name: each.webui.theirs for name, each in SETTINGS.items() if each.webui and each.webui.theirs is not None}  # fmt: skip

Settings = Mapping[str, Any]
_CHURNS = "euler", "heun", "dpm2"


def _with(setting: str) -> Callable[[Settings], object]:
    return lambda settings: settings.get(setting)


# What sdcli does not do: the values that ask for none of it, and when webui would heed another.
UNSUPPORTED: dict[str, tuple[Any, Callable[[Settings], object]]] = {
    **{
        field: (neutral, lambda settings: True)
        for field, neutral in {
            "styles": [[], [""], ["None"]], "restore_faces": [False], "script_name": ["", "None"], "lora": [[]],
            "refiner_checkpoint": ["", "None", "none"], "seed_resize_from_w": [-1, 0], "s_min_uncond": [0],
            "token_merging_ratio": [0], "disable_extra_networks": [False],
        }.items()
    },
    "s_churn": ([0], lambda settings: settings["sampler"] in _CHURNS),
    "s_noise": ([1], lambda settings: "_a" in settings["sampler"] or "sde" in settings["sampler"]),
    "initial_noise_multiplier": ([1], _with("init_img")),
    "latent_mask": ([""], _with("init_img")),
    "mask_round": ([True], _with("mask")),
    "firstpass_image": ([""], _with("hires")),
    "firstphase_width": ([0], _with("hires")),
    "firstphase_height": ([0], _with("hires")),
    "hr_checkpoint_name": (["", "Use same checkpoint"], _with("hires")),
    "hr_additional_modules": ([[], ["Use same choices"]], _with("hires")),
}  # fmt: skip
SAME_AS = {  # fields that are honoured only while they repeat a setting, and what they need to matter
    "hr_negative_prompt": ("negative_prompt", "hires"),
    "mask_blur_x": ("mask_blur", "mask"), "mask_blur_y": ("mask_blur", "mask"),
}  # fmt: skip


class Common(Lenient):
    model: str = Field("", description="A model for this request alone, as stable-diffusion.cpp takes it.")
    sampler_index: str = ""
    batch_size: Annotated[Whole, Field(ge=1)] = 1
    n_iter: Annotated[Whole, Field(ge=1)] = 1
    denoising_strength: float = 0.75
    infotext: str = Field("", max_length=1 << 20, description="A picture's settings, for the fields that are absent.")
    override_settings: dict[str, Any] = Field({})
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, Any] = Field({})
    send_images: bool = True


class Repainting(Common):
    init_images: list[str]
    inpainting_mask_invert: Whole = 0


def _body(name: str, base: type[Common], without: type | None = None) -> type[Common]:
    theirs = {ours: field for field, ours in RENAMED.items()}
    left_out = {"batch_count", "init_img", *(settings_of(without) if without else ()), *base.model_fields}
    fields: dict[str, Any] = {
        theirs.get(ours, ours): field_of(setting, DEFAULTS.get(ours))
        for ours, setting in SETTINGS.items()
        if ours not in left_out and setting.names != "path"
    }
    fields |= {field: (Whole, 0) for field, (ours, _) in NUMBERED.items() if ours not in left_out}
    refused = Field(None, description="Not supported: a value that would change the picture is an error.")
    fields |= dict.fromkeys([*UNSUPPORTED, *SAME_AS], (Any, refused))
    return create_model(name, __base__=base, **fields)


Txt2img = _body("Txt2img", Common, without=RepaintSettings)
Img2img = _body("Img2img", Repainting)
