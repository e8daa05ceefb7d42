from pathlib import Path

import pytest
from PIL import Image

from sdcli import Request
from sdcli.pictures import parameters
from sdcli.pipeline.settle import settle
from tests.sdcli.support import QUICK, TINY, same_pixels


def test_variations_keep_their_seed_and_repeat_alone(demo):
    first, second = demo.generate(Request(**TINY, subseed_strength=0.2, batch_count=2)).pictures
    assert (first.seed, second.seed, second.request.subseed - first.request.subseed) == (1, 1, 1)
    assert not same_pixels(first.image, second.image)
    assert same_pixels(second.image, demo.generate(second.request).pictures[0].image)


def test_a_batch_counts_subseeds_too(cli):
    Path("jobs.txt").write_text("a fox\n")
    ran = cli(
        "batch", "jobs.txt", *QUICK, "-s", 5, "-b", 2, "--subseed", 8, "--subseed-strength", 0.5, "-o", "out", "--json"
    )
    settings = [cli("inspect", image["path"], "--json").json["settings"] for image in ran.json["images"]]
    assert [(each["seed"], each["subseed"]) for each in settings] == [(5, 8), (5, 9)]


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"sampler": "unipc", "scheduler": "karras"}, "karras schedule has no effect"),
        ({"eta": 0.5}, "--eta has no effect"),
    ],
)
def test_settings_without_effect_are_reported(demo, settings, notice):
    settle(Request(**settings), demo.model, demo._reader, (notices := []).append)
    assert notice in "".join(notices)


def test_a_subseed_is_printed(cli):
    assert (
        "seed 1  subseed 4" in cli("txt2img", *QUICK, "-p", "a", "-s", 1, "--subseed", 4, "--subseed-strength", 1).out
    )


def test_a_subseed_needs_a_strength(cli):
    assert "no effect without --subseed-strength" in cli("txt2img", *QUICK, "-p", "a", "--subseed", 1).err


@pytest.mark.parametrize(
    ("line", "want"),
    [
        ("Sampler: DPM++ 3M SDE Karras, ENSD: 31337, Eta: 0.67", {"ensd": 31337, "eta": 0.67, "sde_noise": "brownian"}),
        ("Sampler: DDIM, Schedule type: Karras, Eta DDIM: 0.5", {"sampler": "ddim", "scheduler": None, "eta": 0.5}),
        ("Sampler: UniPC, Variation seed: 7, Variation seed strength: 0.25", {"subseed": 7, "subseed_strength": 0.25}),
        ("Sampler: Euler a CFG++, Schedule type: KL Optimal", {"sampler": "euler_a_cfg_pp", "scheduler": "kl_optimal"}),
        ("Sampler: Euler, Schedule type: Beta, Beta schedule alpha: 0.6, Eta: 1", {"scheduler": "beta", "eta": None}),
    ],
)
def test_webuis_settings_are_read_recorded_and_written(cli, line, want):
    Path("webui.txt").write_text(f"a {{b|c}}\nSteps: 2, CFG scale: 1, Seed: 3, Size: 64x64, {line}")
    ran = cli("txt2img", "-m", "demo", "--from", "webui.txt", "-o", "a.png")
    assert ran.status == 0 and "honour" not in ran.err and "no effect" not in ran.err
    want = want | {"prompt": r"a \{b|c}"}
    assert cli("inspect", "a.png", "--json").json["settings"].items() >= want.items()
    with Image.open("a.png") as image:
        text = image.info["parameters"]
    written = parameters.read(text)[0].settings
    assert {name: written.get(name) for name in want} == want and ("Eta DDIM" in text) == ("DDIM" in line)


def test_a_prompt_of_the_first_release_that_is_no_longer_text(cli):
    line = "Steps: 1, Sampler: Euler, CFG scale: 1, Seed: 3, Size: 64x64, Version: sdcli 0.1.0"
    Path("old.txt").write_text(f"BLACK AND WHITE, {{a|b}}\n{line}")
    assert "took its AND and wildcards as text" in " ".join(
        cli("txt2img", "-m", "demo", "--from", "old.txt").err.split()
    )
