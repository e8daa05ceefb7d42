"""txt2img, img2img and plan, as a user meets them."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from sdcli.commands.console import printable
from sdcli.kernels import devices
from sdcli.kernels.errors import MemoryShortage
from sdcli.pictures.metadata import read_metadata
from tests.models.support import save, single_file_arrays
from tests.sdcli.references.cases import input_picture
from tests.sdcli.support import QUICK, SDCLI, files, pixels, same_pixels, save_lora

DRAW = ["txt2img", "-p", "a fox", *QUICK]
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_report(cli):
    run = cli(*DRAW, "-s", 5, "--cfg-scale", 0)
    assert run.status == 0 and files() == ["sdcli-00001.png"]
    assert run.out.startswith("sdcli-00001.png  seed 5\n") and "it/s" in run.out
    assert all(notice in run.err for notice in ("Using the CPU: no GPU was found", "read as 1", "eps-prediction"))


def test_json_and_plan_agree(cli):
    options = [*QUICK, "-p", "a fox", "--conv-method", "im2col", "--vae-conv-method", "direct", "--json"]
    report, plan = cli("txt2img", *options, "-s", 9, "-b", 2, "-o", "a.jpg", "--grid").json, cli("plan", *options).json
    assert report["images"] == [{"path": "a-00001.jpg", "seed": 9}, {"path": "a-00002.jpg", "seed": 10}]
    assert files() == ["a-00001.jpg", "a-00002.jpg", report["grid"]] and report["conv_method"] == "im2col"
    *stages, total = (
        report["timings"][f"{key}_s"] for key in ("load", "compile", "text", "sampling", "decode", "total")
    )
    assert min(stages) > 0 and sum(stages) <= total
    assert report["memory"] == plan["memory"] and plan["memory"]["peak_mib"] > plan["memory"]["weights_mib"] > 0
    methods = {(layer["stage"], layer["method"]) for layer in plan["layers"]}
    forced = {(stage, method) for stage, method in methods if method in ("im2col", "direct", "implicit")}
    assert forced == {("sampling", "im2col"), ("decode", "direct")}


def test_plan_imagines_a_missing_card(cli):
    run = cli("plan", "-m", "demo", "--arch", "sm_86")
    assert run.status == 0 and devices.offline_planner("sm_86").name in run.out and "peak" in run.out


BAD_INPUT = [
    (["-W", "8200"], 2, "width must be a whole number from 64 to 8192"),
    (["--steps", "0"], 2, "steps must be"),
    (["--steps", "many"], 2, "--steps"),
    (["--sampler", "eulr"], 2, "Did you mean euler?"),
    (["--sampler", "lcm", "--steps", "51"], 2, "50 levels"),
    (["--hires-scale", "2"], 2, "without --hires"),
    (["--hires", "--hires-scale", "8", "-W", "2048"], 2, "16384x512"),
    (["--circular", "-W", "65"], 2, "multiples of 8"),
    (["--device", "gpu"], 2, "no device 'gpu'"),
    (["--type", "q4_k"], 2, "can be read but not written"),
    (["--max-vram", "-1"], 2, "--max-vram"),
    (["--device", "cuda"], 1, "no GPU was found"),
    (["--arch", "sm_86"], 1, "no GPU was found"),
    (["-o", "a.gif"], 2, "Cannot write .gif"),
    (["-o", "a.jpg", "-p", "猫" * 12_000], 2, "too long for a JPEG"),
    (["-o", "page.png"], 1, "page.png exists already"),
    (["-o", "page.png/a.png"], 1, "Not a directory"),
    (["-o", "new/" + "a" * 300 + ".png"], 1, "too long"),
    (["-m", "missing.safetensors", "-o", "new/a.png"], 1, "missing.safetensors"),
    (["-m", "page.png"], 1, "web page"),
    (["-p", "<lora:absent>"], 1, "no LoRA 'absent'"),
    (["-p", "<lora:\x1b[2J>"], 1, r"\x1b[2J"),
    (["--embd-dir", "absent"], 1, "not a folder"),
    (["--from", "page.png"], 1, "not a picture"),
]


@pytest.mark.parametrize(("options", "status", "message"), BAD_INPUT, ids=[message for *_, message in BAD_INPUT])
def test_bad_input(cli, monkeypatch, options, status, message):
    monkeypatch.delattr("sdcli.pipeline.job.Job.run")  # so that sampling would crash
    Path("page.png").write_text("<!DOCTYPE html><html></html>")
    run = cli(*DRAW, "--json", *options)
    assert (run.status, os.listdir()) == (status, ["page.png"]) and message in run.err
    assert run.json.keys() == {"error", "notices"} and f"Error: {printable(run.json['error'])}\n" in run.err


def test_overwrite(cli):
    Path("a.png").touch()
    assert cli(*DRAW, "-o", "a.png", "--overwrite", "--no-metadata").status == 0
    assert files() == ["a.png"] and read_metadata(Path("a.png"))[:2] == ("", "")


def test_full_disk_keeps_finished_pictures(cli, monkeypatch):
    def full_after_one(descriptor):
        if os.path.exists("sdcli-00001.png"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_after_one)
    run = cli(*DRAW, "-b", 3)
    assert (run.status, files()) == (1, ["sdcli-00001.png"]) and "No space left" in run.err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_under_standard_output():
    with open("/dev/full", "w") as full:
        run = subprocess.run([*SDCLI, *DRAW, "--device", "cpu"], stdout=full, stderr=subprocess.PIPE, check=False)
    assert (run.returncode, files()) == (1, ["sdcli-00001.png"]) and run.stderr.rstrip().endswith(
        b"No space left on device"
    )


def test_job_that_cannot_fit_is_refused_before_loading(cli, monkeypatch):
    def refuse(self, stages):
        raise MemoryShortage("it needs 9 GiB")

    monkeypatch.setattr(type(devices.open_cpu()), "plan", refuse)
    run = cli(*DRAW)
    assert (run.status, files()) == (1, []) and "it needs 9 GiB" in run.err


@pytest.mark.parametrize("extension", ["png", "webp"])
def test_from_repeats_a_picture(cli, extension):
    save_lora("private/ink.safetensors")
    files_ = ["-m", "demo", "--lora-model-dir", Path("private").absolute()]
    prompt = "  (猫:1.4)\r\nNegative prompt: red\nSteps: 9, Seed: 1, Size: 1x1 <lora:ink:0.5>"
    settings = ["--sampler", "euler_a", "--steps", 2, "--cfg-scale", 2, "--prediction", "v", "--rng", "cpu"]
    cli(*DRAW, *files_, *settings, "-p", prompt, "-o", f"a.{extension}")
    run = cli("txt2img", *files_, "--from", f"a.{extension}", "-o", f"b.{extension}")
    data = Path(f"a.{extension}").read_bytes()
    assert Path(f"b.{extension}").read_bytes() == data and b"private" not in data and "differs" not in run.err


def test_a_picture_from_the_first_release_repeats(cli):
    stored = Path(__file__).with_name("stored") / "drawn-version-1.png"
    run = cli("txt2img", "-m", "demo", "--from", stored, "-o", "again.png")
    assert run.status == 0 and "differs" not in run.err and "cannot honour" not in run.err
    assert abs(pixels("again.png").astype(int) - pixels(stored)).max() <= 1


def test_from_takes_webuis_settings_and_reports_the_rest(cli):
    texts = PngImagePlugin.PngInfo()
    line = (
        "Steps: 30, Sampler: Heun, CFG scale: 1, Seed: 4, Size: 72x64, Model hash: 0123456789, Model: x, ENSD: \x1b[2J"
    )
    texts.add_text("parameters", f"a cat\n{line}")
    Image.new("RGB", (1, 1)).save("theirs.png", pnginfo=texts)
    run = cli("txt2img", "-m", "demo", "--from", "theirs.png", "--steps", 2, "-o", "a.png")
    assert r"ENSD: \x1b[2J" in run.err and "The model differs" in run.err and "\x1b" not in run.err
    cli(*DRAW, "-p", "a cat", "--sampler", "heun", "-s", 4, "-W", 72, "--steps", 2, "-o", "b.png")
    assert same_pixels("a.png", "b.png")


def test_img2img_and_from(cli):
    input_picture().save("in.png")
    cli("img2img", "-m", "demo", "-i", "in.png", "-p", "a cat", "--steps", 3, "--strength", 0.4, "-o", "a.png")
    assert cli("img2img", "-m", "demo", "-i", "in.png", "--from", "a.png", "-o", "b.png", "--json").json["steps"] == 2
    assert same_pixels("a.png", "b.png") and not same_pixels("a.png", "in.png")


def test_options_override_a_second_pass_and_img2img_leaves_it(cli):
    def size(*arguments):
        with Image.open(cli(*arguments, "-m", "demo", "--json").json["images"][0]["path"]) as image:
            return image.size

    assert size(*DRAW, "--hires", "--hires-width", 72, "-o", "a.png") == (72, 72)
    assert size("txt2img", "--from", "a.png", "--hires-scale", 1.25) == (80, 80)
    assert size("img2img", "--from", "a.png", "-i", "a.png") == (72, 72)


def test_model_options_reach_the_loader(cli):
    model = save(Path("whole.safetensors"), single_file_arrays("tiny-sd"))
    unet = save(
        Path("unet.safetensors"), {k: v for k, v in single_file_arrays("sd1").items() if k.startswith("model.")}
    )
    for name, options in {"a": [], "b": ["--type", "q4_0"], "c": ["--diffusion-model", unet, "--vae", model]}.items():
        assert cli(*DRAW, "-m", model, "-s", 1, "-o", f"{name}.png", *options).status == 0
    assert not same_pixels("a.png", "b.png") and not same_pixels("a.png", "c.png")
    assert all(
        f"{key}," in read_metadata(Path("c.png")).parameters
        for key in ("Model: whole", "Diffusion model: unet", "VAE: whole")
    )


@pytest.mark.parametrize(
    ("text", "shown"),
    [("猫\n\x1b", "猫\n\\x1b"), ("\ud800", r"\ud800"), ("\udcc2\udc9b", r"\x9b"), ("caf\udce9", "caf\udce9")],
    ids=["escape", "half-a-character", "escape-as-bytes", "latin-1-path"],
)
def test_text_stays_text_on_the_terminal(text, shown):
    assert printable(text) == shown


def test_any_text_under_an_ascii_locale():
    command = [*SDCLI, *DRAW, "--device", "cpu", "-p", "café 猫 🦊", "-o", "été/猫🦊.png"]
    run = subprocess.run(command, env=os.environ | ASCII_LOCALE, capture_output=True, check=True)
    path = Path("été/猫🦊.png")
    assert run.stdout.decode().startswith(str(path)) and read_metadata(path).parameters.startswith("café 猫 🦊\n")


def test_names_in_a_job_file_under_an_ascii_locale():
    save_lora("墨.safetensors")
    input_picture().save("été.png")
    Path("jobs.jsonl").write_text('{"prompt": "<lora:墨>", "init_img": "été.png", "output": "猫.png"}', "utf-8")
    command = [*SDCLI, "batch", "jobs.jsonl", "-o", "out", *QUICK, "--device", "cpu"]
    subprocess.run(command, env=os.environ | ASCII_LOCALE, capture_output=True, check=True)
    assert 'Lora hashes: "墨: ' in read_metadata(Path("out/猫.png")).parameters


def test_ctrl_c_on_a_terminal_keeps_finished_pictures():
    pty = pytest.importorskip("pty", exc_type=ImportError)
    ours, terminal = pty.openpty()
    command = [*SDCLI, *DRAW, "--device", "cpu", "-b", "9999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True) as process:
        printed = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        printed += process.stdout.read()
    assert process.returncode == 130 and b"Traceback" not in os.read(ours, 1 << 16)
    assert files() == [line.split()[0] for line in printed.splitlines()] != []


def test_help_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *SDCLI[1:], "txt2img", "--help"],
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "Examples" in run.stdout and "typer" in imported
    assert not imported & {"numpy", "PIL", "cuda", "gguf", "huggingface_hub", "ray"}


def test_shell_completion(cli, monkeypatch):
    for name, value in {
        "_SDCLI_COMPLETE": "complete_bash",
        "COMP_WORDS": "sdcli txt2img --sampler eu",
        "COMP_CWORD": "3",
    }.items():
        monkeypatch.setenv(name, value)
    assert cli().out.split() == ["euler", "euler_a", "euler_cfg_pp", "euler_a_cfg_pp"]
