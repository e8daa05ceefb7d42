"""Saved defaults and presets."""

from pathlib import Path

import pytest
from PIL import Image

from sdcli.commands.saved import KEYS
from sdcli.request import SETTINGS
from tests.sdcli.support import files

BASE = 'model = "demo"\nwidth = 64\nheight = 64\nsteps = 1\ncfg_scale = 1\n'


@pytest.fixture
def config(monkeypatch):
    def write(text, encoding="utf-8"):
        Path("home").mkdir(exist_ok=True)
        Path("home/config.toml").write_bytes(text.encode(encoding))
        monkeypatch.setenv("SDCLI_CONFIG", "home/config.toml")

    return write


def made(cli, *arguments):
    ran = cli("txt2img", *arguments, "--json")
    assert ran.status == 0, ran.err
    return cli("inspect", ran.json["images"][0]["path"], "--json").json["settings"]


def test_every_setting_is_a_key():
    assert KEYS.keys() >= {*SETTINGS, "model", "models_dir", "output", "server", "port"}


def test_the_command_line_beats_from_beats_a_preset_beats_the_file(cli, config):
    config(BASE + 'seed = 1\nsampler = "heun"\nrng = "cpu"\n[preset.two]\nseed = 2\nsampler = "euler"\nsteps = 2\n')
    Path("from.txt").write_text("a fox\nSteps: 3, Seed: 3, CFG scale: 1")
    settings = made(cli, "--preset", "two", "--from", "from.txt", "-s", 4)
    assert [settings[key] for key in ("seed", "steps", "sampler", "width")] == [4, 3, "euler", 64]


def test_what_a_picture_was_made_without_stays_off(cli, config):
    config(BASE)
    first = made(cli, "-p", "a fox", "-o", "first.png")
    config(BASE + 'hires = true\nclip_skip = 2\nnegative_prompt = "owl"\nvae = "missing"\nupscale_model = "missing"')
    assert made(cli, "--from", "first.png") == first
    config(BASE + 'hires_scale = 1.25\ncontrol_net = "demo"\ncontrol_image = "missing.png"')
    assert made(cli, "--from", "first.png", "--hires")["hires_scale"] == 1.25


def test_defaults_without_effect_are_no_error_and_switches_can_be_undone(cli, config):
    config(BASE + 'hires_scale = 3\nstrength = 0.2\nmask = "m.png"\ngrid = true\noutput = "out"')
    assert not made(cli, "-p", "a fox", "--no-grid")["hires"]
    assert files("home") == ["config.toml", "out/sdcli-00001.png"]
    Path("jobs.txt").write_text("a fox")
    config(BASE + "hires_scale = 3")
    assert cli("batch", "jobs.txt", "-o", "batch").status == cli("plan").status == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_shows_sources_and_hides_the_key(cli, config, monkeypatch, encoding):
    config(BASE + 'models_dir = "mödels"\r\napi_key = "s3cret"\r\n[preset.fast]\r\nsteps = 4\r\n', encoding)
    monkeypatch.setenv("SDCLI_MODEL", "other")
    shown = cli("config", "--preset", "fast", "--json")
    sources = {key: shown.json["settings"][key]["source"] for key in ("steps", "model", "width", "seed")}
    assert sources == {"steps": "preset fast", "model": "SDCLI_MODEL", "width": "file", "seed": "default"}
    assert shown.json["settings"]["models_dir"]["value"] == [str(Path("home/mödels").absolute())]
    assert "s3cret" not in shown.out + cli("config").out and "SDCLI_MODEL" in cli("config").out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "no key 'stepz'. Did you mean steps?"),
        ("cfg-scale = 3", "Did you mean cfg_scale?"),
        ('steps = "many"', "steps must be a whole number"),
        ('[preset.unused]\nsampler = "eular"', "preset unused: sampler is wrong"),
        ("[presets.fast]\nsteps = 2", "Did you mean preset?"),
        ('preset = "fast"', "[preset.fast]"),
        ('name = "{sede}"', "name is wrong: --name has no field {sede}"),
        ('[preset.unused]\nname = "{seed"', "preset unused: name is wrong"),
        ('type = "q9"', "type is wrong"),
        ('device = "gpu"', "device is wrong"),
        ('models_dir = "C:\\Users"', "single quotes"),
        ('models_dir = "C:\\new"', "single quotes"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_wrong_file(cli, config, text, message):
    config(text)
    ran = cli("txt2img", "-m", "demo", "-p", "a fox")
    assert ran.status == 2 and message in ran.err and "config.toml" in ran.err


def test_a_missing_preset_or_file(cli, config, monkeypatch):
    config("[preset.fast]")
    assert "Did you mean fast?" in cli("config", "--preset", "fats").err
    monkeypatch.setenv("SDCLI_CONFIG", "missing.toml")
    assert "missing.toml" in cli("config").err


@pytest.mark.parametrize(
    ("saved", "typed", "started"), [("cpu", [], []), ("cuda:3", [], [3]), ("cuda:3", ["--device", "cpu"], [])]
)
def test_only_the_chosen_gpu_is_started_early(cli, config, monkeypatch, saved, typed, started):
    monkeypatch.setattr("sdcli.kernels.devices.warm_up", (indices := []).append)
    config(f'{BASE}device = "{saved}"')
    assert cli("txt2img", "-p", "a fox", "-o", "fox.gif", *typed).status == 2
    assert indices == started


@pytest.mark.parametrize("keeping", [["--mask", "white.png"], ["--outpaint", "8,0,0,0"]])
@pytest.mark.parametrize("command", [["img2img", "-p", "a fox"], ["batch", "jobs.txt"]])
def test_a_saved_hires_gives_way_to_a_mask_and_a_typed_one_is_refused(cli, config, command, keeping):
    config(BASE + "hires = true\nhires_scale = 1.5")
    Image.new("RGB", (64, 64), "white").save("white.png")
    Path("jobs.txt").write_text("a fox")
    command = [*command, "-i", "white.png", *keeping, "-o", "out", "--json"]
    assert "--hires would redraw" in cli(*command, "--hires").json["error"]
    with Image.open(cli(*command).json["images"][0]["path"]) as result:
        assert result.height == 64
