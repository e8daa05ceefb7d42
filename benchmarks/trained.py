"""Trained activations with outliers: the operands of every linear layer of ViT-B/16 and GPT-2.

Needs torch, transformers and scikit-image. Inputs and weights are rounded to fp16 first, and the exact product is theirs
in float64, with no bias. A product's figure is 10 log10(sum of exact^2 / sum of error^2), over all its elements.
"""

import codecs
import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.common import markdown

Multiply = Callable[[np.ndarray, np.ndarray], np.ndarray]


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


def judge(heading: str, ways: Mapping[str, Multiply], worst_db: float, median_db: float) -> None:
    """Prints a row for each model and way to multiply, and exits if one misses a bar."""
    rows, passed = [], True
    for name, load in {"google/vit-base-patch16-224": vit, "openai-community/gpt2": gpt2}.items():
        figures, largest = [], 0.0
        for x, weight in load(name):
            exact, largest = x.astype(float) @ weight.astype(float), max(largest, np.abs(x).max())
            figures.append([decibels(multiply(x, weight), exact) for multiply in ways.values()])
        for way, db in zip(ways, np.transpose(figures), strict=True):
            rows.append([f"`{name}`", way, str(len(db)), f"{largest:.0f}", f"{db.min():.1f}", f"{np.median(db):.1f}"])
            passed &= db.min() >= worst_db and np.median(db) >= median_db
    print(markdown(["Model", heading, "Products", "Largest input", "Worst, dB", "Median, dB"], rows))
    if not passed:
        raise SystemExit(f"The bars are {worst_db} dB for each product, and {median_db} dB at the median.")
