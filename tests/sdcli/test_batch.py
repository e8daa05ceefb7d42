import io
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcli import Request
from sdcli.batch.cluster import ClusterError, _actors
from sdcli.batch.jobs import read_jobs
from sdcli.batch.manifest import Manifest, sole_batch_in
from sdcli.batch.tasks import expand
from sdcli.errors import FileError
from sdcli.pictures.formats import read_record
from sdcli.pipeline.job import Job
from tests.models.support import save, single_file_arrays
from tests.sdcli.references.cases import input_picture, mask
from tests.sdcli.support import QUICK, SDCLI, files, pixels, same_pixels, save_lora

BATCH = ["batch", "jobs.jsonl", "-o", "out", *QUICK, "--device", "cpu"]


def write_jobs(*jobs):
    Path("jobs.jsonl").write_text("".join(json.dumps({"prompt": "a fox"} | job) + "\n" for job in jobs))


def manifest():
    return [json.loads(line) for line in Path("out/manifest.jsonl").read_text().splitlines()]


def assert_each_done_once(count):
    entries = manifest()
    assert sorted(entry["line"] for entry in entries) == list(range(1, count + 1))
    assert files("out") == sorted(["manifest.jsonl", *(entry["file"] for entry in entries)])


@pytest.mark.parametrize("first", ["{a} 猫\u2028fox", '{"prompt": "{a} 猫\u2028fox", "seed": null}'])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "  \t\n"])
def test_ways_of_saving_change_nothing(first, ending, monkeypatch):
    data = f"\ufeff{ending}{first}{ending}{ending}{first}".encode()
    Path("jobs.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    want = Request(prompt="{a} 猫\u2028fox", seed=3)
    for source in ("jobs.txt", "-"):
        assert [(line.number, line.request) for line in read_jobs(source, {"seed": 3})] == [(2, want), (4, want)]


WRONG = {
    '{"promt": "a"}': "Did you mean prompt",
    '{"prompt": "a", "steps": "many"}': "steps must be",
    '{"prompt": "a", "prompt": "b"}': "twice",
    '{"prompt": "a", "model": "b"}': "command line",
    '{"prompt": "[a|b]"}': "not supported",
    '{"prompt": "a", "lora_model_dir": "b"}': "command line",
    '{"prompt": "a", "hires_scale": 2}': "no effect",
    '{"prompt": "a", "strength": 0.5}': "no effect",
    '{"prompt": "<lora:absent>"}': "no LoRA 'absent'",
    '{"prompt": "a", "init_img": "absent.png"}': "Cannot read absent.png",
    '{"prompt": "a", "hires": true, "width": 8000}': "16000x128",
    '{"prompt": "a", "init_img": ""}': "must be a file's path",
    '{"prompt": "a", "clip_skip": 30}': "clip skip 30 is past",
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


@pytest.mark.parametrize("line", ["{'prompt': 'a fox'}", "{“prompt”: “a fox”}"])
def test_wrong_quotation_marks_are_not_drawn(line):
    Path("jobs.txt").write_text(line, "utf-8")
    with pytest.raises(FileError, match="line 1: This is not JSON"):
        read_jobs("jobs.txt", {})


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
    assert cli(*BATCH, "--no-metadata").status == 0 and b"secret" not in Path("out/a.png").read_bytes()


def test_missing_gpu_is_one_error(cli):
    write_jobs({}, {})
    run = cli(*BATCH, "--device", "cuda")
    assert (run.status, run.err.count("no GPU was found"), files()) == (1, 1, ["jobs.jsonl"])


def test_job_that_runs_out_of_memory_fails_alone(cli, monkeypatch):
    def short_once(*arguments):
        monkeypatch.setattr(Job, "run", picture)
        raise MemoryError

    picture = Job.run
    monkeypatch.setattr(Job, "run", short_once)
    write_jobs({}, {})
    report = cli(*BATCH, "--json").json
    assert [[each["line"] for each in report[key]] for key in ("failed", "images")] == [[1], [2]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(encoding):
    Path("jobs.txt").write_text("a café" if encoding == "cp1252" else "a fox", encoding)
    with pytest.raises(FileError, match="not UTF-8"):
        read_jobs("jobs.txt", {})


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=2)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from([*vars(Request()), "output"]), VALUES, max_size=2))
def test_any_job_is_read_or_refused_by_line(job):
    write_jobs(job)
    try:
        assert len(read_jobs("jobs.jsonl", {})) == 1
    except FileError as error:
        assert "line 1" in str(error)


