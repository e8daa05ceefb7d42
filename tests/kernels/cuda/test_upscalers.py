import numpy as np
import pytest

from sdcli.kernels.backend import Stage
from sdcli.models.networks import upscalers
from sdcli.models.upscaler import load_upscaler
from tests.kernels.support import upload
from tests.models.support import save
from tests.models.upscalers import compact, rrdb, upscaled


@pytest.mark.parametrize("arrays", [rrdb(cell=2), compact(3)], ids=["rrdb", "compact"])
def test_upscalers_are_within_a_level_of_float64(cuda, tmp_path, monkeypatch, arrays):
    monkeypatch.setattr(upscalers, "_BAND_PIXELS", 300)
    graph = load_upscaler(save(tmp_path / "up.safetensors", arrays)).graph(14, 10)
    picture = np.random.default_rng(0).random((14, 10, 3))

    bands = cuda.load(cuda.plan({"test": Stage(graph)})).programs["test"](picture=upload(cuda, picture[None]))

    got = np.concatenate([cuda.download(band)[0] for band in bands.values()])
    assert abs(got - upscaled(arrays, picture)).max() < 1 / 255
