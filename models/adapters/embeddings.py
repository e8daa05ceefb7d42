"""Textual inversion: learned vectors that take the place of tokens."""

import re
from collections import defaultdict
from collections.abc import Mapping

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Stored
from sdcli.models.containers.contents import Contents
from sdcli.models.errors import ModelError
from sdcli.models.model import Model, Token
from sdcli.models.tokenizer import CHUNK_TOKENS

BUNDLED = re.compile(r"bundle_emb\.(?P<word>.+?)\.(?P<tensor>string_to_param\..*|[^.]+)")  # an embedding in a LoRA

_FAMILY_OF_WIDTHS = {(768,): "SD 1.x", (1024,): "SD 2.x", (768, 1280): "SDXL"}


class WrongFamily(ModelError):
    """A sound embedding, made for other text encoders."""


def read_embedding(contents: Contents, model: Model, bundled: str | None = None) -> list[Token]:
    """One token for each vector of the file, or of the embedding that it bundles under that word."""
    label = f"{contents.file.path}" if bundled is None else f"{bundled!r} in {contents.file.path}"
    tables = _tables(contents.tensors if bundled is None else bundles(contents)[bundled], label)
    widths, wanted = tuple(table.shape[-1] for table in tables), tuple(clip.width for clip in model.architecture.text)
    if widths != wanted:
        raise WrongFamily(
            f"{label} is an embedding for {_FAMILY_OF_WIDTHS.get(widths, 'another family')}, with vectors "
            f"{' and '.join(map(str, widths))} wide; {model.name} takes {' and '.join(map(str, wanted))}"
        )
    counts = {table.shape[0] if len(table.shape) == 2 else 1 for table in tables}
    if len(counts) > 1 or not 0 < max(counts) <= CHUNK_TOKENS:
        found = " and ".join(map(str, sorted(counts)))
        raise ModelError(f"{label} has {found} vectors; an embedding needs one count of them, from 1 to {CHUNK_TOKENS}")
    matrices = [table.values().reshape(-1, table.shape[-1]).copy() for table in tables]  # a view would hold the file
    return [dict(zip(model.encoder_names, rows, strict=True)) for rows in zip(*matrices, strict=True)]


def bundles(lora: Contents) -> dict[str, dict[str, Stored]]:
    """The tensors of each embedding that a LoRA carries, by its word."""
    found: dict[str, dict[str, Stored]] = defaultdict(dict)
    for match in filter(None, map(BUNDLED.fullmatch, lora.tensors)):
        found[match["word"]][match["tensor"]] = lora.tensors[match[0]]
    return found


def _tables(tensors: Mapping[str, Stored], label: str) -> list[Stored]:
    """The vectors for each text encoder."""
    if "clip_l" in tensors and "clip_g" in tensors:
        names = ["clip_l", "clip_g"]
    else:
        names = [name for name in tensors if name.startswith("string_to_param.") or name == "emb_params"]
        if len(names := names or list(tensors)) != 1:
            raise ModelError(f"{label} is not a textual inversion embedding: it has {len(names)} tensors, not one")
    for name in names:
        if len(tensors[name].shape) not in (1, 2) or tensors[name].format not in BLOCKS:
            raise ModelError(f"{label} is not a textual inversion embedding: its tensor {name} is no list of vectors")
    return [tensors[name] for name in names]
