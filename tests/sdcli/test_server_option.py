"""--server: the same files and report as a local run."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sdcli.serving import KEY, scene, square
from tests.sdcli.support import QUICK, files

SMALL = [*QUICK[2:], "-s", 1]


@pytest.fixture
def remote(server, monkeypatch):
    monkeypatch.setenv("SDCLI_API_KEY", KEY)
    return ["--server", server.url]


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files(folder)}


@pytest.mark.parametrize(
    "command",
    [
        ["txt2img", "-m", "coarse", "-p", "a {fox|owl} mystyle <lora:ink> __x__", *SMALL, "-b", 9, "--grid"],
        ["txt2img", "-m", "demo", "-p", "a fox", *SMALL, "--sweep", "clip_skip=1,2", "--name", "{model}-{steps}.jpg"],
        ["txt2img", "-m", "demo", "-p", "a fox", *SMALL, "--no-metadata", "--upscale-model", "double"],
        ["img2img", "-m", "demo", "-p", "a fox", *SMALL, "-i", "photo.jpg", "--mask", "mask.png"],
        ["txt2img", "--from", "from.txt"],
        ["img2img", "-m", "demo", "-p", "a", *SMALL, "-i", "mask.png", "--upscale-model", "double", "--name", "a.webp"],
        ["upscale", "-i", "mask.png", "--upscale-model", "double", "--scale", 1.5],
    ],
)
def test_the_same_files_and_report(cli, remote, webui_folder, command):
    scene((256, 256)).save("photo.jpg")
    square().save("mask.png")
    Path("from.txt").write_text("a fox\nSteps: 1, Sampler: Euler, CFG scale: 1, Seed: 3, Size: 64x64, Model: coarse")
    here = cli(*command, "-o", "here", "--json", "--models-dir", webui_folder, "--device", "cpu").json
    there = cli(*command, "-o", "there", "--json", *remote).json
    assert contents("here") == contents("there") != {}, there
    for report in here, there:
        report |= {"images": [each["seed"] for each in report["images"]], "timings": {*report["timings"]}, "grid": ""}
        report["memory"] = {*report["memory"]}
    assert here == there


def test_previews_are_written_by_the_client(cli, remote):
    for place, name in (remote, "there.png"), (["--device", "cpu"], "here.png"):
        assert cli("txt2img", *QUICK, "-p", "a fox", "-s", 1, "--preview", name, *place).status == 0
    assert Path("here.png").read_bytes() == Path("there.png").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-m", "./model.safetensors"], "is a path"),
        (["--upscale-model", os.path.abspath("x.pth")], "is a path"),
        (["--device", "cpu"], "--device cannot go with --server"),
        (["--lora-model-dir", "."], "--lora-model-dir cannot go with --server"),
        (["-m", "emojy"], "Did you mean emoji?"),
        (["--api-key", "wrong"], "SDCLI_API_KEY"),
        (["--server", "ftp://127.0.0.1"], "takes a URL"),
    ],
)
def test_what_is_the_server_s_own(cli, remote, options, message):
    ran = cli("txt2img", "-p", "a fox", *SMALL, *remote, *options)
    assert ran.status and message in ran.err and not files()


@pytest.mark.parametrize("command", [["txt2img", "-W", 8192, "-H", 64], ["img2img", "-i", "wide.png"]])
def test_a_result_too_large_for_a_webp_is_refused_before_any_work(cli, remote, monkeypatch, command):
    scene((8192, 64)).save("wide.png")
    monkeypatch.delattr("sdcli.client.engine.RemoteEngine.stream_many")
    ran = cli(*command, "-m", "demo", "-p", "a fox", "--upscale-model", "double", "-o", "a.webp", "--json", *remote)
    assert ran.status == 2 and "16383 pixels a side, not 16384" in ran.json["error"]


def test_one_config_file_serves_both_sides(cli, remote, webui_folder, monkeypatch):
    model = webui_folder / "models/Stable-diffusion/emoji.safetensors"
    Path("config.toml").write_text(
        f"server = '{remote[1]}'\nmodel = '{model}'\ndevice = 'cpu'\nmodels_dir = '.'\nhires_upscaler = 'unused'"
    )
    monkeypatch.setenv("SDCLI_CONFIG", "config.toml")
    for place in [], ["--server", ""]:
        ran = cli("txt2img", "-p", "a fox", *SMALL, *place)
        assert ran.status == 0 and ran.err.startswith("emoji: ")


def test_no_server(cli):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        ran = cli("txt2img", "-p", "a fox", "--server", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert ran.status == 1 and "Nothing listens" in ran.err


def test_the_client_imports_nothing_slow(remote):
    command = [sys.executable, "-X", "importtime", "-m", "sdcli", "txt2img", "-p", "a fox", *map(str, SMALL), *remote]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported and not imported & {"numpy", "pydantic", "fastapi", "asyncio", "rich", "ftfy"}
