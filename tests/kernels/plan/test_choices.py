"""Every kernel that the planner can choose, whether or not a small case would make it do so."""

import pytest

from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan import attention, choose
from sdcli.kernels.cuda.plan.card import TYPICAL_CARDS
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.nodes import Product
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.devices import offline_planner
from tests.kernels.plan.blocks import Blocks, assert_equals_unfused, inputs_of, results


def check(backend, graph, pick):
    """`pick` gives a problem's choice, or None to leave it to the planner."""
    fused = FusedGraph(backend.card, "test", graph, "auto")
    problems = {out: Problem.of(node, out) for out, node in fused.nodes.items() if isinstance(node, Product)}
    choices = {out: pick(p) or choose.options(backend.card, p, "auto")[0].choice for out, p in problems.items()}
    plan = JobPlan({"test": fused.plan(choices)}, {"test": 0})
    assert_equals_unfused(results(backend, plan, inputs_of(graph)), graph, inputs_of(graph))


def convolutions():
    """Norm of two sources, shortcut, addend, phases and moments, with ragged rows, columns and channels."""
    blocks, x = Blocks(), ops.placeholder("x", (2, 9, 17, 64))
    joined = ops.concat(x, blocks.conv(x[:, :, :, :8], 24, size=1))
    h = blocks.conv(ops.silu(blocks.group_norm(joined)), 168) + blocks.conv(joined, 168, size=1)
    h = h + ops.placeholder("time", (2, 1, 1, 168))
    doubled = blocks.conv(ops.upsample(x[:1, :5], 10, 34), 40)
    return ops.Graph({"h": blocks.group_norm(h), "doubled": blocks.group_norm(doubled)})


def linears():
    blocks, x = Blocks(), ops.placeholder("x", (1, 1, 300, 200))
    h = blocks.linear(x, 168) + x[:, :, :, 8:176]
    return ops.Graph({"out": ops.geglu(blocks.linear(blocks.layer_norm(h), 192))})


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("tile", choose.PORTABLE_TILES + choose.HOPPER_TILES, ids=lambda t: "-".join(map(str, t)))
def test_tile(cuda, tile, splits):
    if (tile.kernel == "hopper") != cuda.card.is_hopper:
        pytest.skip("another card's tile")

    def for_convolutions(problem):
        if not problem.is_linear:
            return Choice("direct" if tile.haloed else "implicit", tile, splits, tile.haloed and problem.normalizes)

    check(cuda, convolutions(), for_convolutions)
    if not tile.haloed:
        check(cuda, linears(), lambda problem: Choice("gemm", tile, splits))


def test_thin_tile(cuda):
    blocks, x = Blocks(), ops.placeholder("x", (2, 61, 37, 3))
    h = blocks.conv(x, 72, size=5, stride=2) + ops.placeholder("time", (2, 1, 1, 72))
    check(cuda, ops.Graph({"out": blocks.group_norm(h)}), lambda problem: Choice("direct", choose.THIN_TILE))


@pytest.mark.parametrize("warpgroups", attention.WAVE_COSTS)
@pytest.mark.parametrize("keys", [77, 300])
def test_attention_tile(cuda, warpgroups, keys, monkeypatch):
    monkeypatch.setattr(attention, "WAVE_COSTS", {warpgroups: 1})
    q, k, v = (ops.placeholder(name, (2, 1, 270 if name == "q" else keys, 80)) for name in "qkv")
    check(cuda, ops.Graph({"out": ops.attention(q, k, v, heads=2)}), None)


@pytest.mark.parametrize(("band", "splits"), [(1, 1), (4, 3)])
def test_im2col_in_bands(cuda, band, splits):
    tile = (choose.HOPPER_TILES if cuda.card.is_hopper else choose.PORTABLE_TILES)[1]

    def pick(problem):
        return None if problem.is_linear or problem.phases > 1 else Choice("im2col", tile, splits, band=band)

    check(cuda, convolutions(), pick)


@pytest.mark.parametrize("arch", TYPICAL_CARDS)
def test_auto_is_estimated_no_slower_than_any_forced_method(arch):
    graph, planner = Blocks().unet(96, 64, channels=128), offline_planner(arch)
    auto, *forced = (
        sum(layer.estimate_ms for layer in planner.plan({"test": Stage(graph, method)}).layers)
        for method in ("auto", "im2col", "direct", "implicit")
    )
    assert auto <= (1 + choose.NEGLIGIBLE) * min(forced)
