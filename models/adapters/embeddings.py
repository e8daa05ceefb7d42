"""Textual inversion: learned vectors that take the place of tokens."""

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Stored
from sdcli.models.containers.contents import Contents
from sdcli.models.errors import ModelError
from sdcli.models.model import Model, Token
from sdcli.models.tokenizer import CHUNK_TOKENS

_FAMILY_OF_WIDTHS = {(768,): "SD 1.x", (1024,): "SD 2.x", (768, 1280): "SDXL"}


def read_embedding(contents: Contents, model: Model) -> list[Token]:
    """One token for each of the file's vectors."""
    path, tables = contents.file.path, _tables(contents)
    widths, wanted = tuple(table.shape[-1] for table in tables), tuple(clip.width for clip in model.architecture.text)
    if widths != wanted:
        raise ModelError(
            f"{path} is an embedding for {_FAMILY_OF_WIDTHS.get(widths, 'another family')}, with vectors "
            f"{' and '.join(map(str, widths))} wide; {model.name} takes {' and '.join(map(str, wanted))}"
        )
    counts = {table.shape[0] if len(table.shape) == 2 else 1 for table in tables}
    if len(counts) > 1 or not 0 < max(counts) <= CHUNK_TOKENS:
        found = " and ".join(map(str, sorted(counts)))
        raise ModelError(f"{path} has {found} vectors; an embedding needs one number of them, from 1 to {CHUNK_TOKENS}")
    matrices = [table.values().reshape(-1, table.shape[-1]) for table in tables]
    return [dict(zip(model.encoder_names, rows, strict=True)) for rows in zip(*matrices, strict=True)]


def _tables(contents: Contents) -> list[Stored]:
    """The vectors for each text encoder."""
    path, tensors = contents.file.path, contents.tensors
    if "clip_l" in tensors and "clip_g" in tensors:
        names = ["clip_l", "clip_g"]
    else:
        names = [name for name in tensors if name.startswith("string_to_param.") or name == "emb_params"]
        if len(names := names or list(tensors)) != 1:
            raise ModelError(f"{path} is not a textual inversion embedding: it has {len(names)} tensors, not one")
    for name in names:
        if len(tensors[name].shape) not in (1, 2) or tensors[name].format not in BLOCKS:
            raise ModelError(f"{path} is not a textual inversion embedding: its tensor {name} is no list of vectors")
    return [tensors[name] for name in names]
