"""The requests that the stored references answer. Noise is PyTorch's CPU stream."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent

SIGMAS = [14.6, 6.1, 2.9, 1.7, 0.6, 0.2, 0.03, 0.0]
SAMPLERS = {  # k-diffusion's names
    "euler": "euler",
    "euler_a": "euler_ancestral",
    "heun": "heun",
    "dpm2": "dpm_2",
    "dpm++2s_a": "dpmpp_2s_ancestral",
    "dpm++2m": "dpmpp_2m",
    "dpm++sde": "dpmpp_sde",
    "dpm++2m_sde": "dpmpp_2m_sde",
}

COMMON = {"prompt": "a frog on a red background", "width": 72, "height": 64, "steps": 4, "seed": 7, "cfg_scale": 3}
INPUT, MASKED = {"init_img": "input.png", "strength": 0.6}, {"init_img": "input.png", "mask": "mask.png"}
EULER = {"sampler": "euler", "scheduler": "simple"}
# Name: the model, of tests.references.cases or the demo, and the request.
PICTURES = {
    "img2img": ("demo", {"sampler": "dpm++2m", **INPUT}),
    "inpainted": ("demo", {"sampler": "euler_a", **MASKED}),
    "nine-channels": ("inpainting", {"sampler": "euler", **MASKED}),
    "nine-channels-alone": ("inpainting", {"sampler": "euler"}),
    "hires": ("demo", {"sampler": "dpm2", "hires": True, "hires_width": 104, "hires_height": 96, "hires_steps": 2}),
    "two-chunks": ("demo", {"sampler": "euler", "prompt": "a (frog:1.3) BREAK [red]", "negative_prompt": "blue"}),
    "tiling": ("demo", {"sampler": "heun", "circular": True, "width": 64}),
    "v-zero-snr": ("sd1", {**EULER, "cfg_rescale": 0.7}),
    "sdxl": ("sdxl", EULER),
    "sdxl-negative": ("sdxl", {**EULER, "negative_prompt": "blue"}),
    "lcm": ("lcm", {"cfg_scale": 8}),
}


def toy_denoiser(x, sigma):
    """Curved in both arguments, so that no two samplers agree. Takes arrays or tensors."""
    return x / (1 + sigma**2) + x / (1 + x**2) * sigma / (2 + sigma)


def toy_draws():
    return iter(np.random.RandomState(0).standard_normal((20, 1, 1, 2, 4)))


def input_picture():
    with Image.open(FOLDER.parents[1] / "references" / "euler.png") as fox:
        return fox.convert("RGB").resize((72, 64), Image.Resampling.NEAREST)


def mask():
    image = Image.new("L", (72, 64))
    ImageDraw.Draw(image).rectangle((16, 8, 55, 39), 255)
    return image
