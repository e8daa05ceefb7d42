"""Files by name: --models-dir, `sdcli models`, and --from in a library."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from sdcli.errors import FileError
from sdcli.library import catalog
from sdcli.library.library import Library
from sdcli.models.identify.checkpoint import DEMO
from tests.models.support import save
from tests.sdcli.support import QUICK, SDCLI, same_pixels, save_lora

SMALL = [*QUICK[2:], "-s", 1]


def listed(cli, *folders):
    models = cli("models", *(f"--models-dir={folder}" for folder in folders), "--json").json["models"]
    return {(each["kind"], each["name"]): each for each in models}


def test_a_webui_folder_is_listed_by_its_headers(cli, webui_folder):
    models = listed(cli, webui_folder)
    assert [*models] == [
        ("damaged", "broken"), ("embedding", "mystyle"), ("lora", "styles/ink"), ("model", "emoji"),
        ("model", "sub/coarse"), ("upscaler", "double"),
    ]  # fmt: skip
    assert models["model", "emoji"]["family"] == "sd1" and "web page" in models["damaged", "broken"]["remark"]
    assert all(os.path.isfile(each["path"]) for each in models.values())
    assert listed(cli, webui_folder / "models") == models


def test_any_other_folder_with_diffusers_models_and_misplaced_files(cli):
    shutil.copytree(DEMO, "any/demo-1.5")
    shutil.copytree(DEMO / "vae", "any/loras/good vae")
    save_lora("any/checkpoints/ink.safetensors")
    save(Path("any/word.safetensors"), {"emb_params": np.zeros((2, 768), np.float32)})
    save(Path("any/flux.safetensors"), {"double_blocks.0.weight": np.zeros((2, 2, 2), np.float32)})
    Path("any/empty.ckpt").touch()
    assert [*listed(cli, "any")] == [
        ("damaged", "empty"), ("embedding", "word"), ("lora", "ink"), ("model", "demo-1.5"), ("other", "flux"),
        ("vae", "good vae"),
    ]  # fmt: skip
    assert [path.name for path in Library([Path("any")]).embeddings()] == ["word.safetensors"]


def test_a_header_is_read_again_only_when_its_file_changes(cli, monkeypatch):
    save_lora("in/a.safetensors"), save_lora("in/b.safetensors")
    listed(cli, "in")
    read, real = [], catalog._read
    monkeypatch.setattr(catalog, "_read", lambda path: read.append(path) or real(path))
    Path("in/b.safetensors").write_bytes(b"cut off")
    assert [*listed(cli, "in")] == [("damaged", "b"), ("lora", "a")] and len(read) == 1


def test_names_give_the_pixels_of_paths(cli, webui_folder, monkeypatch):
    models, prompt = webui_folder / "models", ["-p", "a fox, mystyle <lora:ink:0.5>", *SMALL]
    paths = [
        *("-m", models / "Stable-diffusion/sub/coarse.gguf", "--upscale-model", models / "ESRGAN/double.safetensors"),
        *("--lora-model-dir", models / "Lora", "--embd-dir", webui_folder / "embeddings"),
    ]
    assert cli("txt2img", *prompt, *paths, "-o", "paths.png").status == 0
    monkeypatch.setenv("SDCLI_MODELS_DIR", str(webui_folder))
    assert cli("txt2img", *prompt, "-m", "Coarse", "--upscale-model", "double", "-o", "names.png").status == 0
    assert Path("paths.png").read_bytes() == Path("names.png").read_bytes()
    for command in ["inspect", "ink"], ["upscale", "-i", "names.png", "--upscale-model", "double"]:
        assert cli(*command).status == 0


@pytest.mark.parametrize(
    ("name", "message"), [("emojy", "Did you mean emoji?"), ("sub/coars", "mean coarse"), ("broken", "web page")]
)
def test_a_wrong_name(cli, webui_folder, name, message):
    assert message in cli("txt2img", "-p", "", "-m", name, "--models-dir", webui_folder).err


def test_a_name_that_fits_two_files_lists_both_and_each_listed_name_fits_one():
    for name in "a/models/ink.safetensors", "a/models/sub/ink.safetensors", "b/models/ink.safetensors":
        save_lora(name)
    shutil.copy("a/models/ink.safetensors", "a/models/ink.pt")
    library = Library([Path("a/models"), Path("b/models")])
    with pytest.raises(FileError, match="a/models/sub/ink.safetensors and b/models/ink.safetensors"):
        library.find("lora", "ink")
    entries = library.entries()
    assert [str(library.find("lora", each.name)) for each in entries] == [each.path for each in entries]
    assert len(entries) == 4


def test_from_finds_files_by_hash_and_then_by_name(cli, webui_folder):
    made = cli("txt2img", "-p", "fox <lora:ink>", *SMALL, "-m", "coarse", "--models-dir", webui_folder, "-o", "a.png")
    assert made.status == 0
    models = Path(shutil.copytree(webui_folder / "models", "mine"))
    (models / "Stable-diffusion/sub/coarse.gguf").rename(models / "renamed.gguf")
    (models / "Stable-diffusion/emoji.safetensors").rename(models / "coarse.safetensors")
    (models / "Lora/styles/ink.safetensors").rename(models / "Lora/pen.safetensors")
    again = cli("txt2img", "--from", "a.png", "--models-dir", models, "-o", "b.png")
    assert same_pixels("a.png", "b.png") and "differs" not in again.err
    (models / "renamed.gguf").unlink()
    assert "this run coarse" in cli("txt2img", "--from", "a.png", "--models-dir", models).err


def test_a_picture_of_demo_starts_no_search(cli, webui_folder):
    assert cli("txt2img", *QUICK, "-p", "fox", "-o", "a.png").status == 0
    again = cli("txt2img", "--from", "a.png", "--models-dir", webui_folder, "-o", "b.png")
    assert same_pixels("a.png", "b.png") and "Looking" not in again.err


def test_the_shell_completes_names(webui_folder):
    words = {"_SDCLI_COMPLETE": "complete_bash", "COMP_WORDS": "sdcli txt2img -m s", "COMP_CWORD": "3"}
    environment = os.environ | words | {"SDCLI_MODELS_DIR": str(webui_folder)}
    assert subprocess.check_output(SDCLI, env=environment, text=True).split() == ["sub/coarse"]
