from dataclasses import replace

import pytest

from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan import fuse, stage
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.nodes import Product
from sdcli.kernels.graph import Graph, concat, leaky_relu, linear, placeholder, repeat, scale, upsample
from sdcli.kernels.weights import Decomposed, LowRank
from tests.kernels.plan.blocks import Blocks, assert_equals_unfused, inputs_of, results

FUSIONS = fuse.fusions_for("auto")


@pytest.mark.parametrize("count", range(len(FUSIONS) + 1), ids=["none", *(p.__name__ for p in FUSIONS)])
def test_each_pass_does_something_and_keeps_the_result(cuda, count, monkeypatch):
    blocks, factor = Blocks(), placeholder("factor", (1, 1, 1, 1), step_invariant=True)
    scaled = scale(blocks.linear(placeholder("hint", (1, 1, 8, 16)), 16), factor)  # as a ControlNet's outputs are
    graph = Graph({**blocks.unet().outputs, "scaled": scaled})
    monkeypatch.setattr(fuse, "STACKED_ELEMENTS", 0)
    monkeypatch.setattr(stage, "fusions_for", lambda *_: FUSIONS[:count])
    plan = JobPlan({"test": stage.FusedGraph(cuda.card, "test", graph, "auto", "fp16").fastest}, {"test": 0})

    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))
    assert count == 0 or len(fuse.fuse(graph, FUSIONS[:count])) != len(fuse.fuse(graph, FUSIONS[: count - 1]))


@pytest.mark.parametrize("method", ["im2col", "direct", "implicit"])
@pytest.mark.parametrize("quantized", [False, True], ids=["fp16", "quantized"])
def test_fusions_hold_under_each_method_at_an_odd_size(cuda, method, quantized):
    graph = Blocks(quantized=quantized).unet(9, 19)
    plan = cuda.plan({"test": Stage(graph, method)})

    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))
    methods = {layer.method for layer in plan.layers}
    assert methods & {"im2col", "direct", "implicit"} == {method}
    assert ("unpack" in methods) == quantized


@pytest.mark.parametrize("channels", [40, 96])
def test_layers_are_composed_after_their_own_doras_and_scales(cuda, channels):
    blocks, x, h = Blocks(), placeholder("x", (2, 3, 5, 72)), placeholder("h", (1, 3, 5, channels))

    def layer(x, by_channel):
        change = LowRank(blocks.matrix(channels, 4).values(), blocks.matrix(4, x.channels).values())
        lengths = blocks.vector(x.channels if by_channel else channels, 1).values()
        patched = replace(blocks.matrix(channels, x.channels), patches=(Decomposed(change, lengths, by_channel, 1.0),))
        return linear(x, patched.scaled(0.7), blocks.vector(channels))

    graph = Graph({"out": layer(layer(x, False) + repeat(h, 2), True)})
    plan = cuda.plan({"test": Stage(graph)})

    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))
    assert ["composed" in layer.detail for layer in plan.layers if layer.flop] == [True]


def dense_blocks(height=9, width=11):
    """Two dense blocks and a doubling, as in RRDBNet."""
    conv = Blocks().conv
    x = first = conv(placeholder("x", (1, height, width, 3)), 32)
    for _ in range(2):
        joined = x
        for _ in range(3):
            joined = concat(joined, leaky_relu(conv(joined, 16), 0.2))
        x = conv(joined, 32).plus(x, 0.2) + first
    return Graph({"out": leaky_relu(conv(upsample(x, 2 * height, 2 * width), 32), 0.2)})


@pytest.mark.parametrize("on_host", [False, True], ids=["on-the-card", "on-the-host"])
def test_dense_blocks_are_products_alone(cuda, on_host):
    graph = dense_blocks()
    fused = stage.FusedGraph(cuda.card, "test", graph, "auto", "fp16")
    plan = JobPlan({"test": fused.lean(largest=0) if on_host else fused.fastest}, {"test": 0})

    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))
    assert {layer.method for layer in plan.layers if not layer.flop} <= {"convert", "reduce", "unfold"}


@pytest.mark.parametrize(("size", "folds"), [((8, 6), True), ((7, 6), False), ((8, 5), False)])
def test_upsampling_folds_only_where_both_sides_double(size, folds):
    out = Blocks().conv(upsample(placeholder("x", (1, 4, 3, 8)), *size), 8)
    assert fuse.fuse(Graph({"out": out}), FUSIONS)[out].upsamples_2x == folds


def test_only_the_products_of_the_context_are_hoisted():
    nodes = fuse.fuse(Blocks().unet(), FUSIONS)
    hoisted = [node for tensor, node in nodes.items() if tensor.step_invariant and isinstance(node, Product)]
    assert [len(node.convs) for node in hoisted] == [2]
