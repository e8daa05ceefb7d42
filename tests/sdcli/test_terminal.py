"""What every command prints: help, --quiet, JSON, pipes, progress, and answers to another tool's flags."""

import io
import re
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image

from sdcli import Request
from sdcli.commands import console
from sdcli.commands.app import make_app
from sdcli.commands.foreign_flags import ANSWERS
from sdcli.pictures.metadata import read_metadata
from tests.sdcli.references.cases import input_picture
from tests.sdcli.support import QUICK, files, same_pixels

DRAW = ["txt2img", "-p", "a fox", *QUICK]


def commands(group=None, path=()):
    for name, command in (group or typer.main.get_command(make_app())).commands.items():
        yield from commands(command, (*path, name)) if hasattr(command, "commands") else [((*path, name), command)]


@pytest.fixture
def piped(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_help_fits_80_columns_and_names_every_flag_whole(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for path, command in commands():
        text = cli(*path, "--help").out
        flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        assert max(map(len, text.splitlines())) <= 80, path
        assert {"--quiet", *flags} <= set(re.findall(r"-[\w-]+", text)), path
    assert "..." not in cli("--help").out.partition("Commands:")[2]


def test_quiet_prints_only_paths(cli):
    Path("jobs.txt").write_text("a fox\n")
    runs = [
        cli(*DRAW, "-q", "-b", 2, "--grid", "--cfg-scale", 0),
        cli("batch", "jobs.txt", "-o", "out", *QUICK, "--quiet"),
        cli("convert", "demo", "-o", "demo.gguf", "-q"),
    ]
    printed = [Path(line).as_posix() for run in runs for line in run.out.splitlines()]
    assert {*files()} - {*printed} == {"jobs.txt", "out/manifest.jsonl"} and len(printed) == 5
    assert [run.err for run in runs] == ["", "", ""]
    assert "absent" in cli(*DRAW, "-q", "-m", "absent.gguf").err


@pytest.mark.parametrize(
    ("command", "notice"),
    [
        ([*DRAW, "--cfg-scale", 0], "read as 1"),
        (["batch", "jobs.txt", "-o", "out", *QUICK], "Using the CPU"),
        (["plan", *QUICK], "Using the CPU"),
        (["convert", "demo", "-o", "a.gguf"], "eps-prediction"),
        (["bench", "kernels", "--only", "timestep_embedding"], "Using the CPU"),
        (["inspect", "demo"], ""),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_json_has_notices_and_errors(cli, command, notice):
    Path("jobs.txt").write_text("a fox\n")
    done, failed = cli(*command, "--json", "-q"), cli(*command, "--json", "--wrong")
    assert notice in " ".join(done.json["notices"]) and "error" not in done.json and done.err == ""
    assert failed.status == 2 and "--wrong" in failed.json["error"] and failed.json["notices"] == []


def test_a_terminal_gets_messages_in_whole_words(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    console.failure("Choose a name, or pass --no-metadata.\nSee help.")
    assert capsys.readouterr().err == "Choose a name, or\npass --no-metadata.\nSee help.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_piped_prompt(cli, piped, encoding):
    piped("café\r\nfox\r\n".encode(encoding))
    cli(*DRAW, "-p", "-", "-o", "a.png")
    assert read_metadata(Path("a.png")).parameters.startswith("café\nfox\nSteps:")


def test_a_piped_picture_is_read_as_its_file_is(cli, piped):
    exif = Image.Exif()
    exif[0x0112] = 6  # taken on its side
    input_picture().resize((72, 64)).save("in.jpg", exif=exif)
    piped(Path("in.jpg").read_bytes())
    for source, output in (("in.jpg", "a.png"), ("-", "b.png")):
        cli("img2img", "-m", "demo", "-p", "a fox", "--steps", 1, "-s", 1, "-i", source, "-o", output)
    assert same_pixels("a.png", "b.png")


def test_a_picture_on_standard_output(cli, monkeypatch):
    cli(*DRAW, "-s", 1, "-o", "a.png")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO()))
        run = cli(*DRAW, "-s", 1, "-o", "-")
    assert pipe.buffer.getvalue() == Path("a.png").read_bytes() and files() == ["a.png"] and "seed 1" in run.err


@pytest.mark.parametrize(
    ("command", "data", "message"),
    [
        ([*DRAW, "-o", "-", "-b", 2], b"", "one picture"),
        ([*DRAW, "-o", "-", "--json"], b"", "both have standard output"),
        ([*DRAW, "-p", "-"], b"", "no prompt on standard input"),
        ([*DRAW, "-p", "-"], b"\x89PNG", "not UTF-8"),
        ([*DRAW, "-p", "-"], b"a" * 10**6, "past the limit"),
        (["img2img", "-p", "a", "-i", "-"], b"text", "standard input is not a picture"),
        (["img2img", "-p", "-", "-i", "-"], b"text", "cannot both be read"),
        (["batch", "-", "-o", "out", "-p", "-"], b"text", "cannot both be read"),
        (["batch", "-", "-o", "-"], b"text", "needs a path for -o"),
        (["convert", "demo", "-o", "-"], b"", "needs a path for -o"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pipes_that_cannot_work(cli, piped, command, data, message):
    piped(data)
    run = cli(*command)
    assert run.status and message in run.err and not list(Path().iterdir())


def test_several_pictures_share_one_bar(cli, monkeypatch):
    shown = []
    monkeypatch.setattr(console.ProgressBar, "_show", lambda self, *state, **style: shown.append(state))
    cli(*DRAW, "-b", 3, "--steps", 2, "--hires", "--hires-scale", 1)
    done = [done for _, done, _ in shown]
    assert {(task, total) for task, _, total in shown} == {("pictures", 3)}
    assert done == sorted(done) and {0.25, 1.5, 2.75, 3} <= set(done)


def test_flags_of_stable_diffusion_cpp_are_answered_together(cli):
    run = cli(*DRAW, "--diffusion-fa", "--taesd", "tae.gguf", "--vae-tiling", "-t", 4)
    lines = run.err.splitlines()
    assert run.status == 2 and len(lines) == 4 and not files()
    assert "--diffusion-fa is always on" in lines[0] and "--taesd is not supported" in lines[1]
    assert all("always on" in text or "not supported" in text for text in ANSWERS.values())
    assert "Use img2img" in cli(*DRAW, "-i", "a.png").err and "follow a command" in cli("-M", "img_gen").err


def test_its_spellings_of_defaults(cli):
    assert Request(seed=-2, clip_skip=0, hires_steps=0) == Request(seed=-1, clip_skip=-1) == Request()
    assert cli(*DRAW, "-s", -2, "--clip-skip", 0, "--max-vram", 0).status == 0