def test_jobs_give_the_pixels_that_they_give_alone(cli):
    save_lora("ink.safetensors")
    input_picture().save("in.png")
    Path("cut.png").write_bytes(Path("in.png").read_bytes()[:100])
    Path("empty.safetensors").touch()
    jobs = [{}, {"prompt": "a fox<lora:ink>"}, {}, {"init_img": "cut.png"}, {"prompt": "<lora:empty>"}]
    write_jobs(*jobs, {"init_img": "in.png", "width": 72, "sampler": "heun", "seed": 8, "output": "sub/a.png"})
    run = cli(*BATCH, "-s", 3, "--json")
    assert run.status == 1 and [failure["line"] for failure in run.json["failed"]] == [4, 5]
    assert [(image["line"], image["seed"]) for image in run.json["images"]] == [(1, 3), (2, 3), (3, 3), (6, 8)]
    before, changed, after, repainted = (image["path"] for image in run.json["images"])
    cli("txt2img", *QUICK, "-p", "a fox<lora:ink>", "-s", 3, "-o", "a.png")
    cli("img2img", *QUICK, "-p", "a fox", "-i", "in.png", "-W", 72, "--sampler", "heun", "-s", 8, "-o", "b.png")
    assert same_pixels(before, after) and same_pixels(changed, "a.png") and not same_pixels(before, changed)
    assert repainted == "out/sub/a.png" and same_pixels(repainted, "b.png")


def test_rerun_does_what_is_missing_or_edited(cli):
    def made(*options):
        return [(image["line"], image["seed"]) for image in cli(*BATCH, "--json", *options).json["images"]]

    save_lora("ink.safetensors")
    write_jobs({"batch_count": 2}, {"prompt": "<lora:ink>"})
    first = made()
    assert first[1][1] == first[0][1] + 1 and made() == []

    os.remove(Path("out", manifest()[1]["file"]))
    with open("out/manifest.jsonl", "a") as cut_off:
        cut_off.write('{"version": 1, "li')
    assert made() == [first[1]] and len(manifest()) == 3

    write_jobs({"prompt": "new"}, {"batch_count": 2}, {"prompt": "<lora:ink>"})
    assert [line for line, _ in made()] == [1]
    assert sorted(entry["line"] for entry in manifest()) == [1, 2, 2, 3]
    os.utime("ink.safetensors", (0, 0))
    assert [line for line, _ in made()] == [3]
    assert len(made("--steps", 2)) == 4 and len(files("out")) == 1 + 9


def test_job_is_new_when_the_model_is_run_otherwise(cli):
    def made(*options):
        return len(cli(*BATCH, "-m", "model.safetensors", "--json", *options).json["images"])

    save(Path("model.safetensors"), single_file_arrays())
    write_jobs({})
    assert [made(), made(), made("--type", "q8_0"), made("--prediction", "x0")] == [1, 0, 1, 1]
    Path("model.yaml").write_text("model: {params: {parameterization: v}}")
    assert made() == 1


def test_seeds_outlive_all_pictures(cli, monkeypatch):
    write_jobs({})
    [first] = cli(*BATCH, "--json").json["images"]
    os.remove(first["path"])
    with monkeypatch.context() as broken:
        broken.setattr(Job, "run", Mock(side_effect=MemoryError))
        assert cli(*BATCH).status == 1
    assert cli(*BATCH, "--json").json["images"] == [first]
    assert_each_done_once(1)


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

    os.symlink("..", "out/link")
    write_jobs({"output": "link/a.png"})
    assert "out of the output folder" in cli(*BATCH).err and not Path("a.png").exists()


