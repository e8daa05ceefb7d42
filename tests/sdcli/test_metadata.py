import io
import json
from dataclasses import asdict, replace
from pathlib import Path

import piexif.helper
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sd_parsers import ParserManager

from sdcli.errors import FileError
from sdcli.pictures import formats, parameters
from sdcli.pictures.metadata import read_metadata
from sdcli.pictures.record import Record, Source
from sdcli.request import Request

STORED = Path(__file__).with_name("stored")
SETTINGS = {
    "prompt": "a (red:1.2) fox 猫🦊 <lora:ink:0.8>",
    "negative_prompt": "blurry",
    "steps": 20,
    "sampler": "dpm++2m",
    "scheduler": "karras",
    "cfg_scale": 7.0,
    "seed": 42,
    "width": 512,
    "height": 768,
    "clip_skip": 2,
    "rng": "cuda",
}
UNSAID = {"circular": False, "hires": False, "cfg_rescale": 0.0, "emphasis": "original"}
RECORD = Record(SETTINGS | UNSAID, (Source("model", "mymodel", "0123456789"), Source("lora", "ink", "0123456789ab")))
TEXT = """a (red:1.2) fox 猫🦊 <lora:ink:0.8>
Negative prompt: blurry
Steps: 20, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 7, Seed: 42, Size: 512x768, Model hash: 0123456789, \
Model: mymodel, Clip skip: 2, RNG: NV, Lora hashes: "ink: 0123456789ab", Version: """


def saved(extension, record=RECORD):
    path = Path(f"picture{extension}")
    path.write_bytes(formats.encode(Image.new("RGB", (8, 8)), extension, record))
    return path


def test_text_is_webuis():
    assert parameters.write(RECORD).startswith(TEXT)
    assert parameters.read(TEXT.replace("\n", "\r\n") + "v1.10") == (Record(SETTINGS, RECORD.sources), [])


@pytest.mark.parametrize("extension", [".png", ".jpg", ".webp"])
def test_every_format_is_read_back(extension):
    path = saved(extension)
    [sampler] = ParserManager().parse(path).samplers
    assert (sampler.name, sampler.model.hash, sampler.parameters["seed"]) == ("DPM++ 2M", "0123456789", "42")
    assert [sampler.prompts[0].value, sampler.negative_prompts[0].value] == [SETTINGS["prompt"], "blurry"]
    assert formats.read_record(path) == (RECORD, [])
    if extension != ".png":  # as webui reads it
        comment = piexif.load(str(path))["Exif"][piexif.ExifIFD.UserComment]
        assert piexif.helper.UserComment.load(comment).startswith(TEXT)
    assert read_metadata(saved(extension, None))[:2] == ("", "")


@pytest.mark.parametrize("name", ["version-1.png", "version-1.jpg"])
def test_stored_pictures_still_open(name):
    assert formats.read_record(STORED / name) == (replace(RECORD, model_options={"type": "q8_0"}), [])


POSERS = [
    "\n",
    "\r",
    "\x1b[2J",
    "\0",
    "Negative prompt: x",
    "Steps: 1, Sampler: Heun, Seed: 1",
    '"',
    ", Seed: 5",
    "猫",
    " ",
]


@given(*[st.lists(st.sampled_from(POSERS), max_size=5).map("".join)] * 3)
def test_text_cannot_pose_as_a_setting(prompt, negative, name):
    settings = RECORD.settings | {"prompt": prompt, "negative_prompt": negative}
    record = Record(settings, (Source("model", name, "0123456789"),))
    text = parameters.write(record)
    assert Record.from_json(record.to_json()) == (record, [])
    assert text.count("Negative prompt:") == bool(negative) and text.count("Steps:") == 1 and "\x1b" not in text
    found, unhonoured = parameters.read(text)
    assert (found.settings["seed"], found.settings["sampler"], unhonoured) == (42, "dpm++2m", [])
    [sampler] = ParserManager().parse(Image.open(io.BytesIO(saved(".png", record).read_bytes()))).samplers
    assert (sampler.name, sampler.parameters["seed"]) == ("DPM++ 2M", "42")


def test_webuis_settings_that_cannot_be_honoured_are_listed():
    record, unhonoured = parameters.read(
        "two\nlines\nSteps: 30, Sampler: DPM++ SDE Karras, CFG scale: 5.5, Seed: 3, Size: 640x99999, ENSD: 31337, "
        'Denoising strength: 0.4, Hires upscale: 1.5, Hires upscaler: R-ESRGAN 4x+, ADetailer prompt: "a, Seed: 9"'
    )
    assert Request(**record.settings) == Request(
        prompt="two\nlines", steps=30, sampler="dpm++sde", scheduler="karras", cfg_scale=5.5, seed=3,
        hires=True, hires_scale=1.5, hires_sizing="webui", hires_denoising_strength=0.4, ensd=31337, sde_noise="brownian",
        hires_upscaler="lanczos",
    )  # fmt: skip
    assert unhonoured == ["Size: 640x99999", "ADetailer prompt: a, Seed: 9"]


@given(st.lists(st.sampled_from([*', :"\\\nx1', "Steps: ", "Size: ", "Seed: ", "Lora hashes: ", "RNG: "])).map("".join))
def test_any_text_is_read_or_passed_over(text):
    found = parameters.read(text + ", a: 1, b: 2, c: 3")
    assert found is None or set(found[0].settings) <= set(asdict(Request()))


def test_a_record_cannot_name_files_or_ask_for_more_pictures():
    settings = {"seed": 1, "init_img": "private.png", "batch_count": 999}
    whole = {"version": 1, "settings": settings, "sources": [], "model": {"model": "other", "type": "q8_0"}}
    assert Record.from_json(json.dumps(whole)) == (Record({"seed": 1}, (), {"type": "q8_0"}), [])


def test_a_later_versions_settings_are_not_honoured():
    settings = {"seed": 1, "sparkle": 3, "sampler": "future", "rng": "dice"}
    whole = {"version": 1, "settings": settings, "sources": [], "model": {"glow": "on"}}
    unhonoured = ["sparkle: 3", "sampler: future", "rng: dice", "glow: on"]
    assert Record.from_json(json.dumps(whole)) == (Record({"seed": 1}), unhonoured)


@pytest.mark.parametrize(
    "text", ["[]", "{", "[" * 100_000, '{"version": 2}', '{"version": 1, "settings": {"steps": 0}}'], ids=len
)
def test_damaged_or_later_records_are_refused(text):
    with pytest.raises(FileError, match=r"damaged|later"):
        Record.from_json(text)
