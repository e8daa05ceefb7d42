"""Seconds from `sdcli batch` to its first picture, with 100,000 jobs to check first. It needs no GPU."""

import csv
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import psutil

JOBS = 100_000
WORDS = "a fox owl frog red blue green old tiny forest river city night portrait oil painting soft light detailed"
ADAPTERS = Path(__file__).parents[1] / "tests" / "sdcli" / "stored" / "batch-version-1"


def write_prompts(path: Path) -> None:
    path.write_text("".join(f"a fox, number {number}\n" for number in range(JOBS)))


def write_table(path: Path, more: str = "") -> None:
    choices = random.Random(0).choices
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "prompt", "negative_prompt", "seed", "cfg_scale", "output"])
        for number in range(JOBS):
            first, *rest = (" ".join(choices(WORDS.split(), k=3)) for _ in range(10))
            prompt = f"({first}:1.2), {', '.join(rest)}{more}"
            table.writerow([number, prompt, "blurry, text", number, 5, f"{number // 1000}/{number}.png"])


def main() -> None:
    folders = ["--lora-model-dir", str(ADAPTERS), "--embd-dir", str(ADAPTERS / "embeddings")]
    for name, write, options in [
        ("prompts.txt", write_prompts, []),
        ("table.csv", write_table, []),
        ("adapters.csv", partial(write_table, more=", mine <lora:ink:0.8>"), folders),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write(jobs := Path(folder, name))
            options += ["-o", f"{folder}/out", "-m", "demo", "-W", "64", "-H", "64", "--steps", "1", "--device", "cpu"]
            started = perf_counter()
            with subprocess.Popen(
                [sys.executable, "-m", "sdcli", "batch", jobs, *options], stdout=subprocess.PIPE
            ) as batch:
                assert batch.stdout and batch.stdout.readline()
                seconds, process = perf_counter() - started, psutil.Process(batch.pid)
                cpu_seconds, mib = sum(process.cpu_times()[:2]), process.memory_info().rss >> 20
                batch.terminate()
            print(f"{name}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {mib} MiB")


if __name__ == "__main__":
    main()
