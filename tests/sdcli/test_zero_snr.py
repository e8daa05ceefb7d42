from dataclasses import replace

import pytest
from PIL import Image

from sdcli import Request
from sdcli.library.library import Library
from sdcli.pipeline.settle import settle
from sdcli.prompts.chunks import PromptReader
from sdcli.sampling.names import SAMPLERS


@pytest.fixture
def settled(demo):
    model = replace(demo.model, settings=replace(demo.model.settings, prediction="v", zero_snr=True))
    reader = PromptReader(model, Library())
    return lambda **settings: settle(Request(**settings), model, reader, print)


def test_defaults(settled):
    half = settled(init_img=Image.new("RGB", (64, 64)), strength=0.5)
    assert (half.request.sampler, half.request.scheduler) == ("euler", "discrete")
    assert half.first.schedule().sigmas[0] == pytest.approx(1.9525, abs=1e-4)  # at timestep 999 * 10 / 19
    assert settled(sampler="dpm++2m", scheduler="karras").request.scheduler == "karras"


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_default_schedule_erases_the_input(settled, sampler):
    repainted = settled(sampler=sampler, init_img=Image.new("RGB", (64, 64)), strength=0.5).first
    enlarged = settled(sampler=sampler, hires=True, hires_denoising_strength=0.5).second
    for schedule in (repainted.schedule(), enlarged.schedule()):
        assert 1.6 < schedule.of_noise / schedule.of_input < 2.3
