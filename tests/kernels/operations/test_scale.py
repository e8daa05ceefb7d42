"""Factors that are known only at run time, and sequences joined along their tokens."""

import numpy as np
import pytest

from sdcli.kernels.graph import append, conv2d, placeholder, scale
from tests.kernels import reference
from tests.kernels.support import assert_within, load, normal, rounding, run, summing, upload, weight


@pytest.mark.parametrize("factors", [[0.75], [0, -1.5]])
def test_scale(backend, factors):
    x, factors = normal(0, (2, 5, 7, 20)), np.reshape(factors, (-1, 1, 1, 1))
    assert_within(run(backend, scale, x, factors), x * factors, rounding(backend, x * factors))


def test_a_factor_in_the_weights_follows_its_input(backend):
    x, skip = normal(0, (2, 5, 7, 72)), normal(1, (2, 5, 7, 40))
    matrix, bias = normal(2, (40, 72, 1, 1), deviation=0.2), normal(3, (40,))
    factors = placeholder("factors", (1, 1, 3, 1), step_invariant=True)
    layer = conv2d(placeholder("x", x.shape), weight(matrix), weight(bias, "layer.bias"))
    program = load(backend, {"sum": placeholder("skip", skip.shape) + scale(layer, factors[:, :, 1:2])})

    for factor in (0.375, 1.5):
        inputs = {"x": x, "skip": skip, "factors": np.reshape([9, factor, 9], (1, 1, 3, 1))}
        got = backend.download(program(**{name: upload(backend, each) for name, each in inputs.items()})["sum"])
        want = skip + factor * (reference.conv2d(x, matrix) + bias)
        size = abs(skip) + factor * (reference.conv2d(abs(x), abs(matrix)) + abs(bias))
        assert_within(got, want, rounding(backend, size) + summing(72, size))


def test_append(backend):
    first, second = normal(0, (2, 1, 77, 24)), normal(1, (2, 1, 4, 48))
    got = run(backend, lambda first, second: append(first, second[:, :, :, 24:]), first, second)
    assert np.array_equal(got, np.concatenate([first, second[..., 24:]], axis=2))
