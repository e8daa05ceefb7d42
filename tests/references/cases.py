"""The small models and inputs that the stored references were made from."""

from dataclasses import replace

import numpy as np

from sdcli.kernels.weights import Weight
from sdcli.models.families import SD1, SD2, SDXL
from sdcli.models.identify.architecture import Architecture
from sdcli.models.model import Model
from sdcli.models.networks.clip import ClipShape
from sdcli.models.networks.unet import UnetShape
from sdcli.models.networks.vae import VaeShape
from sdcli.models.seeded import seeded_checkpoint
from sdcli.models.settings import Settings
from sdcli.models.weights import Weights

VAE = VaeShape((32, 32, 64, 64), blocks=1)
CLIP = ClipShape(64, 3)
UNET = UnetShape((64, 128), down=((1, 1), (0, 0)), middle=(1, 0), up=((0, 0, 0), (1, 1, 1)), context=64)
PRUNED = UnetShape((64, 128), down=((1,), (1,)), middle=(), up=((1, 1), (1, 1)), context=64)
UNEVEN = UnetShape((64, 128), ((0, 0), (1, 2)), (0,), ((2, 1, 3), (0, 0, 0)), context=192, vector=128 + 1536)

ARCHITECTURES = {
    "sd1": Architecture(SD1, UNET, VAE, (CLIP,)),
    "sd2": Architecture(SD2, UNET, VAE, (CLIP,)),
    "sdxl": Architecture(SDXL, UNEVEN, VAE, (CLIP, ClipShape(128, 3))),  # pruned as SSD-1B is
    "tiny-sd": Architecture(SD1, PRUNED, VAE, (CLIP,)),
    "lcm": Architecture(SD1, replace(PRUNED, guidance=256), VAE, (CLIP,)),
    "inpainting": Architecture(SD1, replace(PRUNED, inputs=9), VAE, (CLIP,)),
}

HEIGHT, WIDTH = 72, 40  # an odd latent, so the UNet's upsampling does not exactly double
TIMESTEP, GUIDANCE = 481.5, 7.5
TOKEN_COUNTS = (154, 77)  # a long prompt and a short negative
TOKENS = [320, 1125, 539, 320, 2368]  # "a photo of a cat"
TEXT_ROWS = [0, 1, 5, 6, 7, 76]  # the start, words, the end, padding

TEXTS = [
    "a photo of a cat",
    "Très CAFÉ, cafe\u0301 — naïve façade",
    "猫と犬 🦊👩‍🚀 Привет ١٢٣ ½ x²",
    "1girl, 4k, 35mm f/1.8 (masterpiece:1.2)!!! ...",
    "it's they'll we've I'M 'quoted' ''s don’t",
    " tabs\tand\nlines\u00a0and\u3000spaces  ",
    "snake_case__name aaaaaaaaaaaaaaaaaaaaaaa hahahahahaha supercalifragilisticexpialidocious",
]

# Pictures of the demo model. The file's name is the key; noise is PyTorch's CPU stream.
PICTURE = {"prompt": "a fox on a blue background", "negative_prompt": "", "seed": 1, "steps": 10, "cfg_scale": 7}
PICTURES = {
    "euler": {"sampler": "euler", "width": 256, "height": 256},
    "euler_a": {"sampler": "euler_a", "width": 256, "height": 256},
    "dpm++2m": {"sampler": "dpm++2m", "width": 256, "height": 256},
    "euler-264x200": {"sampler": "euler", "width": 264, "height": 200},
}


def small_model(name):
    architecture = ARCHITECTURES[name]
    family = architecture.family
    named = {name: Weight(tensor) for name, tensor in seeded_checkpoint(name, architecture).tensors.items()}
    weights = Weights(named, family, dict.fromkeys(["unet", "vae", "text", "text2"], name))
    return Model(name, architecture, weights, Settings("eps", False, 64, family.latent_scale), {})


def normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def latent():
    return normal(1, 1, HEIGHT // 8, WIDTH // 8, 4)


def inpaint():
    return normal(2, 1, HEIGHT // 8, WIDTH // 8, 5)


def picture():
    return np.tanh(normal(3, 1, HEIGHT, WIDTH, 3))


def prompts(architecture):
    """The context and the pooled vector of the prompt, then of the negative one."""
    context, pooled = architecture.unet.context, architecture.text[-1].width
    return [(normal(count, count, context), normal(count + 1, pooled)) for count in TOKEN_COUNTS]
