"""The Python API."""

import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

import sdcli
from sdcli import Request
from sdcli.errors import NumericError, RequestError
from sdcli.models.tokenizer import tokenize
from sdcli.pipeline.settle import settle
from tests.models.support import save, single_file_arrays
from tests.sdcli.references.cases import input_picture, mask
from tests.sdcli.support import TINY, pixels, same_pixels, save_lora


def image(engine, **settings):
    [picture] = engine.generate(Request(**TINY | settings)).pictures
    return picture.image


def count_calls(monkeypatch, backend, name):
    calls, method = [], getattr(backend, name)
    monkeypatch.setattr(backend, name, lambda *arguments: calls.append(1) or method(*arguments))
    return calls


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 0}, {"steps": 1001}, {"steps": 2.5}, {"steps": True}, {"steps": "20"}, {"width": 63}, {"height": 8193},
        {"seed": 2**64}, {"seed": -2.5}, {"seed": 1e19}, {"cfg_scale": float("nan")}, {"strength": 1.1}, {"rng": "gpu"},
        {"prompt": 5}, {"prompt": "a" * 20_001}, {"prompt": "\ud800"}, {"hires": "yes"}, {"mask": "a.png"},
        {"init_img": "a\0"}, {"negative_prompt": "<lora:a>"}, {"batch_count": None}, {"sampler": "plms"},
    ],
    ids=lambda settings: ascii(settings)[:30],
)  # fmt: skip
def test_wrong_settings(settings):
    with pytest.raises(RequestError):
        Request(**settings)


def test_other_spellings_of_a_request():
    typed = Request(steps=20.0, seed=-1, width=np.int64(64), sampler="Euler a Karras", init_img="a.png")
    assert typed == Request(steps=20, width=64, sampler="euler_a", scheduler="karras", init_img=Path("a.png"))


def test_defaults(demo):
    def settled(engine, **settings):
        request = engine.settle(Request(**settings))
        return request.width, request.steps, request.cfg_scale, request.sampler, request.scheduler

    assert settled(demo) == (256, 20, 7, "dpm++2m", "karras")
    assert settled(demo, sampler="euler", cfg_scale=0) == (256, 20, 1, "euler", "discrete")
    turbo = sdcli.load(save(Path("sdxl_turbo.safetensors"), single_file_arrays("sdxl")), device="cpu")
    assert settled(turbo) == (512, 4, 1, "euler_a", "simple")
    assert settled(turbo, steps=2, sampler="heun") == (512, 2, 1, "heun", "simple")
    seeds = {demo.settle(Request()).seed for _ in range(5)}
    assert len(seeds) > 1 and max(seeds) < 2**32


def test_each_picture_is_the_one_that_its_seed_makes_alone(demo):
    settings = {"sampler": "euler_a", "steps": 2, "seed": 2**64 - 1}
    result = demo.generate(Request(**TINY | settings, batch_count=2))
    first, second = result.pictures
    assert (first.seed, second.seed, second.request.seed, result.report.steps) == (2**64 - 1, 0, 0, 4)
    assert same_pixels(second.image, image(demo, **settings | {"seed": 0})) and not same_pixels(
        first.image, second.image
    )


def test_odd_size_is_cropped_from_the_next_multiple(demo):
    assert np.array_equal(pixels(image(demo, width=65, height=67)), pixels(image(demo, width=72, height=72))[:67, :65])


@pytest.mark.parametrize("long", ["prompt", "negative_prompt"])
def test_words_past_75_tokens_count(demo, long):
    first, second = (image(demo, cfg_scale=7, **{long: "a " * 80 + word}) for word in ("red", "blue"))
    assert not same_pixels(first, second)


def test_steps_neither_wait_nor_load(demo, monkeypatch):
    image(demo, cfg_scale=7)
    calls = [
        count_calls(monkeypatch, demo.device.backend, name)
        for name in ("load", "synchronize", "download", "weighted_sum")
    ]
    image(demo, cfg_scale=7, steps=5, prompt="another prompt")
    assert list(map(len, calls)) == [0, 0, 2, 3 * 5 - 1]


