"""Telling models, LoRAs and embeddings apart, and refusing the kinds that we would run wrongly."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.identify.checkpoint import Checkpoint
from sdcli.models.identify.upscalers import UPSCALER, upscaler_kind

PART_TITLES = {"unet": "UNet", "vae": "VAE", "text": "text encoder", "text2": "second text encoder"}
LORA, EMBEDDING = "a LoRA", "a textual inversion embedding"
CONTROL_NET, IP_ADAPTER, VISION = "a ControlNet", "an IP-Adapter", "a CLIP vision encoder"
ADDON_OPTIONS = {CONTROL_NET: "--control-net", IP_ADAPTER: "--ip-adapter", VISION: "--clip-vision"}

_TAESD = "a TAESD autoencoder"
_LORA = re.compile(
    r"\blora_(?:down|up|A|B)\b|lora(?:_linear_layer)?\.(?:down|up)\.|\b(?:hada|lokr)_w1|\.diff(?:_b)?$", re.MULTILINE
)
_EMBEDDING = re.compile(r"^(?:string_to_param\..*|emb_params|clip_[lg])$", re.MULTILINE)
_UNSUPPORTED = {  # words in tensor names
    "a Flux model": ("double_blocks.", "single_transformer_blocks."),
    "an SD3 model": ("joint_blocks.", "pos_embed.proj."),
    _TAESD: ("decoder.layers.3.conv.", "\n3.conv.0.weight"),
    "an EDM model (CosXL)": ("\nedm_vpred.",),
    "an EDM model (Playground 2.5)": ("\nedm_mean",),
}
_UNSUPPORTED_ADAPTERS = {  # words in tensor names
    "an OFT or BOFT adapter": (".oft_blocks", ".oft_diag", ".oft_r", ".oft_R", ".boft_R"),
    "an IA3 adapter": (".on_input", ".ia3_l"),
    "a GLoRA adapter": (".a1.weight",),
    "a VeRA adapter": (".vera_lambda_",),
}
_ADDONS = {  # words in tensor names. The first that matches counts
    "a Control-LoRA": ("\nlora_controlnet",),
    "a ControlNet-LLLite": ("\nlllite_unet_",),
    "a ControlNet difference file": ("\ndifference\n",),
    "a ControlNet for Flux or SD3": ("\ncontrolnet_blocks.",),
    "a T2I-Adapter": ("\nbody.0.block1.weight", "\nbody.0.in_conv.weight", "\nadapter.body."),
    "a FaceID or Full Face IP-Adapter": ("\nimage_proj.proj.0.weight", "\nimage_proj.perceiver_resampler."),
    CONTROL_NET: ("input_hint_block.", "\ncontrolnet_cond_embedding."),
    IP_ADAPTER: (".to_k_ip.",),
    VISION: ("\nvision_model.encoder.", "\nvisual.transformer."),
}
_UNSUPPORTED_LORAS = {
    "a LoRA for Flux": ("double_blocks", "single_blocks", "single_transformer_blocks"),
    "a LoRA for SD3 or another diffusion transformer": ("joint_blocks", "\ntransformer.", "\nlora_transformer_"),
    "a motion LoRA for AnimateDiff": ("motion_modules",),
}
_TRAINED_FOR = {"sd_v1": "sd1", "sd_v2": "sd2", "sdxl_base_v0-9": "sdxl", "sdxl_base_v1-0": "sdxl"}
_UNSUPPORTED_CLASSES = {  # by the start of the name
    "pipeline": {"Flux": "a Flux model", "StableDiffusion3": "an SD3 model"},
    "scheduler": {"EDM": "an EDM model", "FlowMatch": "a flow-matching model"},
}

# What a folder's configuration could change without changing a tensor's shape.
_ASSUMED: dict[str, dict[str, Any]] = {
    "unet": {
        "act_fn": "silu", "norm_num_groups": 32, "norm_eps": 1e-5, "flip_sin_to_cos": True, "freq_shift": 0,
        "downsample_padding": 1, "center_input_sample": False, "mid_block_scale_factor": 1,
        "time_embedding_act_fn": None, "timestep_post_act": None, "resnet_skip_time_act": False,
        "resnet_out_scale_factor": 1,
    },
    "vae": {"act_fn": "silu", "norm_num_groups": 32, "shift_factor": 0, "latents_mean": None, "latents_std": None},
    "scheduler": {
        "beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "num_train_timesteps": 1000,
        "trained_betas": None,
    },
}  # fmt: skip


def adapter_kind(checkpoint: Checkpoint) -> str | None:
    if "unet.conv_in.weight" in checkpoint.tensors:  # merged checkpoints may keep an adapter's tensors as junk
        return None
    if unsupported_adapter(checkpoint.listed) or addon_kind(checkpoint.listed):
        return None
    names = "\n".join(checkpoint.listed)
    if _LORA.search(names):
        return LORA
    lone_matrix = [len(tensor.shape) for tensor in checkpoint.listed.values()] in ([1], [2]) and not checkpoint.tensors
    return EMBEDDING if lone_matrix or _EMBEDDING.search(names) else None


def unsupported_adapter(tensor_names: Iterable[str]) -> str | None:
    """The kind of a file that users take for a LoRA, if it is one that we do not run."""
    names = "\n" + "\n".join(tensor_names)
    kinds = _UNSUPPORTED_ADAPTERS | (_UNSUPPORTED_LORAS if _LORA.search(names) else {})
    return next((kind for kind, words in kinds.items() if any(word in names for word in words)), None)


def addon_kind(tensor_names: Iterable[str]) -> str | None:
    """The kind of a network that controls a picture's composition. Those in ADDON_OPTIONS are the ones that we run."""
    names = "\n".join(["", *tensor_names, ""])
    return next((kind for kind, words in _ADDONS.items() if any(word in names for word in words)), None)


