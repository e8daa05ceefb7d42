import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from sdcli.batch.folder import locked
from sdcli.kernels.cpu.executor import CpuBackend
from sdcli.pictures.formats import read_record
from tests.models.support import save
from tests.sdcli.batching import BATCH, manifest, write_jobs
from tests.sdcli.references.cases import input_picture, mask
from tests.sdcli.support import QUICK, SDCLI, files, pixels, same_pixels, save_lora

WRONG = {
    '{"promt": "a"}': "Did you mean prompt",
    '{"prompt": "a", "steps": "many"}': "steps must be",
    '{"prompt": "a", "prompt": "b"}': "twice",
    '{"prompt": "a", "model": "b"}': "command line",
    '{"prompt": "a AND b:1001"}': "over 1000",
    '{"prompt": "a", "lora_model_dir": "b"}': "command line",
    '{"prompt": "a", "hires_scale": 2}': "no effect",
    '{"prompt": "a", "strength": 0.5}': "no effect",
    '{"prompt": "<lora:absent>"}': "no LoRA 'absent'",
    '{"prompt": "a", "init_img": "absent.png"}': "read absent.png",
    '{"prompt": "a", "hires": true, "width": 8000}': "16000x128",
    '{"prompt": "a", "init_img": ""}': "must be a file's path",
    '{"prompt": "a", "clip_skip": 30}': "clip skip 30 is past",
    '{"prompt": "' + "a BREAK " * 70 + '"}': "more than 64 chunks",
    '{"prompt": "a", "negative_prompt": "embedding:absent"}': "embedding 'absent'",
    '{"seed": 1}': "no prompt",
    '{"prompt": "a",': "not JSON",
    '["a"]': "one object",
    "[" * 100_000: "not JSON",
    '{"prompt": "a", "output": "../a.png"}': "inside the output folder",
    '{"prompt": "a", "output": "/a.png"}': "inside the output folder",
    '{"prompt": "a", "output": "manifest.jsonl"}': "Cannot write .jsonl",
}


@pytest.mark.parametrize("line", WRONG, ids=lambda line: line[:40])
def test_one_wrong_line_stops_everything(cli, line):
    Path("jobs.jsonl").write_text(f'{{"prompt": "a fox"}}\n\n{line}\n')
    run = cli(*BATCH)
    assert (run.status, os.listdir()) == (1, ["jobs.jsonl"]) and re.search(f"line 3: .*{WRONG[line]}", run.err)


def test_options_are_defaults(cli):
    input_picture().save("in.png")
    mask().save("mask.png")
    write_jobs({"init_img": "in.png", "sampler": "Euler Exponential", "output": "a.png"})
    assert cli(*BATCH, "--steps", 0).status == 2
    assert cli(*BATCH, "--mask", "mask.png", "--scheduler", "karras", "-W", 72).status == 0
    assert np.array_equal(pixels("out/a.png")[40:], pixels("in.png")[40:])
    assert read_record(Path("out/a.png"))[0].settings["scheduler"] == "exponential"


@pytest.mark.parametrize("option", ["--hires-scale", "--strength"])
def test_option_that_no_job_uses(cli, option):
    write_jobs({})
    run = cli(*BATCH, option, 1)
    assert (run.status, files()) == (2, ["jobs.jsonl"]) and "no effect" in run.err


def test_no_metadata(cli):
    write_jobs({"prompt": "a secret", "output": "a.png"})
    for _ in range(2):  # resuming writes the manifest anew
        assert cli(*BATCH, "--no-metadata").status == 0 and files("out") == ["a.png", "manifest.jsonl"]
        assert all(b"secret" not in path.read_bytes() for path in Path("out").iterdir())


def test_extra_columns_follow_the_job_file_into_the_manifest(cli):
    for note, made in [("first", 1), ("second", 0)]:
        Path("jobs.csv").write_text(f"id,prompt,note\n007,a fox,{note}\n")
        run = cli("batch", "jobs.csv", *BATCH[2:], "--json")
        assert len(run.json["images"]) == made and "manifest: id, note" in run.err
        assert [entry["extra"] for entry in manifest()] == [{"id": "007", "note": note}]


def test_missing_gpu_is_one_error(cli):
    write_jobs({}, {})
    run = cli(*BATCH, "--device", "cuda")
    assert (run.status, run.err.count("no GPU was found"), files()) == (1, 1, ["jobs.jsonl"])


