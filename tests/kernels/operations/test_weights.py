"""Every format and patch, read back through a layer whose input is one impulse for each channel."""

import ctypes
from dataclasses import replace
from functools import reduce
from math import ldexp, prod

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdcli.kernels.cuda.plan.layouts import Matrix
from sdcli.kernels.cuda.runtime.ring import PIECES, Ring, RingMemory
from sdcli.kernels.cuda.runtime.weights import CONVERTS_TO, load_weights, packing_kernels
from sdcli.kernels.formats import BLOCKS, is_quantized
from sdcli.kernels.graph import Conv, Padding, concat, conv2d, layer_norm
from sdcli.kernels.weights import Decomposed, Hadamard, Kronecker, LowRank, Stored, Weight
from sdcli.models.containers.quantize import with_format
from sdcli.models.errors import ModelError
from tests.emulator.device import Emulator
from tests.kernels.support import assert_within, normal, rounding, run, summing, table, weight

LINEAR, CONV = (24, 96), (8, 32, 3, 3)  # nine blocks of 256, which straddle the rows


def eight_bit_float(code, fraction_bits, bias):
    exponent, fraction = divmod(code & 127, 1 << fraction_bits)
    significand = fraction / (1 << fraction_bits) + (exponent > 0)
    return (-1) ** (code >> 7) * ldexp(significand, max(exponent, 1) - bias)


