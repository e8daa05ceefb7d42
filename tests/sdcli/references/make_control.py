"""Remake the references of control_cases.py: `python -m tests.sdcli.references.make_control`.

Needs OpenCV, and all that make.py needs.
"""

import cv2
import diffusers
import numpy as np
import torch
from PIL import Image
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModelWithProjection

from sdcli.models.addons import DEMO_CONTROL_NET
from tests.references import make as networks
from tests.references import oracle
from tests.sdcli.references import control_cases as cases
from tests.sdcli.references.make import small_pipeline

PLAIN, CROSS = "DownBlock2D", "CrossAttnDownBlock2D"
SDXL = {key: value for key, value in networks.UNETS["sdxl"].items() if "block" not in key}
CONFIGS = {
    "shuffle": {"down_block_types": (CROSS, PLAIN), "cross_attention_dim": 64, "global_pool_conditions": True},
    "union": SDXL | {"down_block_types": (PLAIN, CROSS), "num_trans_channel": 64, "num_proj_channel": 64},
    "small": SDXL | {"down_block_types": (PLAIN, PLAIN), "transformer_layers_per_block": 0},
}


def edges(picture):
    return Image.fromarray(cv2.Canny(np.asarray(picture), 100, 200)).convert("RGB")


def filled(module, name):
    own = module.state_dict()
    module.load_state_dict({key: torch.tensor(x).reshape(own[key].shape) for key, x in cases.arrays(name).items()})
    return module.eval()


def controlled(name, model):
    """The pipeline, and more of its arguments."""
    first, second = cases.hints()
    if name == "two":  # diffusers wants a whole step inside the range
        net = diffusers.ControlNetModel.from_pretrained(DEMO_CONTROL_NET).float()
        request = {"image": [edges(first), edges(second)], "controlnet_conditioning_scale": [0.75, 0.5]}
        request |= {"control_guidance_start": [0, 0.4], "control_guidance_end": [0.6, 0.8]}
        parts = oracle.demo_pipeline().components
        return diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=[net, net]), request

    kind = diffusers.ControlNetUnionModel if name == "union" else diffusers.ControlNetModel
    net = filled(
        kind(block_out_channels=(64, 128), conditioning_embedding_out_channels=cases.HINT, **CONFIGS[name]), name
    )
    request = {"control_image": [first], "control_mode": [1]} if name == "union" else {"image": first}
    pipeline = f"StableDiffusion{'XL' * (model == 'sdxl')}ControlNet{'Union' * (name == 'union')}Pipeline"
    parts = small_pipeline(model).components
    if name == "shuffle":  # diffusers fades the residuals in guess mode, but not those of a pooled network
        request["guess_mode"] = True
    return getattr(diffusers, pipeline)(**parts, controlnet=net), request | {"controlnet_conditioning_scale": 0.75}


def adapted(name, model):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "projection_dim": 32, "image_size": 56, "patch_size": 14}
    config = CLIPVisionConfig(**sizes, num_hidden_layers=2, num_attention_heads=16, hidden_act="gelu")
    pipeline, encoder = small_pipeline(model), filled(CLIPVisionModelWithProjection(config), "vision")
    pipeline.register_modules(image_encoder=encoder, feature_extractor=CLIPImageProcessor(size=56, crop_size=56))
    nested = {"image_proj": {}, "ip_adapter": {}}
    for key, array in cases.arrays(name).items():
        nested[key.partition(".")[0]][key.partition(".")[2]] = torch.tensor(array).float()
    pipeline.load_ip_adapter(nested, subfolder="", weight_name="", image_encoder_folder=None)
    pipeline.set_ip_adapter_scale(0.75)
    return pipeline, {"ip_adapter_image": cases.hints()[1]}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    edges(cases.textured()).save(cases.FOLDER / "control-canny.png", optimize=True)
    for name, (model, _, settings) in cases.PICTURES.items():
        pipeline, more = (adapted if "ip_adapter" in settings else controlled)(name, model)
        request = cases.COMMON | {"steps": settings.get("steps", cases.COMMON["steps"])}
        oracle.draw(pipeline, **request, **more).save(cases.FOLDER / f"control-{name}.png", optimize=True)
