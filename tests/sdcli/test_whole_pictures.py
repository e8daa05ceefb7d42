"""From a request to pixels, against diffusers and k-diffusion in fp32."""

from pathlib import Path

import numpy as np
import pytest

import sdcli
from tests.models.support import save, single_file_arrays
from tests.references import cases as plain
from tests.sdcli.references import cases
from tests.sdcli.support import psnr

METHODS = {"euler": "direct", "euler_a": "implicit", "dpm++2m": "auto", "euler-264x200": "im2col"}


@pytest.mark.parametrize("name", plain.PICTURES)
def test_demo(demo, name):
    request = sdcli.Request(**plain.PICTURE, **plain.PICTURES[name], rng="cpu", conv_method=METHODS[name])
    [picture] = demo.generate(request).pictures
    assert psnr(picture.image, Path(plain.__file__).with_name(f"{name}.png")) >= 50


@pytest.mark.parametrize("name", cases.PICTURES)
def test_features_and_families(demo, name):
    model, settings = cases.PICTURES[name]
    cases.input_picture().save("input.png")
    cases.mask().save("mask.png")
    engine = demo
    if model != "demo":
        markers = dict.fromkeys(["v_pred", "ztsnr"] if name == "v-zero-snr" else [], np.zeros(0, np.float16))
        engine = sdcli.load(save(Path("model.safetensors"), single_file_arrays(model) | markers), device="cpu")
    [picture] = engine.generate(sdcli.Request(**cases.COMMON | settings, rng="cpu")).pictures
    assert psnr(picture.image, cases.FOLDER / f"{name}.png") >= 50