def test_a_stream_holds_neither_its_pictures_nor_their_arrays(demo, monkeypatch):
    made, upload = [], demo.device.backend.upload

    def tracked(thing):
        made.append(weakref.ref(thing))
        return thing

    def alive_after(pictures):
        for _ in range(pictures):
            tracked(next(stream).image)
        return sum(reference() is not None for reference in made)

    monkeypatch.setattr(demo.device.backend, "upload", lambda values: tracked(upload(values)))
    stream = demo.stream(Request(**TINY, batch_count=5))
    assert alive_after(2) == alive_after(3)


@pytest.mark.parametrize(
    ("stage", "tensor"),
    [
        ("text", "cond_stage_model.transformer.text_model.final_layer_norm.bias"),
        ("sampling", "model.diffusion_model.out.2.bias"),
        ("decode", "first_stage_model.decoder.conv_out.bias"),
    ],
)
def test_nan_names_its_stage(stage, tensor):
    arrays = single_file_arrays()
    arrays[tensor] = np.full_like(arrays[tensor], np.nan)
    with pytest.raises(NumericError, match=f"The {stage} stage"):
        image(sdcli.load(save(Path("nan.safetensors"), arrays), device="cpu"))


def test_lora_comes_and_goes():
    engine = sdcli.load("demo", device="cpu")
    save_lora("styles/ink.safetensors")
    before, changed, after = (image(engine, prompt=f"a fox{tag}") for tag in ("", "<lora:ink:0.8>", ""))
    assert same_pixels(before, after) and not same_pixels(before, changed)
    assert same_pixels(before, image(engine, prompt="a fox<lora:ink:1:0>"))


def test_embedding_stands_for_its_vectors(demo):
    table = demo.model.weights.named["text.embeddings.token_embedding.weight"].values()
    save(Path("words/my-pet_v2.safetensors"), {"emb_params": table[tokenize("green frog")]})
    engine = sdcli.load("demo", device="cpu", embd_dir="words")
    want = image(demo, prompt="a (green frog:1.2), red")
    for name in ("My-Pet_v2", "embedding:my-pet_v2"):
        assert same_pixels(image(engine, prompt=f"a ({name}:1.2), red"), want)
    with pytest.raises(sdcli.Error, match="Did you mean my-pet_v2"):
        image(engine, prompt="embedding:my-pet")
    save(Path("words/my-pet_v2.safetensors"), {"emb_params": table[tokenize("owl")]})
    assert same_pixels(image(engine, prompt="my-pet_v2"), image(demo, prompt="owl"))


def test_clip_skip_is_a_last_layer_that_adds_nothing():
    arrays = single_file_arrays()
    whole = sdcli.load(save(Path("whole.safetensors"), arrays), device="cpu")
    last = f"encoder.layers.{whole.model.architecture.text[0].layers - 1}."
    arrays |= {name: 0 * array for name, array in arrays.items() if last in name}
    want = image(sdcli.load(save(Path("short.safetensors"), arrays), device="cpu"))
    assert same_pixels(image(whole, clip_skip=2), want) and not same_pixels(image(whole), want)


def test_emphasis_matters_only_with_weights(demo):
    for prompt, is_same in [("a fox", True), ("a (fox:3)", False)]:
        assert same_pixels(image(demo, prompt=prompt, emphasis="no_norm"), image(demo, prompt=prompt)) == is_same


@pytest.mark.parametrize(("model", "second_sigma"), [("seeded:sd1", 6.475), ("seeded:sdxl", 6.315)])
def test_each_family_has_its_own_aligned_steps(model, second_sigma):
    engine = sdcli.load(model, device="cpu")
    settled = settle(Request(steps=11, scheduler="ays"), engine.model, engine._reader, print)
    assert settled.first.schedule().sigmas[1] == pytest.approx(second_sigma)


def test_repainting(demo):
    original = input_picture().resize((75, 66))
    original.save("in.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    mask().resize((75, 66), Image.Resampling.NEAREST).save("mask.png")
    request = Request(init_img="in.png", steps=1, strength=0.01)

    [masked] = demo.generate(replace(request, mask="mask.png")).pictures
    changed = (pixels(masked.image) != pixels(original)).any(axis=2)
    assert changed.any() and not changed[pixels("mask.png")[..., 0] == 0].any()
    masked.save("out.jpg")
    with Image.open("out.jpg") as written:
        assert written.size == (75, 66) and written.info["icc_profile"]

    untouched = demo.generate(replace(request, strength=0))
    assert same_pixels(untouched.pictures[0].image, original) and untouched.report.steps == 0
    assert demo.settle(replace(request, width=150)).height == 132
