"""Small graphs with the patterns of the real networks, and a comparison with the unfused graph in NumPy."""

import gguf
import numpy as np

from sdcli.bench.check import INT8_TOLERANCE
from sdcli.bench.variants import Layers
from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage
from sdcli.kernels.devices import open_cpu
from sdcli.kernels.weights import Stored, Weight
from tests.kernels.support import assert_within, upload

HALF_ULP = float(np.finfo(np.float16).eps)


class Blocks(Layers):
    def __init__(self, seed=0, quantized=False):
        super().__init__(seed)
        self.quantized = quantized

    def linear(self, x, channels):
        if not self.quantized or x.channels % 32:
            return super().linear(x, channels)
        values = self.rng.normal(0, x.channels**-0.5, (channels, x.channels)).astype(np.float32)
        data = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0).reshape(-1)
        return ops.linear(x, Weight(Stored("layer.weight", values.shape, "Q8_0", lambda: data)), self.vector(channels))

    def residual(self, x, time, channels):
        h = self.conv(ops.silu(self.group_norm(x)), channels) + self.linear(time, channels)
        h = self.conv(ops.silu(self.group_norm(h)), channels)
        return h + (x if x.channels == channels else self.conv(x, channels, size=1))

    def attend(self, x, context):
        q, k, v = (self.linear(source, x.channels) for source in (x, context, context))
        return self.linear(ops.attention(q, k, v, heads=x.channels // 8 if x.channels % 32 else 2), x.channels)

    def transformer(self, x, context):
        h = self.linear(self.group_norm(x), x.channels)
        normed = self.layer_norm(h)
        h = ops.repeat(h + self.attend(normed, normed), context.shape.batch)
        h = h + self.attend(self.layer_norm(h), context)
        h = h + self.linear(ops.geglu(self.linear(self.layer_norm(h), 2 * x.channels)), x.channels)
        return self.linear(h, x.channels) + ops.repeat(x, context.shape.batch)

    def unet(self, height=10, width=12, channels=64):
        """Every pattern that a pass looks for."""
        time = ops.silu(self.linear(ops.sinusoid(ops.placeholder("time", (1, 1, 1, 1)), 32), 32))
        context = ops.placeholder("context", (2, 1, 5, 32), step_invariant=True)
        skip = self.conv(ops.placeholder("x", (1, height, width, 4)), channels)
        h = self.transformer(self.residual(self.conv(skip, 32, stride=2), time, 32), context)
        h = self.conv(ops.upsample(h, height, width), channels)
        h = self.residual(ops.concat(h, ops.repeat(skip, 2)), time, 40)
        return ops.Graph({"out": self.conv(ops.silu(self.group_norm(h)), 3)})


def chain(seed, side, channels, layers):
    blocks, x = Blocks(seed), ops.placeholder("x", (1, side, side, 4))
    x = blocks.conv(x, channels)
    for _ in range(layers):
        x = x + blocks.conv(ops.silu(blocks.group_norm(x)), channels)
    return ops.Graph({"out": blocks.conv(x, 3)})


def inputs_of(graph, seed=1):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0.5, 1, x.shape).astype(np.float16) for name, x in graph.inputs.items()}


def results(backend, plan, inputs, stage="test"):
    outputs = backend.load(plan).programs[stage](**{name: upload(backend, x) for name, x in inputs.items()})
    return {name: backend.download(array) for name, array in outputs.items()}


def assert_equals_unfused(got, graph, inputs, precision="fp16"):
    """Each operation may add a rounding at the size of the largest value, and those add up like a random walk."""
    cpu = open_cpu()
    share = INT8_TOLERANCE if precision == "int8" else HALF_ULP * np.sqrt(len(graph.tensors))
    for name, want in results(cpu, cpu.plan({"test": Stage(graph, precision=precision)}), inputs).items():
        assert_within(got[name], want, share * np.abs(want).max())