def test_folder_in_use_or_with_a_strangers_manifest(cli):
    write_jobs({})
    with sole_batch_in(Path("out")):
        assert "Another batch" in cli(*BATCH).err
    os.mkdir("out")
    shutil.copy("jobs.jsonl", "out/manifest.jsonl")
    assert "not a manifest" in cli(*BATCH).err and manifest() == [{"prompt": "a fox"}]


def test_stored_manifest_still_resumes():
    os.mkdir("out")
    shutil.copy(Path(__file__).with_name("stored") / "manifest-version-1.jsonl", "out/manifest.jsonl")
    [entry] = manifest()
    Path("out", entry["file"]).touch()
    write_jobs({"steps": 4}, {"steps": 5})
    stored, lines = Manifest(Path("out")), read_jobs("jobs.jsonl", {})
    tasks = list(expand(lines, [[], []], run="", salt=stored.salt, extension=".png"))
    assert stored.missing(tasks) == tasks[1:] and tasks[0].request.seed == entry["seed"]


@pytest.mark.parametrize("call", ["fsync", "link", "unlink"])
def test_killed_while_storing(cli, call):
    """The process dies after entering a picture, just before naming it, and just after."""
    write_jobs({}, {}, {})
    program = f"""
import os, sys
from sdcli.commands.app import main
real = os.{call}
def dying(*arguments):
    if os.path.exists("out/manifest.jsonl") and open("out/manifest.jsonl").read().count("\\n") == 2:
        os._exit(9)
    real(*arguments)
os.{call} = dying
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", program, *BATCH], capture_output=True, check=False).returncode == 9
    seeds = [entry["seed"] for entry in manifest()]
    assert cli(*BATCH, "--json").json["skipped"] == (2 if call == "unlink" else 1)
    assert_each_done_once(3)
    assert [entry["seed"] for entry in manifest()[:2]] == seeds


def test_full_disk_leaves_no_half_entry():
    write_jobs({}, {}, {})
    first, second, third = expand(read_jobs("jobs.jsonl", {}), [[]] * 3, run="", salt="", extension=".png")
    folder, limits = Manifest(Path("out")), resource.getrlimit(resource.RLIMIT_FSIZE)
    folder.store(first, b"", 0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("out/manifest.jsonl") + 20, limits[1]))
    try:
        with pytest.raises(FileError, match="too large"):
            folder.store(second, b"", 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder.store(third, b"", 0)
    assert Manifest(Path("out")).missing([first, second, third]) == [second]


def test_actors_for_a_cluster():
    def nodes(*machines):
        return [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in machines]

    assert _actors(nodes((16, 4), (8, 0), (16, 2)), "auto", None) == (6, {"num_gpus": 1, "num_cpus": 0})
    assert _actors(nodes((16, 4), (8, 0), (0, 0)), "cpu", None) == (4, {"num_gpus": 0, "num_cpus": 5})
    with pytest.raises(ClusterError, match="0 GPUs"):
        _actors(nodes((16, 0)), "cuda", None)


def test_cluster_that_does_not_answer(cli):
    pytest.importorskip("ray")
    write_jobs({})
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        run = cli(*BATCH, "--ray", f"127.0.0.1:{silent.getsockname()[1]}")
    assert (run.status, files()) == (1, ["jobs.jsonl"]) and "Cannot use Ray at 127.0.0.1" in run.err


def test_ray_finishes_after_a_worker_is_killed(cli, tmp_path):
    pytest.importorskip("ray")
    if psutil.cpu_count() < 2:
        pytest.skip("two workers need two cores")
    count = 14
    write_jobs(*({"seed": seed} for seed in range(count)))
    command, environment = [*SDCLI, *BATCH, "--ray", "local", "--workers", "2"], os.environ | {"HOME": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as driver:
        driver.stdout.readline()
        family = psutil.Process(driver.pid).children(recursive=True)
        next(child for child in family if child.name().startswith("ray::Worker")).kill()
        assert len(manifest()) < count
        rest = driver.stdout.read()
    assert driver.returncode == 0 and b"died" not in rest
    assert_each_done_once(count)
    cli(*BATCH, "-o", "alone")
    assert all(same_pixels(Path("out", entry["file"]), Path("alone", entry["file"])) for entry in manifest())
