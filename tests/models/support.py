"""Running graphs, and writing small model files with the formats' own libraries."""

from functools import cache

import numpy as np
from safetensors.numpy import save_file

from sdcli.kernels.backend import Stage
from sdcli.kernels.devices import open_cpu
from sdcli.models.export import single_file_tensors
from tests.references.cases import small_model


def run(graph, **inputs):
    backend = open_cpu()
    program = backend.load(backend.plan({"only": Stage(graph)})).programs["only"]
    outputs = program(**{name: backend.upload(values) for name, values in inputs.items()})
    return {name: backend.download(array) for name, array in outputs.items()}


@cache
def _single_file_arrays(name):
    return {tensor.name: tensor.values().astype(np.float16) for tensor in single_file_tensors(small_model(name), "F16")}


def single_file_arrays(name="tiny-sd"):
    return dict(_single_file_arrays(name))


def diffusers_arrays(network, name="tiny-sd"):
    weights = small_model(name).weights.named
    prefix = "text_model." if network.startswith("text") else ""
    return {
        prefix + key.partition(".")[2]: weight.values().astype(np.float16)
        for key, weight in weights.items()
        if key.startswith(f"{network}.")
    }


def save(path, arrays, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path, metadata)
    return str(path)


def assert_same_weights(got, want):
    assert got.weights.named.keys() == want.weights.named.keys()
    for name, weight in want.weights.named.items():
        assert np.array_equal(got.weights.named[name].values().reshape(weight.shape), weight.values()), name
