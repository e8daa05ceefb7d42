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
    "dpm++3m_sde": "dpmpp_3m_sde",
}
NOISY = ["euler_a", "dpm++2s_a", "dpm++sde", "dpm++2m_sde", "dpm++3m_sde"]
TOYS = [(name, 1) for name in SAMPLERS] + [(name, eta) for name in NOISY for eta in (0.4, 0)]  # with their etas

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
    "edited": (
        "demo",
        {**EULER, "prompt": "a [frog:owl:0.5] on a [red|blue] background", "negative_prompt": "[cat:1]"},
    ),
    "edited-hires": (
        "demo",
        {
            "sampler": "heun",
            "prompt": "a [frog:[owl:fox:1.25]:3]",
            "width": 64,
            "hires": True,
            "hires_width": 80,
            "hires_height": 80,
            "hires_steps": 2,
        },
    ),
    "and": ("demo", {**EULER, "prompt": "a frog:0.7 AND a (frog:1.3) BREAK [red] :0.6", "cfg_scale": 1}),
    "variation": ("demo", {"sampler": "euler_a", "subseed": 9, "subseed_strength": 0.3, "ensd": 31337, "eta": 0.6}),
    "brownian": ("demo", {"sampler": "dpm++sde", "sde_noise": "brownian", **INPUT}),
    "cfg-pp": ("demo", {"sampler": "euler_a_cfg_pp", "cfg_scale": 1, "negative_prompt": "blue"}),
    "ddim": ("demo", {"sampler": "ddim", "steps": 5, "eta": 0.5}),
}
# The texts that the prompts above stand for, written out for each call of the denoiser, and their weights.
SPELLED_OUT = {
    "edited": [
        (
            1,
            [
                f"a {who} on a {colour} background"
                for who, colour in [("frog", "red")] * 2 + [("frog", "blue"), ("owl", "red")]
            ],
        ),
        (None, ["", "", "cat", "cat"]),
    ],
    "edited-hires": [(1, ["a frog"] * 4 + ["a owl"] * 3 + ["a owl", "a owl", "a fox"]), (None, [""] * 10)],
    "and": [(0.7, ["a frog"] * 4), (0.6, ["a (frog:1.3) BREAK [red]"] * 4), (None, [""] * 4)],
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
