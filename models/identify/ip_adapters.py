"""The tensors of IP-Adapters and of CLIP's vision encoders by canonical name, and their shapes as read off them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import isqrt, prod
from typing import Any

from sdcli.kernels.graph import MAX_EXTRA_KEYS
from sdcli.kernels.weights import Stored
from sdcli.models.errors import ModelError
from sdcli.models.families import SD1, SD2, SDXL, Family
from sdcli.models.identify.architecture import TensorTree
from sdcli.models.identify.checkpoint import canonical_tensors
from sdcli.models.identify.names import Renaming
from sdcli.models.networks.clip import VisionShape
from sdcli.models.networks.ip_adapter import HEAD_SIZE, AdapterShape, Resampler

_KEYS = re.compile(r"adapter\.ip_adapter\.(\d{1,3})\.to_k_ip\.weight")
_VISION_PREFIX = re.compile(r"vision_model\.|visual\.|(?=visual_projection\.)")
_AS_TEXT = Renaming({"proj": "text_projection"})
_VISION = Renaming({
    "text": "vision", "text_projection": "visual_projection", "ln_pre": "pre_layrnorm", "ln_post": "post_layernorm",
    "conv1": "embeddings.patch_embedding", "embeddings.class_embedding": "embeddings.class_embedding.weight",
    "class_embedding": "embeddings.class_embedding.weight",
})  # fmt: skip
_PUBLISHED_HEADS = 16


def adapter_tensors(listed: Mapping[str, Stored]) -> dict[str, Stored]:
    return {f"adapter.{name}": replace(tensor, name=f"adapter.{name}") for name, tensor in listed.items()}


def read_adapter(tensors: Mapping[str, Stored], label: str) -> tuple[Family, AdapterShape]:
    tree, w = TensorTree(tensors, label), "adapter.image_proj"
    keys = sorted((name for name in tensors if _KEYS.fullmatch(name)), key=lambda name: int(name.split(".")[2]))
    context, widths = tree.size(keys, axis=1), tuple(tree.size([name]) for name in keys)
    if f"{w}.latents" in tensors:
        heads = tree.size([f"{w}.layers.0.0.to_q.weight"]) // HEAD_SIZE
        resampler = Resampler(tree.size([f"{w}.latents"], axis=2), tree.lengths[f"{w}.layers"], max(heads, 1))
        inputs, tokens = tree.size([f"{w}.proj_in.weight"], axis=1), tree.size([f"{w}.latents"], axis=1)
    else:
        resampler, inputs = None, tree.size([f"{w}.proj.weight"], axis=1)
        tokens = tree.size([f"{w}.proj.weight"]) // max(context, 1)
    if not 0 < tokens <= MAX_EXTRA_KEYS:
        raise ModelError(f"{label} gives {tokens} tokens, and sdcli runs IP-Adapters of 1 to {MAX_EXTRA_KEYS}")
    return {2048: SDXL, 1024: SD2}.get(context, SD1), AdapterShape(inputs, tokens, context, widths, resampler)


def vision_tensors(listed: Mapping[str, Stored], label: str) -> dict[str, Stored]:
    """Both libraries name and store it as they do their text encoders. The patches' convolution becomes a matrix."""
    own = {name[found.end() :]: tensor for name, tensor in listed.items() if (found := _VISION_PREFIX.match(name))}
    tensors = {}
    for name, tensor in canonical_tensors({f"text.{_AS_TEXT(name)}": own[name] for name in own}, label).items():
        shape = (tensor.shape[0], prod(tensor.shape[1:])) if len(tensor.shape) == 4 else tensor.shape
        tensors[_VISION(name)] = replace(tensor, name=_VISION(name), shape=shape)
    return tensors


def read_vision(tensors: Mapping[str, Stored], config: Mapping[str, Any], label: str) -> VisionShape:
    tree, patches = TensorTree(tensors, label), ["vision.embeddings.patch_embedding.weight"]
    width, heads = tree.size(patches), config.get("num_attention_heads", _PUBLISHED_HEADS)
    if type(heads) is not int or heads < 1 or not 0 < width <= 160 * heads or width % (8 * heads):
        raise ModelError(f"{label} has a vision encoder {width} wide, which sdcli cannot cut into {heads!s:.20} heads")
    return VisionShape(
        width,
        layers=max(tree.lengths["vision.encoder.layers"], 1),
        heads=heads,
        hidden=tree.size(["vision.encoder.layers.0.mlp.fc1.weight"]),
        embedding=tree.size(["vision.visual_projection.weight"]),
        patch=isqrt(tree.size(patches, axis=1) // 3),
        patches=isqrt(tree.size(["vision.embeddings.position_embedding.weight"])),
        activation="quick_gelu" if config.get("hidden_act") == "quick_gelu" else "gelu",
    )
