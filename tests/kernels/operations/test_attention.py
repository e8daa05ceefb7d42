from typing import NamedTuple

import numpy as np
import pytest

from sdcli.kernels.graph import attention, mean, score_scale
from tests.kernels.support import assert_within, half_summing, normal, rounding, run, summing, table


class Case(NamedTuple):
    batch: int
    queries: tuple  # height, width
    keys: int
    heads: int
    size: int
    causal: bool = False
    key_counts: tuple | None = None
    deviation: float = 1.5  # of queries and keys
    mean: float = 0.0  # of queries, and minus that of keys
    tied: bool = False  # the keys are the values
    in_base_2: bool = False  # the gain makes q k^T a power of 2


ROWS = {
    "head-of-8-is-half-a-fragment": Case(2, (3, 7), 19, 3, 8),
    "head-of-16-over-several-tiles-each-way": Case(1, (10, 15), 200, 2, 16),
    "head-of-40-reads-into-its-neighbour": Case(2, (5, 7), 77, 2, 40),
    "head-of-64-on-whole-tiles": Case(1, (8, 16), 128, 1, 64),
    "head-of-80-one-past-a-tile": Case(1, (5, 13), 65, 2, 80),
    "head-of-160": Case(1, (3, 6), 70, 2, 160),
    "head-of-224-has-slabs-that-end-in-half-a-slice": Case(1, (3, 7), 21, 2, 224),
    "head-of-512": Case(2, (3, 7), 69, 1, 512),
    "keys-that-are-the-values": Case(2, (7, 10), 165, 1, 512, tied=True),
    "one-query-and-one-key": Case(2, (1, 1), 1, 2, 64),
    "causal-as-in-clip": Case(2, (1, 77), 77, 2, 64, causal=True),
    "causal-diagonal-in-later-tiles": Case(1, (1, 150), 150, 1, 16, causal=True),
    "each-row-has-its-own-key-count": Case(3, (3, 5), 154, 2, 40, key_counts=(77, 154, 1)),
    "later-tiles-pass-the-level-of-some-rows": Case(1, (4, 9), 500, 2, 40, deviation=3),
    "base-2-with-key-counts": Case(3, (3, 5), 154, 2, 40, key_counts=(77, 154, 1), deviation=0.5, in_base_2=True),
    "base-2-with-a-rising-level": Case(1, (9, 30), 500, 2, 40, in_base_2=True),
    "base-2-far-below-zero": Case(1, (2, 5), 140, 2, 40, deviation=0.25, mean=8, in_base_2=True),
    "base-2-in-the-millions": Case(1, (4, 5), 140, 1, 40, deviation=400, in_base_2=True),
    "keys-in-two-halves": Case(2, (7, 10), 166, 1, 512, tied=True),
    "scores-in-the-millions": Case(1, (4, 5), 140, 1, 64, deviation=1000),
    "scores-in-the-millions-with-a-head-of-512": Case(1, (2, 5), 70, 1, 512, deviation=1000),
    "keys-past-the-end-outscore-real-ones": Case(1, (2, 5), 21, 2, 16, deviation=0.25, mean=8),
}
LARGE = {
    "sd1-self-attention": Case(2, (33, 25), 825, 8, 40),
    "sd1-self-attention-in-base-2": Case(2, (64, 64), 825, 8, 40, deviation=0.8, in_base_2=True),
    "sdxl-long-prompt": Case(2, (32, 32), 231, 10, 64, key_counts=(77, 231)),
    "sd1-middle": Case(2, (16, 16), 256, 8, 160),
    "vae": Case(1, (33, 50), 1650, 1, 512),
    "vae-with-keys-that-are-the-values": Case(1, (96, 97), 650, 1, 512, tied=True),
    "causal-over-many-tiles": Case(1, (1, 1100), 1100, 2, 80, causal=True),
}


def expected(backend, q, k, v, heads, visible=True, precision="fp32-sums"):
    """The result in float64, and how far from it each element may be."""
    shape, size = q.shape, q.shape[3] // heads
    q, k, v = (x.reshape(len(x), -1, heads, size).swapaxes(1, 2) for x in (q, k, v))
    scores = np.where(visible, q @ k.mT / np.sqrt(size), -np.inf)
    shares = np.exp(scores - scores.max(3, keepdims=True))
    shares /= shares.sum(3, keepdims=True)
    want = shares @ v

    # An error in the scores moves weight between keys, so it does nothing where one key has it all.
    score_error = summing(size, abs(q) @ abs(k.mT) / np.sqrt(size)).max(3, keepdims=True)
    moved = np.expm1(2 * score_error) * shares * (1 - shares)
    bound = (moved + rounding(backend, shares) * visible + summing(k.shape[2], shares)) @ abs(v)
    if precision == "fp16":
        bound += half_summing(64, shares @ abs(v))
    return tuple(x.swapaxes(1, 2).reshape(shape) for x in (want, bound + rounding(backend, want)))


