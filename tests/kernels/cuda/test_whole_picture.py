"""From a prompt to pixels on the CUDA back end, against the NumPy one, which other tests hold to diffusers."""

import numpy as np

import sdcli
from sdcli.kernels import devices


def test_a_tiny_picture(cuda, monkeypatch):
    monkeypatch.setattr(devices, "open_cuda", lambda *_: cuda)
    request = sdcli.Request(prompt="a fox on a blue background", width=64, height=64, steps=2, seed=1)
    want, got = (
        np.asarray(sdcli.load("demo", device=device).generate(request).pictures[0].image, float)
        for device in ("cpu", "cuda")
    )
    assert want.std() > 10
    assert np.mean((got - want) ** 2) < 255**2 / 10**4.5  # 45 dB
