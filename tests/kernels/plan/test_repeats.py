import hashlib
from dataclasses import replace

import numpy as np
import pytest

from sdcli.kernels.cuda.plan.card import typical_card
from sdcli.kernels.cuda.plan.launch import Address, Buffer
from sdcli.kernels.cuda.plan.layouts import Matrix
from sdcli.kernels.cuda.plan.repeats import Pattern
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.runtime.memory import lay_out
from sdcli.kernels.cuda.runtime.structs import encode, encode_all
from sdcli.kernels.weights import Decomposed, LowRank
from sdcli.models.load import load_model


def as_the_card_gets_it(plan):
    def encode_map(tensor_map, address):
        return hashlib.shake_128(repr((tensor_map[1:], address)).encode()).digest(128)

    addresses = {**plan.offsets, **lay_out(plan.layouts, plan.arena_bytes)}
    arguments = encode_all([*plan.hoisted, *plan.launches], addresses, encode_map)
    return [(x.kernel, x.grid, x.threads, x.shared_bytes, x.layer, x.result, arguments[x]) for x in arguments]


@pytest.mark.parametrize(("arch", "precision"), [("sm_90", "fp16"), ("sm_86", "int8")])
def test_repeats_are_what_lowering_each_layer_would_give(monkeypatch, arch, precision):
    fused = FusedGraph(
        typical_card(arch), "test", load_model("seeded:sdxl").unet_graph(520, 768, 77), "auto", precision
    )
    repeating = fused.fastest
    monkeypatch.setattr(Pattern, "at", lambda self, addresses: None)
    afresh = fused.plan(repeating.choices)
    assert sum(bool(launch.moved) for launch in repeating.launches) > 400
    assert not any(launch.moved for launch in afresh.launches)
    assert as_the_card_gets_it(repeating) == as_the_card_gets_it(afresh)
    assert len(repeating.layers) == len(afresh.layers)


def test_operands_that_shared_a_block_must_lie_as_they_did():
    old, new, other = (Buffer(64) for _ in range(3))
    pattern = Pattern([], [Address(old), Address(old, 16)])
    assert pattern.at([Address(new, 32), Address(new, 48)]) == []
    assert pattern.at([Address(new), Address(new, 32)]) is None
    assert pattern.at([Address(new), Address(other, 16)]) is None


@pytest.mark.parametrize(("weight_type", "precision"), [(None, "fp16"), ("q8_0", "fp16"), (None, "int8")])
def test_matrices_of_one_form_are_installed_alike(weight_type, precision):
    model, named = load_model("seeded:sdxl", weight_type=weight_type), {}
    for index, (name, weight) in enumerate(model.weights.named.items()):
        low, high = (LowRank(np.ones((8, rank), "f2"), np.ones((rank, 8), "f2")) for rank in (2, 64))
        by_row, by_channel = (Decomposed(low, np.ones(8, "f4"), each, 1.0) for each in (False, True))
        patches = [(), (low,), (high,), (low, low), (by_row,), (by_channel,), ()][index % 7]
        named[name] = replace(weight, patches=patches)
    graph = replace(model, weights=replace(model.weights, named=named)).unet_graph(512, 512, 77)
    layouts = FusedGraph(typical_card("sm_90"), "test", graph, "auto", precision).fastest.layouts
    matrices, first = [layout for layout in layouts if isinstance(layout, Matrix)], {}

    for matrix in matrices:
        payloads, launches = matrix.installation(Address(matrix), Address(matrix, 2**40))
        encoded = [(x.kernel, x.grid, encode(x, lambda at: at.offset, None)) for x in launches]
        assert first.setdefault(matrix.form, (payloads.offset, encoded)) == (payloads.offset, encoded)
    assert len(first) < len(matrices) / 2
