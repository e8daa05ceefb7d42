"""A ControlNet's tensors by canonical name, and its shape as read off them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from sdcli.kernels.weights import Stored
from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.families import SD1, SD2, SDXL, Family
from sdcli.models.identify.architecture import TensorTree
from sdcli.models.identify.names import Renaming, canonical_names
from sdcli.models.networks.controlnet import ControlShape
from sdcli.models.networks.unet import EMPTY, UnetShape

_PREFIX = "control_model."
_HINT = "controlnet_cond_embedding"
_HINT_LAYERS = ["conv_in", *(f"blocks.{index}" for index in range(6)), "conv_out"]
_OWN = Renaming({
    **{f"input_hint_block.{2 * index}": f"{_HINT}.{layer}" for index, layer in enumerate(_HINT_LAYERS)},
    "middle_block_out.0": "controlnet_mid_block", "task_embedding": "task_embedding.weight",
    "in_proj_weight": "in_proj.weight", "in_proj_bias": "in_proj.bias",
})  # fmt: skip
_ZERO_CONV = re.compile(r"^zero_convs\.(\d+)\.0\.")


def control_tensors(listed: Mapping[str, Stored]) -> dict[str, Stored]:
    """By diffusers' names, after "control.". The first ControlNets came with a whole model beside them."""
    own = {name.removeprefix(_PREFIX): tensor for name, tensor in listed.items() if name.startswith(_PREFIX)} or listed
    as_unet = canonical_names(own)
    tensors = {}
    for name, tensor in own.items():
        canonical = as_unet.get(name, "").partition(".")[2] or _ZERO_CONV.sub(r"controlnet_down_blocks.\1.", _OWN(name))
        tensors[f"control.{canonical}"] = replace(tensor, name=f"control.{canonical}")
    return tensors


def read_control(tensors: Mapping[str, Stored], label: str) -> tuple[Family, ControlShape]:
    tree = TensorTree(tensors, label)
    lengths = tree.lengths

    def depths(level: str, blocks: int) -> tuple[int, ...]:
        found = [lengths[f"{level}.attentions.{index}.transformer_blocks"] for index in range(blocks)]
        return tuple((depth or EMPTY) if lengths[f"{level}.attentions"] else 0 for depth in found)

    if not lengths["control.down_blocks"]:
        raise UnsupportedModel(label, "a ControlNet for a diffusion transformer, such as Flux or SD3")
    levels = [f"control.down_blocks.{level}" for level in range(lengths["control.down_blocks"])]
    middle = depths("control.mid_block", 1)[0]
    unet = UnetShape(
        channels=tuple(tree.channels(level, 64) for level in levels),
        down=tuple(depths(level, lengths[f"{level}.resnets"]) for level in levels),
        middle=(middle, 0) if middle else (0,) * lengths["control.mid_block.resnets"],
        up=(),
        context=tree.size((name for name in tensors if name.endswith(".attn2.to_k.weight")), axis=1),
        vector=tree.size(["control.add_embedding.linear_1.weight"], axis=1),
    )
    if (channels := tree.size([f"control.{_HINT}.conv_in.weight"], axis=1)) not in (0, 3):
        raise ModelError(f"{label} takes a hint of {channels} channels, and sdcli gives RGB")
    hint = tuple(tree.size([f"control.{_HINT}.{layer}.bias"]) for layer in _HINT_LAYERS[:-1:2])
    types = tree.size(["control.task_embedding.weight"])
    family = SDXL if unet.vector else SD2 if unet.context == 1024 else SD1
    return family, ControlShape(unet, hint if all(hint) else ControlShape.hint, types)
