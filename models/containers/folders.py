"""Which files of a diffusers folder hold what. The same rules serve a folder on disk and a listing from the hub."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from sdcli.models.errors import ModelError

INDEX = "model_index.json"
PARTS = {"unet": "unet", "vae": "vae", "text": "text_encoder", "text2": "text_encoder_2"}  # network: sub-folder
CONFIGS = {network: {network: f"{part}/config.json"} for network, part in PARTS.items()}
CONFIGS["unet"]["scheduler"] = "scheduler/scheduler_config.json"
LONE_CONFIG = "config.json"  # of a folder that holds one network

_MAX_CONFIG_BYTES = 1 << 20
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<variant>\w+))?"
    r"(?:-(?P<shard>\d{5})-of-(?P<shards>\d{5})(?:\.(?P<late_variant>\w+))?)?\.(?P<extension>safetensors|bin)"
)


def list_folder(folder: Path) -> set[str]:
    """The files in it and one level down, by relative name."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return {path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)}


def is_pipeline(listing: Collection[str]) -> bool:
    return INDEX in listing or any(name.startswith("unet/") for name in listing)


def weight_files(listing: Iterable[str], part: str, label: str, *, prefer_fp16: bool) -> list[str]:
    """The one file, or all the shards, of the best variant in a sub-folder ("" for the top). Empty if it has none."""
    variants: dict[tuple[str, str, int], dict[int, str]] = defaultdict(dict)
    for name in sorted(listing):
        folder, _, file = name.rpartition("/")
        if folder == part and (match := _WEIGHTS.fullmatch(file)):
            variant = match["variant"] or match["late_variant"] or ""
            variants[variant, match["extension"], int(match["shards"] or 1)][int(match["shard"] or 1)] = name
    if not variants:
        return []

    def missing(key: tuple[str, str, int]) -> set[int]:
        return set(range(1, key[2] + 1)) - set(variants[key])

    def rank(key: tuple[str, str, int]) -> tuple[bool, ...]:
        variant, extension, _ = key
        preferred = "fp16" if prefer_fp16 else ""
        return (
            variant == "non_ema",
            bool(missing(key)),
            variant not in ("", "fp16"),
            extension == "bin",
            variant != preferred,
        )

    best = min(variants, key=rank)
    if gaps := missing(best):
        raise ModelError(f"{label} lacks shard {min(gaps)} of {best[2]} beside {min(variants[best].values())}")
    return list(variants[best].values())


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size <= _MAX_CONFIG_BYTES and isinstance(config := json.loads(path.read_bytes()), dict):
            return config
        fault = f"not a JSON object of up to {_MAX_CONFIG_BYTES} bytes"
    except (OSError, ValueError, RecursionError) as error:
        fault = str(error)
    raise ModelError(f"cannot read {path}: {fault}")
