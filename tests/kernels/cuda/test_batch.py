"""Several pictures at once give the very bytes that each gives alone."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

import sdcli
from sdcli.kernels import devices
from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Stage, interleaved
from sdcli.kernels.cuda.plan import batch, choose, products
from sdcli.kernels.cuda.plan.card import GIB, typical_card
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.plan.tiling import Choice
from sdcli.kernels.cuda.runtime.executor import CudaPlanner
from sdcli.kernels.errors import MemoryShortage
from sdcli.models.load import load_model
from tests.kernels.plan.blocks import Blocks, inputs_of, results

UNET_INPUTS = frozenset({"latent", "context", "key_counts", "vector"})
CONTROL = {"control_net": "demo", "control_mode": "control"}
seeded = cache(lambda family: load_model(f"seeded:{family}"))


def assert_as_alone(backend, stage, pictures, **fixed):
    each = [inputs_of(stage.graph, seed) | fixed for seed in range(pictures)]
    shared = {name: values for name, values in each[0].items() if stage.is_shared(name, len(values))}
    plan = backend.plan({"test": stage})
    alone = [results(backend, plan, inputs | shared) for inputs in each]

    inputs = {name: interleaved([own[name] for own in each]) for name in each[0]} | shared
    for name, got in results(backend, backend.plan({"test": replace(stage, pictures=pictures)}), inputs).items():
        assert np.isfinite(got).all() and not np.array_equal(got[0], got[1])
        assert got.tobytes() == interleaved([outputs[name] for outputs in alone]).tobytes()


@pytest.mark.parametrize("own", ["x", "context"])
def test_a_small_unet(backend, own):
    assert_as_alone(backend, Stage(Blocks().unet(6, 8), per_picture=frozenset([own])), 3)


@pytest.mark.parametrize("own", ["x", "context"])
def test_a_small_unet_in_int8(backend, own, every_eligible_layer):
    """An image's scale must come from that image alone, and a shared image's must serve every picture."""
    stage = Stage(Blocks().unet(6, 8), precision="int8", per_picture=frozenset([own]))
    assert_as_alone(backend, stage, 2)
    assert any(layer.is_int8 for layer in backend.plan({"test": stage}).layers)


def test_slices_of_rows_and_a_shared_picture(backend):
    blocks, x, hint = Blocks(), ops.placeholder("x", (1, 5, 6, 8)), ops.placeholder("hint", (1, 5, 6, 8))
    h = blocks.conv(ops.concat(x, hint), 32) + blocks.conv(hint, 32)
    both = blocks.group_norm(ops.repeat(h, 2)) + ops.placeholder("rows", (2, 1, 1, 32))
    assert_as_alone(backend, Stage(ops.Graph({"first": both[:1], "second": both[1:]}), per_picture=frozenset("x")), 2)


@pytest.mark.parametrize("method", ["direct", "implicit", "im2col"])
def test_every_tile_that_a_batch_may_take_sums_as_the_single_pictures_does(cuda, method, monkeypatch):
    """Estimates that favour other tiles in the batch show whether too much is allowed."""

    taken = set()

    def contrary(card, problem, choice):
        taken.add(choice.tile)
        return -choice.tile.rows * choice.tile.columns

    monkeypatch.setattr(batch, "total_us", contrary)
    batch.retiled.cache_clear()
    try:
        assert_as_alone(cuda, Stage(Blocks().unet(9, 19), method, per_picture=frozenset("x")), 2)
    finally:
        batch.retiled.cache_clear()
    assert len(taken) > 2


def bytes_under(backend, graph, choice):
    fused = FusedGraph(backend.card, "test", graph, "auto", "fp16")
    plan = fused.plan(dict.fromkeys(fused.problems, choice))
    return plan, results(backend, JobPlan({"test": plan}, {"test": 0}), inputs_of(graph))["out"].tobytes()


def residual_block():
    """Splits end inside a chunk's window, and the last takes the shortcut."""
    blocks, x = Blocks(), ops.placeholder("x", (4, 9, 17, 72))
    shortcut = ops.conv2d(x, blocks.matrix(192, 72, 1, 1), blocks.vector(192))
    h = blocks.conv(ops.silu(blocks.group_norm(x)), 192) + shortcut + ops.placeholder("time", (4, 1, 1, 192))
    return ops.Graph({"out": blocks.group_norm(h + ops.placeholder("residual", h.shape))})


