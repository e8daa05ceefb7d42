import numpy as np

from sdcli.kernels.graph import linear
from tests.kernels.support import assert_within, half_summing, normal, rounding, run, summing, table, weight

ROWS = {  # input's shape, output channels, view of the input
    "one-row": ((1, 1, 1, 320), 72, None),
    "ragged-rows-columns-and-depth": ((2, 1, 77, 72), 136, None),
    "depth-shorter-than-the-pipeline": ((1, 5, 7, 8), 8, None),
    "odd-depth-and-width-misalign-every-row": ((1, 3, 11, 37), 19, None),
    "one-channel-each-way": ((2, 3, 3, 1), 1, None),
    "split-depth-adds-its-bias-once": ((2, 1, 1, 2056), 24, None),
    "channel-view-has-a-longer-pitch": ((2, 1, 9, 96), 16, np.s_[:, :, :, 32:64]),
    "view-rows-are-unevenly-spaced": ((3, 6, 7, 24), 16, np.s_[::2, 1:5, 1::2, 3:20]),
}
LARGE = {
    "unet-projection": ((2, 64, 64, 320), 320, None),
    "feed-forward-output": ((2, 16, 16, 5120), 1280, None),
    "text-keys": ((2, 1, 77, 2048), 1280, None),
}


def assert_multiplies(backend, case, precision):
    shape, channels, view = case
    whole = normal(0, shape)
    x = whole[view] if view else whole
    w, bias = normal(1, (channels, x.shape[3]), deviation=x.shape[3] ** -0.5), normal(2, channels)

    def layer(tensor):
        return linear(tensor[view] if view else tensor, weight(w), weight(bias))

    got = run(backend, layer, whole, precision=precision)

    want, magnitude = x @ w.T + bias, abs(x) @ abs(w.T) + abs(bias)
    bound = rounding(backend, want) + summing(x.shape[3], magnitude)
    assert_within(got, want, bound + (precision == "fp16") * half_summing(x.shape[3], magnitude))


@table(ROWS, LARGE)
def test_linear(backend, case):
    assert_multiplies(backend, case, "fp32-sums")


@table(ROWS, LARGE)
def test_two_level_sums(geforce, case):
    assert_multiplies(geforce, case, "fp16")


def test_two_level_sums_lose_nothing_with_depth(geforce):
    """Sums kept in float16 throughout would drop the sixteenths once they pass 128."""
    x, w = np.ones((1, 1, 3, 4096)), np.ones((8, 4096))
    w[:, ::16] = 2**-4 + 1
    assert_within(run(geforce, lambda tensor: linear(tensor, weight(w)), x, precision="fp16"), x @ w.T, 0)


def test_partial_sums_may_pass_the_range_of_float16(backend):
    x = np.full((1, 1, 3, 512), 256.0)
    w = np.repeat([[8.0, -8.0]] * 8, 256, axis=1)
    w[:, 0] += np.arange(8)

    got = run(backend, lambda tensor: linear(tensor, weight(w)), x)

    assert_within(got, x @ w.T, 0)  # whole numbers below 2^24 add exactly in float32
