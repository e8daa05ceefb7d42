"""A partial sum may overflow fp16 while the whole does not. That must never pass for a result."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sdcli
from sdcli.kernels import devices
from sdcli.kernels import graph as ops
from tests.kernels.support import normal, run, weight

DEMO = Path(__file__).parents[3] / "models/data/demo"


def test_the_picture_is_drawn_again(geforce, monkeypatch, tmp_path):
    """The last convolution gets two pairs of constant channels, whose large terms cancel."""
    path = shutil.copytree(DEMO, tmp_path / "demo") / "vae/diffusion_pytorch_model.safetensors"
    tensors = {name: values.copy() for name, values in load_file(path).items()}
    tensors["decoder.conv_norm_out.weight"][:32], tensors["decoder.conv_norm_out.bias"][:32] = 0, 0
    tensors["decoder.conv_norm_out.bias"][[0, 1, 30, 31]] = 256
    taps = tensors["decoder.conv_out.weight"]
    taps[:, :32] = 0
    taps[:, [0, 1], 1, 1], taps[:, [30, 31], 1, 1] = 160, -160  # 81,920 after the first instruction, and then 0
    save_file(tensors, path)

    monkeypatch.setattr(devices, "open_cuda", lambda *_: geforce)
    request, notices = sdcli.Request(prompt="a fox on a blue background", width=64, height=64, steps=1, seed=1), []
    want, got = (
        sdcli.load(path.parents[1], device=x, notify=notices.append).generate(request) for x in ("cpu", "cuda")
    )
    assert any("overflow" in phrase for phrase in got.report.concessions) and not want.report.concessions
    assert sum("drawn again" in text for text in notices) == 1
    want, got = (np.asarray(result.pictures[0].image, float) for result in (want, got))
    assert want.std() > 10 and np.mean((got - want) ** 2) < 255**2 / 10**4.5  # 45 dB


ONES, ZEROS, SOME = weight(np.ones(64)), weight(np.zeros(64)), weight(normal(1, (64, 64), deviation=0.1))
READERS = {
    "silu": lambda h, x: ops.silu(h),
    "gelu": lambda h, x: ops.activate(h, "gelu"),
    "geglu's gate": lambda h, x: ops.geglu(h),
    "group norm": lambda h, x: ops.silu(ops.group_norm(h, ONES, ZEROS, groups=4, eps=1e-5)),
    "layer norm": lambda h, x: ops.linear(ops.layer_norm(h, ONES, ZEROS, eps=1e-5), SOME),
    "queries": lambda h, x: ops.attention(h, x, x, heads=8),
    "keys": lambda h, x: ops.attention(x, h, x, heads=8),  # a score of minus infinity would only drop that key
    "values": lambda h, x: ops.attention(x, x, h, heads=8),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("reader", READERS)
def test_no_operation_hides_it(geforce, reader, sign):
    outlying, matrix = normal(2, (1, 1, 40, 64)), normal(3, (64, 64), deviation=0.1)
    outlying[..., [0, 63]], matrix[:, [0, 63]] = 0, 0
    outlying[0, 0, 5, [0, 63]], matrix[40, [0, 63]] = 300, (300 * sign, -300 * sign)

    def function(outlying, x):
        return READERS[reader](ops.linear(outlying, weight(matrix)), x)

    inputs = outlying, abs(normal(4, outlying.shape)) + 0.1
    assert np.isfinite(run(geforce, function, *inputs, precision="fp32-sums")).all()
    assert not np.isfinite(run(geforce, function, *inputs, precision="fp16")).all()
