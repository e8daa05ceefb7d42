"""Several pictures at once: the same pixels as alone, and each with a fate of its own."""

import json
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sdcli
from sdcli import Request
from sdcli.errors import NumericError
from sdcli.kernels import devices
from sdcli.kernels.cpu.executor import CpuBackend
from sdcli.kernels.devices import offline_planner
from sdcli.pipeline.groups import group_key, group_size
from sdcli.pipeline.steps import sample
from tests.sdcli.support import QUICK, TINY, same_pixels

SMALL = {"width": 64, "height": 64, "steps": 2}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
HALF = Image.fromarray(np.repeat(np.arange(64)[None] // 32 * 255, 64, 0).astype(np.uint8))


@pytest.fixture(scope="module")
def in_threes():
    return sdcli.load("demo", device="cpu", batch_size=3)


def groups_of(engine, requests):
    """The outcomes, and the requests' places in each first pass."""
    groups = []

    def listen(event):
        if isinstance(event, sdcli.ProgressEvent) and (event.task, event.done) == ("sampling", 1):
            assert len(event.estimate()) == len(event.start_estimate()()) == len(event.requests)
            groups.append(event.requests)

    return list(engine.stream_many(requests, listen=listen)), groups


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "dpm++2m_sde", "cfg_rescale": 0.5},
        {"cfg_scale": 1, "subseed_strength": 0.3, "subseed": 5, "hires": True, "hires_scale": 1.25, "steps": 1},
        {"init_img": PHOTO, "mask": HALF, "masked_content": "noise", "strength": 1},
        {"control_net": "demo", "control_image": PHOTO, "control_end": 0.5, "control_mode": "control"},
    ],
    ids=["guided", "variations and hires", "inpainting", "controlnet"],
)
def test_each_picture_is_what_it_is_alone(demo, in_threes, settings):
    request = Request(**SMALL | settings, prompt="a fox", seed=1)
    requests = [replace(request, batch_count=2), replace(request, prompt="a cat", seed=9), replace(request, seed=4)]
    outcomes, groups = groups_of(in_threes, requests)
    assert groups == [(0, 0, 1), (2,)] and [outcome.place for outcome in outcomes] == [0, 0, 1, 2]
    for _, picture, report in outcomes:
        alone = demo.generate(picture.request)
        assert same_pixels(picture.image, alone.pictures[0].image) and report.steps == alone.report.steps
        assert report.device == "CPU" and report.memory["peak_mib"] >= alone.report.memory["peak_mib"]


def test_a_groups_noise_is_drawn_once_and_on_another_thread(in_threes, monkeypatch):
    calls, draws = [], sample.joint_draws

    def noted(rng, seeds, cells):
        calls.append((seeds, threading.current_thread() is threading.main_thread()))
        return draws(rng, seeds, cells)

    monkeypatch.setattr(sample, "joint_draws", noted)
    in_threes.generate(Request(**SMALL, prompt="a fox", seed=1, batch_count=5))
    assert sorted(calls) == [((1, 2, 3), False), ((4, 5, 5), False)]


def test_only_prompts_of_one_form_share_the_card(demo, in_threes):
    prompts = [
        "[fox:cat:1] AND red :0.5",
        "[owl:dog:1] AND blue :0.5",
        "owl AND blue :0.5",
        "owl AND red :0.2",
        "a " * 80,
    ]
    outcomes, groups = groups_of(in_threes, [Request(**SMALL | {"steps": 3}, prompt=text, seed=1) for text in prompts])
    assert groups == [(0, 1), (2,), (3,), (4,)]
    assert same_pixels(outcomes[1].result.image, demo.generate(outcomes[1].result.request).pictures[0].image)


def test_the_key_leaves_out_prompts_and_seeds_alone():
    request = Request(prompt="a fox", init_img=PHOTO)
    assert {group_key(request)} == {group_key(replace(request, prompt="an owl", seed=3, batch_count=2))}
    assert (
        len({group_key(each) for each in (request, replace(request, init_img=PHOTO.copy()), replace(request, steps=3))})
        == 3
    )


def test_a_request_that_fails_leaves_the_others(in_threes):
    outcomes, _ = groups_of(in_threes, [Request(**TINY, prompt=text) for text in ("fox", "<lora:missing:1>", "owl")])
    assert [isinstance(outcome.result, sdcli.Error) for outcome in outcomes] == [False, True, False]


