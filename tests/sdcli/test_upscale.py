"""`sdcli upscale`, and upscalers in the making of a picture."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

import sdcli
from sdcli.models.networks import upscalers
from sdcli.pictures import parameters
from sdcli.pictures.metadata import read_metadata
from sdcli.pictures.record import Record
from sdcli.pipeline.steps import upscale
from tests.models.support import save
from tests.models.upscalers import compact, rrdb, upscaled
from tests.sdcli.support import files, psnr, same_pixels, save_lora

FOX = sdcli.Request(prompt="a fox", steps=1, seed=1, width=64, height=64, cfg_scale=1)
TXT2IMG = ["txt2img", "-m", "demo", "--steps", 1, "-W", 64, "-H", 64, "--cfg-scale", 1, "-p", "a fox", "-s", 1]
UPSCALE = ["upscale", "--upscale-model", "x2.safetensors"]


@pytest.fixture(autouse=True)
def x2(empty_folder):
    return sdcli.load_upscaler(save(Path("x2.safetensors"), compact(2)), device="cpu")


def noise(width, height, channels=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))


def assert_rounds(image, want):
    assert image.size == want.shape[1::-1]
    assert abs(np.asarray(image) - 255 * want.clip(0, 1)).max() < 0.501


@given(st.integers(1, 16384), st.integers(1, 1000))
def test_windows_cover_a_side_once_and_hold_all_that_is_seen(size, radius):
    length, spans = upscale.windows(size, radius)

    assert [span.first for span in spans] + [size] == [0] + [span.end for span in spans]
    for start, first, end in spans:
        assert 0 <= start <= max(0, first - radius) and first < end
        assert min(size, end + radius) <= start + length <= size


@pytest.mark.parametrize(
    ("arrays", "size"), [(compact(3), (131, 150)), (rrdb(cell=2), (9, 333))], ids=["compact", "rrdb"]
)
def test_windows_and_bands_leave_no_seam_at_odd_sizes(monkeypatch, arrays, size):
    monkeypatch.setattr(upscale, "WINDOW_SIDES", (40, 40))
    monkeypatch.setattr(upscalers, "_BAND_PIXELS", 2000)
    engine, picture, seen = sdcli.load_upscaler(save(Path("up.pth"), arrays), device="cpu"), noise(*size), []

    result = engine.upscale(picture, progress=lambda task, done, total: seen.append(total))

    assert seen[-1] > 2
    assert_rounds(result.image, upscaled(arrays, np.asarray(picture) / 255))


def test_transparency_is_kept_and_hidden_black_leaves_no_fringe(x2):
    sprite = Image.new("RGBA", (40, 40))
    sprite.paste((200, 120, 40, 255), (12, 12, 28, 28))

    result = x2.upscale(sprite).image

    assert same_pixels(result.getchannel("A"), sprite.getchannel("A").resize((80, 80), Image.Resampling.LANCZOS))
    solid = x2.upscale(Image.new("RGB", (40, 40), (200, 120, 40))).image
    assert abs(np.asarray(result, int)[..., :3] - solid)[24:56, 24:56].max() < 8


def test_colours_under_clear_pixels_stay_if_they_are_data(x2):
    texture = noise(12, 9, 4)
    texture.putalpha(texture.getchannel("A").point([0] * 128 + [255] * 128))

    assert same_pixels(x2.upscale(texture).image.convert("RGB"), x2.upscale(texture.convert("RGB")).image)


@pytest.mark.parametrize("extension", [".png", ".jpg", ".webp"])
@pytest.mark.parametrize("source", [".png", ".jpg"])
def test_settings_are_kept(x2, demo, source, extension):
    demo.generate(replace(FOX, prompt="a föx 狐")).pictures[0].save(f"in{source}")

    x2.upscale(f"in{source}").save(f"out{extension}")

    assert read_metadata(Path(f"out{extension}"))[:3] == read_metadata(Path(f"in{source}"))[:3]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("large.jpg", []),
        ("large.webp", ["--hires", "--hires-scale", 1.3]),
        ("large.jpg", ["--hires", "--hires-height", 72]),
        ("large.png", ["--upscale-model", "x2.safetensors"]),
    ],
)
def test_from_says_that_it_leaves_a_later_enlargement_out(cli, name, options):
    cli(*TXT2IMG, *options, "-o", "drawn.png")
    cli(*UPSCALE, "-i", "drawn.png", "--scale", 1.25, "-o", name)

    again = ["txt2img", "-m", "demo", *options]
    drawn, large = (cli(*again, "--from", each, "-o", f"{each}.png") for each in ("drawn.png", name))

    assert drawn.status == large.status == 0 and same_pixels(f"{name}.png", "drawn.png")
    assert "--from leaves that out" in " ".join(large.err.split()) and "enlarged" not in drawn.err


def test_settings_are_read_from_a_result_too_large_for_an_input(cli):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("sdcli", Record({"prompt": "a fox", "steps": 3}).to_json())
    Image.new("1", (16384, 16384)).save("large.png", pnginfo=texts, compress_level=1)

    assert cli("inspect", "large.png", "--json").json["settings"]["steps"] == 3
    assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == (2**30 // 12, 2**20)  # as Pillow set them
    assert "limit of 8192x8192" in " ".join(cli(*UPSCALE, "-i", "large.png").err.split())


def test_a_photograph_comes_out_upright_with_its_tags_and_profile(cli, x2):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Pinhole"})
    noise(12, 7).save("photo.jpg", exif=exif, icc_profile=b"profile")

    assert cli(*UPSCALE, "-i", "photo.jpg").status == cli(*UPSCALE, "-i", "photo.jpg", "--no-metadata").status == 0

    with Image.open("photo-x2.png") as large, Image.open("photo-x2-2.png") as bare, Image.open("photo.jpg") as small:
        assert same_pixels(ImageOps.exif_transpose(large), x2.upscale(ImageOps.exif_transpose(small)).image)
        assert (large.getexif()[ExifTags.Base.Make], large.info["icc_profile"]) == ("Pinhole", b"profile")
        assert not bare.getexif() and not bare.text


def test_other_tools_texts_are_kept_through_a_pipe(cli, monkeypatch):
    texts, file = PngImagePlugin.PngInfo(), io.BytesIO()
    texts.add_text("workflow", "{}")
    noise(5, 4).save(file, "PNG", pnginfo=texts)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(file.getvalue())))

    assert cli(*UPSCALE, "-i", "-", "-o", "out.png").status == 0

    with Image.open("out.png") as out:
        assert out.text["workflow"] == "{}"


def test_a_folder_with_a_scale_and_json(cli, x2):
    Path("in").mkdir()
    for name in ("a.png", "a.bmp", "b.webp"):
        noise(10, 6).save(f"in/{name}")
    Path("in/notes.txt").touch()
    Path("in/._a.png").touch()

    answer = cli(*UPSCALE, "-i", "in", "-o", "out", "--scale", 1.5, "--json").json

    assert [Path(each["path"]).name for each in answer["images"]] == ["a-x1.5.png", "a-x1.5-2.png", "b-x1.5.png"]
    assert answer.keys() == cli(*TXT2IMG, "--json").json.keys()
    want = x2.upscale(noise(10, 6)).image.resize((15, 9), Image.Resampling.LANCZOS)
    assert same_pixels(Image.open("out/a-x1.5.png"), want)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["-i", "in"], "8193x1 to 16386x2, and the limit is 16384"),
        (["-i", "in/a.png", "--scale", 3], "8192x1 to 24576x3"),
        (["-i", "in/a.png", "--scale", 0], "scale must be a number from"),
        (["-i", "in/a.png", "-o", "a.webp"], "A WebP holds up to 16383"),
        (["-i", "in/a.png", "-o", "a.gif"], "Cannot write .gif"),
        (["-i", "in/a.png", "-o", "in/a.png"], "exists already"),
        (["-i", "in", "-o", "one.png"], "takes one picture"),
        (["-i", "."], "There are no pictures"),
    ],
)
def test_refusals_come_before_any_work(cli, monkeypatch, arguments, error):
    Path("in").mkdir()
    noise(8192, 1).save("in/a.png")
    noise(8193, 1).save("in/b.png")
    monkeypatch.delattr(upscale.Upscale, "run")
    before = files()

    finished = cli(*UPSCALE, *arguments)

    assert finished.status != 0 and error in " ".join(finished.err.split())
    assert files() == before


def test_plan_and_bench(cli):
    options = ["--upscale-model", "x2.safetensors", "-W", 64, "-H", 64, "--json"]
    alone, after = (cli("plan", *options, "--conv-method", "im2col", *more).json for more in ([], ["-m", "demo"]))

    assert {layer["stage"] for layer in alone["layers"]} == {"upscale"}
    assert after["layers"][-len(alone["layers"]) :] == alone["layers"]
    assert {layer["method"] for layer in alone["layers"]} & {"im2col", "direct", "implicit"} == {"im2col"}
    assert cli("bench", "upscale", *options, "--conv-method", "direct").json["winner"] == "direct"


def drawn(engine, **changes):
    return engine.generate(replace(FOX, **changes)).pictures[0].image


def test_upscale_model_follows_the_picture(demo, x2):
    first = drawn(demo)

    assert same_pixels(drawn(demo, upscale_model="x2.safetensors"), x2.upscale(first).image)
    assert same_pixels(drawn(demo, init_img=first, strength=0, upscale_model="x2.safetensors"), x2.upscale(first).image)


def test_a_picture_that_tiles_still_does(demo):
    tiled = np.tile(np.asarray(drawn(demo, circular=True)) / 255, (3, 3, 1))

    assert_rounds(
        drawn(demo, circular=True, upscale_model="x2.safetensors"), upscaled(compact(2), tiled)[128:256, 128:256]
    )


@pytest.mark.parametrize(("upscaler", "width", "times"), [("Lanczos", 72, 0), ("x2.safetensors", 136, 2)])
def test_hires_through_pixels_is_img2img_of_the_enlarged_picture(demo, x2, upscaler, width, times):
    enlarged = drawn(demo, sampler="euler")
    for _ in range(times):
        enlarged = x2.upscale(enlarged).image
    own = {"prompt": "a cat", "sampler": "dpm++2m", "cfg_scale": 2}

    got = drawn(
        demo, sampler="euler", hires=True, hires_upscaler=upscaler, hires_width=width, hires_height=64,
        hires_steps=2, hires_denoising_strength=0.5, **{f"hires_{name}": value for name, value in own.items()},
    )  # fmt: skip

    start = enlarged.resize((width, 64), Image.Resampling.LANCZOS)  # both take the last 2 of 4 steps
    want = drawn(demo, init_img=start, width=None, height=None, steps=4, strength=0.25, **own)
    assert psnr(got, want) > 60  # the texts are encoded in other company


@pytest.mark.parametrize("upscaler", ["latent", "lanczos"])
def test_hires_follows_img2img(demo, upscaler):
    second = {"hires": True, "hires_upscaler": upscaler, "hires_width": 72}
    repainted, kept = (drawn(demo, init_img=noise(64, 64), strength=strength, **second) for strength in (0.9, 0))

    assert repainted.size == kept.size == (72, 72) and not same_pixels(repainted, kept)
    with pytest.raises(sdcli.Error, match="would redraw what a mask"):
        replace(FOX, init_img=noise(64, 64), mask=noise(64, 64), **second)


def test_the_hires_prompts_loras_replace_the_first():
    save_lora("ink.safetensors")
    engine, second = sdcli.load("demo", device="cpu"), {"hires": True, "hires_upscaler": "lanczos", "hires_scale": 1}

    picture = engine.generate(replace(FOX, hires_prompt="a fox <lora:ink:1>", **second)).pictures[0]

    rest = drawn(engine, prompt="a fox <lora:ink:1>", init_img=drawn(engine), strength=0, **second)
    assert same_pixels(picture.image, rest) and not same_pixels(rest, drawn(engine, **second))
    assert [source.role for source in picture.record().sources] == ["model", "lora"]


def test_from_repeats_it_given_the_files_and_stops_without(cli):
    models = ["--hires-upscaler", Path("x2.safetensors").absolute(), "--upscale-model", "x2.safetensors"]
    own = ["--hires", "--hires-width", 72, "--hires-prompt", 'a "cat", red', "--hires-sampler", "euler"]
    assert cli(*TXT2IMG, *own, *models, "-o", "a.png").status == 0

    again = cli("txt2img", "-m", "demo", "--from", "a.png", *models, "-o", "b.png", "--json")
    repeat = ["txt2img", "-m", "demo", "--from", "a.png", "--json"]

    assert same_pixels(Image.open("a.png"), Image.open("b.png")) and "upscaler" not in again.err
    assert "go without by --hires-upscaler=lanczos" in cli(*repeat).json["error"]
    assert "go without by --upscale-model=''" in cli(*repeat, "--hires-upscaler=lanczos").json["error"]
    without = cli(*repeat, "--hires-upscaler=lanczos", "--upscale-model=").json["images"][0]["path"]
    assert Image.open(without).width == 72
    metadata = read_metadata(Path("a.png"))
    assert "safetensors" not in metadata.parameters + metadata.ours
    (from_text, unhonoured), (whole, _) = parameters.read(metadata.parameters), metadata.record()
    assert from_text.settings.items() <= whole.settings.items() and not unhonoured
    assert {"hires_prompt", "hires_sampler", "hires_upscaler"} <= from_text.settings.keys()
    assert from_text.sources == whole.sources


@pytest.mark.parametrize(
    ("written", "upscaler", "sources", "unhonoured"),
    [
        ("Latent (antialiased)", "latent", [], 0),
        ("None", "lanczos", [], 0),
        ("Latent (nearest)", None, [], 1),
        ("R-ESRGAN 4x+", "lanczos", ["R-ESRGAN 4x+"], 0),
        ("../x2.safetensors", "lanczos", ["x2"], 0),
    ],
)
def test_webuis_upscalers(written, upscaler, sources, unhonoured):
    record, others = parameters.read(
        f"a fox\nSteps: 20, Sampler: Euler, Seed: 1, Denoising strength: 0.4, Hires sampler: DPM++ 2M Karras, "
        f"Hires upscale: 2, Hires upscaler: {written}, Hires CFG Scale: 5"
    )

    assert (record.settings.get("hires_upscaler"), len(others)) == (upscaler, unhonoured)
    assert [source.name for source in record.sources] == sources
    assert (record.settings["hires_sampler"], record.settings["hires_cfg_scale"]) == ("dpm++2m karras", 5)


def test_a_batch_checks_its_upscalers_first_and_follows_their_files(cli, demo):
    jobs = [{"upscale_model": "x2.safetensors"}, {"hires": True, "hires_upscaler": "none.pth"}]
    jobs += [{"upscale_model": "seeded:compact", "width": 4104}]
    Path("jobs.jsonl").write_text("".join(json.dumps({"prompt": "a fox", **job}) + "\n" for job in jobs))

    error = " ".join(cli("batch", "jobs.jsonl", "-m", "demo", "-o", "out").err.split())

    assert "none.pth does not exist" in error and "the limit is 16384" in error
    assert Path("x2.safetensors") in demo.checker().files(replace(FOX, **jobs[0]))


def test_a_result_too_large_for_a_webp_is_refused_before_any_work(cli):
    Image.new("RGB", (4096, 64)).save("wide.png")
    Path("jobs.txt").write_text("a fox")
    common = ["-m", "demo", "--upscale-model", "seeded:compact", "--steps", 1000]

    results = [
        cli("txt2img", *common, "-p", "a fox", "-W", 2048, "--hires", "-o", "a.webp"),
        cli("img2img", *common, "-p", "a fox", "-i", "wide.png", "--name", "{seed}.webp"),
        cli("batch", "jobs.txt", *common, "-W", 4096, "--format", "webp", "-o", "out"),
    ]

    assert all("16383 pixels a side, not 16384" in " ".join(each.err.split()) for each in results)


def test_the_text_holds_both_strengths_of_a_repainting_with_a_second_pass():
    strengths = {"strength": 0.5, "hires_denoising_strength": 0.3}
    request = replace(FOX, init_img="in.png", hires=True, **strengths)

    record, unhonoured = parameters.read(parameters.write(Record(request.recorded())))

    assert strengths.items() <= record.settings.items() and not unhonoured
    assert "First pass" not in parameters.write(Record(replace(request, hires=False).recorded()))


def test_a_scale_that_a_size_overrules_gets_a_notice():
    notices = []
    sdcli.load("demo", device="cpu", notify=notices.append).settle(
        replace(FOX, hires=True, hires_scale=3, hires_width=80)
    )
    assert any("--hires-scale has no effect" in notice for notice in notices)


def test_a_check_does_not_take_a_small_input_for_one_of_the_models_size(demo):
    request = sdcli.Request(init_img="small.png", hires=True, hires_scale=8, upscale_model="seeded:compact")
    assert Path("small.png") in sdcli.load("seeded:sdxl", device=demo.device).checker().files(request)
