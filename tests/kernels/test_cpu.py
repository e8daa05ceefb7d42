"""What is particular to the NumPy back end: its memory, and what it does only once."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from sdcli.kernels import graph
from sdcli.kernels.backend import Stage
from sdcli.kernels.cpu import convolution, operations
from sdcli.kernels.cpu.executor import CpuBackend
from sdcli.kernels.errors import MemoryShortage
from sdcli.kernels.graph import Graph, attention, conv2d, geglu, group_norm, linear, placeholder, silu, upsample
from sdcli.kernels.weights import Stored, Weight
from tests.kernels import reference
from tests.kernels.support import METHODS, assert_within, load, normal, summing, upload, weight

MIB = 1 << 20
VECTOR = (1, 1, 1, 512)


def with_budget(nbytes):
    class Limited(CpuBackend):
        budget = nbytes

    return Limited()


def chain(layers, make=weight):
    """Linear layers of 1 MiB each in float32."""
    x = placeholder("x", VECTOR)
    for seed in range(layers):
        x = linear(x, make(normal(seed, (512, 512), deviation=0.05)))
    return Graph({"y": x})


def measured_peak(backend, plan):
    tracemalloc.start()
    try:
        for name, program in backend.load(plan).programs.items():
            inputs = plan.schedules[name].graph.inputs
            program(**{key: np.ones(tensor.shape, np.float32) for key, tensor in inputs.items()})
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_kernels_stays_a_namespace_package():
    """A regular package would shadow Hugging Face's `kernels` in the checkout, and break transformers."""
    assert not (Path(graph.__file__).parent / "__init__.py").exists()


@pytest.mark.parametrize("method", METHODS)
def test_planned_memory_is_what_a_run_takes(method):
    x, ones = upsample(placeholder("x", (1, 96, 96, 32)), 192, 192), weight(np.ones(32))
    for seed in range(4):
        h = silu(group_norm(x, ones, ones, groups=8, eps=1e-5))
        x = x + geglu(conv2d(h, weight(normal(seed, (64, 32, 3, 3))), padding=1))
    backend = CpuBackend()
    plan = backend.plan({"decode": Stage(Graph({"y": x}), method)})

    assert measured_peak(backend, plan) == pytest.approx(plan.memory.peak, rel=0.1)
    assert plan.memory.peak < 40 * MIB  # all of its tensors come to 113 MiB


@pytest.mark.parametrize("channels", [32, 512])
def test_planned_memory_holds_in_int8(channels):
    x, ones, backend = placeholder("x", (1, 64, 64, 256)), weight(np.ones(256)), CpuBackend()
    h = silu(group_norm(x, ones, ones, groups=8, eps=1e-5))
    graph = Graph({"y": conv2d(h, weight(normal(0, (channels, 256, 3, 3))), padding=1)})
    plan = backend.plan({"sampling": Stage(graph, "direct", precision="int8")})

    assert plan.memory.weights == channels * (256 * 9 + 4) + 256 * 4
    assert 0.8 < measured_peak(backend, plan) / plan.memory.peak < 1.02  # a slab's tile is planned with all channels


def test_attention_never_holds_all_of_its_scores():
    x, backend = placeholder("x", (1, 64, 64, 8)), CpuBackend()
    plan = backend.plan({"decode": Stage(Graph({"y": attention(x, x, x, heads=1)}))})

    assert measured_peak(backend, plan) == pytest.approx(plan.memory.peak, rel=0.1)
    assert plan.memory.peak < 4 * MIB  # they come to 64 MiB


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("floats", [1, 1500, 9000], ids=["single-rows", "ragged-bands", "several-images"])
def test_bands_meet_without_seams(monkeypatch, method, floats):
    monkeypatch.setattr(convolution, "SCRATCH_FLOATS", floats)
    x, w, backend = normal(0, (5, 13, 9, 8)), normal(1, (8, 8, 3, 3)), CpuBackend()
    program = load(backend, {"y": conv2d(placeholder("x", x.shape), weight(w), stride=2, padding=1)}, method)

    got = program(x=upload(backend, x))["y"]

    want, magnitude = (reference.conv2d(each(x), each(w), 2, (1, 1, 1, 1)) for each in (np.asarray, abs))
    assert_within(got, want, summing(72, magnitude))


