import pytest

from sdcli.kernels.backend import Stage
from sdcli.kernels.graph import Graph, placeholder, upsample
from sdcli.kernels.planner import fuse, stage
from sdcli.kernels.planner.job import JobPlan
from sdcli.kernels.planner.nodes import Product
from tests.kernels.planner.blocks import Blocks, assert_equals_unfused, inputs_of, results

PASSES = fuse.passes_for("auto")


@pytest.mark.parametrize("count", range(len(PASSES) + 1), ids=["none", *(p.__name__ for p in PASSES)])
def test_each_pass_does_something_and_keeps_the_result(cuda, count, monkeypatch):
    graph = Blocks().unet()
    monkeypatch.setattr(stage, "passes_for", lambda method: PASSES[:count])
    plan = JobPlan({"test": stage.Draft(cuda.card, "test", graph, "auto").fastest}, {"test": 0})

    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))
    assert count == 0 or len(fuse.fuse(graph, PASSES[:count])) != len(fuse.fuse(graph, PASSES[: count - 1]))


@pytest.mark.parametrize("method", ["im2col", "direct", "implicit"])
@pytest.mark.parametrize("quantized", [False, True], ids=["fp16", "quantized"])
def test_fusions_hold_under_each_method_at_an_odd_size(cuda, method, quantized):
    graph = Blocks(quantized=quantized).unet(9, 19)
    plan = cuda.plan({"test": Stage(graph, method)})

    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))
    methods = {layer.method for layer in plan.layers}
    assert methods & {"im2col", "direct", "implicit"} == {method}
    assert ("unpack" in methods) == quantized


@pytest.mark.parametrize(("size", "folds"), [((8, 6), True), ((7, 6), False), ((8, 5), False)])
def test_upsampling_folds_only_where_both_sides_double(size, folds):
    out = Blocks().conv(upsample(placeholder("x", (1, 4, 3, 8)), *size), 8)
    assert fuse.fuse(Graph({"out": out}), PASSES)[out].doubles == folds


def test_only_the_products_of_the_context_are_hoisted():
    nodes = fuse.fuse(Blocks().unet(), PASSES)
    hoisted = [nodes[tensor] for tensor in fuse.steady_tensors(nodes) if isinstance(nodes[tensor], Product)]
    assert [len(node.convs) for node in hoisted] == [2]
