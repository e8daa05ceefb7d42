"""What a user waits for besides the steps: starting, loading, quantized weights, LoRAs and batches.

    python -m benchmarks.everyday FOLDER [PART ...] [--before CHECKOUT] [--runs N]

Full-size files of seeded weights are written to FOLDER, up to 15 GB of them, unless they are there already.
`--before` repeats the parts `command` and `changes` in an older checkout.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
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

from benchmarks.common import ROOT, printed, sdcli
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


def prepare(folder: Path, quantized: bool) -> None:
    with ThreadPoolExecutor() as pool:
        missing = [name for name in FILES if not (folder / name).exists() and (quantized or "q8_0" not in name)]
        writing = [pool.submit(sdcli, "convert", *FILES[name], "-o", folder / name) for name in missing]
        if not (folder / "style.safetensors").exists():
            write_lora(folder / "style.safetensors")
        for future in writing:
            future.result()


def draw(model: Path, *options: object, prompt: str = "a lighthouse", checkout: Path = ROOT) -> Any:
    with TemporaryDirectory() as folder:
        start = perf_counter()
        result = sdcli("txt2img", "-m", model, "-p", prompt, "-s", 0, "-o", folder, *options, checkout=checkout)
        return result["timings"] | result["memory"] | {"wall_s": perf_counter() - start}


def start(folder: Path) -> Iterator[str]:
    with TemporaryDirectory() as cache, patch.dict(os.environ, SDCLI_CACHE=cache):
        first, *later = (draw(folder / "sd1.safetensors")["wall_s"] for _ in range(4))
    yield f"SD 1.5, command to PNG: {median(later):.2f} s, or {first:.1f} s with no cache on {os.cpu_count()} cores"


def _in_turn(tasks: Sequence[Callable[[], Any]], runs: int) -> list[tuple[Any, ...]]:
    """Each task's results. A first round, all at once, fills the caches and does not count."""
    with ThreadPoolExecutor(len(tasks)) as pool:
        list(pool.map(lambda task: task(), tasks))
    return list(zip(*([task() for task in tasks] for _ in range(runs)), strict=True))


def _beside(now: float, *before: float) -> str:
    return f"{now:.3f} s" + "".join(f"; before {seconds:.3f} s ({now / seconds:.2f}x)" for seconds in before)


def command(folder: Path, checkouts: Sequence[Path], runs: int) -> Iterator[str]:
    sd1, sdxl = (folder / f"{name}.safetensors" for name in ("sd1", "sdxl"))
    tasks = [partial(draw, model, checkout=checkout) for model in (sd1, sdxl) for checkout in checkouts]
    results = _in_turn([*tasks, partial(draw, sdxl, "--type", "q8_0")], runs)
    *walls, quantizing = (median(run["wall_s"] for run in each) for each in results)
    for title, first in (("SD 1.5", 0), ("SDXL", len(checkouts))):
        parts = ", ".join(f"{key[:-2]} {value:.2f}" for key, value in results[first][-1].items() if key[-2:] == "_s")
        yield f"{title}, command to PNG: {_beside(*walls[first : first + len(checkouts)])}. Its last run: {parts}"
    yield f"SDXL with --type q8_0, more than without: {quantizing - walls[len(checkouts)]:.2f} s"


def changes(folder: Path, checkouts: Sequence[Path]) -> Iterator[str]:
    script = partial(printed, "-P", ROOT / "benchmarks" / "changes.py")
    models = {"SD 1.5": [folder / "sd1.safetensors"], "SDXL": [folder / "sdxl.safetensors", folder]}
    tasks = [partial(script, *files, checkout=checkout) for files in models.values() for checkout in checkouts]
    results = iter(_in_turn(tasks, 1))
    for title in models:
        times = [next(results)[0] for _ in checkouts]
        for change, own in times[0].items():
            yield f"{change} on a loaded {title}: {_beside(*(median(each[change]) for each in times))}; at most {max(own):.3f} s"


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--before", type=Path)
    parser.add_argument("--runs", type=int, default=5, help="of each command, for a median")
    given = parser.parse_args()
    roots = [ROOT, *([given.before.resolve()] if given.before else [])]
    parts: dict[str, Callable[[Path], Iterator[str]]] = {
        "command": partial(command, checkouts=roots, runs=given.runs),
        "changes": partial(changes, checkouts=roots),
        **{part.__name__: part for part in (start, load, quantized, decode, batch, quick, mixed)},
    }
    if not parts.keys() >= set(wanted := given.parts or [*parts]):
        parser.error(f"the parts are {', '.join(parts)}")
    files = given.folder.resolve()
    files.mkdir(exist_ok=True)
    prepare(files, "quantized" in wanted)
    for name in wanted:
        for line in parts[name](files):
            print(line, flush=True)
