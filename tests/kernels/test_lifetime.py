"""A back end outlives its models: what it keeps, what it frees, and what it makes of the memory that it finds."""

import gc
import os
import weakref
from dataclasses import replace

import pytest

from sdcli.kernels import graph as ops
from sdcli.kernels import host
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan.card import GIB, MIB
from sdcli.kernels.cuda.runtime.executor import MARGIN, CudaBackend
from sdcli.kernels.errors import MemoryShortage, PinningFailed
from sdcli.kernels.weights import Stored, Weight
from sdcli.models.containers.quantize import with_format
from tests.kernels.plan.blocks import Blocks, assert_equals_unfused, chain, inputs_of, results


def run(backend, graph):
    return results(backend, backend.plan({"test": Stage(graph)}), inputs_of(graph))


@pytest.mark.parametrize("ending", ["closed", "replaced"])
def test_nothing_of_the_last_model_is_kept(backend, ending):
    first, second = chain(0, 4, 32, 1), chain(1, 4, 32, 1)
    run(backend, first)
    files = weakref.WeakSet(first.stored)
    del first
    backend.close() if ending == "closed" else run(backend, second)
    gc.collect()
    assert not files
    assert_equals_unfused(run(backend, second), second, inputs_of(second))


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_all_memory_is_given_back(emulator, ending):
    backend = CudaBackend(device := emulator("sm_90"))
    run(backend, chain(0, 4, 32, 1))
    assert device.held_bytes()
    if ending == "closed":
        backend.close()
    else:
        del backend
    assert not device.allocations


def test_the_driver_gets_its_memory_back(gpu):
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the card to itself: run it without -n")
    memory_info = pytest.importorskip("cupy").cuda.runtime.memGetInfo
    free = []
    for seed in range(4):
        run(gpu, chain(seed, 256, 512, 8))  # 38 MiB of weights, and 64 MiB for each activation
        free.append(memory_info()[0])
        if seed == 0:  # the kernels are loaded now, and stay
            gpu.close()
            empty = memory_info()[0]
    gpu.close()
    assert empty - free[0] > 100 * MIB and max(free) - min(free) <= 4 * MIB
    assert abs(memory_info()[0] - empty) <= 4 * MIB


def test_a_program_whose_memory_is_gone_refuses_to_run(emulator):
    backend = CudaBackend(emulator("sm_90"))
    first, _ = (backend.load(backend.plan({"test": Stage(chain(seed, 4, 32, 1))})) for seed in range(2))
    with pytest.raises(ValueError, match="load its plan again"):
        first.programs["test"]()


def test_loading_another_plan_keeps_shared_weights_and_frees_the_rest(emulator):
    backend = CudaBackend(device := emulator("sm_90"))
    graphs = [chain(seed, 4, 32, 1) for seed in range(2)]
    sizes = []
    for graph in graphs * 2:
        assert_equals_unfused(run(backend, graph), graph, inputs_of(graph))
        sizes.append(device.held_bytes())
    assert len(set(sizes)) == 1

    loads = []
    backend.load(backend.plan({"again": Stage(graphs[1])}), lambda what, *_: loads.append(what))
    assert "loading" not in loads


def test_the_budget_follows_other_programs_and_not_our_own_use(emulator):
    backend, stages = CudaBackend(device := emulator("sm_90")), {"test": Stage(chain(0, 1024, 64, 1))}
    plan = backend.plan(stages)
    assert plan.memory.peak > MARGIN // 2
    backend.load(plan)
    device.total_bytes -= 20 * MIB
    assert backend.plan(stages) is plan

    backend.close()
    device.total_bytes = MARGIN + MIB
    with pytest.raises(MemoryShortage):
        backend.plan(stages)
    device.total_bytes = 2 * GIB
    assert not backend.plan(stages).concessions


def test_memory_that_cannot_be_pinned_leads_to_another_plan(emulator):
    graphs = {"small": chain(1, 5, 128, 4), "large": chain(2, 5, 128, 6)}
    stages = {name: Stage(graph) for name, graph in graphs.items()}
    budget = CudaBackend(emulator("sm_90")).plan(stages).memory.peak - 2**19
    backend = CudaBackend(device := emulator("sm_90"), budget)
    device.pinnable_bytes = 4 * MIB  # what uploads pass through, and no more
    first = backend.plan(stages)
    loaded = backend.load(first).plan
    assert first.memory.host and not loaded.memory.host and backend.plan(stages) is loaded
    for name, graph in graphs.items():
        assert_equals_unfused(results(backend, loaded, inputs_of(graph), name), graph, inputs_of(graph))


def test_a_job_that_must_pin_and_cannot_says_so(emulator):
    stages = {"test": Stage(chain(2, 5, 128, 6))}
    backend = CudaBackend(device := emulator("sm_90"), CudaBackend(device).plan(stages).memory.peak - 2**19)
    device.pinnable_bytes = 0
    with pytest.raises(PinningFailed):
        backend.load(backend.plan(stages))
    assert not device.held_bytes()


@pytest.mark.parametrize(
    "own, files",
    [
        ("0::/", {"memory.max": "5000", "memory.stat": "anon 900\nfile 3000\nshmem 100"}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000", "job/memory.stat": "anon 1000"}),
        (
            "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/",
            {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_cache 3000\ntotal_rss 1000"},
        ),
    ],
    ids=["container", "limit on a parent", "cgroup v1"],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(own, files, tmp_path, monkeypatch):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    assert host.available_bytes() == 4000


def test_networks_that_take_turns_are_quantized_on_the_card_each_time(emulator):
    def network(seed, stored_as):
        blocks, x = Blocks(seed), ops.placeholder("x", (1, 1, 4, 128))
        for _ in range(8):
            x = ops.linear(x, Weight(stored_as(with_format(blocks.matrix(128, 128).stored, "Q8_0"))))
        return Stage(ops.Graph({"out": x}))

    def outputs(stored_as):
        stages = {"first": network(0, stored_as), "second": network(1, stored_as)}
        backend = CudaBackend(device := emulator("sm_90"), CudaBackend(device).plan(stages).memory.peak - 2**17)
        plan = backend.plan(stages)
        assert plan.swaps_weights
        return [results(backend, plan, inputs_of(stages[name].graph), name)["out"].tobytes() for name in [*stages] * 2]

    on_the_card = outputs(lambda stored: replace(stored, read=None))
    assert on_the_card == outputs(lambda stored: Stored(stored.name, stored.shape, stored.format, stored.read))
