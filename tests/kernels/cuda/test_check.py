import json
import re
from dataclasses import replace
from functools import cache
from itertools import product
from typing import get_args

import pytest

from sdcli.bench import check, variants
from sdcli.commands import check as command
from sdcli.commands.app import main
from sdcli.kernels import devices
from sdcli.kernels.backend import Precision
from sdcli.kernels.cuda.plan import features
from sdcli.kernels.cuda.plan.card import typical_card
from sdcli.kernels.cuda.plan.choose import HOPPER_TILES, candidates
from sdcli.kernels.cuda.plan.launch import View
from sdcli.kernels.cuda.plan.products import multiply
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.runtime.structs import sources
from sdcli.kernels.errors import DeviceError
from sdcli.models.load import load_model

ARCHS = ["sm_75", "sm_86", "sm_90"]


@cache
def covered(arch):
    return set(check.ARRAY_OPERATIONS).union(*(case.kernels for case in variants.cases(typical_card(arch))))


@cache
def real_graphs():
    sd1, sdxl, demo = map(load_model, ("seeded:sd1", "seeded:sdxl", "demo"))
    return [
        *(sd1.unet_graph(512, 768, 77), sd1.unet_graph(64, 64, 154), sdxl.unet_graph(1024, 1024, 77), sd1.text_graph(1)),
        *(sd1.decoder_graph(side, side) for side in (64, 1024)), sd1.encoder_graph(512, 512),
        *(demo.unet_graph(256, 256, 77), demo.decoder_graph(256, 256)),
    ]  # fmt: skip


@pytest.mark.parametrize("arch", ARCHS)
def test_the_cases_cover_all_that_real_networks_can_be_given(arch):
    for precision in get_args(Precision):
        for graph in real_graphs():
            fused = FusedGraph(typical_card(arch), "test", graph, "auto", precision)
            card = fused.card
            assert variants.Case("", precision, None, fused.fastest).kernels <= covered(arch)
            # The other tiles, which tuning or a cap on memory can bring.
            for problem in set(fused.problems.values()):
                views = [View.halves(problem.source)], [], [], View.halves(problem.out)
                for choice in {each.tile: each for each in candidates(card, problem, "auto")}.values():
                    launches = multiply(card, choice.recast(problem), choice, *views, {}, None)
                    assert {launch.kernel for launch in launches} <= covered(arch)


def hopper_products(plans):
    """Each launch, and its kernel's template arguments."""
    launches = (launch for plan in plans for launch in (*plan.hoisted, *plan.launches))
    return [
        (x, x.kernel.name[:-1].partition("<")[2].split(", ")) for x in launches if "product_hopper" in x.kernel.name
    ]


def test_the_cases_cover_each_set_of_features_on_every_tile():
    found = {tuple(named) for _, named in hopper_products(case.plan for case in variants.cases(typical_card("sm_90")))}
    for tile in HOPPER_TILES:
        for math, linear in [("float_sums", features.LINEAR), ("int8", features.INT8_LINEAR)][: 2 - tile.is_winograd]:
            sets = {features.ANY, *features.USUAL, *(() if tile.haloed else linear)} - {
                tile.is_winograd and "kPartials"
            }
            kernel = str(tile.rows), str(tile.columns), f"Form::{tile.form}", f"Math::{math}", "false"
            assert {(*kernel, each) for each in sets} <= found


def test_plans_have_the_values_that_hoppers_variants_take_for_granted():
    card, source = typical_card("sm_90"), sources()["variant_hopper.cuh"].decode()
    plans = [case.plan for case in variants.cases(card)]
    for graph, (method, precision) in product(real_graphs(), [("auto", "fp16"), ("auto", "int8"), ("im2col", "fp16")]):
        plans.append(FusedGraph(card, "test", graph, method, precision).fastest)

    @cache
    def constants(struct, rows):
        body = re.search(rf"struct {struct} : \w+ \{{(.*?)\n\}};", source, re.DOTALL)[1]
        lines = re.findall(r"int (.*);", body)
        return {name: eval(value, {"Rows": rows}) for name, value in re.findall(r"(\w+) = ([^,]+)", ",".join(lines))}

    for launch, (rows, _, form, _, _, built_for) in hopper_products(plans):
        may_split, fields = built_for in (features.ANY, "kPartials"), launch.fields
        wanted = constants("OnePanel", int(rows)) | ({} if may_split else constants("Unsplit", int(rows)))
        if form != "Form::gathered":
            wanted |= constants("Haloed", int(rows))
        elif not may_split and "kChannelMoments" not in built_for:
            wanted |= constants("Linear", int(rows)) | {"taps": 1, "window_width": 1}
        assert {name: fields.get(name, 0) for name in wanted} == wanted
        # A block with no step would leave the others waiting at its first barrier.
        assert launch.grid[0] <= fields["items"]
        assert 0 <= (fields["splits"] - 1) * fields["split_steps"] < fields["steps"]


def test_the_cases_cover_every_kernel_in_the_sources():
    defined = re.findall(
        r"__global__ void __launch_bounds__\(.*\)\s+(\w+)\(const", b"".join(sources().values()).decode()
    )
    launched = {kernel.name.partition("<")[0] for arch in ARCHS for kernel in covered(arch)}
    assert launched == set(defined)


def test_all_cases_pass(gpu):
    assert not [each for each in check.check(gpu, variants.cases(gpu.card), lambda *_: None) if each.failure]


def a_little_off(launch):
    return replace(launch, fields=launch.fields | {"bias": launch.fields["bias"].plus(16)})


def crashing(launch):
    raise DeviceError("CUDA failed with cudaErrorIllegalAddress")


@pytest.fixture
def run(emulator, monkeypatch, capsys):
    """The command on one case twice over, with a fault in the second one's product."""

    def run(fault, *arguments):
        device = emulator("sm_75")
        graphs = [("thin", dict(variants.products())["thin"])]
        good, bad = (next(variants.cases_of(device.card, graphs, every_choice=True)) for _ in range(2))
        [index] = [i for i, launch in enumerate(bad.plan.launches) if launch.kernel.file.startswith("product")]
        product, launch = bad.plan.launches[index], device.launch
        if fault is crashing:
            device.launch = lambda x, *rest, **more: crashing(x) if x is product else launch(x, *rest, **more)
        elif fault:
            bad.plan.launches[index] = fault(product)
        monkeypatch.setattr(devices, "_start_driver", lambda *_: device)
        monkeypatch.setattr(variants, "cases", lambda card: [good, replace(bad, name="faulty")])
        monkeypatch.setattr(command, "_versions", lambda: {"Driver": "none"})
        monkeypatch.setattr(command, "_timings", lambda *_: {"step": 1.0})
        with pytest.raises(SystemExit) as ended:
            main(["check", *arguments])
        return ended.value.code, capsys.readouterr().out

    return run


def test_right_kernels_pass(run):
    status, out = run(None)
    assert status == 0 and "**passed**" in out and "| step | 1.0 ms |" in out


@pytest.mark.parametrize("fault", [a_little_off, lambda launch: replace(launch, grid=(1,))], ids=["bias", "unwritten"])
def test_a_wrong_kernel_fails(run, fault):
    status, out = run(fault, "--json")
    [failure] = json.loads(out)["failures"]
    assert status == 1 and failure["case"].startswith("faulty") and "product_thin<64>" in failure["kernels"]


def test_a_crash_still_gives_a_report(run):
    status, out = run(crashing)
    assert status == 1 and "**failed**" in out and "cudaErrorIllegalAddress" in out