class Spoiling(CpuBackend):
    """The second picture of its first group overflows."""

    def __init__(self, half_sums):
        super().__init__()
        self.half_sums = half_sums

    def load(self, plan, progress=None):
        loaded = super().load(plan, progress)
        if plan.stages["sampling"].pictures == 1:
            return loaded

        def sample(**inputs):
            factors = np.float32([1, np.inf, 1])[:, None, None, None]  # float64 would round the others differently
            return {"positive": loaded.programs["sampling"](**inputs)["positive"] * factors}

        layers = [layer._replace(half_sums=self.half_sums) for layer in plan.layers]
        spoiled = type("Plan", (), {"layers": layers, "memory": plan.memory, "concessions": []})
        return replace(loaded, programs={**loaded.programs, "sampling": sample}, plan=spoiled)


@pytest.mark.parametrize("half_sums", [True, False])
def test_an_overflow_is_one_pictures_alone(demo, monkeypatch, half_sums):
    request = Request(**TINY, batch_count=3)
    want = demo.generate(request).pictures
    monkeypatch.setattr(devices, "open_cpu", lambda: Spoiling(half_sums))
    engine = sdcli.load("demo", device="cpu", batch_size=3, notify=lambda text: None)
    first, second, third = (outcome.result for outcome in engine.stream_many([request]))
    assert same_pixels(first.image, want[0].image) and same_pixels(third.image, want[2].image)
    assert first.request.precision == third.request.precision == "fp16"
    if half_sums:
        assert second.request.precision == "fp32-sums" and same_pixels(second.image, want[1].image)
    else:
        assert isinstance(second, NumericError)


def test_cancelling_ends_the_call_and_leaves_the_engine_usable(in_threes):
    def cancel(event):
        if event.done:
            raise sdcli.Cancelled

    with pytest.raises(sdcli.Cancelled):
        list(in_threes.stream_many([Request(**TINY)] * 4, listen=cancel))
    assert len(in_threes.generate(Request(**TINY, batch_count=2)).pictures) == 2


def test_the_device_may_do_other_work_between_a_groups_pictures(demo, in_threes):
    for picture in in_threes.stream(Request(**TINY, batch_count=3)):
        in_threes.generate(Request(**TINY | {"width": 72}))
        assert same_pixels(picture.image, demo.generate(picture.request).pictures[0].image)


def test_earlier_groups_are_let_go(in_threes):
    images = []
    for picture in in_threes.stream(Request(**TINY, batch_count=9)):
        images.append(weakref.ref(picture.image))
        assert sum(image() is not None for image in images) <= 3


@pytest.fixture(scope="module")
def sd1_job():
    return sdcli.load("seeded:sd1", device="cpu").job(Request(prompt="a fox"))


@pytest.mark.parametrize(
    ("arch", "gib", "count", "size"),
    [
        ("sm_90", 80, 1, 1),
        ("sm_90", 80, 8, 8),
        ("sm_90", 80, 10, 5),
        ("sm_90", 80, 1000, 8),
        ("sm_90", 1, 8, 1),
        ("sm_86", 24, 8, 1),
    ],
)
def test_the_planners_number(sd1_job, arch, gib, count, size):
    assert group_size(sd1_job, offline_planner(arch, gib * 2**30), count) == size


def test_the_cpu_draws_one_at_a_time_unless_forced(demo, sd1_job):
    assert [group_size(sd1_job, demo.device.backend, 8, forced) for forced in (None, 3, 20)] == [1, 3, 8]


def test_a_batch_resumes_under_another_batch_size(cli):
    Path("jobs.txt").write_text("a fox\nan owl\na cat\n")
    assert cli("batch", "jobs.txt", "-o", "out", *QUICK, "--batch-size", 2).status == 0
    entries = [json.loads(line) for line in Path("out/manifest.jsonl").read_text().splitlines()]
    assert sum(entry.get("seconds", 0) > 0 for entry in entries) == 3
    assert cli("batch", "jobs.txt", "-o", "out", *QUICK, "--json").json["skipped"] == 3


def test_plan_shows_the_batch(cli):
    alone, together = (cli("plan", "--arch", "sm_90", "-b", count, "--json").json for count in (1, 8))
    assert (alone["batch_size"], together["batch_size"]) == (1, 8)
    assert 0.5 < together["estimate_s"] / alone["estimate_s"] < 0.95
