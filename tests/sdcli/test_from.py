"""`--from`, on what other tools write."""

import io
import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from sdcli import Request
from sdcli.models.tokenizer import tokenize
from sdcli.pictures import parameters
from sdcli.pictures.formats import read_record
from sdcli.pictures.metadata import metadata_from
from sdcli.pictures.record import Record, Source
from sdcli.pipeline import pixels
from sdcli.pipeline.job import State
from sdcli.pipeline.steps.image import EnlargeLatent
from tests.models.support import save
from tests.sdcli.support import QUICK, files, save_lora

LINE = "Steps: 1, Sampler: Euler, CFG scale: 1, Seed: 11, Size: 64x64"
TEXT = f"café 猫\nNegative prompt: blurry\n{LINE}"
READ = {
    "prompt": "café 猫", "negative_prompt": "blurry", "steps": 1, "sampler": "euler", "scheduler": "discrete",
    "cfg_scale": 1, "seed": 11, "width": 64, "height": 64,
}  # fmt: skip


def request_of(text):
    record, unhonoured = parameters.read(text)
    assert unhonoured == []
    return Request(**record.settings)


def png(name="in.png", **texts):
    chunks = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        chunks.add_text(key, text)
    Image.new("RGB", (64, 64)).save(name, pnginfo=chunks)
    return name


@pytest.fixture
def again(cli):
    """The settings of the picture that --from makes, and the notices."""

    def run(source, *options):
        done = cli("txt2img", "-m", "demo", "--from", source, "--json", *options)
        assert done.status == 0, done.err
        return read_record(Path(done.json["images"][0]["path"]))[0].settings, done.err

    return run


