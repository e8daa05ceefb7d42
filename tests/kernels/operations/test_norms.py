from typing import NamedTuple

import numpy as np

from sdcli.kernels.graph import group_norm, layer_norm, silu
from tests.kernels import reference
from tests.kernels.support import SUM_ULP, assert_within, normal, rounding, run, table, weight

STATISTICS_ULP = 16 * SUM_ULP  # two float32 reductions, a root, and the affine map


class Case(NamedTuple):
    shape: tuple
    groups: int = 1
    mean: float = 0.0
    deviation: float = 1.0
    eps: float = 1e-5
    view: tuple | None = None


GROUP_ROWS = {
    "groups-straddle-vectors-of-eight": Case((2, 9, 7, 320), 32),
    "odd-channels-in-a-group": Case((2, 5, 5, 96), 32),
    "odd-channels-in-all": Case((3, 4, 3, 15), 3),
    "one-channel-in-a-group": Case((1, 6, 7, 32), 32),
    "more-channels-than-threads": Case((1, 2, 3, 2560), 32),
    "one-pixel": Case((2, 1, 1, 320), 32),
    "partial-sums-of-unequal-counts": Case((1, 37, 29, 32), 8, mean=3),
    "variance-cancels": Case((1, 32, 32, 32), 8, mean=500),
    "squares-overflow-float16": Case((1, 8, 8, 64), 32, deviation=5000),
    "eps-goes-under-the-root": Case((1, 8, 8, 64), 32, deviation=1e-3, eps=1e-6),
    "no-variance": Case((1, 4, 4, 64), 32, mean=2, deviation=0),
    "view-leaves-its-neighbours-out": Case((3, 8, 9, 48), 8, view=np.s_[1:, 1:7, ::2, 8:40]),
}
GROUP_LARGE = {
    "unet-top-level": Case((2, 64, 64, 320), 32),
    "vae-long-sums-with-a-large-mean": Case((1, 200, 136, 128), 32, mean=500, eps=1e-6),
}
LAYER_ROWS = {
    "ragged-last-block": Case((2, 1, 77, 320)),
    "fewer-channels-than-a-warp": Case((1, 3, 5, 8)),
    "odd-channels": Case((1, 2, 5, 37)),
    "more-channels-than-threads": Case((1, 1, 3, 2056)),
    "variance-cancels": Case((1, 1, 9, 768), mean=500),
    "squares-overflow-float16": Case((1, 1, 5, 64), deviation=5000),
    "eps-goes-under-the-root": Case((1, 1, 5, 64), deviation=1e-3),
    "view-leaves-its-neighbours-out": Case((2, 4, 5, 48), view=np.s_[:, 1:, ::2, 8:40]),
}
LAYER_LARGE = {"sdxl-middle": Case((2, 32, 32, 1280))}


def data(case):
    """The input, and its view. Images, rows and channels each get a level, so that mixing them up shows."""
    batch, height, _, channels = case.shape
    levels = normal(1, (batch, height, 1, 1)) + normal(2, (batch, 1, 1, channels))
    whole = normal(0, case.shape, case.mean + case.deviation * levels, case.deviation)
    return whole, (lambda x: x[case.view] if case.view else x)


def affine(channels):
    return normal(3, channels), normal(4, channels)


def float32_error(standard, mean, scale, shift):
    return STATISTICS_ULP * ((abs(standard) + 1) * abs(scale) + abs(shift)) + 4 * SUM_ULP * abs(mean * scale)


@table(GROUP_ROWS, GROUP_LARGE)
def test_group_norm(backend, case):
    whole, view = data(case)
    scale, shift = affine(view(whole).shape[3])

    def layer(x):
        return group_norm(view(x), weight(scale), weight(shift), groups=case.groups, eps=case.eps)

    got = run(backend, layer, whole)

    standard, mean = reference.standardize_groups(view(whole), case.groups, case.eps)
    want = standard * scale + shift
    assert_within(got, want, rounding(backend, want) + float32_error(standard, mean, scale, shift))


def test_silu_follows_the_affine_map(backend):
    x, _ = data(Case((2, 5, 7, 96)))
    scale, shift = affine(96)

    got = run(backend, lambda x: silu(group_norm(x, weight(scale), weight(shift), groups=32, eps=1e-5)), x)

    standard, mean = reference.standardize_groups(x, 32, 1e-5)
    normalized = standard * scale + shift
    want = reference.silu(normalized)
    inherited = rounding(backend, normalized) + float32_error(standard, mean, scale, shift)
    assert_within(got, want, rounding(backend, want) + 1.1 * inherited)  # SiLU's steepest slope


@table(LAYER_ROWS, LAYER_LARGE)
def test_layer_norm(backend, case):
    whole, view = data(case)
    scale, shift = affine(view(whole).shape[3])

    got = run(backend, lambda x: layer_norm(view(x), weight(scale), weight(shift), eps=case.eps), whole)

    standard, mean = reference.standardize(view(whole), 3, case.eps)
    want = standard * scale + shift
    assert_within(got, want, rounding(backend, want) + float32_error(standard, mean, scale, shift))
