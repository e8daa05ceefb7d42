"""Hub ids, against a stand-in server on this machine. The library reads its settings at import, hence processes."""

import json
import os
import socket
import subprocess
import sys
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest

from tests.models.support import diffusers_arrays, save, save_folder

COMMIT = "0123456789" * 4
LOAD = """
import json, sys
from sdcli.models.errors import ModelError
from sdcli.models.load import load_model

def outcome(arguments):
    try:
        model = load_model(**arguments)
        model.check()
        return [model.name, model.vae_name, model.settings.size]
    except ModelError as error:
        return str(error)

print(json.dumps([*map(outcome, json.loads(sys.argv[1])), "huggingface_hub.file_download" in sys.modules]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        repo, _, file = path.removeprefix("/api/models").strip("/").partition("/resolve/")
        folder = self.server.root / repo
        if not folder.is_dir():
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif not file:
            files = [{"rfilename": p.relative_to(folder).as_posix()} for p in folder.rglob("*") if p.is_file()]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode(), {})
        elif repo == "owner/gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = (folder / file.partition("/")[2]).read_bytes()
            self.reply(200, data, {"ETag": f'"{sha256(data).hexdigest()}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path / "hub", []
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load(folder, port, *calls):
    """Each call's outcome, then whether the download code was imported."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(folder / "home"), "no_proxy": "*"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-c", LOAD, json.dumps(calls)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def downloaded(hub):
    return {path.partition("/resolve/")[2].partition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_only_the_needed_fp16_files_are_fetched_and_only_once(tmp_path, hub):
    repo = hub.root / "owner/pipeline"
    save_folder(repo, variant=".fp16", configs={"unet/config.json": {"sample_size": 16}})
    for unwanted in ("unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.fp16.bin", "all.ckpt"):
        (repo / unwanted).write_text("large")
    save(hub.root / "owner/single/sub/my vae.safetensors", diffusers_arrays("vae"))
    with_vae = {"source": "owner/pipeline", "vae": "owner/single:sub/my vae.safetensors"}

    assert load(tmp_path, hub.server_port, with_vae) == [["pipeline", "my vae", 128], True]
    weights = {"unet/diffusion_pytorch_model.fp16.safetensors", "text_encoder/model.fp16.safetensors"}
    assert {name for name in downloaded(hub) if not name.endswith(".json")} == {*weights, "sub/my vae.safetensors"}

    # The cached folder still lacks its own VAE, as after an interrupted download.
    assert load(tmp_path, hub.server_port, {"source": "owner/pipeline"}) == [["pipeline", None, 128], True]

    hub.requests.clear()
    again = load(tmp_path, hub.server_port, with_vae, {"source": "owner/pipeline"})
    assert (again, hub.requests) == ([["pipeline", "my vae", 128], ["pipeline", None, 128], False], [])


def test_models_that_cannot_be_had(tmp_path, hub):
    for file in ("gated/unet/diffusion_pytorch_model.bin", "loose/a.ckpt", "flux/model_index.json"):
        (hub.root / "owner" / file).parent.mkdir(parents=True)
        (hub.root / "owner" / file).write_text("{}")
    expected = {
        "owner/gated": "is gated",
        "owner/absent": "neither a path here nor a public model",
        "owner/loose": "name one of its files, as in owner/loose:a.ckpt",
        "owner/loose:b.ckpt": "has no file b.ckpt",
        "owner/flux": "has no UNet",
    }
    *messages, _ = load(tmp_path, hub.server_port, *({"source": source} for source in expected))
    for message, words in zip(messages, expected.values(), strict=True):
        assert words in message


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message, _ = load(tmp_path, closed.getsockname()[1], {"source": "owner/model"})
    assert message.startswith("cannot download owner/model from Hugging Face: ")
