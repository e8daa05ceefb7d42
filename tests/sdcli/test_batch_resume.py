import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

from sdcli.batch.manifest import Manifest
from sdcli.kernels.cpu.executor import CpuBackend
from tests.models.support import save, single_file_arrays
from tests.sdcli.batching import BATCH, assert_each_done_once, manifest, write_jobs
from tests.sdcli.support import files, pixels, save_lora

STORED = Path(__file__).with_name("stored") / "batch-version-1"
DEMO = Path(__file__).parents[2] / "models" / "data" / "demo"


def made(cli, *options):
    return [(image["line"], image["seed"]) for image in cli(*BATCH, "--json", *options).json["images"]]


def test_rerun_does_what_is_missing_or_edited(cli):
    save_lora("ink.safetensors")
    write_jobs({"batch_count": 2}, {"prompt": "<lora:ink>"})
    first = made(cli)
    assert first[1][1] == first[0][1] + 1 and made(cli) == []

    os.remove(Path("out", manifest()[1]["file"]))
    with open("out/manifest.jsonl", "a") as cut_off:
        cut_off.write('{"version": 1, "li')
    assert made(cli) == [first[1]] and len(manifest()) == 3

    write_jobs({"prompt": "new"}, {"batch_count": 2}, {"prompt": "<lora:ink>"})
    assert [line for line, _ in made(cli)] == [1]
    assert sorted(entry["line"] for entry in manifest()) == [1, 2, 2, 3]
    os.utime("ink.safetensors", (0, 0))
    assert [line for line, _ in made(cli)] == [3]
    assert len(made(cli, "--steps", 2)) == 4 and len(files("out")) == 1 + 9


def test_job_is_new_when_the_model_is_run_otherwise(cli):
    def count(*options):
        return len(cli(*BATCH, "-m", "model.safetensors", "--json", *options).json["images"])

    save(Path("model.safetensors"), single_file_arrays())
    write_jobs({})
    assert [count(), count(), count("--type", "q8_0"), count("--prediction", "x0")] == [1, 0, 1, 1]
    Path("model.yaml").write_text("model: {params: {parameterization: v}}")
    assert count() == 1


def test_seeds_outlive_all_pictures(cli, monkeypatch):
    write_jobs({})
    [first] = cli(*BATCH, "--json").json["images"]
    os.remove(first["path"])
    with monkeypatch.context() as broken:
        broken.setattr(CpuBackend, "download", Mock(side_effect=MemoryError))
        assert cli(*BATCH).status == 1
    assert cli(*BATCH, "--json").json["images"] == [first]
    assert_each_done_once(1)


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


def test_half_done_folder_of_version_1_resumes(cli):
    """Release 0.1.0 made the folder, and gave the names and seeds that are expected here. Its jobs use every setting."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    shutil.copytree(DEMO, "model")
    for name in files():
        os.utime(name, (1_700_000_000, 1_700_000_000))
    before, options = manifest(), ["-m", "model", "--embd-dir", "embeddings", "--format", "webp"]
    report = cli(*BATCH, *options, "--json").json
    assert (report["skipped"], [(Path(image["path"]).name, image["seed"]) for image in report["images"]]) == (
        6,
        [("00005-00002-eba08557.webp", 2860439952), ("00006-f30071d4.webp", 451043886)],
    )
    resumed = manifest()
    assert all(old.items() <= new.items() for old, new in zip(before, resumed[:6], strict=True))
    assert made(cli, *options, "--steps", 2, "--overwrite") == [(entry["line"], entry["seed"]) for entry in resumed]


def test_seeds_of_version_1_outlast_other_options(cli):
    shutil.copytree(STORED / "out", "out")
    write_jobs({"batch_count": 2})
    assert made(cli) == [(1, 1651150585), (1, 1651150586)]


def test_seed_lasts_as_long_as_the_jobs_own_line(cli):
    save(Path("model.safetensors"), single_file_arrays())
    write_jobs({}, {}, {"prompt": "an owl"})
    first = made(cli)
    assert len({seed for _, seed in first}) == 3 and made(cli, "--steps", 2) == first
    assert made(cli, "-m", "model.safetensors") == first
    assert made(cli, "-s", 5) == [(1, 5), (2, 5), (3, 5)]
    write_jobs({"prompt": "a barn owl"}, {}, {})
    edited, *moved = made(cli, "-W", 72)
    assert moved == [(2, first[0][1]), (3, first[1][1])] and edited[1] not in dict(first).values()


@pytest.mark.parametrize("job", [{}, {"output": "a.jpg"}])
def test_damaged_picture_is_made_again_and_an_edited_one_stays(cli, job):
    write_jobs(job)
    first = made(cli)
    path = Path("out", manifest()[0]["file"])
    for size in (0, -200):
        path.write_bytes(path.read_bytes()[:size])
        assert made(cli) == first
        assert_each_done_once(1)
    Image.new("RGB", (8, 8)).save(path)
    assert made(cli) == [] and pixels(path).shape == (8, 8, 3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b'"line": 2', b"\xff\0", 1),
        lambda data: data.replace(b'"job"', b'"jab"', 1),
        lambda data: bytes(len(data)),
    ],
    ids=["bytes", "key", "zeros"],
)
def test_damaged_manifest_is_rebuilt(cli, damage):
    write_jobs({}, {})
    first, path = made(cli), Path("out/manifest.jsonl")
    path.write_bytes(damaged := damage(path.read_bytes()))
    write_jobs({}, {}, {})
    run = cli(*BATCH, "--json")
    assert (run.status, run.json["skipped"]) == (0, 2) and "damaged" in run.err
    assert sorted((entry["line"], entry["seed"]) for entry in manifest())[:2] == first
    assert [copy.read_bytes() for copy in Path("out").glob("manifest-damaged-*")] == [damaged]


def test_full_disk_leaves_no_half_entry():
    resource = pytest.importorskip("resource")
    stored, limits = Manifest(Path(), print), resource.getrlimit(resource.RLIMIT_FSIZE)
    stored.rewrite([{"line": 1}])
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("manifest.jsonl") + 5, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            stored.append({"line": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    stored.append({"line": 3})
    assert Path("manifest.jsonl").read_text() == '{"line": 1}\n{"line": 3}\n'
