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
TOKEN = "hf_made_up"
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
    """A repository is a folder under `root`. Its name says how it behaves."""

    def do_GET(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        server.requests.append(path)
        if has_token := self.headers.get("Authorization") == f"Bearer {TOKEN}":
            server.with_token.append(path)
        repo, _, file = path.removeprefix("/api/models").strip("/").partition("/resolve/")
        folder = server.root / repo
        if path == "/api/whoami-v2":
            self.reply(200, json.dumps({"name": "me", "orgs": [{"name": "team"}]}).encode(), {})
        elif not folder.is_dir() or (repo.endswith("/private") and not has_token):
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif repo == "owner/down" or (repo == "owner/busy" and not file and server.requests.count(path) < 3):
            self.reply(429 if server.requests.count(path) == 1 else 503, b"", {"Retry-After": 0})
        elif not file:
            files = [{"rfilename": p.relative_to(folder).as_posix()} for p in folder.rglob("*") if p.is_file()]
            self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode(), {})
        elif repo == "owner/gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif repo == "owner/forbidden":  # as for a fine-grained token with no right to gated repositories
            self.reply(403, b"", {})
        else:
            revision, _, name = file.partition("/")
            data = (folder / name).read_bytes()
            commit = revision if revision != "main" else f"{len(server.requests):040}"  # a push after each request
            self.reply(200, data, {"ETag": f'"{sha256(data).hexdigest()}"', "X-Repo-Commit": commit})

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
        server.root, server.requests, server.with_token = tmp_path / "hub", [], []
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load(folder, port, *calls):
    """Each call's outcome, then whether the download code was imported."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(folder / "home"), "no_proxy": "*"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN}
    environment["HF_HUB_DISABLE_SYMLINKS"] = str(os.name == "nt")  # most users there may make none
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

    # Another tool fetches one file of a later commit.
    cache = tmp_path / "home/hub/models--owner--pipeline"
    assert [path.name for path in cache.glob("snapshots/*")] == [(cache / "refs/main").read_text()] == [COMMIT]
    (cache / "snapshots" / ("f" * 40)).mkdir()
    (cache / "refs/main").write_text("f" * 40)
    assert (load(tmp_path, hub.server_port, {"source": "owner/pipeline"})[0][0], hub.requests) == ("pipeline", [])


def test_the_token_goes_only_with_names_that_are_known_to_be_ids(tmp_path, hub):
    repos = ["me/private", "team/private", "hf://other/private", "owner/busy"]
    for repo in repos:
        save(hub.root / repo.removeprefix("hf://") / "vae.safetensors", diffusers_arrays("vae"))
    calls = [{"source": "demo", "vae": f"{repo}:vae.safetensors"} for repo in repos]
    *loaded, mistyped, _ = load(tmp_path, hub.server_port, *calls, {"source": "clients/acme-v2"})
    assert loaded == [["demo", "vae", 256]] * 4
    assert "neither a path here" in mistyped
    assert not [path for path in hub.with_token if "acme" in path]


def test_models_that_cannot_be_had(tmp_path, hub):
    for file in (
        "gated/unet/diffusion_pytorch_model.bin",
        "loose/a.ckpt",
        "flux/model_index.json",
        "forbidden/a.ckpt",
        "down/a.ckpt",
    ):
        (hub.root / "owner" / file).parent.mkdir(parents=True)
        (hub.root / "owner" / file).write_text("{}")
    expected = {
        "owner/gated": "is gated",
        "owner/forbidden:a.ckpt": "is gated, or closed to your token",
        "owner/down": "is busy (HTTP 503)",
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
