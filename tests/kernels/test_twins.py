"""Another LoRA gives a graph's twin: its weights take the old ones' places, and its launches are the old ones."""

from dataclasses import replace

import numpy as np
import pytest

from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan.twins import Twins
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.kernels.weights import Kronecker, LowRank, Stored, Weight
from tests.kernels.plan.blocks import Blocks, assert_equals_unfused, chain, inputs_of, results


def rebuilt(graph, change):
    tensors = {}
    for tensor in graph.tensors:
        values = {name: getattr(tensor.op, name) for name in tensor.op.__match_args__}
        op = replace(tensor.op, **{name: change(x) for name, x in values.items() if isinstance(x, Weight)})
        tensors[tensor] = ops.Tensor(op, tuple(tensors[source] for source in tensor.inputs), tensor.shape)
    return ops.Graph({name: tensors[tensor] for name, tensor in graph.outputs.items()})


def with_lora(graph, strength, rank=2, vectors=True):
    """It changes the linear layers and the vectors."""
    rng = np.random.default_rng(0)

    def change(weight):
        def factor(*shape):
            return rng.normal(0, 0.1, shape).astype(np.float32)

        if len(weight.shape) == 1 and not vectors:
            return weight
        if len(weight.shape) == 1:
            return replace(weight, patches=(Kronecker(np.ones((1, 1), "f4"), factor(*weight.shape, 1), strength),))
        patch = LowRank(factor(weight.shape[0], rank), factor(rank, weight.shape[1]), strength)
        return replace(weight, patches=(patch,)) if len(weight.shape) == 2 else weight

    return rebuilt(graph, change)


def run(backend, graph, precision="fp16"):
    plan = backend.plan({"test": Stage(graph, precision=precision)})
    return results(backend, plan, inputs_of(plan.stages["test"].graph))["out"]


@pytest.mark.parametrize(("quantized", "precision"), [(False, "fp16"), (True, "fp16"), (True, "int8")])
def test_each_lora_gives_the_values_of_a_fresh_load(cuda, quantized, precision, every_eligible_layer):
    """The first has composed weights, the second unpacks them for each product, and the third rounds them at load."""
    plain = Blocks(quantized=quantized).unet(4, 4, 32)
    graphs = [with_lora(plain, 1), with_lora(plain, -0.5), plain, with_lora(plain, 1, rank=5)]
    in_turn = [run(cuda, graph, precision) for graph in graphs]

    assert len({values.tobytes() for values in in_turn}) == len(graphs)
    for graph, values in zip(graphs[1:], in_turn[1:], strict=True):
        cuda.close()
        np.testing.assert_array_equal(values, run(cuda, graph, precision))
    if precision == "fp16":  # in int8, ties add up over so many layers. test_int8.py checks a LoRA in one
        assert_equals_unfused({"out": in_turn[-1]}, graphs[-1], inputs_of(plain))


def test_vectors_that_a_lora_leaves_alone_are_not_read_again(emulator, monkeypatch):
    backend, plain = CudaBackend(emulator("sm_90")), Blocks().unet(4, 4, 32)
    run(backend, plain)
    patched = with_lora(plain, 1, vectors=False)
    with monkeypatch.context() as patching:
        patching.setattr(Stored, "values", None)
        values = run(backend, patched)
    assert_equals_unfused({"out": values}, patched, inputs_of(plain))


@pytest.mark.parametrize("pictures", [1, 2])
def test_a_twin_is_not_captured_and_takes_no_more_memory(emulator, monkeypatch, pictures):
    backend, plain = CudaBackend(device := emulator("sm_90")), Blocks().unet(10, 12)
    backend.load(backend.plan({"test": Stage(plain, pictures=pictures)}))
    held, totals = {x for x in device.allocations if not x.on_host}, []
    monkeypatch.setattr(device, "capture", None)
    for graph in (with_lora(plain, 1), with_lora(plain, 0.5), plain):
        plan = backend.plan({"test": Stage(graph, pictures=pictures)})
        backend.load(plan, lambda task, done, total: totals.append(total) if task == "loading" else None)
    assert held == {x for x in device.allocations if not x.on_host} and totals


def test_weights_that_a_lora_leaves_alone_are_not_uploaded(emulator):
    backend, plain = CudaBackend(emulator("sm_90")), chain(0, 4, 32, 2)
    last, totals = plain.outputs["out"].op.weight, set()
    patch = LowRank(np.ones((3, 1), "f4"), np.ones((1, 32 * 9), "f4"))
    run(backend, plain)

    plan = backend.plan({"test": Stage(rebuilt(plain, lambda x: replace(x, patches=(patch,)) if x is last else x))})
    backend.load(plan, lambda task, done, total: totals.add(total) if task == "loading" else None)

    assert totals == {layout.nbytes for layout in plan.resident if layout.stored is last.stored}


def test_graphs_that_differ_in_more_than_patches_are_no_twins():
    blocks, x, y = Blocks(), ops.placeholder("x", (1, 1, 4, 32)), ops.placeholder("y", (1, 1, 4, 32))
    weight = blocks.matrix(32, 32)
    patched = replace(weight, patches=(LowRank(np.ones((32, 1), "f4"), np.ones((1, 32), "f4")),))

    def graph(first=weight, second=weight, gain=1.0, addend=x, name="out"):
        return ops.Graph({name: (ops.linear(ops.linear(x, first), second) + y).plus(addend, gain)})

    twins = Twins(16)
    assert twins.find(original := graph()) is None
    assert twins.original(graph(patched, patched)) is original
    others = [
        graph(blocks.matrix(32, 32)),
        graph(weight.scaled(2)),
        graph(patched),  # one layout cannot hold both
        graph(gain=2.0),
        graph(addend=y),
        graph(name="other"),
    ]
    assert [twins.find(other) for other in others] == [None] * len(others)
