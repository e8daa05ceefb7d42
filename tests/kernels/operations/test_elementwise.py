"""Activations, sums, the operations that only move values, and the timestep embedding."""

import numpy as np
import pytest

from sdcli.kernels.graph import (
    activate,
    concat,
    geglu,
    leaky_relu,
    pixel_shuffle,
    pixel_unshuffle,
    repeat,
    sinusoid,
    upsample,
    wrap,
)
from tests.kernels import reference
from tests.kernels.support import SUM_ULP, assert_within, normal, rounding, run, table, weight


def gate_error(backend):
    """A gate is (1 + g) / 2, with g = tanh or erf computed in float32 and good to half a unit of the kept format."""
    return 4 * SUM_ULP + rounding(backend, 1) / 4


@pytest.mark.parametrize("function", ["silu", "gelu", "quick_gelu"])
@table(
    {"both-tails": ((2, 5, 7, 24), 3), "odd-channels": ((1, 3, 5, 7), 1), "exp-overflows": ((1, 1, 9, 16), 10000)},
    {"many-pieces": ((1, 33, 25, 320), 3)},
)
def test_activation(backend, case, function):
    x = normal(0, case[0], deviation=case[1])

    got = run(backend, lambda x: activate(x, function), x)

    want = getattr(reference, function)(x)
    assert_within(got, want, rounding(backend, want) + gate_error(backend) * abs(x))


@table({"one-slope": 0.25, "slopes-below-zero-and-above-one": normal(1, 21)})
def test_leaky_relu(backend, case):
    x = normal(0, (2, 5, 7, 21))

    got = run(backend, lambda x: leaky_relu(x, weight(case) if np.ndim(case) else case), x)

    want = np.where(x > 0, x, case * x)
    assert_within(got, want, rounding(backend, want) + SUM_ULP * abs(x))


@table({"second-half-is-the-gate": (2, 3, 7, 80), "odd-halves": (1, 2, 5, 14)}, {"many-pieces": (2, 8, 9, 2560)})
def test_geglu(backend, case):
    x = normal(0, case, deviation=2)

    got = run(backend, geglu, x)

    value, gate = np.split(x, 2, axis=3)
    want = value * reference.gelu(gate)
    assert_within(got, want, rounding(backend, want) + gate_error(backend) * abs(value * gate))


@table(
    {
        "same-shape": ((2, 5, 7, 24), (2, 5, 7, 24)),
        "vector-for-each-image": ((3, 5, 7, 24), (3, 1, 1, 24)),
        "vector-for-all-with-odd-channels": ((3, 2, 5, 7), (1, 1, 1, 7)),
    }
)
def test_add(backend, case):
    x, y = normal(0, case[0]), normal(1, case[1])

    assert_within(run(backend, lambda x, y: x + y, x, y), x + y, rounding(backend, x + y))


def test_add_with_a_gain(backend):
    x, y = normal(0, (2, 3, 5, 11)), normal(1, (2, 1, 1, 11))

    assert_within(run(backend, lambda x, y: x.plus(y, 0.25), x, y), x + y / 4, rounding(backend, x + y / 4))


def test_add_views_of_different_pitches(backend):
    x, y = normal(0, (2, 8, 6, 32)), normal(1, (3, 4, 7, 19))

    def add(x, y):
        return x[:, ::2, :, 8:24] + y[1:, :, 1:, 3:]

    assert_within(run(backend, add, x, y), add(x, y), rounding(backend, add(x, y)))


@table({"whole-vectors": (16, 24), "second-part-is-misaligned": (5, 16), "one-channel-last": (8, 1)})
def test_concat(backend, case):
    x, y = normal(0, (2, 3, 5, case[0])), normal(1, (2, 3, 5, case[1]))

    got = run(backend, lambda x, y: concat(concat(x, y), x), x, y)

    assert_within(got, np.concatenate([x, y, x], axis=3), 0)


@table(
    {
        "last-image": lambda x: x[2:],
        "every-axis-at-once": lambda x: x[::2, 1:6:2, 2::3, 3:14],
        "one-token": lambda x: x[:, 3:4, 8:9],
        "view-of-a-view-multiplies-steps": lambda x: x[:, 1::2, ::2, 8:][1:, 1:, 1::2, 2:5],
    }
)
def test_view(backend, case):
    x = normal(0, (3, 7, 9, 16))

    assert_within(run(backend, case, x), case(x), 0)


@table({"doubles": (16, 10, 6), "one-less-each-way": (16, 9, 5), "one-less-across-with-odd-channels": (3, 10, 5)})
def test_upsample(backend, case):
    channels, height, width = case
    x = normal(0, (2, 5, 3, channels))

    got = run(backend, lambda x: upsample(x, height, width), x)

    assert_within(got, x.repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width], 0)


@table({"colours-by-four": (3, 4), "by-three": (5, 3), "by-one": (2, 1)})
def test_pixel_shuffle_and_its_inverse(backend, case):
    channels, zoom = case
    small, large = normal(0, (2, 3, 5, channels * zoom**2)), np.empty((2, 3 * zoom, 5 * zoom, channels))
    for c, dy, dx in np.ndindex(channels, zoom, zoom):
        large[:, dy::zoom, dx::zoom, c] = small[..., c * zoom**2 + dy * zoom + dx]

    assert_within(run(backend, lambda x: pixel_shuffle(x, zoom), small), large, 0)
    assert_within(run(backend, lambda x: pixel_unshuffle(x, zoom), large), small, 0)


@table({"negative-remainders": ((2, 4, 5, 8), 1), "border-wider-than-the-image": ((1, 1, 2, 3), 3)})
def test_wrap(backend, case):
    shape, border = case
    x = normal(0, shape)

    got = run(backend, lambda x: wrap(x, border), x)

    assert_within(got, np.pad(x, ((0, 0), (border, border), (border, border), (0, 0)), "wrap"), 0)


def test_repeat_cycles_through_the_images_of_a_view(backend):
    x = normal(0, (3, 3, 4, 8))

    assert_within(run(backend, lambda x: repeat(x[1:], 4), x), np.concatenate([x[1:], x[1:]]), 0)


@table(
    {
        "timesteps-that-float16-would-round": ([[999.0], [946.4211]], 320),
        "odd-width-ends-in-zero": ([[0.0], [500.3], [1.0]], 33),
        "sdxl-sizes-side-by-side": ([[1024, 1280, 0, 0, 8191, 64]] * 2, 256),
        "odd-width-between-numbers": ([[3.0, 70.5]], 7),
    }
)
def test_sinusoid(backend, case):
    numbers, width = np.float32(case[0]), case[1]

    got = run(backend, lambda t: sinusoid(t, width), numbers[:, None, None])

    exponents = np.log(10000) * np.arange(width // 2) / (width // 2)
    angles = numbers[..., None] * np.exp(-exponents)
    angle_error = 4 * SUM_ULP * (1 + angles * (1 + exponents))
    zero = np.zeros((*numbers.shape, width % 2))
    want = np.concatenate([np.cos(angles), np.sin(angles), zero], axis=2).reshape(got.shape)
    bound = np.concatenate([angle_error, angle_error, zero], axis=2).reshape(got.shape)
    assert_within(got, want, bound + rounding(backend, want))