SPELLINGS = {
    "templates": TEXT + "\nTemplate: a {fox|cat}, Seed: 1\nNegative Template: (a:1), (b:2), (c:3)",
    "a-remark": TEXT + "\n\nmade on Monday\n",
    "capitals": TEXT.replace(LINE, LINE.upper()).replace("Negative prompt", "Negative Prompt"),
    "one-to-a-line": TEXT.replace(LINE, "\n".join(reversed(LINE.split(", ")))),
    "wrapped": TEXT.replace(" CFG", "\nCFG"),
    "one-line": TEXT.replace("\n", " "),
    "mac-line-ends": TEXT.replace("\n", "\r"),
    "civitai": TEXT.replace("CFG scale", "cfgScale").replace("Size: 64x64", "width: 64, height: 64")
    + ', Created Date: 2024-05-01T10:00:00.000Z, Civitai metadata: {"remixOfId":1,"Seed":5}',
    "unrounded-size": TEXT.replace("64x64", "71x64"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_one_text(name):
    assert request_of(SPELLINGS[name]) == request_of(TEXT)
    assert parameters.read(TEXT)[0].settings.items() >= READ.items()


@pytest.mark.parametrize("text", ["a fox, (red:1.2), (fur, tail:1.1), (a, b:1), style: oil, mood: calm", "Seed: 3", ""])
def test_a_prompt_alone_has_no_settings(text):
    assert parameters.read(text) is None


@pytest.mark.parametrize(
    ("pairs", "settings"),
    [
        ("Sampler: DPM++ 2M, Version: v1.6.0", {"sampler": "dpm++2m", "scheduler": "discrete"}),
        ("Sampler: DPM++ 2M, Version: f2.0.1v1.10.1", {"scheduler": None}),
        ("Sampler: DPM++ 2M, Schedule type: Automatic", {"scheduler": None}),
        ("Sampler: LCM", {"scheduler": None}),
        ("Sampler: DPM++ 2M SGM Uniform", {"sampler": "dpm++2m", "scheduler": "sgm_uniform"}),
        ("Sampler: euler_ancestral_karras", {"sampler": "euler_a", "scheduler": "karras"}),
        ("Sampler: euler, Scheduler: simple, Clip skip: -2", {"scheduler": "simple", "clip_skip": 2}),
        ("RNG: cpu, Tiling: true, Seed: 18446744073709551615", {"rng": "cpu", "circular": True, "seed": 2**64 - 1}),
        (
            "Size: 128x128, Denoising strength: 0.6, First pass size: 64x64",
            {"width": 64, "hires": True, "hires_width": 128, "hires_denoising_strength": 0.6, "strength": 0.75},
        ),
        ("Size: 1024x1536, First pass size: 0x0", {"width": 448, "height": 640, "hires_height": 1536}),
        (
            (
                "Guidance: 3.500000, Eta: 0.000000, Seed: 1, RNG: cuda, Hires upscale: Latent, Hires scale: 1.500000, "
                'Hires resize: 0x0, Hires steps: 0, Version: stable-diffusion.cpp, SDCPP: {"a": 1, "steps": 9}'
            ),
            {"hires_scale": 1.5, "hires_width": None, "hires_sizing": "exact", "steps": 2},
        ),
    ],
)
def test_dialects(pairs, settings):
    assert asdict(request_of(f"a fox\nSteps: 2, {pairs}")).items() >= settings.items()


def test_files_by_any_spelling():
    hashes = json.dumps({"model": "0123456789", "lora:Ink": "ABCDEF012345", "embed:bad": "0000000000"})
    text = rf'{TEXT}, Model: xl\Mine.safetensors, Lora hashes: "ink.pt: ABCDEF012345", Hashes: {hashes}'
    model, lora, embedding = parameters.read(text)[0].sources
    assert (model, lora) == (("model", "Mine", "0123456789"), ("lora", "ink", "abcdef012345"))
    assert embedding == ("embedding", "bad", "0000000000")
    assert model.is_same_file(Source("model", "mine", "7460a6fa")) and not model.is_same_file(embedding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_in_any_unicode(encoding):
    exif, file = Image.Exif(), io.BytesIO()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + TEXT.encode(encoding)
    Image.new("RGB", (8, 8)).save(file, "JPEG", exif=exif)
    for data in (file.getvalue(), TEXT.encode(encoding)):
        assert metadata_from(data, "it").parameters == TEXT


def test_text_as_copied_from_a_page_or_a_terminal():
    for text in (TEXT.replace(" ", "\xa0"), f"```text\n{TEXT}\n```", TEXT.replace("Steps", "\x1b[1mSteps\x1b[0m")):
        assert metadata_from(text.encode(), "it").record() == parameters.read(TEXT)


def test_where_stable_diffusion_cpp_keeps_its_text():
    png(parameters=TEXT.encode().decode("latin-1"))
    Image.new("RGB", (8, 8)).save("in.jpg", comment=b"parameters\0" + TEXT.encode())
    Image.new("RGB", (8, 8)).save("in.webp", xmp=f"<x><sdcpp:parameters>{TEXT}</sdcpp:parameters></x>".encode())
    for name in ("in.png", "in.jpg", "in.webp"):
        assert read_record(Path(name)) == parameters.read(TEXT)


WORDS = st.lists(st.sampled_from([*'(),:[]{}"\\\n', " ", "fox", "猫", "Seed", "Steps", "Model", "Template", "1"]))


@given(
    WORDS.map("".join),
    st.fixed_dictionaries(
        {"steps": st.integers(1, 1000), "seed": st.integers(0, 2**64 - 1), "cfg_scale": st.floats(0, 100)}
        | {"width": st.integers(64, 8192), "circular": st.booleans(), "hires": st.booleans()}
        | {"hires_denoising_strength": st.floats(0.01, 1), "hires_height": st.none() | st.integers(64, 8192)}
    ),
)
def test_what_is_written_is_read(words, settings):
    whole = {"prompt": "a" + words.replace("[", "").replace("{", ""), "height": 64, "sampler": "heun karras"}
    written = Request(**settings, **whole).recorded() | {"negative_prompt": words}
    record, unhonoured = parameters.read(parameters.write(Record(written)))
    texts = {name: record.settings.pop(name) for name in ("prompt", "negative_prompt")}
    assert unhonoured == [] and all(tokenize(texts[name]) == tokenize(written[name]) for name in texts)
    assert Request(**record.settings).recorded() | {name: written[name] for name in texts} == written


KEYS = ["Size", "Sampler", "Hashes", "Civitai resources", "First pass size", "Hires scale", "Clip skip", "Version"]
VALUES = ["", "0x0", "-1x0", "9" * 5000, "1e999", "nan", '"', "[1]", '[{"type": "lora"}]', '{"model": 1}', "[" * 9999]


@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from([*VALUES, "stable-diffusion.cpp"]))))
def test_any_values_are_read_or_listed(pairs):
    record, _ = parameters.read("Steps: 1, Seed: 2" + "".join(f", {key}: {value}" for key, value in pairs))
    assert Request(**record.settings).seed == 2


@pytest.mark.parametrize(
    ("texts", "name"),
    [
        ({"prompt": '{"3": {"class_type": "KSampler"}}'}, "ComfyUI graph"),
        ({"invokeai_metadata": "{}"}, "InvokeAI"),
        ({"Software": "NovelAI", "Comment": "{}"}, "NovelAI"),
        ({"parameters": '{\n"sui_image_params": {"steps": 1}}'}, "SwarmUI"),
        ({"parameters": '{"prompt": "(a:1), (b, c:1), (d, e:1), (f, g:1)", "steps": 2}'}, "Fooocus"),
    ],
)
def test_other_formats_are_named(cli, texts, name):
    run = cli("txt2img", *QUICK, "--from", png(**texts))
    assert run.status == 1 and name in run.err and name in cli("inspect", "in.png").out


