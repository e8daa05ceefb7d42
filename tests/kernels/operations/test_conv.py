from typing import NamedTuple

import numpy as np
import pytest

from sdcli.kernels.graph import Padding, conv2d, group_norm, leaky_relu, silu
from tests.kernels import reference
from tests.kernels.support import METHODS, assert_within, half_summing, normal, rounding, run, summing, table, weight


class Case(NamedTuple):
    shape: tuple
    channels: int
    window: tuple = (3, 3)
    stride: int = 1
    padding: tuple = (1, 1, 1, 1)  # top, left, bottom, right
    view: tuple = np.s_[:]
    bias: bool = True


ROWS = {
    "halo-leaks-between-images-and-rows": Case((2, 9, 7, 64), 40),
    "seams-of-ragged-tiles": Case((1, 19, 35, 16), 24),
    "channels-spill-into-a-second-tile": Case((1, 4, 5, 72), 136),
    "split-depth-adds-its-bias-once": Case((2, 3, 3, 328), 16),
    "latent-of-four-channels": Case((2, 8, 9, 4), 32),
    "picture-of-three-channels": Case((1, 10, 13, 32), 3),
    "odd-channels-misalign-every-pixel": Case((3, 5, 6, 13), 11, bias=False),
    "one-channel-even-window": Case((1, 12, 11, 1), 8, (2, 2), padding=(0, 0, 0, 0)),
    "one-pixel-is-all-border": Case((2, 1, 1, 16), 8),
    "window-larger-than-the-image": Case((1, 2, 3, 8), 8, (5, 5), padding=(2, 2, 2, 2)),
    "four-taps-and-four-different-margins": Case((1, 7, 8, 8), 10, (4, 4), padding=(0, 1, 2, 3)),
    "wide-window-swaps-its-axes": Case((1, 6, 9, 16), 8, (1, 5), padding=(0, 2, 0, 2)),
    "tall-window-swaps-its-axes": Case((2, 9, 6, 8), 8, (4, 2), 2, (1, 0, 2, 1)),
    "outputs-that-see-only-padding": Case((1, 3, 4, 8), 8, padding=(4, 3, 5, 4)),
    "stride-on-odd-sides": Case((2, 17, 35, 16), 16, stride=2),
    "stride-padded-below-and-right-only": Case((1, 10, 12, 32), 24, stride=2, padding=(0, 0, 1, 1)),
    "stride-leaves-a-last-row-unread": Case((1, 12, 10, 8), 8, (5, 5), 2, (0, 0, 0, 0)),
    "pointwise-with-stride-is-no-plain-product": Case((2, 5, 7, 16), 8, (1, 1), 2, (0, 0, 0, 0)),
    "pointwise-with-padding-is-no-plain-product": Case((1, 4, 3, 16), 8, (1, 1), padding=(1, 0, 0, 2)),
    "padding-of-a-view-is-not-its-neighbours": Case((3, 9, 10, 48), 16, view=np.s_[1:, 2:7, 1:8, 8:40]),
    "view-with-steps-and-misaligned-channels": Case((3, 12, 16, 21), 8, stride=2, view=np.s_[::2, 1::2, 2::3, 3:19]),
}
LARGE = {
    "unet-top-level": Case((2, 32, 32, 320), 320),
    "unet-bottom-level": Case((2, 8, 8, 1280), 640),
    "unet-downsampling": Case((2, 33, 25, 320), 320, stride=2),
    "vae-many-bands-and-a-ragged-one": Case((1, 136, 100, 128), 128),
    "vae-last-layer": Case((1, 200, 136, 128), 3),
}


