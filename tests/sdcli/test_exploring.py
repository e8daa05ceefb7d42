"""--sweep, --name and --show."""

import json
import re
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sdcli import Request
from sdcli.commands.sweep import MAX_PICTURES, sweep
from sdcli.errors import RequestError
from sdcli.pictures.names import NameTemplate
from sdcli.pictures.sheet import ContactSheet
from sdcli.request import request_from
from tests.sdcli.support import QUICK, files, pixels, same_pixels

DRAW = ["txt2img", "-p", "a fox", *QUICK]


def swept(*typed, **asked):
    return sweep(typed, asked, {}, request_from).requests


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("steps=1-3", [1, 2, 3]),  # these four are webui's results
        ("steps=1-10 (+4)", [1, 5, 9]),
        ("steps=1-10 [3]", [1, 5, 10]),
        ("cfg_rescale=0-1 [3]", [0, 0.5, 1]),
        ("steps=10-4 (-2)", [10, 8, 6, 4]),  # webui stops at 6
        ("cfg-rescale = 0.1-0.3 (+0.1)", [0.1, 0.2, 0.3]),  # and reaches 0.4
        ("--steps=7, 2-3,", [7, 2, 3]),
        ("sampler=Euler a, dpm++2m", ["euler_a", "dpm++2m"]),
        ("circular=off,on", [False, True]),
        ('negative_prompt=,"dark, blurry"', ["", "dark, blurry"]),
    ],
)
def test_values_and_ranges(typed, values):
    key = typed.partition("=")[0].strip(" -").replace("-", "_")
    assert [getattr(request, key) for request in swept(typed)] == values


def test_random_seeds_are_shared():
    requests = swept("subseed_strength=0.1,0.5", "seed=-1,-1")
    assert len({each.subseed for each in requests} - {None}) == 1 and len({each.seed for each in requests}) == 2
    assert requests[0].seed == requests[1].seed is not None


def test_words_are_replaced_whole_and_at_once():
    requests = swept("prompt=cat,red fox", "red=red,blue", prompt="a red cat, cathedral", negative_prompt="cat")
    assert [request.prompt.removesuffix(", cathedral") for request in requests] == [
        "a red cat", "a red red fox", "a blue cat", "a blue red fox",
    ]  # fmt: skip
    assert requests[1].negative_prompt == "red fox" and len({request.seed for request in requests}) == 1
    assert swept("prompt=0.5,1", prompt="<lora:ink:0.5> 10.5")[1].prompt == "<lora:ink:1> 10.5"


@given(
    st.sampled_from(["steps", "cfg_scale", "seed", "prompt", "hires"]),
    st.text('0123456789-+.,()[] "a\n\0', max_size=12),
)
def test_any_values_give_a_sweep_or_a_clear_error(key, values):
    try:
        assert 0 < len(swept(f"{key}={values}", prompt="a")) <= MAX_PICTURES
    except RequestError as error:
        assert str(error)


def test_a_sweep_makes_each_picture_and_a_sheet_on_one_load(cli):
    run = cli(*DRAW, "--sweep", "prompt=fox,owl,cat", "--sweep", "rng=cuda,cpu", "--json")
    images, sheet = run.json["images"], pixels(run.json["grid"])
    assert [*images[4]["sweep"].values()] == ["owl", "cpu"] and len({image["seed"] for image in images}) == 1
    cli(*DRAW, "-p", "a owl", "--rng", "cpu", "-s", images[4]["seed"], "-o", "alone.png")
    assert same_pixels(images[4]["path"], "alone.png") and run.err.count("eps-prediction") == 1
    assert np.array_equal(sheet[-64:, -128:-64], pixels("alone.png"))
    top, left = sheet[:-128, -192:], sheet[-128:, :-192]
    assert all(part.min() < 99 for part in [*np.split(top, 3, axis=1), *np.split(left, 2)])  # each has its label


