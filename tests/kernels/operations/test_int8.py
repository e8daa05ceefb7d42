"""Eight-bit products, against their definition in float64, where whole numbers of this size add exactly."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from sdcli.bench.inputs import random_weight
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan.int8 import WIDEST_ROW
from sdcli.kernels.graph import Graph, conv2d, group_norm, layer_norm, linear, placeholder, silu
from sdcli.kernels.weights import Decomposed, LowRank
from tests.kernels import reference
from tests.kernels.support import METHODS, SUM_ULP, assert_within, normal, rounding, run, table, weight

HADAMARD = reduce(np.kron, [[[1, 1], [1, -1]]] * 7)
SIGNS = np.array([(-1) ** sum(j & pair == pair for pair in (0b11, 0b11000, 0b1100000)) for j in range(128)])
ROTATION = SIGNS[:, None] * HADAMARD / np.sqrt(128)

LINEAR = {  # input's shape, output channels
    "one-block": ((1, 1, 5, 128), 32),
    "fewest-channels": ((2, 1, 2, 32), 32),
    "ragged-rows-columns-and-depth": ((2, 7, 11, 328), 136),
    "deeper-than-float32-counts": ((1, 3, 3, 2056), 40),
}
LARGE_LINEAR = {"feed-forward-output": ((2, 16, 16, 5120), 1280)}
CONV = {  # input's shape, output channels, padding
    "ragged": ((2, 9, 7, 160), 40, 1),
    "one-pixel": ((2, 1, 1, 128), 32, 1),
    "unpadded": ((1, 5, 6, 32), 32, 0),
}


pytestmark = pytest.mark.usefixtures("every_eligible_layer")


def quantize(x, axes):
    """Rotated values in units of their scale, before rounding, and the scales."""
    blocks = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 128)])
    rotated = (blocks.reshape(-1, 128) @ ROTATION).reshape(blocks.shape)
    scales = abs(rotated).max(axes, keepdims=True) / 127
    return rotated / np.where(scales > 0, scales, 1), scales


def assert_as_defined(backend, got, x, w, bias=0.0, padding=0):
    """A value that lies on a tie, within its own error, may be rounded either way."""
    taps = w[:, None, None] if w.ndim == 2 else w.transpose(0, 2, 3, 1)
    (rows, row_scales), (taps, tap_scales) = quantize(x, 3 if w.ndim == 2 else (1, 2, 3)), quantize(taps, (1, 2, 3))
    scales = row_scales * tap_scales.reshape(-1)

    def product(left, right):
        return reference.conv2d(left, right.transpose(0, 3, 1, 2), 1, [padding] * 4)

    def ties(values):
        return 1.0 * (abs(values % 1 - 0.5) < 8 * SUM_ULP * 127 + rounding(backend, 127))

    sums = product(np.rint(rows), np.rint(taps))
    exact, doubt = sums * scales, (product(ties(rows), abs(taps) + 1) + product(abs(rows) + 1, ties(taps))) * scales
    roundings = rounding(backend, 3 * abs(exact) + abs(bias))  # of the result and both scales
    assert_within(got, exact + bias, doubt + 16 * SUM_ULP * abs(exact) + roundings)

    # In fp16 that bound is wide, as it lets all ties fall one way. Few do, whereas another rotation or scale would
    # round every value anew, and so end sqrt(2) times as far from these sums as rounding has moved them.
    distance, moved = (np.linalg.norm(each - sums) for each in ((got - bias) / scales, product(rows, taps)))
    assert distance < 0.9 * moved


def with_outliers(seed, shape):
    """Channels and images differ in size, so that a scale taken from the wrong place shows."""
    sizes = 2.0 ** np.random.default_rng(seed).integers(-3, 4, (*shape[:-1], 1))
    return normal(seed, shape, mean=0.5) * sizes * np.where(np.arange(shape[-1]) % 37 == 5, 16, 1)


def int8_layers(backend, result, precision="int8"):
    plan = backend.plan({"test": Stage(Graph({"result": result}), precision=precision)})
    return [layer.name for layer in plan.layers if layer.is_int8]


@table(LINEAR, LARGE_LINEAR)
def test_linear(backend, case):
    shape, channels = case
    x, w, bias = with_outliers(0, shape), normal(1, (channels, shape[3]), deviation=0.05), normal(2, channels)

    got = run(backend, lambda tensor: linear(tensor, weight(w), weight(bias)), x, precision="int8")

    assert_as_defined(backend, got, x, w, bias)
    exact = x @ w.T + bias
    decibels = 10 * np.log10(np.square(exact).sum() / np.square(got - exact).sum())
    assert 35 < decibels < 50  # two normal operands, each with its largest value at 5 deviations, give 36


@pytest.mark.parametrize("channels", [328, WIDEST_ROW])
def test_a_layer_norm_is_applied_before_rounding(backend, channels):
    """Only after a product does the norm move into the rounding, so one copies the channels first."""
    x, w = with_outliers(0, (2, 1, 9, 56)), normal(1, (48, channels), deviation=0.05)
    copies, scale, shift = np.eye(56)[np.arange(channels) % 56], normal(2, channels, mean=1), normal(3, channels)

    def layer(tensor):
        copied = conv2d(tensor, weight(copies[:, :, None, None]))
        return linear(layer_norm(copied, weight(scale), weight(shift), eps=1e-5), weight(w))

    normalized = reference.standardize(x @ copies.T, 3, 1e-5)[0] * scale + shift
    assert_as_defined(backend, run(backend, layer, x, precision="int8"), normalized, w)


@pytest.mark.parametrize("method", METHODS)
@table(CONV)
def test_convolution(backend, case, method):
    shape, channels, padding = case
    x, w, bias = with_outliers(0, shape), normal(1, (channels, shape[3], 3, 3), deviation=0.05), normal(2, channels)
    scale, shift = normal(3, shape[3], mean=1), normal(4, shape[3])

    def layer(tensor):
        normalized = group_norm(tensor, weight(scale), weight(shift), groups=8, eps=1e-5)
        return conv2d(silu(normalized), weight(w), weight(bias), padding=padding)

    activated = reference.silu(reference.standardize_groups(x, 8, 1e-5)[0] * scale + shift)
    got = run(backend, layer, x, method=method, precision="int8")
    assert_as_defined(backend, got, activated, w, bias, padding)


def test_a_lora_is_applied_before_rounding(backend):
    x, w, up, down = normal(0, (1, 1, 4, 128)), normal(1, (32, 128)), normal(2, (32, 4)), normal(3, (4, 128))
    patched = replace(weight(w), patches=(LowRank(up.astype(np.float16), down.astype(np.float16), 0.5),))

    got = run(backend, lambda tensor: linear(tensor, patched), x, precision="int8")

    assert_as_defined(backend, got, x, w + 0.5 * up @ down)


def test_a_dora_and_then_the_weights_scale_are_applied_before_rounding(backend):
    x, w, up, down = normal(0, (1, 1, 4, 128)), normal(1, (32, 128)), normal(2, (32, 4)), normal(3, (4, 128))
    lengths, change = normal(4, 32, mean=8), LowRank(up.astype(np.float16), down.astype(np.float16), 0.5)
    patched = replace(weight(w), patches=(Decomposed(change, lengths.astype("f4"), by_channel=False, strength=1.0),))

    got = run(backend, lambda tensor: linear(tensor, patched.scaled(0.3)), x, precision="int8")

    assert_as_defined(backend, got, x, 0.3 * patched.values().astype(float))


@pytest.mark.parametrize("format", ["Q8_0", "Q4_K"])
def test_a_quantized_weight_is_rounded_once_at_load(backend, format):
    x, stored = with_outliers(0, (1, 1, 6, 256)), random_weight(40, 256, format=format)

    got = run(backend, lambda tensor: linear(tensor, stored), x, precision="int8")

    assert_as_defined(backend, got, x, stored.values().astype(float))
    plan = backend.plan({"test": Stage(Graph({"out": linear(placeholder("x", x.shape), stored)}), precision="int8")})
    assert "unpack" not in {layer.method for layer in plan.layers}


def test_tiny_values_keep_their_scale(backend):
    x, w = normal(0, (1, 1, 8, 128), deviation=2**-10), normal(1, (32, 128), deviation=16)

    assert_as_defined(backend, run(backend, lambda tensor: linear(tensor, weight(w)), x, precision="int8"), x, w)


def test_sums_are_exact_at_the_greatest_depth(backend, monkeypatch):
    """The halves pass what float32 counts exactly, and cancel but for one small term."""
    monkeypatch.setattr("sdcli.kernels.cuda.plan.choose._splits", lambda *_: {1})  # those are joined as floats
    rng, half = np.random.default_rng(0), (23040 if backend.name == "CPU" else WIDEST_ROW) // 2
    rows, columns, order = rng.integers(100, 128, (3, half)), rng.integers(100, 128, (32, half)), rng.permutation(half)
    rows, columns = np.hstack([rows, rows[:, order]]), np.hstack([columns, -columns[:, order]])
    columns[:, np.argmin(columns[0, :half])] -= 1

    def unrotated(levels):
        return ((levels.reshape(-1, 128) @ HADAMARD) * SIGNS / 128).astype(np.float16).reshape(levels.shape)

    x, w = unrotated(rows).astype(float)[None, None], unrotated(columns).astype(float)
    got = run(backend, lambda tensor: linear(tensor, weight(w)), x, precision="int8")

    scales = quantize(x, 3)[1] * quantize(w, 1)[1].T
    assert_within(got / scales, (rows @ columns.T)[None, None], 0.25)


def test_rows_of_zeros_give_the_bias(backend):
    x, w, bias = normal(0, (1, 1, 3, 64)), normal(1, (32, 64)), normal(2, 32)
    x[0, 0, 1] = w[7] = 0

    got = run(backend, lambda tensor: linear(tensor, weight(w), weight(bias)), x, precision="int8")[0, 0]

    assert (got[1] == bias).all() and (got[:, 7] == bias[7]).all()


@pytest.mark.parametrize("fault", [np.inf, -np.inf, np.nan])
def test_an_overflow_is_passed_on(backend, fault):
    x, w = normal(0, (1, 1, 3, 256)), normal(1, (32, 256))
    x[0, 0, 1, 200] = w[7, 3] = fault

    got = run(backend, lambda tensor: linear(tensor, weight(w)), x, precision="int8")[0, 0]

    assert (np.isnan(got) == (np.arange(3)[:, None] == 1) | (np.arange(32) == 7)).all()


def test_only_eligible_layers_are_taken_and_only_on_request(backend):
    def named(name, *shape):
        return weight(np.zeros(shape), f"{name}.weight")

    x, ones = placeholder("x", (1, 8, 8, 64)), weight(np.ones(64))
    normalized = group_norm(x, ones, ones, groups=8, eps=1e-5)
    taken = linear(x, named("linear", 64, 64)) + conv2d(silu(normalized), named("conv", 64, 64, 3, 3), padding=1)
    spared = [
        linear(x[:, :1, :1], named("embedding", 64, 64)),
        linear(placeholder("text", (1, 1, 77, 64), step_invariant=True), named("keys", 64, 64)),
        linear(x, named("few-outputs", 24, 64)),
        linear(x[:, :, :, :24], named("few-inputs", 64, 24)),
        linear(x[:, :, :, :36], named("misaligned", 64, 36)),
        conv2d(x, named("shortcut", 64, 64, 1, 1)),
        conv2d(silu(x), named("no-norm", 64, 64, 3, 3), padding=1),
        conv2d(normalized, named("no-silu", 64, 64, 3, 3), padding=1),
        conv2d(silu(normalized), named("strided", 64, 64, 3, 3), stride=2, padding=1),
    ]

    assert int8_layers(backend, taken) == ["linear", "conv"]
    assert int8_layers(backend, taken, "fp16") == []
    assert [name for result in spared for name in int8_layers(backend, result)] == []
