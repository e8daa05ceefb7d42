"""ControlNets and IP-Adapters for accuracy.py: each case as a diffusers pipeline, and as sdcli's options."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from diffusers import ControlNetModel, ControlNetUnionModel
from PIL import Image
from safetensors.torch import save_file
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModelWithProjection

from benchmarks.common import ROOT
from benchmarks.peer import control_config
from sdcli.models.addons import DEMO_CONTROL_NET, open_ip_adapter
from sdcli.pictures.canny import canny

CASES = {
    "demo": ("full", "two", "guess"),
    "sd1": ("full", "shuffle", "base", "plus"),
    "sdxl": ("full", "mid", "small", "promax", "base", "plus"),
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "shuffle": {"global_pool_conditions": True},
    "mid": {"transformer_layers_per_block": (0, 0, 1)},
    "small": {"transformer_layers_per_block": (0, 0, 0), "down_block_types": ("DownBlock2D",) * 3},
    "promax": {"num_control_type": 8, "conditioning_embedding_out_channels": (16, 32, 96, 256)},
}
_VIT_H = {
    "hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16,
    "projection_dim": 1024, "patch_size": 14, "hidden_act": "gelu",
}  # fmt: skip
_PICTURES = [ROOT / "tests" / "references" / f"{name}.png" for name in ("euler_a", "euler-264x200")]
_STRENGTH, _TILE = 0.8, 6

Seeded = Callable[[Callable[[], Any]], Any]


class Case(NamedTuple):
    pipeline: Any
    request: dict[str, Any]  # more for diffusers
    options: list[str]  # and for sdcli


def build(name: str, model: str, base: Any, size: tuple[int, int], steps: int, seeded: Seeded, folder: Path) -> Case:
    folder.mkdir()
    if name in ("base", "plus"):
        return _adapter(name, model, base, seeded, folder)
    hints = [Image.open(path).convert("RGB").resize(size) for path in _PICTURES]
    for index, hint in enumerate(hints):
        hint.save(folder / f"{index}.png")
    options = [f"--control-image={folder / '0.png'}", f"--control-strength={_STRENGTH}"]
    request: dict[str, Any] = {"image": hints[0], "controlnet_conditioning_scale": _STRENGTH}

    if model == "demo":
        net = ControlNetModel.from_pretrained(DEMO_CONTROL_NET).to(base.device, torch.float32)
        options += ["--control-net=demo", "--canny"]
        request["image"] = canny(hints[0])
    else:
        kind = ControlNetUnionModel if name == "promax" else ControlNetModel
        net = seeded(lambda: kind(**control_config(model) | _CONFIGS.get(name, {})))
        _save(net.state_dict(), folder / f"{name}.safetensors")
        options += [f"--control-net={folder / name}.safetensors"]

    if name == "two":  # diffusers wants a whole step inside the range, and webui only its start
        net, ends = [net, net], [min((int(0.5 * steps) + 1) / steps, 1), min((int(0.7 * steps) + 1) / steps, 1)]
        request = {"image": [*map(canny, hints)], "controlnet_conditioning_scale": [_STRENGTH, 0.5]}
        request |= {"control_guidance_start": [0, 0.3], "control_guidance_end": ends}
        options += ["--control-net=demo", f"--control-image={folder / '1.png'}", "--control-strength=0.5"]
        options += ["--control-start=0", "--control-start=0.3", "--control-end=0.5", "--control-end=0.7"]
    elif name == "guess":  # it has diffusers' halves, and webui's scales
        net.register_forward_hook(_faded)
        request["guess_mode"], options = True, [*options, "--control-mode=control"]
    elif name == "promax":
        request["control_image"], request["control_mode"] = [request.pop("image")], [_TILE]
        options += ["--control-type=tile"]
    family = "StableDiffusionXL" if model == "sdxl" else "StableDiffusion"
    kind = getattr(diffusers, f"{family}ControlNet{'Union' * (name == 'promax')}Pipeline")
    extra = {"add_watermarker": False} if model == "sdxl" else {"requires_safety_checker": False}
    return Case(kind(**base.components, controlnet=net, **extra), request, options)


def _faded(net: Any, arguments: object, output: Any) -> Any:
    residuals = [*output[0], output[1]]
    own = torch.logspace(-1, 0, len(residuals))
    *skips, middle = (each / own[index] * 0.825 ** (12 - index) for index, each in enumerate(residuals))
    return skips, middle


def _adapter(name: str, model: str, base: Any, seeded: Seeded, folder: Path) -> Case:
    """It changes the base pipeline's UNet, so these cases come last."""
    named = open_ip_adapter(f"seeded:{model}{'-plus' * (name == 'plus')}").weights.named
    tensors = {key.removeprefix("adapter."): torch.tensor(np.array(each.values())) for key, each in named.items()}
    _save(tensors, folder / "adapter.safetensors")
    encoder = seeded(lambda: CLIPVisionModelWithProjection(CLIPVisionConfig(**_VIT_H)))
    _save(encoder.state_dict(), folder / "encoder.safetensors")
    base.unload_ip_adapter()
    base.register_modules(image_encoder=encoder, feature_extractor=CLIPImageProcessor())
    base.load_ip_adapter(str(folder), subfolder="", weight_name="adapter.safetensors", image_encoder_folder=None)
    base.set_ip_adapter_scale(_STRENGTH)
    options = [f"--ip-adapter={folder / 'adapter.safetensors'}", f"--clip-vision={folder / 'encoder.safetensors'}"]
    options += [f"--ip-adapter-image={_PICTURES[1]}", f"--ip-adapter-strength={_STRENGTH}"]
    return Case(base, {"ip_adapter_image": Image.open(_PICTURES[1]).convert("RGB")}, options)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: tensor.half().contiguous() for name, tensor in tensors.items()}, path)
