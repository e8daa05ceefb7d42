"""LoRAs and embeddings as users keep and name them."""

import os
from pathlib import Path

import numpy as np
import pytest

from sdcli.errors import FileError
from sdcli.library import listing
from sdcli.library.library import Library
from sdcli.models.adapters.lora import Lora, with_loras
from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from sdcli.models.tokenizer import tokenize
from sdcli.prompts.chunks import PromptReader
from sdcli.prompts.syntax import parse
from tests.models.support import save
from tests.references.cases import normal, small_model

VECTORS, OTHER_FAMILY = normal(0, 2, 64), normal(1, 2, 768)


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(listing, "_CHECK_SHARE", float("inf"))  # always look for changes
    Path("in").mkdir()
    os.utime("in", (0, 0))  # so that a change within the clock's tick shows
    return Library(loras=Path("in"), embeddings=Path("in"))


@pytest.fixture
def reader(folder):
    return PromptReader(small_model("sd1"), folder)


def embedding(name, vectors=VECTORS):
    return Path(save(Path("in", f"{name}.safetensors"), {"emb_params": vectors}))


def tokens(reader, text, loras=()):
    chunk = reader.read(parse(text), loras).chunks[0]
    return [token if isinstance(token, int) else token["text"].tolist() for token, _ in chunk]


def test_files_that_come_or_move_after_the_first_prompt(folder, reader):
    assert tokens(reader, "mystyle") == tokenize("mystyle")
    path = embedding("mystyle")
    assert (tokens(reader, "mystyle"), folder.find("lora", "mystyle")) == (VECTORS.tolist(), path)
    os.utime("in", (0, 0))
    folder.embeddings()
    os.renames(path, moved := Path("in/styles", path.name))
    assert (tokens(reader, "mystyle"), folder.find("lora", "mystyle")) == (VECTORS.tolist(), moved)


@pytest.mark.parametrize("name", ["a/b/ink", "a\\b\\ink", "A\\b/ink.safetensors", "b\\\\ink", "./a/b/ink"])
def test_either_slash(folder, reader, name):
    path, _ = embedding("a/b/ink"), embedding("a/c/ink", -VECTORS)
    assert folder.find("lora", parse(f"<lora:{name}:0.5>").loras[0].name) == path
    assert tokens(reader, f"(embedding:{name}:1.2)") == VECTORS.tolist()


def test_the_trainer_s_name_counts_after_the_files_own(folder):
    def lora(name, alias):
        return Path(save(Path("in", f"{name}.safetensors"), {"x": VECTORS}, {"ss_output_name": alias}))

    ink, paper, _, _ = lora("sub/ink_v2", 'Ink "墨"'), lora("paper", "last"), lora("a", "last"), lora("b", "paper")
    Path("in/damaged.safetensors").write_text("not a file of weights")
    assert (folder.find("lora", 'ink "墨"'), folder.find("lora", "paper")) == (ink, paper)
    with pytest.raises(FileError, match="could be a and paper"):
        folder.find("lora", "last")


def test_many_names_cost_one_scan(folder, monkeypatch):
    for index in range(200):
        Path(f"in/{index % 4}").mkdir(exist_ok=True)
        Path(f"in/{index % 4}/{index}.pt").touch()
    listed, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda top: listed.append(top) or walk(top))
    assert all(folder.find("lora", str(index)).stem == str(index) for index in range(200))
    assert len(listed) == 5


def test_an_embedding_of_another_family_stays_a_word(reader):
    embedding("lowres", OTHER_FAMILY)
    assert tokens(reader, "lowres, text") == tokenize("lowres, text")
    _, used, (notice,) = reader.read(parse("lowres, lowres"))
    assert "lowres.safetensors is an embedding for SD 1.x" in notice and not used
    with pytest.raises(ModelError, match=r"for SD 1\.x"):
        tokens(reader, "embedding:lowres")


def test_of_namesakes_the_model_s_own_is_taken(reader):
    embedding("bad", OTHER_FAMILY), embedding("mine/bad"), embedding("mine/bad hands", OTHER_FAMILY)
    assert tokens(reader, "bad hands") == VECTORS.tolist() + tokenize("hands")


@pytest.mark.parametrize("tensor", ["string_to_param.*", "emb_params"])
def test_a_bundled_embedding_lasts_as_long_as_its_lora(reader, tensor):
    model, layer = small_model("sd1"), "encoder.layers.0.mlp.fc2.bias"
    arrays = {f"bundle_emb.{word}.{tensor}": VECTORS for word in ("my.style", "taken")}
    arrays["lora_te_text_model_encoder_layers_0_mlp_fc2.diff_b"] = VECTORS[0]
    patched = with_loras(model, [Lora(open_file(Path(save(Path("ink.safetensors"), arrays))))])
    embedding("taken", -VECTORS)
    assert tokens(reader, "my.style taken", patched.loras) == VECTORS.tolist() + (-VECTORS).tolist()
    assert tokens(reader, "my.style") == tokenize("my.style")
    before, after = (each.weights.named[f"text.{layer}"].values() for each in (model, patched))
    np.testing.assert_allclose(after - before, VECTORS[0], atol=1e-6)