def random_stored(format, shape):
    """A tensor of that format, and its values. Quantized blocks are random bytes, so that every bit matters."""
    rng, count = np.random.default_rng(0), prod(shape)
    if is_quantized(format):
        elements, size = BLOCKS[format]
        blocks = rng.integers(0, 256, (16 * count // elements + 256, size), np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])
        largest = abs(values).max(1)
        usable = np.flatnonzero((largest > 0.1) & (largest < 10000))[: count // elements]
        data, values = blocks[usable], values[usable]
    elif format.startswith("F8"):
        fraction_bits, bias, finite = (3, 7, 127) if format == "F8_E4M3" else (2, 15, 124)
        data = np.resize(rng.permutation([code for code in range(256) if code & 127 < finite]), count).astype(np.uint8)
        values = np.array([eight_bit_float(code, fraction_bits, bias) for code in range(256)])[data]
    elif format == "BF16":
        values = (rng.integers(-255, 256, count) * 2.0 ** rng.integers(-12, 4, count)).astype(np.float32)
        data = values.view(np.uint16)[1::2].copy()
    else:
        data = values = rng.normal(size=count).astype(f"f{BLOCKS[format][1]}")
    stored = Stored("layer.weight", shape, format, lambda: data.reshape(-1).view(np.uint8))
    return stored, values.astype(np.float64).reshape(shape)


def read_back(backend, w):
    channels, (height, width) = w.shape[1], w.shape[2:] or (1, 1)
    impulses = np.eye(channels).reshape(channels, 1, 1, channels)
    responses = run(backend, lambda x: conv2d(x, w, padding=Padding(*[height - 1, width - 1] * 2)), impulses)
    return responses[:, ::-1, ::-1].transpose(3, 0, 1, 2).reshape(w.shape)


@pytest.mark.parametrize("format", BLOCKS)
@table({"linear": LINEAR, "conv": CONV}, {"all-of-the-codebook": (328, 512)})
def test_format(backend, case, format):
    stored, values = random_stored(format, case)

    assert_within(read_back(backend, Weight(stored)), values, rounding(backend, values))


@table(
    {
        "odd-rows": ("F16", (5, 7)),
        "odd-rows-of-bytes": ("F8_E4M3", (5, 3, 3, 3)),
        "rows-start-inside-a-run-of-eight": ("Q8_0", (32, 3, 3, 3)),
        "linear-rows-start-inside-a-run-of-eight": ("Q4_0", (16, 12)),
        "pointwise-window": ("Q5_K", (8, 64, 1, 1)),
    }
)
def test_awkward_shape(backend, case):
    stored, values = random_stored(*case)

    assert_within(read_back(backend, Weight(stored)), values, rounding(backend, values))


def factor(seed, *shape):
    return normal(seed, shape).astype(np.float32)


def low_rank(seed, rows, columns, rank):
    """Odd ranks come as fp16, as most files hold them."""
    kind = np.float16 if rank % 2 else np.float32
    return LowRank(factor(seed, rows, rank).astype(kind), factor(seed + 1, rank, columns).astype(kind), 0.75)


def kronecker(rows, columns, outer):
    return Kronecker(factor(5, *outer), factor(6, rows // outer[0], columns // outer[1]).astype(np.float16), 1.5)


def decomposed(change, count, by_channel, strength):
    return Decomposed(change, abs(factor(7, count)), by_channel, strength)


PATCHES = {
    "low-rank-of-odd-rank": lambda *size: (low_rank(1, *size, 3),),
    "hadamard-of-unequal-ranks": lambda *size: (Hadamard(low_rank(1, *size, 2), low_rank(3, *size, 5)),),
    "kronecker": lambda *size: (kronecker(*size, (2, 4)),),
    "dense-difference": lambda *size: (kronecker(*size, (1, 1)),),
    "dora-by-row": lambda *size: (decomposed(low_rank(1, *size, 3), size[0], False, 1.0),),
    "order-matters": lambda *size: (
        low_rank(1, *size, 40),
        decomposed(kronecker(*size, (2, 4)), (LINEAR if size == LINEAR else CONV)[1], True, 0.6),
        decomposed(low_rank(3, *size, 1), size[0], False, -0.5),
    ),
    "scale-alone": lambda *size: (),
}


def change_of(patch, each=np.float64):
    """With `each` the absolute value, this gives the magnitude of all that is summed."""
    match patch:
        case LowRank(up, down, scale):
            return scale * np.float64(each(up)) @ each(down)
        case Hadamard(first, second):
            return change_of(first, each) * change_of(second, each)
        case Kronecker(outer, inner, scale):
            blocks = np.einsum("ab,cd->acbd", np.float64(each(outer)), each(inner))
            return scale * blocks.reshape(len(outer) * len(inner), -1)


def patched(matrix, patches):
    """The result, and the magnitude of all that went into it."""
    magnitude = abs(matrix)
    for patch in patches:
        if not isinstance(patch, Decomposed):
            matrix, magnitude = matrix + change_of(patch), magnitude + change_of(patch, abs)
            continue
        changed, count = matrix + change_of(patch.change), len(patch.lengths)
        slices = np.split(changed, count, axis=int(patch.by_channel))
        gains = patch.lengths / [np.linalg.norm(part) for part in slices]
        gains = np.repeat(gains, matrix.shape[1] // count) if patch.by_channel else gains[:, None]
        matrix = (1 - patch.strength) * matrix + patch.strength * gains * changed
        magnitude = 2 * magnitude + gains * (magnitude + change_of(patch.change, abs))
    return matrix, magnitude


@pytest.mark.parametrize(
    ("format", "shape"), [("F16", LINEAR), ("F16", CONV), ("Q8_0", LINEAR)], ids=["linear", "conv", "quantized"]
)
@table(PATCHES)
def test_patches_and_then_the_scale(backend, case, format, shape):
    stored, values = random_stored(format, shape)
    matrix = values.reshape(shape[0], -1)
    patches = case(*matrix.shape)

    got = read_back(backend, Weight(stored, patches).scaled(0.3)).reshape(matrix.shape)

    want, magnitude = (0.3 * x for x in patched(matrix, patches))
    assert_within(got, want, rounding(backend, magnitude) + summing(40, magnitude))


@pytest.mark.parametrize("format", ["F32", "BF16", "Q8_0"])
def test_vectors_take_formats_patches_and_scales(backend, format):
    stored, values = random_stored(format, (64,))
    difference = kronecker(64, 1, (1, 1))
    vector, zeros = Weight(stored, (difference,)).scaled(1 / 64), np.zeros((1, 1, 1, 64))

    as_bias = run(backend, lambda x: conv2d(x, weight(np.eye(64)), vector), zeros)
    as_shift = run(backend, lambda x: layer_norm(x, weight(np.ones(64)), vector, eps=1e-5), zeros)

    want, magnitude = (x.reshape(zeros.shape) / 64 for x in patched(values[:, None], [difference]))
    for got in (as_bias, as_shift):
        assert_within(got, want, rounding(backend, magnitude))


def awkward_values(source):
    """Ties, equal magnitudes of both signs, zeros, and scales from subnormal to nearly too large."""
    ties = np.arange(-128, 128).reshape(8, 32) + 0.5
    ties[:, 0] = 127
    small = np.random.default_rng(0).integers(-32, 33, (55, 32)) / 4
    spread = normal(0, (96, 32)) * np.logspace(-9, 4, 96)[:, None]
    values = np.concatenate([ties.clip(-127, 127), small, np.zeros((1, 32)), spread]).astype(np.float32)
    stored = with_format(Stored.of("layer.weight", values.reshape(-1, 160)), source)
    return Stored(stored.name, stored.shape, source, stored.read)


def uploaded(backend, stored):
    """The stored bytes as the card has them, once loaded."""
    device, matrix = (
        backend._device,
        Matrix.of((Conv(Weight(stored), None, 1, Padding()),), None, None, *[False] * 4, 64, False, False),
    )
    for kernel in packing_kernels([matrix]):
        device.prepare(kernel)
    slab, staging = (device.allocate(nbytes, on_host=True) for nbytes in (matrix.nbytes, matrix.staging_bytes))
    load_weights(device, {matrix: slab.ptr}, staging.ptr, RingMemory(device))
    return ctypes.string_at(slab.ptr + matrix.body_at if matrix.stays_quantized else staging.ptr, stored.nbytes)


@pytest.mark.parametrize(
    ("source", "format"), [*(("F16", format) for format in CONVERTS_TO[1:]), ("F32", "F16"), ("BF16", "Q8_0")]
)
def test_the_card_converts_to_the_host_s_bytes(cuda, monkeypatch, source, format):
    monkeypatch.setattr("sdcli.kernels.cuda.runtime.ring.LARGEST_RING", 8192 * PIECES)
    converted = with_format(awkward_values(source), format)

    assert uploaded(cuda, replace(converted, read=None)) == converted.read().tobytes()


@pytest.mark.parametrize("value", [np.nan, -np.inf, 65505])
def test_the_card_refuses_what_the_host_refuses(cuda, value):
    values = np.ones((32, 64), np.float32)
    values[17, 45] = value

    with pytest.raises(ModelError, match=r"layer\.weight holds NaN, or a value too large for F16"):
        uploaded(cuda, with_format(Stored.of("layer.weight", values), "F16"))


@pytest.mark.parametrize("small", [0, 512], ids=["by threads", "at once"])
def test_uploads_larger_than_the_ring_arrive_whole(cuda, monkeypatch, small):
    monkeypatch.setattr("sdcli.kernels.cuda.runtime.ring.LARGEST_RING", 512 * PIECES)
    monkeypatch.setattr("sdcli.kernels.cuda.runtime.ring.SMALL_BYTES", small)
    stored, _ = random_stored("F16", (72, 104))

    assert uploaded(cuda, stored) == stored.read().tobytes()


@given(st.lists(st.tuples(st.integers(0, 600), st.integers(1, 3000)), min_size=1, max_size=6))
def test_the_parts_of_a_copy_land_at_their_offsets(gaps_and_sizes):
    device, parts, end = Emulator("sm_90"), [], 0
    for number, (gap, size) in enumerate(gaps_and_sizes):
        parts.append((end + gap, np.random.default_rng(number).integers(0, 255, size, np.uint8)))
        end += gap + size
    target = device.allocate(end)
    with Ring(device, device.allocate(512 * PIECES, on_host=True)) as ring:
        ring.stage(np.zeros(100, np.uint8))
        ring.copy(target.ptr, parts)

    target.check_guards()
    assert (np.asarray(target)[: parts[0][0]] == 0xFF).all()
    assert all((np.asarray(target)[offset:][: data.size] == data).all() for offset, data in parts)


def test_converted_and_other_parts_of_one_matrix_all_arrive(cuda):
    patch = LowRank(normal(1, (32, 2)).astype("f4"), normal(2, (2, 64)).astype("f4"))
    sources = [Stored.of("layer.weight", normal(seed, (32, 64)).astype("f4")) for seed in range(4)]
    on_card = [
        with_format(stored, format) for stored, format in zip(sources, ("F32", "Q8_0", "Q4_0", "F32"), strict=True)
    ]
    on_host = [Stored(stored.name, stored.shape, stored.format, stored.read) for stored in on_card]

    def results(tensors):
        def layers(x):
            return reduce(concat, [conv2d(x, Weight(stored, (patch,))) for stored in tensors])

        return run(cuda, layers, normal(3, (1, 1, 8, 64)))

    assert (results(on_card) == results(on_host)).all()
