"""A file, a folder or a hub model as one mapping from canonical names to tensors."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Bytes, Stored
from sdcli.models.containers import folders, hub
from sdcli.models.containers.file import WeightsFile
from sdcli.models.containers.reader import EXTENSIONS, open_file
from sdcli.models.errors import ModelError
from sdcli.models.identify.names import canonical_names, network_of

NETWORKS = tuple(folders.PARTS)
DEMO = Path(__file__).parent.parent / "data" / "demo"


@dataclass(frozen=True)
class Checkpoint:
    label: str  # as the user named it, for messages
    name: str  # with no folder in it, for metadata
    container: str
    tensors: Mapping[str, Stored]  # the networks', by canonical name
    listed: Mapping[str, Stored]  # all that the files hold, by their own names
    files: tuple[WeightsFile, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # a folder's, by network, and "scheduler"

    def part(self, network: str) -> dict[str, Stored]:
        prefix = f"{network}."
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    @cached_property
    def networks(self) -> list[str]:
        present = set(map(network_of, self.tensors))
        return [network for network in NETWORKS if network in present]


def open_checkpoint(source: str, networks: Collection[str] = NETWORKS) -> Checkpoint:
    """Of a folder, only the given networks are opened or downloaded."""
    path, from_hub = DEMO if source == "demo" else Path(os.path.expanduser(source)), False
    if not os.path.exists(path) or not source:
        if not hub.is_hub_id(source):
            raise ModelError(f"{source or 'an empty name'} does not exist: give a file, a folder or a Hugging Face id")
        path, from_hub = hub.fetch(source, networks), True
    if path.is_dir():
        part, pipeline = (whole := Path(os.path.abspath(path))).name, whole.parent
        if part in folders.PARTS.values() and os.path.isfile(pipeline / folders.INDEX):  # its settings lie beside it
            path, networks = pipeline, [network for network in NETWORKS if folders.PARTS[network] == part]
        name = source.rpartition("/")[2] if from_hub else _folder_name(path)
        return _open_folder(source, name, path, networks, prefer_fp16=from_hub)
    contents = open_file(path)
    tensors, files = canonical_tensors(contents.tensors, source), (contents.file,)
    return Checkpoint(source, path.stem, contents.container, tensors, contents.tensors, files, contents.metadata)


def _folder_name(folder: Path) -> str:
    folder = Path(os.path.abspath(folder))
    in_hub_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.parent.parent.name.rpartition("--")[2] if in_hub_cache else folder.name


def _open_folder(label: str, name: str, folder: Path, networks: Collection[str], *, prefer_fp16: bool) -> Checkpoint:
    listing = folders.list_folder(folder)
    if pipeline := folders.is_pipeline(listing):
        parts = {f"{network}.": folders.PARTS[network] for network in NETWORKS if network in networks}
    else:
        parts = {"": ""}
    files: list[WeightsFile] = []
    listed: dict[str, Stored] = {}
    for prefix, part in parts.items():
        for file in folders.weight_files(listing, part, label, prefer_fp16=prefer_fp16):
            contents = open_file(folder / file)
            files.append(contents.file)
            listed |= {prefix + name: tensor for name, tensor in contents.tensors.items()}
    if not pipeline and not files:
        loose = sorted(file for file in listing if file.endswith(EXTENSIONS))
        advice = f"; name a file in it, such as {loose[0]}" if loose else ""
        raise ModelError(f"{label} is not a diffusers folder: it has no {folders.INDEX}{advice}")

    checkpoint = Checkpoint(label, name, "diffusers folder", canonical_tensors(listed, label), listed, tuple(files))
    if pipeline:
        paths = {key: path for network in checkpoint.networks for key, path in folders.CONFIGS[network].items()}
        paths["pipeline"] = folders.INDEX
    else:
        paths = dict.fromkeys(checkpoint.networks, folders.LONE_CONFIG)
    return replace(checkpoint, configs={key: folders.read_config(folder / path) for key, path in paths.items()})


def canonical_tensors(listed: Mapping[str, Stored], label: str) -> dict[str, Stored]:
    tensors: list[Stored] = []
    for original, name in canonical_names(listed).items():
        source = listed[original]
        tensor = Stored(name, source.shape, source.format, source.read)
        if ".self_attn.in_proj." in name:
            tensors += _split_in_three(tensor, f"{label} has the tensor {original}")
        elif name.endswith(".text_projection"):
            tensors.append(_as_linear(tensor, renamed="text_model." in original))
        else:
            tensors.append(tensor)
    return {tensor.name: tensor for tensor in tensors}


def _split_in_three(fused: Stored, subject: str) -> Iterator[Stored]:
    """OpenCLIP stacks the rows of q, k and v."""
    block = BLOCKS.get(fused.format, (1, 0))[0]
    if not fused.shape or fused.shape[0] % 3 or prod(fused.shape) // 3 % block:
        raise ModelError(f"{subject} in the shape {list(fused.shape)}, which does not split into q, k and v")
    for index, letter in enumerate("qkv"):

        def read(index: int = index) -> Bytes:
            third: Bytes = fused.read().reshape(3, -1)[index]
            return third

        shape = (fused.shape[0] // 3, *fused.shape[1:])
        yield Stored(fused.name.replace("in_proj", f"{letter}_proj"), shape, fused.format, read)


def _as_linear(projection: Stored, *, renamed: bool) -> Stored:
    """OpenCLIP applies its projection as x P, so a linear layer takes the transpose.

    stable-diffusion.cpp gives both orientations one name. There, the largest entry of the published matrix, 0.23 at
    [433, 401] of P, shows which one the file holds.
    """
    if projection.format not in BLOCKS:
        return replace(projection, name=f"{projection.name}.weight")
    format, dtype = ("F16", np.float16) if projection.format == "F16" else ("F32", np.float32)

    def read() -> Bytes:
        matrix = projection.values()
        linear = renamed and matrix.shape == (1280, 1280) and matrix[401, 433] - matrix[433, 401] > 0.17
        return np.ascontiguousarray(matrix if linear else matrix.T, dtype).reshape(-1).view(np.uint8)

    return Stored(f"{projection.name}.weight", projection.shape[::-1], format, read)
