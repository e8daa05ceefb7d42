"""LoRA and its relatives, as a function from a model to another. The stored weights are never changed."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Factor, Stored, Weight
from sdcli.models.adapters.embeddings import BUNDLED
from sdcli.models.adapters.factors import ROLES, ShapeMismatch, patches_for, patches_for_inpainting
from sdcli.models.adapters.peft import PeftConfig
from sdcli.models.containers.contents import Contents
from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.families import FAMILIES
from sdcli.models.identify.kinds import addon_kind, refuse_addon, trained_family, unsupported_adapter
from sdcli.models.identify.names import ldm_unet_name, network_of
from sdcli.models.model import Model
from sdcli.models.weights import Weights

_THREADS = 8  # for files whose factors must be converted, such as BF16

# How each trainer ends a tensor's name, and which factor that is.
_SUFFIXES = {
    **{f".{role}{weight}": role for role in ROLES for weight in ("", ".weight")},
    **{f"{separator}lora.{side}.weight": f"lora_{side}" for side in ("up", "down") for separator in "._"},
    **{f".lora_linear_layer.{side}.weight": f"lora_{side}" for side in ("up", "down")},
    **{f".lora_A{adapter}.weight": "lora_down" for adapter in ("", ".default")},
    **{f".lora_B{adapter}.weight": "lora_up" for adapter in ("", ".default")},
    ".lora_A": "lora_down",
    ".lora_B": "lora_up",
    ".lora_magnitude_vector.default.weight": "lora_magnitude_vector",
    ".w_norm": "diff",
}
_BIAS_SUFFIXES = (".diff_b", ".b_norm")
_SUFFIX = re.compile(f"(?:{'|'.join(map(re.escape, [*_SUFFIXES, *_BIAS_SUFFIXES]))})$")
_NETWORK = re.compile(
    r"(?:base_model_model_)?(?:(?P<text2>lora_te2_|text_encoder_2_|text_encoders_clip_g_transformer_)|"
    r"(?P<text>lora_te1?_|text_encoder_|text_encoders_clip_[lh]_transformer_|(?=text_model_|encoder_layers_))"
    r"|lora_unet_|lycoris_|unet_|(?:model_)?diffusion_model_|)(?:text_model_)?"
)
_TEXT_LAYER = re.compile(
    r"(?P<network>text2?)_(?:encoder_layers_(?P<index>\d\d?)_(?:self_attn_(?:[qkv]|out)_proj|mlp_fc[12]|layer_norm[12])"
    r"|final_layer_norm|text_projection)\.\w+"
)
_SHOWS_FAMILY = re.compile(r"\.attn2\.to_[kv]\.|^text2\.")

# Kept while their model or file is in use, for the next LoRA or strength.
_NAMES_BY_KEY = WeakKeyDictionary[Weights, dict[str, str]]()
_FACTORS = WeakKeyDictionary[Stored, Factor]()


@dataclass(frozen=True)
class Lora:
    contents: Contents
    text_strength: float = 1.0
    unet_strength: float = 1.0


def with_loras(model: Model, loras: Sequence[Lora]) -> Model:
    """Weights that no LoRA changes stay the same objects, so a back end keeps them."""
    if not loras:
        return model
    if model.weights not in _NAMES_BY_KEY:
        _NAMES_BY_KEY[model.weights] = _names_by_key(model)
    named, by_key = dict(model.weights.named), _NAMES_BY_KEY[model.weights]
    for lora in loras:
        named |= _patched(model, named, by_key, lora)
    files = (*model.loras, *(lora.contents for lora in loras))
    return replace(model, weights=replace(model.weights, named=named), loras=files)


def _names_by_key(model: Model) -> dict[str, str]:
    """Each weight's name by every key that LoRAs use for it. Keys cannot be parsed: their dots became underscores."""
    by_key = {}
    for name in model.weights.named:
        network, _, rest = name.partition(".")
        if network == "unet":
            aliases = [rest, ldm_unet_name(rest, model.weights.named), rest.replace("to_out.0", "to_out")]
        else:
            aliases = [rest, re.sub(r"\b(q|k|v|out)_proj", r"to_\1", rest)] if network != "vae" else []
        for alias in aliases:
            layer, _, kind = alias.rpartition(".")
            by_key[f"{network}_{layer.replace('.', '_')}.{kind}"] = name
    return by_key


