"""What the back end interface promises about arrays and repeated runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sdcli.kernels.graph import linear, placeholder
from tests.kernels.support import assert_within, load, normal, rounding, summing, upload, weight

SHAPE = (2, 3, 5, 8)


def test_downloads_that_were_started_together_finish_on_another_thread(backend):
    values = np.random.default_rng(0).standard_normal((5, 1, 7, 3, 4), np.float32)
    with ThreadPoolExecutor(1) as other:
        for some in (values[:2], values[2:]):  # the second round reuses the first one's pinned memory
            started = [backend.start_download(backend.upload(each)) for each in some]
            assert np.array_equal([other.submit(finish).result() for finish in started], some)


def test_arrays_are_copies_in_full_precision(backend):
    values = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    given = values.copy()
    array = backend.upload(given)
    given[:] = 0

    assert_within(backend.download(array), values, 0)
    assert_within(backend.download(array[1:]), values[1:], 0)


@pytest.mark.parametrize("count", [1, 6])
def test_weighted_sum_with_numbers_and_arrays_as_weights(backend, count):
    arrays = [normal(seed, (1, 3, 7, 5)) for seed in range(count)]
    weights = [1 / 3, normal(9, (1, 3, 7, 5)), -14.6, 0.0, 1e-3, 2.0][:count]
    uploaded = [each if np.isscalar(each) else upload(backend, each) for each in weights]

    got = backend.weighted_sum(*zip(uploaded, (upload(backend, array) for array in arrays), strict=True))

    terms = np.array([factor * array for factor, array in zip(weights, arrays, strict=True)])
    assert_within(backend.download(got), terms.sum(0), summing(count, abs(terms).sum(0)))


def test_steady_work_follows_its_input_and_results_outlive_later_runs(backend):
    x, text = placeholder("x", SHAPE), placeholder("text", SHAPE, step_invariant=True)
    doubled = linear(text, weight(2 * np.eye(8)))
    program = load(backend, {"sum": x + doubled, "step_invariant": doubled})
    texts = [normal(seed, SHAPE) for seed in (0, 1)]
    uploaded = [upload(backend, each) for each in texts]
    runs = [(normal(2 + index, SHAPE), which) for index, which in enumerate((0, 0, 1, 0))]

    results = [program(x=upload(backend, values), text=uploaded[which]) for values, which in runs]

    for (values, which), result in zip(runs, results, strict=True):
        want = values + 2 * texts[which]
        assert_within(backend.download(result["sum"]), want, rounding(backend, want))
        assert_within(backend.download(result["step_invariant"]), 2 * texts[which], 0)
