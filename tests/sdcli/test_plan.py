"""`sdcli plan`: its verdict, and its estimate of the time."""

from dataclasses import replace

import pytest

import sdcli
from sdcli.kernels import devices
from sdcli.kernels.cuda.plan.card import GIB, typical_card
from sdcli.kernels.cuda.runtime.executor import CudaPlanner
from tests.sdcli.support import TINY

ON_3090 = ["plan", "-m", "demo", "--arch", "sm_86"]


def test_the_verdict_comes_first_and_the_layers_only_if_asked(cli):
    short, long, figures = cli(*ON_3090).out, cli(*ON_3090, "--layers").out, cli(*ON_3090, "--json").json
    verdict, memory, time, *rest = short.splitlines()
    assert verdict == "It fits on the GeForce RTX 3090." and f"about {figures['estimate_s']:.2g} s" in time
    assert f"{figures['memory']['peak_mib'] / 1024:.2f} GiB of the 23." in memory
    assert len(rest) < 20 and max(map(len, short.splitlines())) <= 80
    by_method = short.partition("layers by method")[2].split()
    assert sum(int(cell) for cell in by_method if cell.isdigit()) == len(figures["layers"])
    assert long.startswith(short) and len(long.splitlines()) == len(short.splitlines()) + 2 + len(figures["layers"])


def test_a_job_that_does_not_fit(cli):
    run = cli(*ON_3090, "--max-vram", 0.001)
    assert run.status == 1 and "It does not fit on the GeForce RTX 3090: this job needs at least" in run.err


def test_a_typical_card_has_its_own_memory():
    assert 10 * GIB < devices.offline_planner("sm_75").budget < 11 * GIB
    assert devices.offline_planner("sm_75", 40 * GIB).budget == devices.offline_planner("sm_75").budget
    assert devices.offline_planner("sm_75", GIB).budget == GIB


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "euler"},
        {"sampler": "heun"},
        {"sampler": "unipc", "hires": True},
        {"sampler": "dpm2", "scheduler": "kl_optimal"},
        {"prompt": "a AND b AND c"},
    ],
    ids=str,
)
def test_the_estimate_counts_each_run(demo, monkeypatch, settings):
    request = sdcli.Request(**TINY | {"steps": 3, "cfg_scale": 2, "hires_scale": 1} | settings)
    program, calls = type(next(iter(demo.device.borrow().load(demo.plan(request)).programs.values()))), []
    run = program.__call__
    monkeypatch.setattr(program, "__call__", lambda self, **inputs: calls.append(self) or run(self, **inputs))
    demo.generate(request)
    assert sum(demo.job(request).runs().values()) == len(calls)


def test_streaming_takes_the_time_of_the_bus():
    """On an H200, SDXL's step at 1024x1024 took 81 ms within 2 GiB. Its weights' time on the bus decides that."""
    job = sdcli.load("seeded:sdxl", device="cpu").job(sdcli.Request(prompt="a", steps=20))
    card = typical_card("sm_90")
    plan = CudaPlanner(card, 2 * GIB).plan(job.stages)

    def step_ms(card):
        return 1000 * job.estimate(CudaPlanner(card, 0).durations(plan))["sampling"] / 20

    assert step_ms(card) == pytest.approx(81, rel=0.25)
    assert 3 < step_ms(replace(card, bus_bytes_per_s=typical_card("sm_75").bus_bytes_per_s)) / step_ms(card) < 4.25


def test_activations_on_the_host_take_the_time_of_the_bus():
    """On an H200, a decode of 2048x2048 took 1.174 s within 0.5 GiB, and 0.081 s with no cap."""
    stages = sdcli.load("seeded:sd1", device="cpu").job(sdcli.Request(width=2048, height=2048)).stages
    planner = CudaPlanner(typical_card("sm_90"), GIB // 2)
    assert planner.durations(planner.plan({"decode": stages["decode"]}))["decode"].run == pytest.approx(1.174, rel=0.25)
