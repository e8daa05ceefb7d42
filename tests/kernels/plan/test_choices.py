"""Every kernel that the planner can choose, whether or not a small case would make it do so."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

from sdcli.bench import variants
from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan import attention, choose, emit, features, fuse, products
from sdcli.kernels.cuda.plan.card import TYPICAL_CARDS, Card, tensor_rates
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.plan.tiling import Choice
from sdcli.kernels.devices import offline_planner, open_cpu
from sdcli.kernels.errors import DeviceError
from sdcli.models.load import load_model
from tests.kernels.plan.blocks import Blocks, assert_equals_unfused, inputs_of, results
from tests.kernels.support import weight


def check(backend, graph, pick):
    """`pick` gives a problem's choice, or None to leave it to the planner."""
    fused = FusedGraph(backend.card, "test", graph, "auto", "fp16")
    choices = {out: pick(p) or fused.fastest.choices[out] for out, p in fused.problems.items()}
    plan = JobPlan({"test": fused.plan(choices)}, {"test": 0})
    assert_equals_unfused(results(backend, plan, inputs_of(graph)), graph, inputs_of(graph))


@cache
def cases_of(card):
    graphs = {
        name: graph for name, graph in variants.products() if name in ("residual", "plain", "upsampling", "linear")
    }
    return list(variants.cases_of(card, graphs.items(), every_choice=True))


@pytest.mark.parametrize("tile", choose.PORTABLE_TILES + choose.HOPPER_TILES, ids=lambda t: "-".join(map(str, t)))
def test_tile(cuda, tile):
    cases = [case for case in cases_of(cuda.card) if case.choice.tile == tile]
    if "emulated" in cuda.name:  # each variant is slow to build, and one width shows the other sums and im2col
        cases = [x for x in cases if tile.columns == 64 or (x.precision == "fp16" and x.choice.method != "im2col")]
    if not cases:
        pytest.skip("another card's tile")
    for seed, case in enumerate(cases):
        inputs, plan = inputs_of(case.plan.graph, seed), JobPlan({"test": case.plan}, {"test": 0})
        assert_equals_unfused(results(cuda, plan, inputs), case.plan.graph, inputs, case.precision)


@pytest.mark.parametrize("name", ["residual", "linear", "moments", "other linear"])
def test_a_kernel_for_one_set_of_features_gives_the_bits_of_that_for_any(cuda, name, monkeypatch):
    if not cuda.card.is_hopper:
        pytest.skip("only Hopper has such kernels")
    graph, found = dict(variants.products())[name], []
    for built_for in (features.built_for, lambda *_: features.ANY):
        monkeypatch.setattr(products, "built_for", built_for)
        plan = FusedGraph(cuda.card, "test", graph, "auto", "fp16").fastest
        kernels = {launch.kernel for launch in plan.launches}
        found.append((kernels, results(cuda, JobPlan({"test": plan}, {"test": 0}), inputs_of(graph))))
    (special_kernels, special), (general_kernels, general) = found
    assert special_kernels != general_kernels
    assert all((special[key] == general[key]).all() for key in general)
    assert_equals_unfused(special, graph, inputs_of(graph))


@pytest.mark.parametrize("stacks", [False, True])
def test_a_sensitive_last_convolution_is_never_rounded_to_fp16(cuda, stacks, monkeypatch):
    monkeypatch.setattr(fuse, "STACKED_ELEMENTS", 0 if stacks else 2**40)
    blocks, x = Blocks(), ops.placeholder("x", (2, 15, 19, 72))
    out = ops.conv2d(x, blocks.matrix(4, 72, 3, 3), blocks.vector(4), padding=1, sensitive=True)
    graph = ops.Graph({"first": out[:1], "second": out[1:], "read again": ops.silu(out)})
    got, want = (results(each, each.plan({"test": Stage(graph)}), inputs_of(graph)) for each in (cuda, open_cpu()))
    assert_equals_unfused(got, graph, inputs_of(graph))
    assert max(abs(got[name] - want[name]).max() for name in ("first", "second")) < 2e-5  # fp16 would be 1e-3 off


@pytest.mark.parametrize("method", ["direct", "implicit"])
@pytest.mark.parametrize("circular", [False, True])
def test_a_last_convolution_with_stacked_rows(cuda, method, circular, monkeypatch):
    monkeypatch.setattr(fuse, "STACKED_ELEMENTS", 0)
    blocks, x = Blocks(), ops.placeholder("x", (2, 15, 19, 72))
    h = ops.silu(blocks.group_norm(x))
    taps = weight(blocks.rng.normal(0, 0.04, (3, 72, 3, 3)))
    out = ops.conv2d(ops.wrap(h, 1) if circular else h, taps, blocks.vector(3), padding=0 if circular else 1)
    graph = ops.Graph({"out": out})
    plan = cuda.plan({"test": Stage(graph, method)})
    assert any("stacked rows" in layer.detail for layer in plan.layers)
    assert_equals_unfused(results(cuda, plan, inputs_of(graph)), graph, inputs_of(graph))


