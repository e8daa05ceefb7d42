"""Seeded data to time things on. With zeros, a GPU would draw less power and run at a higher clock."""

from math import prod

import numpy as np

from sdcli.kernels import formats
from sdcli.kernels.backend import Array, Backend
from sdcli.kernels.graph import Graph
from sdcli.kernels.weights import Bytes, Stored, Weight

_POOL = 1 << 20  # values drawn for a weight; a larger one repeats them


def random_inputs(backend: Backend, graph: Graph) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    values = {name: rng.standard_normal(tensor.shape, np.float32) for name, tensor in graph.inputs.items()}
    if "key_counts" in values:
        values["key_counts"][:] = graph.inputs["context"].shape.pixels
    return {name: backend.upload(each) for name, each in values.items()}


def random_weight(*shape: int, format: str = "F16") -> Weight:
    """Its bytes are drawn when a back end reads them."""

    def read() -> Bytes:
        rng = np.random.default_rng(0)
        if format != "F16":
            pool = _random_blocks(rng, format)
        else:
            pool = rng.normal(0, prod(shape[1:]) ** -0.5, min(_POOL, prod(shape))).astype(np.float16).view(np.uint8)
        return np.resize(pool, formats.size_in_bytes(format, prod(shape)))

    return Weight(Stored("random.weight", shape, format, read))


def _random_blocks(rng: np.random.Generator, format: str) -> Bytes:
    """Random bytes always decode as a block. Only blocks with realistic magnitudes are kept."""
    elements, size = formats.BLOCKS[format]
    blocks = rng.integers(0, 256, (_POOL // elements, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(formats.decode(format, blocks)).reshape(-1, elements).max(1)
    usable: Bytes = blocks[(largest > 0.001) & (largest < 1)]
    return usable
