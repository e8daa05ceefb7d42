import re
from itertools import combinations, product
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan.card import typical_card
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.launch import Buffer
from sdcli.kernels.cuda.plan.layouts import Matrix
from sdcli.kernels.cuda.plan.place import place
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.runtime.executor import CudaBackend, CudaPlanner
from sdcli.kernels.devices import offline_planner
from sdcli.kernels.errors import MemoryShortage
from sdcli.models.load import load_model
from tests.kernels.plan.blocks import Blocks, assert_equals_unfused, chain, inputs_of, results


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 12), st.integers(0, 6)), max_size=25))
def test_live_buffers_never_overlap(rows):
    spans = {Buffer(size): (first, first + length) for size, first, length in rows}
    offsets, size = place(spans)
    assert all(0 <= offsets[block] <= size - block.nbytes and offsets[block] % 256 == 0 for block in spans)
    for a, b in combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_a_large_unet_leaves_no_gap_in_its_arena(arch):
    """Its buffers are 179 MiB at their peak. With the largest placed first, they take 198."""
    graph = load_model("seeded:sd1").unet_graph(1024, 1024, 77)
    assert FusedGraph(typical_card(arch), "step", graph, "auto", "fp16").fastest.arena_bytes < 180 * 2**20


def random_graph(seed):
    """Any earlier tensor may be read again, so patterns overlap and break in ways that no network shows."""
    blocks = Blocks(seed, quantized=seed % 3 == 0)
    rng = blocks.rng
    shape = (rng.integers(1, 3), rng.integers(1, 12), rng.integers(1, 12))
    tensors = [
        ops.placeholder(name, (*map(int, shape), 64), step_invariant=name == "step_invariant")
        for name in ("step_invariant", "x")
    ]

    def width():
        return int(rng.choice([12, 32, 64]))

    def like(x, axes=4):
        found = [other for other in tensors if other.shape[:axes] == x.shape[:axes]]
        return found[rng.integers(len(found))]

    def attend(x, context):
        return blocks.attend(blocks.layer_norm(x), blocks.group_norm(context))

    steps = [
        lambda x: blocks.conv(x, width(), int(rng.choice([1, 3])), int(rng.choice([1, 1, 2]))),
        lambda x: blocks.linear(x, width()),
        lambda x: blocks.conv(x, x.channels) + like(x),
        lambda x: blocks.conv(x, 32) + blocks.conv(like(x, 3), 32, size=1),
        lambda x: blocks.conv(ops.silu(blocks.group_norm(x)), width()),
        lambda x: blocks.linear(blocks.layer_norm(x), width()),
        lambda x: blocks.conv(ops.upsample(x[:, :5, :5], 2 * min(x.shape.height, 5), 2 * min(x.shape.width, 5)), 32),
        # Products of activations double a rounding error. As in real networks, a norm and a residual keep it in check.
        lambda x: x + blocks.linear(ops.geglu(blocks.linear(blocks.layer_norm(x), 64)), x.channels),
        lambda x: x + blocks.linear(attend(blocks.linear(x, 32), like(x, 1)), x.channels),
        lambda x: ops.concat(x, like(x, 3)),
        lambda x: x + like(x),
        lambda x: ops.repeat(x, 2),
        ops.silu,
        blocks.group_norm,
        blocks.layer_norm,
    ]
    for _ in range(12):
        tensors.append(steps[rng.integers(len(steps))](tensors[-min(rng.geometric(0.6), len(tensors))]))
    return ops.Graph({f"out{i}": tensors[i] for i in (-1, -2, int(rng.integers(2, 12)))})