def assert_convolves(backend, case, method, precision="fp32-sums"):
    whole = normal(0, case.shape)
    x = whole[case.view]
    depth = x.shape[3] * np.prod(case.window)
    w = normal(1, (case.channels, x.shape[3], *case.window), deviation=depth**-0.5)
    bias = normal(2, case.channels) * case.bias

    def layer(tensor):
        viewed = tensor if x.shape == whole.shape else tensor[case.view]
        shift = weight(bias) if case.bias else None
        return conv2d(viewed, weight(w), shift, stride=case.stride, padding=Padding(*case.padding))

    got = run(backend, layer, whole, method=method, precision=precision)

    want = reference.conv2d(x, w, case.stride, case.padding) + bias
    magnitude = reference.conv2d(abs(x), abs(w), case.stride, case.padding) + abs(bias)
    bound = rounding(backend, want) + summing(depth, magnitude)
    if precision == "fp16":  # Winograd multiplies each row of the window by the sum of all
        mixed = np.broadcast_to(abs(w).sum(2, keepdims=True), w.shape)
        bound += half_summing(depth, reference.conv2d(abs(x), mixed, case.stride, case.padding))
    assert_within(got, want, bound)


@pytest.mark.parametrize("method", METHODS)
@table(ROWS, LARGE)
def test_each_method(backend, case, method):
    assert_convolves(backend, case, method)


@table(ROWS, LARGE)
def test_two_level_sums_and_winograd(geforce, case):
    assert_convolves(geforce, case, "direct", "fp16")


@table({name: ROWS[name] for name in ("seams-of-ragged-tiles", "latent-of-four-channels", "stride-on-odd-sides")})
def test_the_chosen_method(backend, case):
    assert_convolves(backend, case, "auto")


@pytest.mark.large
@pytest.mark.parametrize("method", METHODS)
def test_random_geometry(backend, method):
    for seed in range(30):
        draw = np.random.default_rng(seed).integers
        window, padding = draw(1, 6, 2).tolist(), draw(0, 4, 4).tolist()
        shape = draw((1, *window, 1), (4, 24, 24, 40)).tolist()
        assert_convolves(backend, Case(shape, int(draw(1, 40)), window, int(draw(1, 3)), padding), method)


@table(
    {
        "one-slope": ((2, 9, 7, 64), 0.25),
        "a-slope-for-each-channel": ((1, 5, 6, 8), normal(3, 40)),
        "slopes-wait-for-the-last-split": ((1, 3, 3, 328), normal(3, 40)),
    }
)
def test_scaled_residuals_and_a_leaky_relu(backend, case):
    shape, slope = case
    x, w = normal(0, shape), normal(1, (40, shape[3], 3, 3), deviation=0.05)
    first, second = normal(2, (2, *shape[:3], 40))

    def layer(x, first, second):
        total = conv2d(x, weight(w), padding=1).plus(first, 0.2) + second
        return leaky_relu(total, weight(slope) if np.ndim(slope) else slope)

    got = run(backend, layer, x, first, second)

    total = reference.conv2d(x, w, padding=(1, 1, 1, 1)) + 0.2 * first + second
    magnitude = reference.conv2d(abs(x), abs(w), padding=(1, 1, 1, 1)) + abs(first) + abs(second)
    want = np.where(total > 0, total, slope * total)
    assert_within(got, want, rounding(backend, want) + summing(w[0].size, magnitude) * np.maximum(abs(slope), 1))


@pytest.mark.parametrize("method", METHODS)
def test_padding_stays_zero_after_a_norm(backend, method):
    x, w = normal(0, (2, 6, 9, 64), mean=3), normal(1, (16, 64, 3, 3), deviation=0.05)
    scale, shift = normal(2, 64), normal(3, 64, mean=2)

    def block(tensor):
        normalized = group_norm(tensor, weight(scale), weight(shift), groups=32, eps=1e-5)
        return conv2d(silu(normalized), weight(w), padding=1)

    got = run(backend, block, x, method=method)

    normalized = reference.standardize_groups(x, 32, 1e-5)[0] * scale + shift
    want = reference.conv2d(reference.silu(normalized), w, padding=(1, 1, 1, 1))
    magnitude = reference.conv2d(abs(normalized), abs(w), padding=(1, 1, 1, 1))
    assert_within(got, want, rounding(backend, magnitude) + summing(w[0].size, magnitude))
