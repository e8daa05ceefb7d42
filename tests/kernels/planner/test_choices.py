"""Every kernel that the planner can choose, whether or not a small case would make it do so."""

import pytest

from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage
from sdcli.kernels.devices import imagine_cuda
from sdcli.kernels.planner import choose
from sdcli.kernels.planner.card import TYPICAL_CARDS
from sdcli.kernels.planner.job import JobPlan
from sdcli.kernels.planner.stage import Draft
from sdcli.kernels.planner.tiling import Choice
from tests.kernels.planner.blocks import Blocks, assert_equals_unfused, inputs_of, results


def check(backend, graph, pick, monkeypatch):
    """`pick` gives a problem's choice, or None to leave it to the planner."""
    own = choose.options

    def options(card, problem, method):
        choice = pick(problem)
        return [choose.Option(1, 0, choice)] if choice else own(card, problem, method)

    monkeypatch.setattr(choose, "options", options)
    plan = JobPlan({"test": Draft(backend.card, "test", graph, "auto").fastest}, {"test": 0})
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
def test_tile(cuda, tile, splits, monkeypatch):
    if tile.hopper != cuda.card.is_hopper:
        pytest.skip("another card's tile")

    def for_convolutions(problem):
        if not problem.is_linear:
            return Choice("direct" if tile.haloed else "implicit", tile, splits, tile.haloed and problem.normalizes)

    check(cuda, convolutions(), for_convolutions, monkeypatch)
    if not tile.haloed:
        monkeypatch.undo()
        check(cuda, linears(), lambda problem: Choice("gemm", tile, splits), monkeypatch)


@pytest.mark.parametrize(("band", "splits"), [(1, 1), (4, 3)])
def test_im2col_in_bands(cuda, band, splits, monkeypatch):
    tile = (choose.HOPPER_TILES if cuda.card.is_hopper else choose.PORTABLE_TILES)[1]

    def pick(problem):
        return None if problem.is_linear or problem.phases > 1 else Choice("im2col", tile, splits, band=band)

    check(cuda, convolutions(), pick, monkeypatch)


@pytest.mark.parametrize("arch", TYPICAL_CARDS)
def test_auto_is_estimated_no_slower_than_any_forced_method(arch):
    graph, planner = Blocks().unet(96, 64, channels=128), imagine_cuda(arch)
    auto, *forced = (
        sum(layer.estimate_ms for layer in planner.plan({"test": Stage(graph, method)}).layers)
        for method in ("auto", "im2col", "direct", "implicit")
    )
    assert auto <= (1 + choose.NEGLIGIBLE) * min(forced)
