import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sdcli.batch.cluster import ClusterError, _actors
from tests.sdcli.batching import BATCH, assert_each_done_once, manifest, write_jobs
from tests.sdcli.support import SDCLI, files, same_pixels, save_lora


def test_actors_for_a_cluster():
    def nodes(*machines):
        return [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in machines]

    assert _actors(nodes((16, 4), (8, 0), (16, 2)), "auto", None, 40) == (6, {"num_gpus": 1, "num_cpus": 0})
    assert _actors(nodes((16, 4), (8, 0), (0, 0)), "cpu", None, 24) == (4, {"num_gpus": 0, "num_cpus": 5})
    assert _actors(nodes((16, 0)), "cpu", None, 6) == (2, {"num_gpus": 0, "num_cpus": 3})
    with pytest.raises(ClusterError, match="0 GPUs"):
        _actors(nodes((16, 0)), "cuda", None, 16)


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
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in family)  # it would ask cloud addresses
        next(child for child in family if child.name().startswith("ray::Worker")).kill()
        assert len(manifest()) < count
        rest = driver.stdout.read()
    assert driver.returncode == 0 and b"died" not in rest
    assert_each_done_once(count)
    cli(*BATCH, "-o", "alone")
    assert all(same_pixels(Path("out", entry["file"]), Path("alone", entry["file"])) for entry in manifest())


def test_busy_cluster_holds_no_job_back(tmp_path):
    """Of two workers, Ray can place one. Another actor has the other's CPU."""
    pytest.importorskip("ray")
    write_jobs(*[{"prompt": "<lora:ink>"}] * 7)
    save_lora("library/ink.safetensors")
    Path("ink.safetensors").write_text("On a worker too, the library comes before the current folder.")
    program = """
import ray, sys
from sdcli.commands.app import main
class Neighbour:
    def ready(self): pass
def init(*arguments, real=ray.init, **options):
    global neighbour
    real(*arguments, num_cpus=2, **options)
    neighbour = ray.remote(num_cpus=1)(Neighbour).remote()
    ray.get(neighbour.ready.remote())
ray.init = init
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", program, *BATCH, "--models-dir", "library", "--ray", "local", "--workers", "2"]
    alone = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run(command, env=os.environ | alone, capture_output=True, check=True, timeout=120)
    assert_each_done_once(7)