def test_a_text_file_or_standard_input(cli, again, monkeypatch):
    Path("copied.txt").write_text(TEXT, "utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert again("copied.txt")[0].items() >= READ.items() and again("-")[0].items() >= READ.items()
    Path("two.txt").write_text(f"{TEXT}\n\n{TEXT}", "utf-8")
    assert "several pictures" in cli("txt2img", "--from", "two.txt").err


@pytest.mark.parametrize(
    ("pairs", "size", "uncropped"),
    [("Hires upscale: 1.45", (11, 11), (88, 88)), ("Hires resize: 128x64", (8, 16), (128, 128))],
)
def test_webuis_second_pass_is_rounded_down_and_cropped(demo, pairs, size, uncropped):
    [step] = (step for step in demo.job(request_of(f"{TEXT}, {pairs}")).steps if isinstance(step, EnlargeLatent))
    latent, side = np.random.default_rng(0).random((1, 8, 8, 4), np.float32), uncropped[0] // 8
    middle = pixels.enlarge(latent, side, side)[:, (side - size[0]) // 2 :][:, : size[0]]
    assert np.array_equal(step.run(State(values=latent), None).values, middle)


def test_another_sampler_keeps_only_a_chosen_schedule(cli, again):
    cli("txt2img", *QUICK, "-p", "a", "-o", "default.png")
    cli("txt2img", *QUICK, "-p", "a", "-o", "chosen.png", "--scheduler", "karras")
    again("default.png", "-o", "default-again.png")
    png("usual.png", parameters=TEXT.replace("Euler", "DPM++ 2M Karras"))
    png("unusual.png", parameters=TEXT.replace("Euler", "Heun Karras"))
    names = ["default", "default-again", "usual", "chosen", "unusual"]
    schedules = [again(f"{name}.png", "--sampler", "euler")[0]["scheduler"] for name in names]
    assert schedules == ["discrete"] * 3 + ["karras"] * 2


def test_a_lora_in_webuis_negative_prompt_is_text(again):
    settings, notices = again(png(parameters=TEXT.replace("blurry", "a, <lora:rough:1>")))
    assert tokenize(settings["negative_prompt"]) == tokenize("a, <lora:rough:1>") and "read as text" in notices


@pytest.mark.parametrize(("version", "said"), [("sdcli 0.1.0", True), ("sdcli 0.2.0", False), ("v1.10.1", False)])
def test_a_prompt_of_the_first_release_that_reads_differently(again, version, said):
    _, notices = again(png(parameters=f"a fox’s den\n{LINE}, Version: {version}"))
    assert ("now reads differently" in notices) == said


def test_what_is_absent_stops_the_run_and_what_differs_is_said_first(cli, monkeypatch):
    Path("words").mkdir()
    save(Path("words/mine.safetensors"), {"emb_params": np.ones((1, 64), np.float16)})
    save_lora("ink.safetensors")
    Image.new("L", (64, 64), 255).save("mask.png")
    inputs = {"-i": png(), "--mask": "mask.png", "--embd-dir": "words"}
    assert cli("img2img", *QUICK, "-p", "mine <lora:ink>", *sum(inputs.items(), ()), "-o", "a.png").status == 0
    png("untagged.png", parameters=f'{TEXT}, Civitai resources: [{{"type":"lora","modelName":"Ink"}}]')
    png("other.png", parameters=f'<lora:ink>\n{LINE}, Lora hashes: "ink: 0123456789ab"')
    before = files()
    monkeypatch.setattr("sdcli.pipeline.groups.Group.load", lambda *arguments: signal_ctrl_c())
    for absent in ("--mask", "--embd-dir"):
        run = cli(
            "img2img", "-m", "demo", "--from", "a.png", *sum((it for it in inputs.items() if absent not in it), ())
        )
        assert run.status in (1, 2) and absent in run.err
    assert "has no tag" in cli("txt2img", "-m", "demo", "--from", "untagged.png").err
    assert "The lora differs" in cli("txt2img", "-m", "demo", "--from", "other.png").err
    assert files() == before


def signal_ctrl_c():
    raise KeyboardInterrupt


def test_the_files_of_a_second_pass_are_needed_only_with_it(cli):
    save_lora("ink.safetensors")
    Path("a.txt").write_text(
        "a fox\nSteps: 1, Seed: 1, Size: 64x64, Hires upscale: 1, Denoising strength: 0.5, "
        'Hires prompt: "a fox, mine <lora:ink>", Lora hashes: "ink: 0123456789ab", TI hashes: "mine: 0123456789ab"'
    )
    repeat = ["txt2img", "-m", "demo", "--from", "a.txt", "--json"]

    assert "the embedding mine" in cli(*repeat).json["error"]
    assert cli(*repeat, "--no-hires").status == 0
