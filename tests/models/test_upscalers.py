import numpy as np
import pytest

from sdcli.kernels.backend import Stage
from sdcli.kernels.devices import offline_planner
from sdcli.models.errors import ModelError
from sdcli.models.load import load_model
from sdcli.models.networks import upscalers
from sdcli.models.summary import summarize
from sdcli.models.upscaler import load_upscaler
from tests.models.support import run, save
from tests.models.upscalers import as_bsrgan, as_first_esrgan, compact, rrdb, upscaled

PICTURE = np.random.default_rng(0).random((12, 8, 3))


def inside(wrapper):
    return lambda arrays: {wrapper + name: array for name, array in arrays.items()}


def beside_plain_weights(arrays):
    return inside("params.")({name: -array for name, array in arrays.items()}) | inside("params_ema.")(arrays)


def opened(folder, arrays):
    save(folder / "up.safetensors", arrays)
    return load_upscaler(str(folder / "up.safetensors"))


@pytest.mark.parametrize(
    ("arrays", "layout", "scale"),
    [
        (rrdb(blocks=2), beside_plain_weights, 4),
        (rrdb(cell=2), inside("module."), 2),
        (rrdb(cell=4), dict, 1),
        (rrdb(1), as_bsrgan, 2),
        (rrdb(0), as_first_esrgan, 1),
        (rrdb(blocks=11), as_first_esrgan, 4),
        (rrdb(4), as_first_esrgan, 16),
        (compact(1), dict, 1),
        (compact(3, inner=5), inside("params."), 3),
    ],
)
def test_each_layout_and_scale_against_float64(tmp_path, monkeypatch, arrays, layout, scale):
    monkeypatch.setattr(upscalers, "_BAND_PIXELS", 32 * scale**2)
    upscaler = opened(tmp_path, layout(arrays))

    bands = run(upscaler.graph(12, 8), picture=PICTURE[None].astype(np.float32))

    want = upscaled(arrays, PICTURE)
    assert upscaler.scale == scale
    assert len(bands) == (3 if "conv_hr.bias" in arrays else 1)
    np.testing.assert_allclose(np.concatenate([*bands.values()], 1)[0], want, atol=1e-5 * abs(want).max())


@pytest.mark.parametrize(
    ("arrays", "error"),
    [
        (rrdb() | {"body.0.rdb1.conv1x1.weight": np.zeros(1)}, r"is an ESRGAN\+ upscaler, which sdcli does not run"),
        ({"conv_first.weight": np.zeros(1), "before_RG.1.weight": np.zeros(1)}, "is a DAT upscaler"),
        ({"params.layers.0.residual_group.blocks.0.norm1.weight": np.zeros(1)}, "is a SwinIR upscaler"),
        ({"conv_first.weight": np.zeros(1)}, "is not an upscaler that sdcli runs"),
        (rrdb(colours=1), "goes from 1 channels to 1"),
        (rrdb(0, cell=2), "scales by 1/2"),
        (rrdb() | {"attention.weight": np.zeros(1)}, "has layers that sdcli does not run"),
        (rrdb() | {"conv_hr.bias": np.zeros(5)}, r"conv_hr.bias as \[5\], not \[16\]"),
        ({name: array for name, array in compact().items() if name != "body.3.weight"}, "lacks the tensor body.3"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, arrays, error):
    with pytest.raises(ModelError, match=error):
        opened(tmp_path, arrays)


def test_an_upscaler_is_told_from_a_model(tmp_path):
    save(path := tmp_path / "up.safetensors", as_bsrgan(rrdb(1)))

    summary = summarize(str(path))

    assert (summary.kind, summary.family, summary.scale) == ("an upscaler", "RRDBNet, 1 blocks of 16 channels", 2)
    with pytest.raises(ModelError, match=r"is an upscaler.*--upscale-model"):
        load_model(str(path))


def test_x4plus_is_one_product_for_each_convolution():
    plan = offline_planner("sm_86", None).plan({"upscale": Stage(load_upscaler("seeded:x4plus").graph(256, 256))})

    assert sum(layer.flop > 0 for layer in plan.layers) == 23 * 15 + 7  # the first runs twice
    assert {layer.method for layer in plan.layers if not layer.flop} <= {"convert", "row sum"}
