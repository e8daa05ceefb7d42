"""Small ControlNets and IP-Adapters, and the requests that their stored references answer."""

from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image

from sdcli.models.addons import SeededWeights
from sdcli.models.controlnet import ControlNet
from sdcli.models.families import SD1, SDXL
from sdcli.models.ip_adapter import IpAdapter, VisionEncoder
from sdcli.models.networks.clip import VisionShape
from sdcli.models.networks.controlnet import ControlShape
from sdcli.models.networks.ip_adapter import AdapterShape, Resampler
from sdcli.models.networks.unet import EMPTY
from tests.references.cases import UNET, UNEVEN
from tests.sdcli.references.cases import FOLDER

HINT, ATTENTIONS = (8, 8, 16, 16), (64,) * 5 + (128,)
NETWORKS = {
    "shuffle": (ControlNet, SD1, ControlShape(UNET, HINT)),
    "union": (ControlNet, SDXL, ControlShape(replace(UNEVEN, down=((0, 0), (1, 1)), middle=(1, 0)), HINT, types=6)),
    "small": (ControlNet, SDXL, ControlShape(replace(UNEVEN, down=((0, 0), (0, 0)), middle=(EMPTY, 0)), HINT)),
    "base": (IpAdapter, SD1, AdapterShape(32, 4, 64, ATTENTIONS)),
    "plus": (IpAdapter, SD1, AdapterShape(128, 16, 64, ATTENTIONS, Resampler(64, 4, 1))),
    "vision": (VisionEncoder, VisionShape(128, layers=2, heads=16, hidden=192, embedding=32, patches=4)),
}

COMMON = {"prompt": "a frog", "width": 72, "height": 64, "steps": 2, "seed": 7, "cfg_scale": 3, "sampler": "euler"}
_ONE = {"control_image": "0.png", "control_strength": 0.75}
_TWO = {
    "control_net": ["demo", "demo"], "control_image": ["0.png", "1.png"], "canny": True, "steps": 5,
    "control_strength": [0.75, 0.5], "control_start": [0, 0.4], "control_end": [0.5, 0.7],
}  # fmt: skip
_REFERENCE = {"clip_vision": "vision.safetensors", "ip_adapter_image": "1.png", "ip_adapter_strength": 0.75}
# Name: the model, of tests.references.cases or the demo; the files that it needs; the request.
PICTURES = {
    "two": ("demo", [], _TWO),
    "shuffle": ("sd1", ["shuffle"], _ONE | {"control_net": "shuffle.safetensors"}),
    "union": ("sdxl", ["union"], _ONE | {"control_net": "union.safetensors", "control_type": "depth"}),
    "small": ("sdxl", ["small"], _ONE | {"control_net": "small.safetensors"}),
    "base": ("sd1", ["base", "vision"], _REFERENCE | {"ip_adapter": "base.safetensors"}),
    "plus": ("sd1", ["plus", "vision"], _REFERENCE | {"ip_adapter": "plus.safetensors"}),
}


def hints():
    return [Image.open(FOLDER / f"{name}.png").convert("RGB") for name in ("img2img", "two-chunks")]


def textured():
    """It has ties, weak chains, and every direction."""
    coarse = np.random.RandomState(0).randint(0, 4, (24, 30, 3)) * 50
    return Image.fromarray(coarse.astype(np.uint8)).resize((90, 72), Image.Resampling.BICUBIC)


@cache
def arrays(name):
    """As the published files name and shape them."""
    kind, *facts = NETWORKS[name]
    kind(name, name, (), weights := SeededWeights(), *facts).check()
    found = {}
    for key, weight in weights.named.items():
        key = key.partition(".")[2].replace("in_proj.", "in_proj_")
        key = key.removesuffix(".weight") if "task_embedding" in key or "class_embedding" in key else key
        key = f"vision_model.{key}" if name == "vision" and "visual_projection" not in key else key
        found[key] = weight.values().astype(np.float16).reshape((-1, 3, 14, 14) if "patch_emb" in key else weight.shape)
    return found