@pytest.mark.parametrize(("seed", "precision"), [*product(range(48), ["fp16"]), *product(range(50, 58), ["int8"])])
def test_a_random_graph_keeps_its_budget_and_its_result(seed, precision, emulator, every_eligible_layer):
    graph, arch, share = random_graph(seed), ("sm_75", "sm_90")[seed // 4 % 2], Random(seed).uniform(0.5, 1.1)
    stages = {"test": Stage(graph, ("auto", "im2col", "direct", "implicit")[seed % 4], precision=precision)}
    budget = int(share * CudaBackend(emulator(arch)).plan(stages).memory.peak)
    backend = CudaBackend(device := emulator(arch), budget)
    try:
        plan = backend.plan(stages)
    except MemoryShortage:
        assert share < 1
        return
    assert_equals_unfused(results(backend, plan, inputs_of(graph)), graph, inputs_of(graph), precision)
    assert device.peak_bytes == plan.memory.peak <= budget


def test_each_rung_gives_the_same_result(cuda):
    graphs = {"heavy": chain(1, 5, 64, 8), "large": chain(2, 53, 32, 1)}
    stages = {name: Stage(graph) for name, graph in graphs.items()}
    plan = cuda.plan(stages)
    for rung in ["weights streamed", "one network on the card at a time", "activations kept on the host"]:
        while rung not in "; ".join(plan.concessions) or (rung.startswith("one") and not plan.streamed):
            plan = CudaPlanner(cuda.card, plan.memory.peak - 1).plan(stages)
        for name in [*graphs, "heavy"]:
            inputs = inputs_of(graphs[name])
            assert_equals_unfused(results(cuda, plan, inputs, name), graphs[name], inputs)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_composed_and_rounded_weights_may_be_swapped_and_streamed(cuda, precision, every_eligible_layer):
    graph = Blocks().unet(4, 4, 32)
    fused, inputs = FusedGraph(cuda.card, "test", graph, "auto", precision), inputs_of(graph)
    matrices = frozenset(layout for layout in fused.leanest.layouts if isinstance(layout, Matrix))
    assert any(matrix.int8 if precision == "int8" else matrix.composed for matrix in matrices)

    def out(plan, swaps=False):
        cuda.close()
        return results(cuda, JobPlan({"test": plan}, {"test": 0}, swaps), inputs)["out"].tobytes()

    assert out(fused.lean()) == out(fused.lean(), swaps=True) == out(fused.lean(matrices, 2**14, largest=0), swaps=True)


def test_a_leaner_graph_is_taken_when_it_ends_the_shortage():
    blocks, x = Blocks(), ops.placeholder("x", (2, 256, 256, 4))
    wide, narrow = blocks.conv(x, 64).op, blocks.conv(ops.placeholder("", (1, 1, 1, 64)), 4).op

    def network(x):
        return ops.conv2d(ops.conv2d(x, wide.weight, padding=1), narrow.weight, padding=1)

    both, sequential_cfg = network(x), ops.Graph({"a": network(x[:1]), "b": network(x[1:])})
    stages = {"test": Stage(ops.Graph({"a": both[:1], "b": both[1:]}), leaner=lambda: sequential_cfg)}
    budget = int(0.8 * offline_planner("sm_86").plan(stages).memory.peak)
    assert offline_planner("sm_86", budget).plan(stages).concessions == ("test: guidance halves in turn",)


def test_the_largest_network_stays_while_streaming_the_others_is_enough():
    stages = {"small": Stage(chain(1, 5, 128, 4)), "large": Stage(chain(2, 5, 128, 6))}
    whole = offline_planner("sm_86").plan(stages)
    plan = offline_planner("sm_86", whole.memory.peak - 2**19).plan(stages)
    assert not plan.swaps_weights and plan.stages["small"].streamed and not plan.stages["large"].streamed

    with_no_host_memory = CudaPlanner(typical_card("sm_86"), whole.memory.peak - 2**19, 0).plan(stages)
    assert with_no_host_memory.swaps_weights and not with_no_host_memory.memory.host


def test_a_transient_stage_gives_its_room_up_and_runs_again(cuda):
    stages = {"once": Stage(chain(1, 5, 64, 2), transient=True), "often": Stage(chain(2, 5, 64, 1))}
    plan = cuda.plan(stages)
    assert plan.memory.weights == cuda.plan({"often": stages["often"]}).memory.weights and not plan.concessions
    for name in ("once", "often", "once"):
        inputs = inputs_of(graph := stages[name].graph)
        assert_equals_unfused(results(cuda, plan, inputs, name), graph, inputs)


def test_a_job_that_cannot_fit_the_host_is_refused_with_the_cap_as_it_was_given():
    with pytest.raises(MemoryShortage, match=r"within 0\.30 GiB on the card this job needs 0\.\d GiB of the host's"):
        CudaPlanner(typical_card("sm_86"), int(0.3 * 2**30), 2**20).plan({"test": Stage(chain(0, 2048, 32, 1))})


def test_keys_and_values_are_the_last_to_leave_the_card():
    blocks, x = Blocks(), ops.placeholder("x", (1, 128, 128, 4))
    x = blocks.linear(x, 64)
    stages = {"test": Stage(ops.Graph({"out": blocks.linear(blocks.attend(x, x) + x, 4)}))}
    plan = offline_planner("sm_86").plan(stages)
    plan = offline_planner("sm_86", plan.memory.peak - 2**20).plan(stages).stages["test"]
    (attention,) = (launch for launch in plan.launches if "k" in launch.fields)
    assert plan.host_offsets and attention.fields["k"].data.block in plan.offsets


@pytest.mark.parametrize("side", [1800, 2048, 2300])
def test_a_job_that_cannot_fit_is_refused_with_an_amount_that_is_enough(side):
    stages = {"test": Stage(chain(0, side, 32, 1))}
    with pytest.raises(MemoryShortage, match="needs at least") as refusal:
        offline_planner("sm_86", 2**20).plan(stages)
    needed = float(re.search(r"at least ([\d.]+) GiB", str(refusal.value))[1])
    assert offline_planner("sm_86", int(needed * 2**30)).plan(stages).memory.peak > (needed - 0.01) * 2**30
