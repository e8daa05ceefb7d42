import json
from pathlib import Path

from tests.sdcli.support import QUICK, files

BATCH = ["batch", "jobs.jsonl", "-o", "out", *QUICK, "--device", "cpu"]


def write_jobs(*jobs):
    Path("jobs.jsonl").write_text("".join(json.dumps({"prompt": "a fox"} | job) + "\n" for job in jobs))


def manifest():
    return [json.loads(line) for line in Path("out/manifest.jsonl").read_text().splitlines()]


def assert_each_done_once(count):
    entries = manifest()
    assert sorted(entry["line"] for entry in entries) == list(range(1, count + 1))
    assert files("out") == sorted(["manifest.jsonl", *(entry["file"] for entry in entries)])
