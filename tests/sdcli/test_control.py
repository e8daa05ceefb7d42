"""ControlNets and IP-Adapters, from the request to the metadata."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import sdcli
from sdcli.kernels import devices
from sdcli.models.addons import DEMO_CONTROL_NET
from sdcli.pictures import parameters
from sdcli.pictures.canny import canny
from sdcli.pipeline.job import Runner
from tests.models.support import save, single_file_arrays
from tests.sdcli.references import control_cases as cases
from tests.sdcli.support import QUICK, TINY, files, pixels, psnr, same_pixels

CONTROLLED = {"control_net": "demo", "control_image": "0.png"}
OPTIONS = ["--control-net", "demo", "--control-image", "0.png"]
ADAPTER = {"ip_adapter": "plus.safetensors", "clip_vision": "vision.safetensors", "ip_adapter_image": "1.png"}
ZEROS = np.zeros(1, np.float16)


@pytest.fixture(autouse=True)
def hints(empty_folder):
    for index, hint in enumerate(cases.hints()):
        hint.save(f"{index}.png")


def write(*names):
    for name in names:
        save(Path(f"{name}.safetensors"), cases.arrays(name))


def engine_of(model):
    return sdcli.load(save(Path("model.safetensors"), single_file_arrays(model)), device="cpu")


def draw(engine, **settings):
    return engine.generate(sdcli.Request(**TINY | {"prompt": "a fox"} | settings)).pictures[0]


def hints_seen(engine, monkeypatch, **settings):
    seen, call = [], Runner.call
    monkeypatch.setattr(Runner, "call", lambda self, stage, **x: seen.append(x.get("hint")) or call(self, stage, **x))
    engine.generate(sdcli.Request(**TINY | CONTROLLED | settings))
    return [hint[0] for hint in seen if hint is not None]


@pytest.mark.parametrize("name", cases.PICTURES)
def test_against_diffusers(demo, name):
    model, networks, settings = cases.PICTURES[name]
    write(*networks)
    picture = draw(demo if model == "demo" else engine_of(model), **cases.COMMON | settings, rng="cpu")
    assert psnr(picture.image, cases.FOLDER / f"control-{name}.png") >= 50


def test_canny_is_opencvs():
    assert same_pixels(canny(cases.textured()), cases.FOLDER / "control-canny.png")


def test_the_original_names_give_the_same_picture(demo):
    hint = ["conv_in", *(f"blocks.{index}" for index in range(6)), "conv_out"]
    names = {f"controlnet_cond_embedding.{name}.": f"input_hint_block.{2 * index}." for index, name in enumerate(hint)}
    names |= {f"controlnet_down_blocks.{index}.": f"zero_convs.{index}.0." for index in range(6)}
    names |= {"controlnet_mid_block.": "middle_block_out.0.", "conv_in.": "input_blocks.0.0."}
    names |= {
        "time_embedding.linear_1.": "time_embed.0.",
        "down_blocks.0.resnets.0.norm1.": "down_blocks.0.resnets.0.in_layers.0.",
    }

    def renamed(name):
        return next((name.replace(ours, theirs) for ours, theirs in names.items() if name.startswith(ours)), name)

    arrays = load_file(DEMO_CONTROL_NET / "diffusion_pytorch_model.safetensors")
    file = save(Path("ldm.safetensors"), {f"control_model.{renamed(name)}": array for name, array in arrays.items()})
    assert same_pixels(draw(demo, **CONTROLLED | {"control_net": file}).image, draw(demo, **CONTROLLED).image)


@pytest.mark.parametrize("idle", [{"control_strength": 0}, {"control_start": 0.6, "control_end": 0.9}])
def test_an_idle_network_leaves_the_plain_job(demo, idle):
    plain = sdcli.Request(**TINY | {"steps": 2})
    assert demo.job(replace(plain, **CONTROLLED, **idle)).stages == demo.job(plain).stages


def test_steps_outside_the_range_run_the_plain_graph(demo):
    plain = sdcli.Request(**TINY | {"steps": 10, "sampler": "heun"})
    job = demo.job(replace(plain, **CONTROLLED, control_start=0.2, control_end=0.5))
    assert job.stages["sampling_plain"] == demo.job(plain).stages["sampling"]
    assert (job.runs()["sampling"], job.runs()["sampling_plain"]) == (8, 11)


def test_a_strength_changes_no_stage():
    write("plus", "vision", "shuffle")
    engine, request = (
        engine_of("sd1"),
        sdcli.Request(**TINY, **ADAPTER, control_net="shuffle.safetensors", control_image="0.png"),
    )
    stages = engine.job(request).stages
    assert engine.job(replace(request, control_strength=0.3, ip_adapter_strength=0.3)).stages == stages
    assert "reference" not in engine.job(replace(request, ip_adapter_strength=0)).stages


def test_control_adds_one_product_for_each_residual_and_an_adapter_no_launch():
    engine, planner = sdcli.load("seeded:sd1", device="cpu"), devices.offline_planner("sm_90", None)

    def plan(**settings):
        return planner.plan(engine.job(sdcli.Request(**settings)).stages).stages["sampling"]

    plain, controlled = plan(), plan(control_net="seeded:sd1", control_image="0.png")
    layers = [launch.layer for launch in controlled.launches]
    assert sum("factor" in layer.detail for layer in layers) == 13
    assert not [layer for layer in layers if layer.method in ("add", "scale", "moments")]
    assert set(plain.layouts) <= set(controlled.layouts)
    adapted = plan(ip_adapter="seeded:sd1", clip_vision="seeded:vit-h", ip_adapter_image="0.png")
    assert len(adapted.launches) == len(plain.launches)


def test_the_hint_is_made_once_for_each_pass_at_its_size(demo, monkeypatch):
    first, second = hints_seen(demo, monkeypatch, canny=True, hires=True, hires_scale=1.5, batch_count=2)
    assert (first.shape, second.shape) == ((64, 64, 3), (96, 96, 3))
    assert set(np.unique(second)) == {0, 1}  # edges were found after resizing


@pytest.mark.parametrize("geometry", [{}, {"only_masked": True}, {"outpaint": "16,0,0,8"}, {"resize_mode": "fill"}])
def test_an_inpainting_hint_lies_on_the_input_and_is_marked_under_the_mask(demo, monkeypatch, geometry):
    mask = Image.new("L", (72, 64))
    mask.paste(255, (40, 30, 50, 44))
    settings = {"init_img": "0.png", "mask": mask, "control_type": "inpaint", "mask_padding": 8} | geometry
    request = sdcli.Request(**TINY | CONTROLLED | settings)
    shown = sdcli.pipeline.repainting.read_repainting(request, 256, print)
    [hint], is_masked = hints_seen(demo, monkeypatch, **settings), np.asarray(shown.mask) > 0
    assert np.all(hint[is_masked] == -1)
    assert np.array_equal((hint[~is_masked] * 255).round(), pixels(shown.picture)[~is_masked])


def test_a_part_that_and_adds_is_controlled_as_a_prompt(demo):
    settings = CONTROLLED | {"cfg_scale": 3, "control_mode": "control"}
    halves = draw(demo, **settings, prompt="a fox :0.5 AND a fox :0.5")
    assert psnr(halves.image, draw(demo, **settings).image) >= 50


def test_from_repeats_a_picture_and_stops_without_its_control(cli):
    more = ["--canny", "--control-strength", 0.7, "--control-mode", "prompt"]
    assert cli("txt2img", *QUICK, "-p", "a fox", *OPTIONS, *more, "-o", "a.png").status == 0
    again = ["txt2img", "-m", "demo", "--from", "a.png", "-o"]
    assert cli(*again, "b.png", *OPTIONS).status == 0
    assert same_pixels("a.png", "b.png")
    assert "made with demo (" in cli(*again, "c.png").err
    assert "c.png" not in files()
    assert cli(*again, "c.png", "--control-strength", 0).status == 0
    assert not same_pixels("a.png", "c.png")


def test_from_finds_the_networks_in_the_library(cli):
    write("plus", "vision", "shuffle"), engine_of("sd1")
    shutil.copy("shuffle.safetensors", "second.safetensors")
    pictures = ["--control-image", "0.png", "--ip-adapter-image", "1.png", "--models-dir", "."]
    networks = ["--control-net=shuffle", "--control-net=second", "--ip-adapter=plus", "--clip-vision=vision"]
    assert cli("txt2img", *QUICK, "-m", "model", "-p", "a fox", *pictures, *networks, "-o", "a.png").status == 0
    Path("plus.safetensors").rename("renamed.safetensors")
    assert "differs" not in cli("txt2img", "--from", "a.png", *pictures, "-o", "b.png").err
    assert same_pixels("a.png", "b.png")
    assert "Give --ip-adapter-image" in cli("txt2img", "--from", "a.png", *pictures[:2], *pictures[4:]).err
    Path("renamed.safetensors").unlink()
    assert "Give each with --ip-adapter" in cli("txt2img", "--from", "a.png", *pictures).err


def test_a_saved_network_is_turned_off_swept_and_added_to_a_picture(cli, monkeypatch):
    Path("config.toml").write_text("preset.edges.control_net = 'demo'")
    monkeypatch.setenv("SDCLI_CONFIG", "config.toml")
    draw, edges = ["txt2img", *QUICK, "-p", "a fox", "-s", 1], ["--preset", "edges", "--control-image", "0.png"]
    assert cli(*draw, "-o", "plain.png").status == 0
    off, on = cli(*draw, *edges, "--sweep", "control_strength=0,1", "--json").json["images"]
    assert same_pixels(off["path"], "plain.png") and not same_pixels(on["path"], "plain.png")
    assert cli("txt2img", "-m", "demo", "--from", "plain.png", *edges, "-o", "added.png").status == 0
    assert same_pixels(on["path"], "added.png")


def test_webuis_text_holds_every_unit(demo):
    settings = {"control_net": ["demo"] * 2, "control_preprocess": ["invert", "canny"], "control_end": [0.5, 1]}
    record = demo.record(sdcli.Request(**CONTROLLED | settings, control_mode="control"))
    text = parameters.write(record)
    assert 'ControlNet 1: "Module: canny, Model: demo [' in text
    read, unhonoured = parameters.read(text)
    assert (read.sources, unhonoured) == (record.sources, [])
    assert sdcli.Request(**read.settings | CONTROLLED | {"control_net": ["demo"] * 2}).control_units == (
        sdcli.Request(**record.settings | CONTROLLED | {"control_net": ["demo"] * 2}).control_units
    )


def test_webuis_own_units():
    read, unhonoured = parameters.read(
        'a fox\nSteps: 20, Seed: 1, ControlNet 0: "Module: openpose_full, Model: pose [cab727d4], Weight: 0.8, '
        'Resize Mode: 1, Control Mode: 1, Hr Option: HiResFixOption.BOTH", '
        'ControlNet 1: "Module: ip-adapter_clip_h, Model: ip-adapter_sd15 [6a3f6166], Weight: 0.5, Guidance End: 0.8, '
        'Hr Option: Low res only", ControlNet 2: "Module: CLIP-ViT-H (IPAdapter), Model: face, Weight: 1"'
    )
    assert [source[:2] for source in read.sources] == [("control_net", "pose"), ("ip_adapter", "ip-adapter_sd15")]
    assert [read.settings[key] for key in ("control_strength", "control_mode", "ip_adapter_strength")] == [
        (0.8,),
        ("prompt",),
        0.5,
    ]
    assert unhonoured == [
        "ControlNet Module: openpose_full", "ControlNet Hr Option: Low res only", "ControlNet Guidance End: 0.8",
        "a further IP-Adapter: face",
    ]  # fmt: skip


def test_jobs_bring_their_own_hints_and_a_changed_one_is_drawn_again(cli):
    Path("jobs.jsonl").write_text("\n".join(json.dumps({"control_image": f"{index}.png"}) for index in (0, 1)))
    command = ["batch", "jobs.jsonl", *QUICK, "-p", "a fox", "-s", 1, "--control-net", "demo", "-o", "out", "--json"]
    assert not same_pixels(*(image["path"] for image in cli(*command).json["images"]))
    cases.textured().save("1.png")
    assert [image["line"] for image in cli(*command).json["images"]] == [2]


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("sd1", {"control_net": "demo"}, "Give --control-image"),
        ("sd1", {"control_image": "0.png"}, "Give --control-net"),
        ("sd1", {"ip_adapter": "plus.safetensors"}, "Give --ip-adapter-image"),
        ("sd1", CONTROLLED | {"control_net": ["demo"] * 3, "control_end": [1, 1]}, "2 values.*Give 3, or one for all"),
        ("sd1", CONTROLLED | {"control_start": 0.6, "control_end": 0.5}, "is after"),
        ("sd1", CONTROLLED, r"fits a UNet with \[64, 128, 128\] channels"),
        ("sd1", CONTROLLED | {"control_net": "union.safetensors"}, "for SDXL, and model is SD 1.x"),
        ("sdxl", CONTROLLED | {"control_net": "union.safetensors", "control_type": "tile"}, "from pose.*ProMax"),
        ("sd1", CONTROLLED | {"control_net": "shuffle.safetensors", "control_type": "pose"}, "no Union"),
        ("sd1", CONTROLLED | {"control_net": "plus.safetensors"}, "give it to --ip-adapter"),
        ("sd1", CONTROLLED | {"control_net": "shuffle.safetensors", "control_image": "2.png"}, "Cannot read"),
        ("sdxl", ADAPTER, "for SD 1.x, and model is SDXL"),
        ("tiny-sd", ADAPTER, "6 cross-attentions"),
        ("sd1", ADAPTER | {"clip_vision": "seeded:vit-bigg"}, "is ViT-bigG, and plus.safetensors takes an encoder"),
        ("sd1", ADAPTER | {"clip_vision": None}, "--clip-vision is missing"),
    ],
)
def test_what_does_not_fit_is_refused_before_planning(model, settings, words):
    write(*(value.partition(".")[0] for value in settings.values() if str(value).endswith(".safetensors")))
    with pytest.raises(sdcli.Error, match=words):
        engine_of(model).job(sdcli.Request(**settings))


@pytest.mark.parametrize(
    ("tensors", "kind"),
    [
        (["lora_controlnet", "input_hint_block.0.weight"], "a Control-LoRA"),
        (["difference", "control_model.input_hint_block.0.weight"], "a ControlNet difference file"),
        (["adapter.body.0.resnets.0.block1.weight"], "a T2I-Adapter"),
        (["image_proj.proj.0.weight", "ip_adapter.1.to_k_ip.weight"], "a FaceID"),
    ],
)
def test_other_kinds_are_refused_by_name(cli, tensors, kind):
    file = save(Path("other.safetensors"), dict.fromkeys(tensors, ZEROS))
    for options in (["--control-net", file, "--control-image"], ["--ip-adapter", file, "--ip-adapter-image"]):
        assert f"is {kind}" in " ".join(cli("txt2img", *QUICK, "-p", "a", *options, "0.png").err.split())
    assert cli("inspect", file, "--json").json["kind"].startswith(kind)


def test_inspect_and_the_wrong_option(cli):
    write("union")
    facts = cli("inspect", "union.safetensors", "--json").json
    assert [facts[key] for key in ("kind", "family", "variant")] == ["a ControlNet", "sdxl", "Union, with 6 types"]
    assert "--control-net" in cli("txt2img", "-m", "union.safetensors", "-p", "a").err
