"""Running a function of tensors on a back end, and comparing each element of its result within a derived bound.

Test data is made of float16 numbers, so that every back end starts from exactly the values that the reference sees.
"""

import numpy as np
import pytest

from sdcli.kernels.backend import Stage
from sdcli.kernels.graph import Graph, placeholder
from sdcli.kernels.weights import Stored, Weight

METHODS = ("im2col", "direct", "implicit")
SUM_ULP = float(np.finfo(np.float32).eps)  # every back end computes in float32


def table(rows, large=None):
    """Parametrizes a test's `case` by name."""
    marked = [pytest.param(case, id=name, marks=pytest.mark.large) for name, case in (large or {}).items()]
    return pytest.mark.parametrize("case", [pytest.param(case, id=name) for name, case in rows.items()] + marked)


def normal(seed, shape, mean=0.0, deviation=1.0):
    return np.random.default_rng(seed).normal(mean, deviation, shape).astype(np.float16).astype(np.float64)


def weight(values, name="layer.weight"):
    return Weight(Stored.of(name, values.astype(np.float16)))


def load(backend, outputs, method="auto", precision="fp32-sums"):
    """The program of a graph with those outputs."""
    return backend.load(backend.plan({"test": Stage(Graph(outputs), method, precision=precision)})).programs["test"]


def upload(backend, values):
    return backend.upload(np.asarray(values, np.float32))


def run(backend, function, *arrays, method="auto", precision="fp32-sums"):
    inputs = {f"input{index}": array for index, array in enumerate(arrays)}
    result = function(*(placeholder(name, array.shape) for name, array in inputs.items()))
    program = load(backend, {"result": result}, method, precision)
    return backend.download(program(**{name: upload(backend, array) for name, array in inputs.items()})["result"])


def rounding(backend, values):
    """One unit in the last place of each value, in the format that the back end keeps tensors in."""
    kept = np.finfo(np.float32 if backend.name == "CPU" else np.float16)
    return float(kept.eps) * np.abs(values) + float(kept.smallest_subnormal)


def summing(terms, magnitude):
    """The error of a float32 sum of so many terms, whose absolute values add up to `magnitude`.

    Roundings add up like a random walk (Higham and Mary, 2019). Each counts a whole unit, as tensor cores truncate.
    """
    return (np.sqrt(terms) + 2) * SUM_ULP * magnitude


def half_summing(terms, magnitude):
    """More for two-level sums. Each step of 64 terms is rounded to float16 up to 8 times, at its share of the magnitude."""
    return np.sqrt(8 / np.ceil(terms / 64)) * float(np.finfo(np.float16).eps) / 2 * magnitude + 2**-24


def assert_within(got, want, bound):
    assert got.shape == want.shape
    wrong = ~(np.abs(got - want) <= bound)  # written so that NaN is wrong
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        pytest.fail(
            f"{wrong.sum()} of {wrong.size} elements are wrong; the first, at {first}, is {got[first]} "
            f"and not {want[first]} +- {np.broadcast_to(bound, want.shape)[first]:.3g}"
        )