@lru_cache(1 << 14)  # LoRAs for one family share their names
def _parse(name: str) -> tuple[str, str] | None:
    """The key of the weight that a file's tensor changes, and its role in the change."""
    if not (suffix := _SUFFIX.search(name)):
        return None
    layer = name[: suffix.start()].replace(".processor", "").replace(".", "_")
    prefix = _NETWORK.match(layer)
    assert prefix  # every part of the pattern is optional
    kind, role = ("bias", "diff") if suffix[0] in _BIAS_SUFFIXES else ("weight", _SUFFIXES[suffix[0]])
    return f"{prefix.lastgroup or 'unet'}_{layer[prefix.end() :]}.{kind}", role


def _is_pruned_text_layer(model: Model, key: str) -> bool:
    """Pruned models leave out the text layers that their family never runs, and LoRAs still change them."""
    layers = {name: shape.layers for name, shape in zip(model.encoder_names, model.architecture.text, strict=True)}
    match = _TEXT_LAYER.fullmatch(key)
    return match is not None and int(match["index"] or 0) < layers.get(match["network"], 0)


def _patched(model: Model, named: Mapping[str, Weight], by_key: Mapping[str, str], lora: Lora) -> dict[str, Weight]:
    contents, path = lora.contents, lora.contents.file.path
    refuse_addon(path, addon_kind(contents.tensors))
    if kind := unsupported_adapter(contents.tensors):
        raise UnsupportedModel(path, kind)
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    unmatched = []
    for name, tensor in contents.tensors.items():
        key, role = _parse(name) or ("", "")
        if key in by_key and role not in layers[by_key[key]]:
            layers[by_key[key]][role] = tensor
        elif key in by_key or not (_is_pruned_text_layer(model, key) or BUNDLED.fullmatch(name)):
            unmatched.append(name)
    if not any(map(_parse, contents.tensors)):
        raise ModelError(f"{path} is not a LoRA: none of its {len(contents.tensors)} tensors is a LoRA's")
    peft = PeftConfig(path, contents.metadata)

    def patch(name: str) -> Weight | None:
        strength = lora.unet_strength if network_of(name) == "unet" else lora.text_strength
        try:
            factors = {role: _factor(tensor) for role, tensor in layers[name].items()}
            rank = next(iter(factors["lora_down"].shape), None) if "lora_down" in factors else None
            make = patches_for_inpainting if name == "unet.conv_in.weight" and model.inpaints else patches_for
            patches = make(weight := named[name], factors, strength, peft.scale(name, rank))
            return Weight(weight.stored, weight.patches + patches, weight.scale)
        except ShapeMismatch:
            return None

    converts = any(x.format != "F16" and x.shape and x not in _FACTORS for x in contents.tensors.values())
    with ThreadPoolExecutor(_THREADS) as pool:
        patched = dict(zip(layers, pool.map(patch, layers) if converts else map(patch, layers), strict=True))
    unmatched += [tensor.name for name, weight in patched.items() if weight is None for tensor in layers[name].values()]

    misfit, count = f"{path} does not fit {model.name} ({model.family.title})", len(contents.tensors)
    family = FAMILIES[trained_family(contents.metadata) or model.family.name]
    if unmatched:
        hint = "It may be made for another family" if family is model.family else f"It was trained for {family.title}"
        raise ModelError(
            f"{misfit}: {len(unmatched)} of its {count} tensors match no layer, such as {min(unmatched)}. {hint}"
        )
    # Families share many shapes. The metadata counts only where none tells them apart, as it is wrong at times.
    if family is not model.family and not any(map(_SHOWS_FAMILY.search, layers)):
        raise ModelError(f"{misfit}: its {count} tensors were trained for {family.title}")
    return {name: weight for name, weight in patched.items() if weight}


def _factor(tensor: Stored) -> Factor:
    if tensor not in _FACTORS:
        _FACTORS[tensor] = _values(tensor)
    return _FACTORS[tensor]


def _values(tensor: Stored) -> Factor:
    """A view of the file where its type allows."""
    if tensor.format == "F16":
        return tensor.read().view(np.float16).reshape(tensor.shape)
    if tensor.format in ("I64", "I32"):  # some trainers save alpha as an integer
        return tensor.read().view(f"<i{int(tensor.format[1:]) // 8}").astype(np.float32).reshape(tensor.shape)
    if tensor.format not in BLOCKS:
        raise ShapeMismatch
    return tensor.values()