def lone_addon_kind(checkpoint: Checkpoint) -> str | None:
    """Some models come with such a network beside them, and are models still."""
    return None if "unet.conv_out.weight" in checkpoint.tensors else addon_kind(checkpoint.listed)


def refuse_addon(label: object, kind: str | None) -> None:
    if kind in ADDON_OPTIONS:
        raise ModelError(f"{label} is {kind}: give it to {ADDON_OPTIONS[kind]}")
    if kind:
        raise UnsupportedModel(label, kind)


def trained_family(metadata: Mapping[str, str]) -> str | None:
    """As kohya's trainer records it in a LoRA."""
    return _TRAINED_FOR.get(metadata.get("ss_base_model_version", "").removesuffix("_v"))


def _unsupported_kind(checkpoint: Checkpoint) -> str | None:
    names = "\n" + "\n".join(checkpoint.listed)
    if "unet.conv_in.weight" not in checkpoint.tensors and (adapter := unsupported_adapter(checkpoint.listed)):
        return adapter
    kinds = []
    for config, starts in _UNSUPPORTED_CLASSES.items():
        class_name = str(checkpoint.configs.get(config, {}).get("_class_name"))
        kinds += [kind for start, kind in starts.items() if class_name.startswith(start)]
    kinds += [kind for kind, words in _UNSUPPORTED.items() if any(word in names for word in words)]
    return kinds[0] if kinds else None


def require(checkpoint: Checkpoint, network: str) -> None:
    """Raise unless the checkpoint holds that network, in a form that we run."""
    label, title = checkpoint.label, PART_TITLES[network]
    refuse_addon(label, lone_addon_kind(checkpoint))
    if kind := adapter_kind(checkpoint):
        use = "<lora:NAME> in the prompt, with --lora-model-dir" if kind == LORA else "its name, with --embd-dir"
        raise ModelError(f"{label} is {kind}, and has no {title} of its own: use it through {use}")
    if "unet.conv_in.weight" not in checkpoint.tensors and (kind := upscaler_kind(checkpoint.listed)):
        if kind != UPSCALER:
            raise UnsupportedModel(label, kind)
        raise ModelError(f"{label} is {kind}, and has no {title}: give it to --upscale-model or --hires-upscaler")
    if (kind := _unsupported_kind(checkpoint)) == _TAESD and "unet" in checkpoint.networks:
        if network == "vae":
            raise ModelError(f"{label} has {kind}, which sdcli does not run: give a full VAE to --vae")
    elif kind:
        raise UnsupportedModel(label, kind)
    if network not in (present := checkpoint.networks):
        if not present:
            raise ModelError(f"{label} has no {title}: it is not a Stable Diffusion model")
        holds = " and ".join(f"a {PART_TITLES[part]}" for part in present)
        raise ModelError(f"{label} has no {title}, only {holds}{_advice(present, network)}")
    for config in (network, "scheduler") if network == "unet" else (network,):
        require_config(checkpoint, config, _ASSUMED.get(config, {}))


def require_unet_config(checkpoint: Checkpoint) -> None:
    require_config(checkpoint, "unet", _ASSUMED["unet"])


def require_config(checkpoint: Checkpoint, config: str, assumed: Mapping[str, Any]) -> None:
    for key, value in assumed.items():
        if (found := checkpoint.configs.get(config, {}).get(key)) not in (None, value):
            raise ModelError(
                f"{checkpoint.label} sets {key} to {found!s:.60} in its {config}, and sdcli runs only {value}"
            )


def _advice(present: list[str], missing: str) -> str:
    if present == ["vae"]:
        return ": give it to --vae, with a whole model in -m"
    if present == ["unet"]:
        return ": give it to --diffusion-model, with a whole model in -m"
    return ": add one with --vae" if missing == "vae" else ""
