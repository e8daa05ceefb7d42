"""A LoRA in the prompt against the same change merged into the checkpoint beforehand, by LyCORIS's definitions."""

from pathlib import Path

import numpy as np
import pytest

import sdcli
from tests.models.support import save, single_file_arrays
from tests.sdcli.support import TINY, psnr

STRENGTH, RANK, ALPHA = 0.8, 4, 2
PREFIXES = {"model.diffusion_model.": "lora_unet_", "cond_stage_model.transformer.": "lora_te_"}


def low_rank(draw, weight):
    ones = [1] * (weight.ndim - 2)
    up, down = draw(len(weight), RANK, *ones), draw(RANK, *weight.shape[1:])
    change = np.tensordot(up.reshape(-1, RANK), down, 1)
    return {"lora_up.weight": up, "lora_down.weight": down}, change * ALPHA / RANK


def hadamard(draw, weight):
    f = {f"hada_w{n}_a": draw(len(weight), RANK) for n in (1, 2)}
    f |= {f"hada_w{n}_b": draw(RANK, weight[0].size) * 4 for n in (1, 2)}
    change = (f["hada_w1_a"] @ f["hada_w1_b"]) * (f["hada_w2_a"] @ f["hada_w2_b"])
    return f, change.reshape(weight.shape) * ALPHA / RANK


def kronecker(draw, weight):
    f = {"lokr_w1": draw(4, 4) * 4, "lokr_w2_a": draw(len(weight) // 4, RANK)}
    f["lokr_w2_b"] = draw(RANK, weight[0].size // 4)
    return f, np.kron(f["lokr_w1"], f["lokr_w2_a"] @ f["lokr_w2_b"]).reshape(weight.shape) * ALPHA / RANK


def decomposed(draw, weight):
    f, change = low_rank(draw, weight)
    lengths = np.sqrt(((weight + change) ** 2).sum(tuple(range(1, weight.ndim)), keepdims=True))
    f["dora_scale"] = (lengths * (1 + draw(*lengths.shape))).astype(np.float16).astype(float)
    return f, (weight + change) * f["dora_scale"] / lengths - weight


KINDS = {"lora": low_rank, "locon": low_rank, "loha": hadamard, "lokr": kronecker, "dora": decomposed}


def lora_and_merged(kind, checkpoint):
    """Changes every linear layer of the UNet and the text encoder and, except in a plain LoRA, every convolution."""
    random, lora, merged = np.random.default_rng(0), {}, dict(checkpoint)

    def draw(*shape):
        return random.normal(0, 0.15, shape).astype(np.float16).astype(float)

    for name, weight in checkpoint.items():
        prefix = next((prefix for prefix in PREFIXES if name.startswith(prefix)), None)
        if prefix and "embeddings" not in name and weight.ndim in ((2,) if kind == "lora" else (2, 4)):
            factors, change = KINDS[kind](draw, weight.astype(float))
            layer = PREFIXES[prefix] + name.removeprefix(prefix).removesuffix(".weight").replace(".", "_")
            lora |= {f"{layer}.{role}": np.float16(values) for role, values in (factors | {"alpha": ALPHA}).items()}
            merged[name] = (weight + STRENGTH * change).astype(np.float32)
    return lora, merged


def picture(engine, tag=""):
    return engine.generate(sdcli.Request(**TINY | {"steps": 2, "cfg_scale": 3}, prompt=f"a fox{tag}")).pictures[0].image


@pytest.mark.parametrize("kind", KINDS)
def test_lora_gives_the_merged_checkpoints_picture(kind):
    lora, merged = lora_and_merged(kind, single_file_arrays())
    save(Path("change.safetensors"), lora)
    engine = sdcli.load(save(Path("base.safetensors"), single_file_arrays()), device="cpu")
    want = picture(sdcli.load(save(Path("merged.safetensors"), merged), device="cpu"))
    assert psnr(picture(engine, f"<lora:change:{STRENGTH}>"), want) >= 45
    assert psnr(picture(engine), want) < 30
