import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.models.support import save

SDCLI = [sys.executable, "-m", "sdcli"]
QUICK = ["-m", "demo", "-W", "64", "-H", "64", "--steps", "1", "--cfg-scale", "1"]
TINY = {"width": 64, "height": 64, "steps": 1, "cfg_scale": 1, "seed": 1}


def pixels(picture):
    if isinstance(picture, Image.Image):
        return np.array(picture)
    with Image.open(picture) as image:
        return np.array(image.convert("RGB"))


def same_pixels(first, second):
    return np.array_equal(pixels(first), pixels(second))


def psnr(first, second):
    error = np.mean((pixels(first).astype(float) - pixels(second)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))


def files(folder="."):
    """All of them, hidden ones too."""
    paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def save_lora(name):
    """For the demo's UNet."""
    layer, random = "lora_unet_conv_in", np.random.RandomState(0)
    factors = {"down": random.normal(0, 0.2, (2, 4, 3, 3)), "up": random.normal(0, 0.2, (64, 2, 1, 1))}
    save(Path(name), {f"{layer}.lora_{side}.weight": values.astype(np.float16) for side, values in factors.items()})