def test_only_the_running_network_is_in_float32():
    backend = CpuBackend()
    plan = backend.plan({"text": Stage(chain(6)), "sampling": Stage(chain(8))})

    assert plan.memory.weights == 8 * MIB
    assert measured_peak(backend, plan) == pytest.approx(8 * MIB, rel=0.05)


def test_quantized_weights_stay_quantized():
    def quantized(values):
        data = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType.Q8_0).reshape(-1)
        return Weight(Stored("layer.weight", values.shape, "Q8_0", data.copy))

    backend = CpuBackend()
    plan = backend.plan({"sampling": Stage(chain(16, quantized))})

    assert plan.memory.weights == 4.25 * MIB
    assert measured_peak(backend, plan) == pytest.approx(plan.memory.peak, rel=0.1)


def test_short_memory_costs_speed_and_then_is_refused():
    stages, x = {"sampling": Stage(chain(8))}, normal(0, VECTOR)
    results = []
    for backend, concessions in ((CpuBackend(), 0), (with_budget(7 * MIB), 1)):
        plan = backend.plan(stages)
        assert len(plan.concessions) == concessions
        results.append(backend.load(plan).programs["sampling"](x=upload(backend, x))["y"])

    assert_within(*results, 0)
    with pytest.raises(MemoryShortage, match=r"needs 0\.01 GiB"):
        with_budget(MIB).plan(stages)


def test_a_leaner_graph_is_built_only_when_memory_is_short():
    large, small = (Graph({"y": silu(placeholder("x", (1, side, side, 64)))}) for side in (256, 16))

    roomy = CpuBackend().plan({"sampling": Stage(large, leaner=pytest.fail)})
    tight = with_budget(8 * MIB).plan({"sampling": Stage(large, leaner=lambda: small)})

    assert roomy.memory.peak > 8 * MIB > tight.memory.peak
    assert tight.concessions == ["sampling runs in parts"]


def test_a_job_beyond_the_host_is_refused():
    with pytest.raises(MemoryShortage, match="GiB"):
        CpuBackend().plan({"decode": Stage(Graph({"y": silu(placeholder("x", (1, 1 << 16, 1 << 16, 512)))}))})


def test_steady_work_and_reading_happen_once(monkeypatch):
    calls, original, stored = [], operations.activate, weight(np.eye(512)).stored
    monkeypatch.setattr(operations, "activate", lambda *args: calls.append("silu") or original(*args))
    counted = Weight(replace(stored, read=lambda: calls.append("read") or stored.read()))
    outputs = {"y": linear(placeholder("x", VECTOR), counted) + silu(placeholder("text", VECTOR, step_invariant=True))}
    backend = CpuBackend()
    text = upload(backend, normal(0, VECTOR))

    for _ in range(2):
        program = load(backend, outputs)
        for seed in range(3):
            program(x=upload(backend, normal(seed, VECTOR)), text=text)

    assert calls == ["read", "silu", "silu"]


def test_profile_times_each_planned_layer():
    backend, x = CpuBackend(), placeholder("x", (1, 8, 8, 8))
    y = silu(conv2d(x, weight(normal(0, (8, 8, 3, 3)), "first.weight")))
    plan = backend.plan({"decode": Stage(Graph({"y": y}), "im2col")})

    timed = backend.load(plan).programs["decode"].profile(x=upload(backend, np.ones(x.shape)))

    assert [(layer.name, layer.method) for layer in plan.layers] == [
        ("first", "unfold"),
        ("first", "im2col"),
        ("silu", "silu"),
    ]
    assert [layer for layer, milliseconds in timed if milliseconds > 0] == plan.layers


def test_small_products_get_one_thread_and_the_setting_is_put_back(monkeypatch):
    blas, seen = ThreadpoolController().select(user_api="blas"), []
    if not len(blas):
        pytest.skip("this BLAS has no setting for its threads")
    monkeypatch.setattr(convolution, "_multiply", lambda *_: seen.append(blas.info()[0]["num_threads"]))
    x, w, backend = placeholder("x", (1, 1, 1024, 512)), weight(np.eye(512)), CpuBackend()
    program = load(backend, {"small": linear(x[:, :, :8], w), "large": linear(x, w)})

    with blas.limit(limits=2):
        program(x=upload(backend, np.ones(x.shape)))

    assert seen == [1, 2]
