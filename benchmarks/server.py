"""What the server costs over drawing, whether it lasts, and how soon a library is listed.

    python -m benchmarks.server [speed|soak|listing ...] [--model seeded:sd1] [--side 512] [--steps 20]

`speed` is for a GPU. `soak` draws tiny pictures with `demo`, on any device. It fails if an answer is lost or wrong.
"""

import argparse
import base64
import http.client
import io
import json
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from time import perf_counter, sleep
from typing import Any

import numpy as np
import psutil
from PIL import Image
from safetensors.numpy import save_file

from benchmarks.common import ROOT, sdcli

CLIENTS = 8


class Server:
    def __init__(self, process: subprocess.Popen[str], url: str) -> None:
        self.process, self.url = psutil.Process(process.pid), url

    def send(self, route: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=300)
        method, path = "GET" if body is None else "POST", route if route[0] == "/" else f"/sdapi/v1/{route}"
        connection.request(
            method, path, None if body is None else json.dumps(body), {"Content-Type": "application/json"}
        )
        return connection

    def ask(self, route: str, body: object = None) -> tuple[int, Any]:
        with closing(self.send(route, body)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def seconds(self, route: str, body: object = None) -> float:
        start, (status, answer) = perf_counter(), self.ask(route, body)
        assert status == 200, answer
        return perf_counter() - start


@contextmanager
def serving(*options: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "sdcli", "serve", "--port", "0", "--quiet", *map(str, options)]
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            url = process.stdout.readline().strip() if process.stdout else ""
            assert url, "the server did not start"
            yield Server(process, url)
        except BaseException:
            log.seek(0)
            print(log.read()[-3000:], file=sys.stderr)
            raise
        finally:
            process.terminate()
    assert process.returncode == 0, f"SIGTERM ended the server with {process.returncode}"


def speed(folder: Path, asked: argparse.Namespace) -> None:
    options = ["-W", asked.side, "-H", asked.side, "--steps", asked.steps, "--sampler", "euler"]
    prompts = [f"a lighthouse number {index}" for index in range(8 * CLIENTS)]
    bodies = [{"prompt": each, "width": asked.side, "height": asked.side, "steps": asked.steps} for each in prompts]
    with serving("-m", asked.model) as server, ThreadPoolExecutor(CLIENTS) as clients:
        server.seconds("txt2img", bodies[0])
        request = median(server.seconds("txt2img", body) for body in bodies[1:16])
        commands, drawing = [], []
        for prompt in prompts[:7]:
            start = perf_counter()
            timings = sdcli("txt2img", "-p", prompt, *options, "--server", server.url, "-o", folder)["timings"]
            commands.append(perf_counter() - start)
            drawing.append(timings["text_s"] + timings["sampling_s"] + timings["decode_s"])
        print(f"text, sampling and decode   {median(drawing):.3f} s")
        print(f"request to response         {request:.3f} s, {request / median(drawing):.2f}x")
        print(f"--server, command to PNG    {median(commands):.3f} s")

        list(clients.map(lambda body: server.seconds("txt2img", body), bodies[: 3 * CLIENTS]))  # plans the groups
        start, polls = perf_counter(), []
        answers = [clients.submit(server.seconds, "txt2img", body) for body in bodies]
        while not answers[-1].done():
            polls.append(server.seconds("progress"))
            sleep(0.05)
        [each.result() for each in answers]
        print(f"{CLIENTS} clients                   {len(bodies) / (perf_counter() - start):.2f} pictures/s")
        print(f"progress meanwhile          {1e3 * median(polls):.1f} ms, at most {1e3 * max(polls):.1f}", flush=True)

    (folder / "jobs.txt").write_text("\n".join(prompts))
    timings = sdcli("batch", folder / "jobs.txt", "-m", asked.model, *options, "-o", folder / "batch")["timings"]
    warm = timings["total_s"] - timings["load_s"] - timings["compile_s"]
    print(
        f"batch                       {len(prompts) / timings['total_s']:.2f} pictures/s, {len(prompts) / warm:.2f} once loaded"
    )


def write_lora(path: Path) -> None:
    """For the demo's UNet."""
    random, shapes = np.random.default_rng(0), {"down": (2, 4, 3, 3), "up": (64, 2, 1, 1)}
    path.parent.mkdir(parents=True, exist_ok=True)
    factors = {side: random.normal(0, 0.2, shape).astype(np.float16) for side, shape in shapes.items()}
    save_file({f"lora_unet_conv_in.lora_{side}.weight": values for side, values in factors.items()}, path)


def card_mib() -> int:
    """All that is in use on the first card, or 0 if there is none."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


def pixels(text: str) -> bytes:
    return Image.open(io.BytesIO(base64.b64decode(text))).tobytes()


class Soak:
    """Each good request is one of a few, whose pixels were drawn alone at the start."""

    MODELS, PROMPTS, SEEDS, WIDTHS = ["demo", "q8_0", "q4_0"], ["a fox", "an owl <lora:ink>"], range(3), [64, 72]
    BAD = {"steps": "many"}, {"prompt": "<lora:no>"}, {"restore_faces": True}, {"width": 9000}, {"model": "broken"}

    def __init__(self, server: Server) -> None:
        self.server, self.expected = server, dict[tuple[object, ...], bytes]()
        for key in product(self.MODELS, self.PROMPTS, self.WIDTHS, self.SEEDS):
            self.expected[key] = pixels(server.ask("txt2img", self.body(*key))[1]["images"][0])
        assert len({*self.expected.values()}) == len(self.expected)

    def body(self, model: str, prompt: str, width: int, seed: int) -> dict[str, object]:
        return {
            "model": model,
            "prompt": prompt,
            "seed": seed,
            "width": width,
            "height": 64,
            "steps": 1,
            "cfg_scale": 1,
        }

    def run(self, number: int) -> str:
        """What became of one request. Anything wrong is in capitals."""
        random, server = Random(number), self.server
        model, *rest = (random.choice(each) for each in (self.MODELS, self.PROMPTS, self.WIDTHS, self.SEEDS))
        body = self.body(model, *rest)
        match random.choices(
            ["draw", "current", "openai", "bad", "interrupt", "hang up", "switch"], [8, 4, 2, 3, 1, 1, 1]
        )[0]:
            case "bad":
                status, answer = server.ask("txt2img", body | random.choice(self.BAD))
                if status == 200 and json.loads(answer["info"])["interrupted"]:  # before its LoRA was looked for
                    return "interrupted"
                return "refused" if status == 422 else "NOT REFUSED"
            case "interrupt":
                return "interrupt" if server.ask("interrupt", {})[0] == 200 else "FAILED"
            case "switch":
                return "switch" if server.ask("options", {"sd_model_checkpoint": model})[0] == 200 else "FAILED"
            case "hang up":
                with closing(server.send("txt2img", body | {"steps": 50})):
                    sleep(random.random() / 10)
                return "hung up"
            case "openai":
                status, answer = server.ask("/v1/images/generations", body | {"sampler": "euler"})
                if status != 200:
                    return "interrupted" if status == 409 else "FAILED"
                image = answer["data"][0]["b64_json"]
            case kind:
                status, answer = server.ask("txt2img", body | ({"model": None} if kind == "current" else {}))
                if status != 200 or (info := json.loads(answer["info"]))["interrupted"]:
                    return "interrupted" if status == 200 else "FAILED"
                image, model = answer["images"][0], info["sd_model_name"] if kind == "current" else model
        return "right" if pixels(image) == self.expected[model, *rest] else "MIXED UP"


def soak(folder: Path, asked: argparse.Namespace) -> None:
    write_lora(folder / "ink.safetensors")
    (folder / "broken.safetensors").write_text("cut off")
    for type in Soak.MODELS[1:]:
        sdcli("convert", "demo", "--type", type, "-o", folder / f"{type}.gguf", "--quiet")
    outcomes, host, card = Counter[str](), [], []
    with serving("-m", "demo", "--models-dir", folder) as server, ThreadPoolExecutor(CLIENTS) as clients:
        test, start, part = Soak(server), perf_counter(), max(asked.requests // 20, 1)
        while outcomes.total() < asked.requests and perf_counter() - start < asked.seconds:
            outcomes.update(clients.map(test.run, range(outcomes.total(), outcomes.total() + part)))
            seconds = perf_counter() - start
            server.seconds("txt2img", test.body(*next(iter(test.expected))))  # the same is loaded at each reading
            host.append(round(server.process.memory_info().rss / 2**20))
            card.append(card_mib())
    print(f"{outcomes.total()} requests in {seconds:.0f} s: {dict(outcomes.most_common())}")
    print(f"host MiB after each {part}: {host}" + (f"\ncard MiB: {card}" if any(card) else ""))
    assert not any(map(str.isupper, outcomes)) and outcomes["interrupted"] <= outcomes["interrupt"]


def listing(folder: Path, asked: argparse.Namespace) -> None:
    for index in range(5000):
        write_lora(folder / "models" / "Lora" / f"set {index % 50}" / f"style {index}.safetensors")
    for name in "first", "second", "third":
        start = perf_counter()
        count = len(sdcli("models", "--models-dir", folder / "models", "--quiet")["models"])
        print(f"{name} listing of {count} files: {perf_counter() - start:.2f} s")


def main() -> None:
    parts = {"speed": speed, "soak": soak, "listing": listing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--model", default="seeded:sd1")
    for option, default in {"--side": 512, "--steps": 20, "--requests": 2000, "--seconds": 600}.items():
        parser.add_argument(option, type=int, default=default)
    asked = parser.parse_args()
    for name in asked.parts or parts:
        with TemporaryDirectory() as folder:
            parts[name](Path(folder), asked)


if __name__ == "__main__":
    main()