@pytest.mark.parametrize(("across", "down"), [([], []), (["a"] * 9, []), (["a"] * 3, ["b" * 999] * 3)])
def test_a_sheet_stays_small_and_keeps_proportions(across, down):
    sheet = ContactSheet(9, across, down)
    for index in range(9):
        sheet.add(Image.new("L", (2048, 1024) if index else (512, 1024), 60 if index else 30))
    levels = np.array(sheet.image.convert("L"))
    assert 4090 < max(levels.shape) <= 4096
    assert (levels == 60).sum() / (levels == 30).sum() == pytest.approx(8 * 4, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sweep", "seed=1-99999999999999"], "limit is 1,000"),
        (["--sweep", "seed=1-40", "--sweep", "clip_skip=1-30"], "1,200 pictures"),
        (["--sweep", "seed=1", "--sweep", "rng=cpu", "--sweep", "eta=1"], "once or twice"),
        (["--sweep", "seed=1", "--sweep", "seed=2"], "seed twice"),
        (["--sweep", "steps=1,2"], "--steps and --sweep both"),
        (["--sweep", "seed=1,2", "-b", 2], "--batch-count"),
        (["--sweep", "sampler=euler,eulr"], "Did you mean euler?"),
        (["--sweep", "samplr=euler"], "Did you mean sampler?"),
        (["--sweep", "model=a,b"], "one model"),
        (["--sweep", "prompt=cat,dog"], "'cat' is not in the prompts"),
        (["--sweep", "fox=cat,<lora:absent>"], "no LoRA 'absent'"),
        (["--sweep", "clip_skip=1,30"], "clip skip 30"),
        (["--sweep", "seed=5-1 (+1)"], "does not lead"),
        (["--sweep", "cfg_rescale=0.1-0.9"], "a step or a count"),
        (["--sweep", "hires_scale=1,2"], "without --hires"),
        (["--name", "../{seed}"], "inside the output folder"),
        (["--name", "/tmp/{seed}"], "inside the output folder"),
        (["--name", "C:{seed}"], "Windows refuses"),
        (["--name", "{sead}"], "Did you mean seed?"),
        (["--name", "{prompt.__class__}"], "no field"),
        (["--name", "{seed:999999999}"], "may be padded"),
        (["--name", "{seed"], "brace"),
        (["--name", "{seed}.gif"], "Cannot write .gif"),
        (["--name", "{seed}", "-o", "a.png"], "both name the file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_before_any_work(cli, monkeypatch, options, message):
    monkeypatch.delattr("sdcli.pipeline.job.Job.run")
    run = cli(*DRAW, *options)
    assert run.status and message in run.err and not files()


@pytest.mark.parametrize(
    ("template", "prompt", "stem"),
    [
        ("{seed}-{prompt}", "a (red:1.2) fox", "7-a_(red_1.2)_fox"),
        ("{model}/{number:03} {Prompt:.5}", "café 猫 fox", "demo/002 café_"),
        ("{cfg-scale}_{width}", "", "7.5_"),
        ("{prompt}/{prompt}", "../..\\", "_/_"),
        ("{prompt}", "nul.txt", "_nul.txt"),
        ("{prompt}", "-rf \x1b\u202e.", "rf_"),
    ],
)
def test_names(template, prompt, stem):
    assert NameTemplate(template).stem(Request(prompt=prompt, cfg_scale=7.5), seed=7, number=2, model="demo") == stem


@given(st.text(max_size=300) | st.sampled_from(["..", ".", "CON", "aux .x", "com¹", "C:\\x", "/", " ", "🦊" * 99]))
def test_any_value_gives_one_name_that_windows_takes(text):
    stem = NameTemplate("{note}/{note}{note}", ["note"]).stem(Request(), note=text)
    for part in stem.split("/", 1):
        assert re.fullmatch(r'[^\x00-\x1f<>:"/\\|?*]+', part) and len(part.encode()) <= 201
        assert part[0] not in ".-" and part[-1] not in ". " and not PureWindowsPath(part).is_reserved()


def test_names_never_collide(cli):
    for _ in range(2):
        cli(*DRAW, "-b", 2, "--name", "{model}/{prompt}-{sampler}.jpg", "-o", "out")
    assert files("out/demo") == [f"a_fox-dpm++2m{number}.jpg" for number in ("-2", "-3", "-4", "")]
    assert len(cli(*DRAW, "-b", 2, "--name", "same", "--overwrite", "-q").out.split()) == len(files()) - 4 == 2


def test_names_in_a_batch_use_columns_and_survive_resuming(cli):
    def run(*rows):
        Path("jobs.csv").write_text("\n".join(["Product id,prompt,output", *rows]))
        made = cli("batch", "jobs.csv", "-o", "out", *QUICK, "--name", "{product id}-{sampler:.3}", "--json").json
        return [Path(image["path"]).name for image in made["images"]]

    Path("out").mkdir()
    Path("out/b-dpm.png").write_text("mine")
    rows = ["A/1,a fox,", "a/1,an owl,", "b,a cat,", "c,a dog,own.png"]
    assert run(*rows) == ["A_1-dpm.png", "a_1-dpm-2.png", "b-dpm-2.png", "own.png"]
    Path("out/a_1-dpm-2.png").unlink()
    assert run("A/1,a frog,", *rows[1:]) == ["A_1-dpm-3.png", "a_1-dpm-2.png"]
    assert run(*rows) == [] and Path("out/b-dpm.png").read_text() == "mine"
    entries = map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())
    assert {entry["file"]: entry["prompt"] for entry in entries}["A_1-dpm.png"] == "a fox"


def test_show_draws_the_picture_and_leaves_standard_output_alone(cli, monkeypatch):
    for name, value in {"COLORTERM": "truecolor", "TERM": "xterm", "COLUMNS": "80", "LINES": "40"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    modern = SimpleNamespace(vt=True, truecolor=True)  # on Windows, Rich asks the console and not the environment
    monkeypatch.setattr("rich.console.get_windows_console_features", lambda: modern)
    run = cli(*DRAW, "--show", "--json")
    upper = [[*map(int, colour)] for colour in re.findall(r"48;2;(\d+);(\d+);(\d+)", run.err)]
    assert upper == pixels(run.json["images"][0]["path"])[::2].reshape(-1, 3).tolist()


def test_a_swept_word_is_replaced_in_the_second_pass_too_and_labels_hold_no_path():
    asked = {"prompt": "a fox", "hires": True, "hires_prompt": "a large fox"}
    swept = sweep(["fox=owl", "upscale_model=,/home/me/x2.pth"], asked, {}, request_from)
    assert [(each.hires_prompt, each.upscale_model) for each in swept.requests] == [
        ("a large owl", ""),
        ("a large owl", "/home/me/x2.pth"),
    ]
    assert swept.axes[1].labels == ["upscale_model (nothing)", "upscale_model x2.pth"]
