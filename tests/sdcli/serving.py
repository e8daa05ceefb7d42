"""A real server on the loopback address, with a small library in webui's layout."""

import base64
import http.client
import io
import json
import os
import subprocess
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from sdcli.models.export import export
from sdcli.models.load import load_model
from tests.models.support import save
from tests.models.upscalers import compact
from tests.sdcli.support import SDCLI, save_lora

KEY = "owner:s3cret-key"
SMALL = {"width": 64, "height": 64, "steps": 2, "cfg_scale": 1, "seed": 1, "sampler_name": "Euler"}
ENDLESS = SMALL | {"steps": 1000, "n_iter": 64}


def make_library(root):
    """`emoji` is the demo model, and `sub/coarse` draws other pixels."""
    models, demo = root / "models", load_model("demo")
    for name, format in {"emoji.safetensors": "F16", "sub/coarse.gguf": "Q8_0"}.items():
        (path := models / "Stable-diffusion" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(export(demo, format, as_gguf=path.suffix == ".gguf")[1])
    (models / "Stable-diffusion/broken.safetensors").write_text("<html>Please log in</html>")
    save_lora(models / "Lora/styles/ink.safetensors")
    save(models / "ESRGAN/double.safetensors", compact(2))
    width = demo.architecture.text[0].width
    save(root / "embeddings/mystyle.safetensors", {"emb_params": [[0.5] * width, [-0.5] * width]})
    save_lora(root / "venv/lib/stray.safetensors")
    return root


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def images(self):
        assert self.status == 200, self.text
        return [*map(decoded, self.json["images"])]

    @property
    def info(self):
        return json.loads(self.json["info"])


@dataclass
class Running:
    process: subprocess.Popen
    url: str
    folder: Path  # in which it runs
    log: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def start(self, method, path, body=None, **headers):
        """Returns the connection before there is an answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Content_Type": "application/json", "Authorization": f"Bearer {KEY}"} | headers
        sent = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
        route = path if path.startswith("/") else f"/sdapi/v1/{path}"
        connection.request(method, route, json.dumps(body) if isinstance(body, dict) else body, sent)
        return connection

    def get(self, path, **headers):
        return answer_of(self.start("GET", path, **headers))

    def post(self, path, body=None, **headers):
        return answer_of(self.start("POST", path, body, **headers))

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition(progress := self.get("progress").json):
            assert time.monotonic() < deadline, progress
            time.sleep(0.01)
        return progress

    @contextmanager
    def busy(self):
        """With a request that ends only when its client hangs up."""
        with closing(self.start("POST", "txt2img", ENDLESS)) as connection:
            self.wait_for(lambda progress: progress["state"]["sampling_steps"] == 1000)
            yield connection


def answer_of(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())


@contextmanager
def running(scratch, *arguments):
    (folder := scratch / "cwd").mkdir()
    environment = os.environ | {"SDCLI_CACHE": str(scratch / "cache"), "SDCLI_API_KEY": KEY, "HF_HUB_OFFLINE": "1"}
    command = [*SDCLI, "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with (
        open(scratch / "log", "w") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            url = process.stdout.readline().strip()
            assert url, (scratch / "log").read_text()
            yield Running(process, url, folder, scratch / "log")
        finally:
            process.kill()


def encoded(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text, validate=True)))


def scene(size=(64, 64)):
    return Image.merge("RGB", [Image.linear_gradient("L").rotate(90 * turn) for turn in range(3)]).resize(size)


def square(mode="L", inside=255, outside=0):
    mask = Image.new(mode, (64, 64), outside)
    mask.paste(inside, (16, 16, 40, 40))
    return mask
