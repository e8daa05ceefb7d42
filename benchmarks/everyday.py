"""What a user waits for besides the steps: starting, loading, quantized weights, LoRAs and batches.

    python -m benchmarks.everyday FOLDER [start|load|quantized|decode|batch|quick|mixed ...]

Full-size files of seeded weights are written to FOLDER, 15 GB of them, unless they are there already.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.common import ROOT, sdcli
from sdcli import Request
from sdcli import load as load_engine
from sdcli.models.load import load_model

RANK = 32
FILES = {
    "sd1.safetensors": ["seeded:sd1"],
    "sdxl.safetensors": ["seeded:sdxl"],
    "sdxl-q8_0.gguf": ["seeded:sdxl", "--type", "q8_0"],
    "sd2-q8_0.gguf": ["seeded:sd2", "--type", "q8_0"],
}


def write_lora(path: Path) -> None:
    """For every linear layer of the UNet's transformers and of the text encoders, as trainers make them."""
    random, tensors = np.random.default_rng(0), {}
    prefixes = {"unet": "lora_unet_", "text": "lora_te1_text_model_", "text2": "lora_te2_text_model_"}
    for name, weight in load_model("seeded:sdxl").weights.named.items():
        network, _, layer = name.removesuffix(".weight").partition(".")
        if len(weight.shape) == 2 and ("attentions" in layer or "layers" in layer) and network in prefixes:
            for role, shape in (("up", (weight.shape[0], RANK)), ("down", (RANK, weight.shape[1]))):
                values = 0.02 * random.standard_normal(shape, np.float32)
                tensors[f"{prefixes[network]}{layer.replace('.', '_')}.lora_{role}.weight"] = values.astype(np.float16)
    save_file(tensors, path)


def prepare(folder: Path) -> None:
    with ThreadPoolExecutor() as pool:
        missing = [name for name in FILES if not (folder / name).exists()]
        writing = [pool.submit(sdcli, "convert", *FILES[name], "-o", folder / name) for name in missing]
        if not (folder / "style.safetensors").exists():
            write_lora(folder / "style.safetensors")
        for future in writing:
            future.result()


def draw(model: Path, *options: object, prompt: str = "a lighthouse") -> Any:
    with TemporaryDirectory() as folder:
        start = perf_counter()
        result = sdcli("txt2img", "-m", model, "-p", prompt, "-s", 0, "-o", folder, *options)
        return result["timings"] | result["memory"] | {"wall_s": perf_counter() - start}


def start(folder: Path) -> Iterator[str]:
    with TemporaryDirectory() as cache, patch.dict(os.environ, SDCLI_CACHE=cache):
        first, *later = (draw(folder / "sd1.safetensors")["wall_s"] for _ in range(4))
    yield f"SD 1.5, command to PNG: {median(later):.2f} s, or {first:.1f} s with no cache on {os.cpu_count()} cores"


def load(folder: Path) -> Iterator[str]:
    for title, prompt in (("SDXL", "a lighthouse"), (f"with a LoRA of rank {RANK}", "a lighthouse <lora:style:1>")):
        options = ("--steps", 1, "--lora-model-dir", folder)
        seconds = min(draw(folder / "sdxl.safetensors", *options, prompt=prompt)["load_s"] for _ in range(2))
        yield f"Loading {title}: {seconds:.2f} s"


def quantized(folder: Path) -> Iterator[str]:
    for name in ("sdxl.safetensors", "sdxl-q8_0.gguf"):
        result = draw(folder / name, "-W", 1024, "-H", 1280, "--steps", 20)
        yield f"{name}, 1024x1280: weights {result['weights_mib']:,.0f} MiB, a step {50 * result['sampling_s']:.1f} ms"
    result = draw(folder / "sd2-q8_0.gguf", "-W", 512, "-H", 512, "--steps", 8, "--cfg-scale", 1)
    yield (
        f"SD-Turbo's shapes as Q8_0, 512x512, 8 steps: sampling {1000 * result['sampling_s']:.1f} ms, "
        f"decode {1000 * result['decode_s']:.1f} ms, peak {result['peak_mib']:,.0f} MiB"
    )


def decode(folder: Path) -> Iterator[str]:
    """In fresh processes. A later one is from the second picture on, each drawn by a call of its own."""
    for side in (512, 1024):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            first, *later = process.submit(_decodes, folder / "sd1.safetensors", side).result()
        yield (
            f"Decode to bytes on the host, {side}x{side}: {1000 * median(later):.2f} ms; "
            f"a process's first {1000 * first:.2f} ms ({first / median(later):.2f}x)"
        )


def _decodes(model: Path, side: int) -> list[float]:
    engine, request = load_engine(model), Request(prompt="a lighthouse", width=side, height=side, steps=4, seed=0)
    return [engine.generate(request).report.timings["decode_s"] for _ in range(10)]


def _batch_arguments(folder: Path, scratch: str, jobs: list[dict[str, object]]) -> list[str]:
    Path(scratch, "jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
    return ["batch", f"{scratch}/jobs.jsonl", "-o", f"{scratch}/out", "-m", str(folder / "sd1.safetensors")]


def batch(folder: Path) -> Iterator[str]:
    with TemporaryDirectory() as scratch:
        jobs: list[dict[str, object]] = [{"prompt": f"lighthouse number {n}", "seed": n} for n in range(200)]
        times = sdcli(*_batch_arguments(folder, scratch, jobs))["timings"]
    wall = times["total_s"] - times["load_s"] - times["compile_s"]
    work = times["text_s"] + times["sampling_s"] + times["decode_s"]
    yield f"200 jobs: {wall:.2f} s after loading, {wall / work:.3f}x their text, sampling and decode times"


def quick(folder: Path) -> Iterator[str]:
    jobs: list[dict[str, object]] = [{"prompt": f"lighthouse number {n}", "seed": n} for n in range(600)]
    with TemporaryDirectory() as scratch:
        sdcli(*_batch_arguments(folder, scratch, jobs), "--steps", 1, "--cfg-scale", 1)
        first, *_, last = sorted(path.stat().st_mtime for path in Path(scratch).glob("out/*.png"))
    yield f"One-step SD 1.5 jobs without guidance, from file to file: {1000 * (last - first) / (len(jobs) - 1):.2f} ms"


def mixed(folder: Path) -> Iterator[str]:
    """The card's figure is that of all its processes."""
    choose, sides = Random(0).choice, (256, 384, 512)
    jobs = [{"prompt": f"fox {n}", "width": choose(sides), "height": choose(sides), "steps": 1} for n in range(1000)]
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    peaks = np.zeros((4, 2))
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "sdcli", *_batch_arguments(folder, scratch, jobs)]
        process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            used = process.memory_info().rss / 2**20, int(subprocess.check_output(query))
            quarter = min(len([*Path(scratch).glob("out/*.png")]) // 250, 3)
            peaks[quarter] = np.maximum(peaks[quarter], used)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    for title, column in zip(("host", "card"), peaks.T, strict=True):
        yield f"1,000 jobs of nine sizes, peak MiB on the {title} by quarter: {', '.join(f'{x:.0f}' for x in column)}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, load, quantized, decode, batch, quick, mixed)}
    files = Path(sys.argv[1]).resolve()
    files.mkdir(exist_ok=True)
    prepare(files)
    for wanted in sys.argv[2:] or parts:
        for line in parts[wanted](files):
            print(line, flush=True)