def assert_attends(backend, case, precision):
    channels = case.heads * case.size
    q = normal(0, (case.batch, *case.queries, channels), case.mean, case.deviation)
    k = normal(1, (case.batch, 1, case.keys, channels), -case.mean, case.deviation)
    q = (q / 64).astype(np.float16).astype(float) * 64 if case.tied else q
    v = k if case.tied else normal(2, k.shape)
    counts = [np.reshape(case.key_counts, (-1, 1, 1, 1))] if case.key_counts else []
    factor = 1 / score_scale(case.size) if case.in_base_2 else 1

    def layer(q, k, v, key_counts=None):
        v, gain = (k, 64) if case.tied else (v, factor)
        return attention(q, k, v, heads=case.heads, causal=case.causal, gain=gain, key_counts=key_counts)

    got = run(backend, layer, q / 64 if case.tied else q, k, v, *counts, precision=precision)

    visible = np.arange(case.keys) < (counts[0] if counts else case.keys)
    if case.causal:
        visible = visible & np.tri(case.keys, dtype=bool)
    assert_within(got, *expected(backend, q * factor, k, v, case.heads, visible, precision))


@table(ROWS, LARGE)
def test_attention(backend, case):
    assert_attends(backend, case, "fp32-sums")


@table(ROWS, LARGE)
def test_two_level_sums(geforce, case):
    assert_attends(geforce, case, "fp16")


@table(
    {
        "after-a-short-prompt": (Case(2, (5, 7), 77, 2, 40), 4),
        "after-prompts-of-several-tiles": (Case(2, (9, 15), 154, 1, 64, key_counts=(77, 154)), 16),
        "head-of-160-and-large-scores": (Case(1, (3, 6), 77, 1, 160, deviation=30), 9),
    },
    {"sd1": (Case(2, (64, 64), 77, 8, 40), 16), "sdxl": (Case(2, (32, 32), 231, 20, 64, key_counts=(77, 231)), 4)},
)
@pytest.mark.parametrize("precision", ["fp32-sums", "fp16"])
def test_extra_keys_have_their_own_softmax(backend, case, precision):
    case, extra = case
    q = normal(0, (case.batch, *case.queries, case.heads * case.size), deviation=case.deviation)
    k, v = (normal(seed, (case.batch, 1, case.keys + extra, q.shape[3])) for seed in (1, 2))
    counts = np.reshape(case.key_counts or [case.keys] * case.batch, (-1, 1, 1, 1))

    def layer(q, k, v, key_counts):
        return attention(q, k, v, heads=case.heads, key_counts=key_counts, extra_keys=extra)

    got = run(backend, layer, q, k, v, counts, precision=precision)

    index = np.arange(case.keys + extra)
    parts = (expected(backend, q, k, v, case.heads, seen, precision) for seen in (index < counts, index >= case.keys))
    assert_within(got, *map(sum, zip(*parts, strict=True)))


def test_mean(backend):
    x = normal(0, (2, 9, 15, 128), mean=3, deviation=40)
    want = x.mean((1, 2), keepdims=True)
    assert_within(
        run(backend, mean, x), want, rounding(backend, want) + summing(135, abs(x).mean((1, 2), keepdims=True))
    )


def test_two_level_sums_have_room_for_large_values(geforce):
    """The second tile's scores pass the first one's by 7 bits, so its weights must not be left at 128."""
    q, k, v = np.ones((1, 1, 2, 16)), np.zeros((1, 1, 128, 16)), np.full((1, 1, 128, 16), 200.0)
    k[:, :, 64:] = 1.25
    got = run(geforce, lambda *x: attention(*x, heads=1), q, k, v, precision="fp16")
    assert_within(got, *expected(geforce, q, k, v, 1, precision="fp16"))


@pytest.mark.parametrize("rise", [11, 15, 17, 200])
@pytest.mark.parametrize("size", [40, 64])
def test_later_keys_that_outscore_the_first_tile(backend, size, rise):
    """By so many bits: less than fp16 holds, more, and more than fp32 holds."""
    q, k, v = np.zeros((1, 1, 2, size)), np.zeros((1, 1, 300, size)), normal(0, (1, 1, 300, size))
    q[:, :, 0, 0], k[:, :, 140::7, 0], gain = 1, rise, 1 / score_scale(size)
    got = run(backend, lambda *x: attention(*x, heads=1, gain=gain), q, k, v, precision="fp32-sums")
    assert_within(got, *expected(backend, q * gain, k, v, 1))


def test_queries_keys_and_values_as_views_of_one_tensor(backend):
    x = normal(0, (2, 5, 7, 240))

    def thirds(x):
        return (x[:, :, :, start : start + 80] for start in (0, 80, 160))

    got = run(backend, lambda x: attention(*thirds(x), heads=2), x)

    assert_within(got, *expected(backend, *thirds(x), heads=2))


def test_one_half_of_a_batch_with_its_key_count(backend):
    q, k, v = normal(0, (1, 3, 4, 32)), normal(1, (2, 1, 20, 32)), normal(2, (2, 1, 20, 32))
    counts = np.reshape([20, 9], (2, 1, 1, 1))

    got = run(backend, lambda q, k, v, n: attention(q, k[1:], v[1:], heads=2, key_counts=n[1:]), q, k, v, counts)

    assert_within(got, *expected(backend, q, k[1:, :, :9], v[1:, :, :9], heads=2))