def test_job_that_runs_out_of_memory_fails_alone(cli, monkeypatch):
    def short_once(*arguments):
        monkeypatch.setattr(CpuBackend, "download", download)
        raise MemoryError

    download = CpuBackend.download
    monkeypatch.setattr(CpuBackend, "download", short_once)
    write_jobs({}, {})
    report = cli(*BATCH, "--json").json
    assert [[each["line"] for each in report[key]] for key in ("failed", "images")] == [[1], [2]]


def test_jobs_give_the_pixels_that_they_give_alone(cli):
    save_lora("ink.safetensors")
    input_picture().save("in.png")
    Path("cut.png").write_bytes(Path("in.png").read_bytes()[:100])
    save(
        Path("misfit.safetensors"),
        {f"lora_unet_conv_in.lora_{side}.weight": np.ones((2, 2), np.float16) for side in ("up", "down")},
    )
    jobs = [{}, {"prompt": "a fox<lora:ink>"}, {}, {"init_img": "cut.png"}, {"prompt": "<lora:misfit>"}]
    write_jobs(*jobs, {"init_img": "in.png", "width": 72, "sampler": "heun", "seed": 8, "output": "sub/a.png"})
    run = cli(*BATCH, "-s", 3, "--json")
    assert run.status == 1 and [failure["line"] for failure in run.json["failed"]] == [4, 5]
    assert [(image["line"], image["seed"]) for image in run.json["images"]] == [(1, 3), (2, 3), (3, 3), (6, 8)]
    before, changed, after, repainted = (image["path"] for image in run.json["images"])
    cli("txt2img", *QUICK, "-p", "a fox<lora:ink>", "-s", 3, "-o", "a.png")
    cli("img2img", *QUICK, "-p", "a fox", "-i", "in.png", "-W", 72, "--sampler", "heun", "-s", 8, "-o", "b.png")
    assert same_pixels(before, after) and same_pixels(changed, "a.png") and not same_pixels(before, changed)
    assert repainted == os.path.normpath("out/sub/a.png") and same_pixels(repainted, "b.png")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"output": "a.png/b.png"}, "needs a folder"),
        ({"output": "manifest.jsonl/b.png"}, "needs a folder"),
        ({"output": "in.png", "init_img": "out/../out/in.png"}, "also a job's input"),
    ],
)
def test_outputs_that_clash_stop_everything(cli, job, message):
    os.mkdir("out")
    input_picture().save("out/in.png")
    write_jobs(job, {"output": "a.png"})
    assert re.search(f"Line 1: .*{message}", cli(*BATCH, "--overwrite").err) and files("out") == ["in.png"]


def test_named_outputs_replace_nothing_unasked(cli):
    write_jobs({"output": "a.png"}, {"output": "./A.png"})
    assert "Lines 1 and 2 both write" in cli(*BATCH).err and files() == ["jobs.jsonl"]
    for seed, options, status in [(1, [], 0), (2, [], 1), (2, ["--overwrite"], 0), (1, [], 1)]:
        write_jobs({"output": "a.png", "seed": seed})
        assert cli(*BATCH, *options).status == status
    assert [entry["seed"] for entry in manifest()] == [2]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX's symbolic links")
def test_an_output_cannot_leave_the_folder_by_a_link(cli):
    os.mkdir("out")
    os.symlink("..", "out/link")
    write_jobs({"output": "link/a.png"})
    assert "out of the output folder" in cli(*BATCH).err and not Path("a.png").exists()


def test_folder_in_use_or_with_a_strangers_manifest(cli, monkeypatch):
    write_jobs({})
    with locked(Path("out")):
        monkeypatch.setenv("SDCLI_CACHE", "another-users-cache")
        assert "Another batch" in cli(*BATCH).err
    os.mkdir("out")
    shutil.copy("jobs.jsonl", "out/manifest.jsonl")
    assert "not a manifest" in cli(*BATCH).err and manifest() == [{"prompt": "a fox"}]


def test_paths_keep_clear_of_the_progress_bar():
    termios = pytest.importorskip("termios")
    write_jobs(*[{}] * 24)
    ours, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    shown = b""
    with subprocess.Popen([*SDCLI, *BATCH], stdout=terminal, stderr=terminal), suppress(OSError):
        os.close(terminal)
        while data := os.read(ours, 1 << 16):  # Linux ends it with an error
            shown += data
    os.close(ours)
    assert b"pictures:" in shown and len(re.findall(rb"[\r\n]out/\d", shown)) == 24
