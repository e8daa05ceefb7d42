"""Devices that outlive models, and the events of a job."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import sdcli
from sdcli import NoticeEvent, ProgressEvent, Request
from sdcli.kernels.cpu.executor import CpuBackend
from sdcli.sampling.denoiser import Denoiser, Guide
from sdcli.sampling.schedules import NoiseLevels
from tests.models.support import save, single_file_arrays
from tests.sdcli.support import QUICK, TINY, same_pixels


def image(engine):
    return engine.generate(Request(**TINY)).pictures[0].image


def test_models_take_turns_on_a_device_and_leave_nothing_behind(demo):
    with sdcli.Device("cpu") as device:
        first = sdcli.load(save(Path("a.safetensors"), single_file_arrays()), device=device)
        second = sdcli.load("demo", device=device)
        stream = first.stream(Request(**TINY, batch_count=2))
        kept = next(stream)
        assert same_pixels(image(second), image(demo))
        assert same_pixels(next(stream).image, first.generate(kept.request.single(1)).pictures[0].image)

        kept.encode()
        remains = [weakref.ref(each) for each in (first.model, *first.model.files["model"])]
        del first, stream
        image(second)
        gc.collect()
        assert [each() for each in remains] == [None, None]
        with pytest.raises(sdcli.Error, match=r"sdcli\.Device"):
            sdcli.load("demo", device=device, max_vram=1)
    with pytest.raises(sdcli.Error, match="closed"):
        image(second)


def test_events_give_notices_progress_and_estimates(demo):
    events, calls, estimates = [], [], []

    def listen(event):
        events.append(event)
        if isinstance(event, ProgressEvent) and event.estimate:
            estimates.append(event.estimate())

    request = Request(**TINY | {"steps": 2}, negative_prompt="blurry")
    [picture] = demo.generate(request, lambda *each: calls.append(each), listen=listen).pictures
    assert isinstance(events[0], NoticeEvent) and "no effect" in events[0].text
    assert [(each.task, each.done, each.total) for each in events[1:]] == calls
    assert calls == [("sampling", done, 2) for done in range(3)]
    decoder = demo.job(request).load(demo.device, sdcli.Report(), print)
    pictures = [decoder.start("decode", latent=each)["picture"] for each in estimates]
    decoded = [decoder.start_image("decode", each, (0, 0, 64, 64))() for each in pictures]
    assert [same_pixels(each, picture.image) for each in decoded] == [False, True]


def test_a_cancelled_job_leaves_the_engine_working(demo):
    def stop(event):
        if event.done == 1:
            raise sdcli.Cancelled

    before = image(demo)
    with pytest.raises(sdcli.Cancelled):
        demo.generate(Request(**TINY | {"steps": 1000}), listen=stop)
    assert same_pixels(image(demo), before)


def test_max_vram_on_the_cpu_gives_a_notice(cli):
    assert "--max-vram has no effect" in cli("txt2img", *QUICK, "-p", "a", "--max-vram", 1).err


def test_the_denoiser_weighs_each_calls_conditionings():
    def unet(latent, timestep, context):
        return {"positive": context}

    def guides(call):
        return [Guide(unet, {"context": np.full((1, 1, 1, 4), k + call)}, {"positive": k / 66}) for k in range(12)]

    denoise, x = Denoiser(CpuBackend(), guides, NoiseLevels(), "x0"), np.ones((1, 1, 1, 4))
    assert [denoise(x, 1.0).mean() for _ in range(2)] == pytest.approx([506 / 66, 506 / 66 + 1])
