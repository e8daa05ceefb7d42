"""Full-size networks keep every ring and queue of a real card busy, so they show races that small cases do not."""

from functools import cache

import numpy as np
import pytest

from sdcli.bench.inputs import random_inputs
from sdcli.kernels.backend import Stage
from sdcli.models.load import load_model

RUNS = 20


@cache
def graph_of(name):
    model = load_model("seeded:sd1")
    return model.unet_graph(512, 512, 77) if name == "step" else model.decoder_graph(512, 512)


@pytest.mark.large
@pytest.mark.parametrize("name", ["step", "decode"])
def test_runs_repeat_to_the_bit_and_agree_with_the_plainest_method(cuda, name):
    def results(stage, runs):
        program = cuda.load(cuda.plan({name: stage})).programs[name]
        inputs = random_inputs(cuda, stage.graph)
        return [np.concatenate([cuda.download(x) for x in program(**inputs).values()]) for _ in range(runs)]

    first, *later = results(Stage(graph_of(name)), RUNS)
    [plain] = results(Stage(graph_of(name), "im2col", precision="fp32-sums"), 1)
    assert all(np.array_equal(first, each) for each in later)
    assert np.abs(first - plain).max() < 0.03 * plain.std()  # rounding gives up to 0.012, and a race 0.5 or more