def test_long_launches_go_in_pieces(cuda, monkeypatch):
    graph = Blocks().unet(20, 24)
    card = replace(cuda.card, multiprocessors=2)
    whole = FusedGraph(card, "test", graph, "auto", "fp16").fastest
    monkeypatch.setattr(emit, "LONGEST_LAUNCH_MS", 0.002)
    pieces = FusedGraph(card, "test", graph, "auto", "fp16").fastest
    assert len(pieces.launches) > len(whole.launches) or cuda.card.is_hopper
    want, got = (results(cuda, JobPlan({"test": plan}, {"test": 0}), inputs_of(graph)) for plan in (whole, pieces))
    assert (got["out"] == want["out"]).all()


@pytest.mark.parametrize("graph, side", [("decoder_graph", 2048), ("encoder_graph", 4096)])
def test_no_launch_nears_the_watchdog_without_tensor_cores(graph, side):
    name = "NVIDIA GeForce GTX 1650"
    card = Card(name, 75, 14, 1665, *tensor_rates(name, 75), 128e3, 2**20)
    plan = FusedGraph(card, "test", getattr(load_model("seeded:sd1"), graph)(side, side), "auto", "fp16").fastest
    launches = Counter(id(launch.layer) for launch in plan.launches)
    assert max(layer.estimate_ms for layer in plan.layers) > 2000
    assert max(layer.estimate_ms / launches[id(layer)] for layer in plan.layers) < 500


def test_panels_cover_every_tile_once(cuda):
    """With no L2 to speak of, seven tiles go in panels of two, the last of which is narrower."""
    blocks, x = Blocks(), ops.placeholder("x", (1, 1, 1100, 8))
    graph = ops.Graph({"out": blocks.linear(x, 7 * 32)})
    fused = FusedGraph(replace(cuda.card, l2_bytes=0, multiprocessors=2), "test", graph, "auto", "fp16")
    plan = fused.plan({out: Choice("gemm", choose.PORTABLE_TILES[0]) for out in fused.problems})
    assert [2, 1] in [launch.fields.get("panel_widths") for launch in plan.launches]
    assert_equals_unfused(
        results(cuda, JobPlan({"test": plan}, {"test": 0}), inputs_of(graph)), graph, inputs_of(graph)
    )


def test_thin_tile(cuda):
    blocks, x = Blocks(), ops.placeholder("x", (2, 61, 37, 3))
    h = blocks.conv(x, 72, size=5, stride=2) + ops.placeholder("time", (2, 1, 1, 72))
    check(cuda, ops.Graph({"out": blocks.group_norm(h)}), lambda problem: Choice("direct", choose.THIN_TILE))


@pytest.mark.parametrize("warpgroups", attention.WAVE_COSTS)
@pytest.mark.parametrize("keys", [77, 300])
def test_attention_tile(cuda, warpgroups, keys, monkeypatch):
    monkeypatch.setattr(attention, "WIDEST_HEADS", {warpgroups: attention.WIDEST_HEADS[warpgroups]})
    q, k, v = (ops.placeholder(name, (2, 1, 270 if name == "q" else keys, 80)) for name in "qkv")
    check(cuda, ops.Graph({"out": ops.attention(q, k, v, heads=2)}), None)


@pytest.mark.parametrize(("band", "splits"), [(1, 1), (4, 3)])
def test_im2col_in_bands(cuda, band, splits):
    tile = (choose.HOPPER_TILES if cuda.card.is_hopper else choose.PORTABLE_TILES)[1]

    def pick(problem):
        return None if problem.is_linear or problem.phases > 1 else Choice("im2col", tile, splits, band=band)

    check(cuda, dict(variants.products())["residual"], pick)


@pytest.mark.parametrize("arch", TYPICAL_CARDS)
def test_auto_is_estimated_no_slower_than_any_forced_method(arch):
    graph, planner = Blocks().unet(96, 64, channels=128), offline_planner(arch)
    auto, *forced = (
        sum(layer.estimate_ms for layer in planner.plan({"test": Stage(graph, method)}).layers)
        for method in ("auto", "im2col", "direct", "implicit")
    )
    assert auto <= (1 + choose.NEGLIGIBLE) * min(forced)


@pytest.mark.parametrize(
    ("arch", "head", "tied"), [("sm_86", 768, False), ("sm_75", 960, False), ("sm_80", 1056, True)]
)
def test_a_head_too_wide_for_the_card_is_refused(arch, head, tied):
    q, k, v = (ops.placeholder(name, (1, 1, 64, head)) for name in "qkv")
    graph = ops.Graph({"out": ops.attention(q, k, k if tied else v, heads=1)})
    with pytest.raises(DeviceError, match=f"heads of {head} channels"):
        offline_planner(arch, None).plan({"test": Stage(graph)})
