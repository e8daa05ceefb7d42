"""Two-level sums on trained activations with outliers: every linear layer of ViT-B/16 and GPT-2, in NumPy.

    python -m benchmarks.two_level

Needs torch, transformers and scikit-image. Inputs and weights are rounded to fp16 first, and the exact product is theirs
in float64, with no bias. A product's figure is 10 log10(sum of exact^2 / sum of error^2), over all its elements.
"""

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.common import markdown

STEP = 64  # channels that are summed in fp16
INSTRUCTIONS = {"sm_80 and later": 16, "sm_75": 8}  # channels that one `mma` sums before it rounds
WORST_DB, MEDIAN_DB = 58, 65


def two_level(x: np.ndarray, weight: np.ndarray, channels: int) -> np.ndarray:
    total = np.zeros((len(x), weight.shape[1]), np.float32)
    for step in range(0, len(weight), STEP):
        partial = np.zeros_like(total, np.float16)
        for first in range(step, step + STEP, channels):
            partial = (x[:, first : first + channels] @ weight[first : first + channels] + partial).astype(np.float16)
        total += partial
    return total


def decibels(got: np.ndarray, exact: np.ndarray) -> float:
    return float(10 * np.log10(np.square(exact).sum() / np.square(got - exact).sum()))


def products(model: Any, **inputs: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each linear layer's [tokens, in] and [in, out], as float32 arrays of fp16 numbers."""
    import torch
    from transformers.pytorch_utils import Conv1D

    found = []

    def record(layer: Any, arguments: Any) -> None:
        weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.T
        found.append((arguments[0].reshape(-1, len(weight)), weight))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            layer.register_forward_pre_hook(record)
    with torch.no_grad():
        model(**inputs)
    for x, weight in found:
        yield x.half().float().numpy(), weight.detach().half().float().contiguous().numpy()


def vit(name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    import torch
    from PIL import Image
    from skimage.data import astronaut
    from transformers import ViTForImageClassification

    pixels = np.asarray(Image.fromarray(astronaut()).resize((224, 224), Image.Resampling.BILINEAR), np.float32)
    values = torch.from_numpy(pixels / 127.5 - 1).permute(2, 0, 1)[None]
    return products(ViTForImageClassification.from_pretrained(name), pixel_values=values)


def gpt2(name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    from transformers import AutoTokenizer, GPT2LMHeadModel

    with contextlib.redirect_stdout(io.StringIO()):
        import this
    tokens = AutoTokenizer.from_pretrained(name)(codecs.decode(this.s, "rot13"), return_tensors="pt")
    return products(GPT2LMHeadModel.from_pretrained(name), **tokens)


def main() -> None:
    rows, passed = [], True
    for name, load in {"google/vit-base-patch16-224": vit, "openai-community/gpt2": gpt2}.items():
        figures, largest = [], 0.0
        for x, weight in load(name):
            exact, largest = x.astype(float) @ weight.astype(float), max(largest, np.abs(x).max())
            figures.append([decibels(two_level(x, weight, channels), exact) for channels in INSTRUCTIONS.values()])
        for cards, db in zip(INSTRUCTIONS, np.transpose(figures), strict=True):
            rows.append([f"`{name}`", cards, str(len(db)), f"{largest:.0f}", f"{db.min():.1f}", f"{np.median(db):.1f}"])
            passed &= db.min() >= WORST_DB and np.median(db) >= MEDIAN_DB
    print(markdown(["Model", "Cards", "Products", "Largest input", "Worst, dB", "Median, dB"], rows))
    if not passed:
        raise SystemExit(f"The bars are {WORST_DB} dB for each product, and {MEDIAN_DB} dB at the median.")


if __name__ == "__main__":
    main()