@pytest.mark.parametrize("tile", choose.SERIAL_TILES, ids=str)
def test_splits_in_turn_give_the_bytes_of_a_join(hopper, tile):
    graph, whole = residual_block(), Choice("direct" if tile.haloed else "implicit", tile, fuses_norm=tile.haloed)
    unsplit, joined, serial = (
        bytes_under(hopper, graph, replace(whole, **splits))[1] for splits in ({}, {"splits": 3}, {"serial_splits": 3})
    )
    assert serial == joined != unsplit


@pytest.mark.parametrize(
    ("tile", "splits"),
    [(choose.SERIAL_TILES[1], 3), (choose.SERIAL_TILES[2], 1), (choose.HOPPER_TILES[-1], 1)],
    ids=str,
)
def test_paired_blocks_give_the_bytes_of_single_ones(hopper, tile, splits, monkeypatch):
    graph, choice = residual_block(), Choice("direct" if tile.haloed else "implicit", tile, splits)
    _, single = bytes_under(hopper, graph, choice)
    monkeypatch.setattr(products, "PAIRED_FLOP", 0)
    monkeypatch.setattr(products, "_walk", products._walk.__wrapped__)
    plan, paired = bytes_under(hopper, graph, choice)
    assert paired == single and any(launch.cluster == 2 for launch in plan.launches)


@pytest.mark.parametrize(("head", "queries", "pictures"), [(40, 250, 4), (64, 380, 4)])
def test_attention_whose_waves_differ_in_the_batch(cuda, head, queries, pictures):
    q, k, v = (
        ops.placeholder(name, (1, 1, count, head)) for name, count in zip("qkv", (queries, 300, 300), strict=True)
    )
    graph = ops.Graph({"out": ops.attention(q, k, v, heads=1, gain=4)})
    assert_as_alone(cuda, Stage(graph, per_picture=frozenset("qkv")), pictures)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_real_layers_keep_their_splits_moments_and_residuals(arch):
    """What the emulator's small graphs cannot reach: the launches for real shapes agree in all that orders sums."""

    def orders(pictures):
        stage = Stage(seeded("sd1").unet_graph(512, 576, 77), per_picture=UNET_INPUTS, pictures=pictures)
        launches = CudaPlanner(typical_card(arch), 80 * GIB).plan({"test": stage}).stages["test"].launches
        products = [launch for launch in launches if "weights" in launch.fields]
        return [launch.kernel for launch in products], [order(launch.fields) for launch in products]

    def order(fields):
        rows, channels = fields.get("output_rows"), fields.get("output_channels")
        cells = channels and (channels.parts, fields["cell_width"], fields["cell_height"])
        return (
            min(fields["split_steps"], fields["serial_steps"]),
            rows and rows.parts,
            cells,
            "residual_map" in fields,
            bool(fields["affine"]),
        )

    (kernels, alone), (other_kernels, together) = orders(1), orders(8)
    assert together == alone and other_kernels != kernels


@pytest.mark.large
@pytest.mark.parametrize(
    ("family", "height", "width", "guided", "pictures"),
    [("sd1", 512, 512, True, 8), ("sd1", 520, 392, False, 3), ("sdxl", 1024, 1024, True, 2)],
)
def test_real_unets(cuda, family, height, width, guided, pictures):
    stage = Stage(seeded(family).unet_graph(height, width, 77, guided=guided), per_picture=UNET_INPUTS)
    assert_as_alone(cuda, stage, pictures, key_counts=np.full((1 + guided, 1, 1, 1), 77))


def test_nothing_is_given_up_to_fit_a_batch():
    stage = Stage(Blocks().unet(64, 64), per_picture=frozenset("x"), pictures=4)
    needed = CudaPlanner(typical_card("sm_86"), GIB).plan({"test": stage}).memory.peak
    with pytest.raises(MemoryShortage, match=r"4 pictures at once .* --batch-size"):
        CudaPlanner(typical_card("sm_86"), needed - 1).plan({"test": stage})


@pytest.mark.large
@pytest.mark.parametrize("settings", [{}, CONTROL, {"cfg_scale": 1}, CONTROL | {"precision": "int8"}], ids=str)
def test_whole_pictures(cuda, monkeypatch, settings, every_eligible_layer):
    monkeypatch.setattr(devices, "open_cuda", lambda *_: cuda)
    hint = {"control_image": Image.radial_gradient("L")} if "control_net" in settings else {}
    request = sdcli.Request(
        prompt="a {fox|cat|owl}", width=72, height=64, steps=2, seed=1, batch_count=3, **settings | hint
    )
    alone, together = (
        [picture.image.tobytes() for picture in sdcli.load("demo", device="cuda", batch_size=size).stream(request)]
        for size in (1, 2)
    )
    assert together == alone and len(set(alone)) == 3
