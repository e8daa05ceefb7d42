"""PEFT stores no alpha among a LoRA's tensors. It is in diffusers' metadata, or in PEFT's own file beside them."""

import json
import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from sdcli.models.adapters.factors import ShapeMismatch
from sdcli.models.containers.folders import PARTS, read_config
from sdcli.models.errors import ModelError

_METADATA = "lora_adapter_metadata"


class PeftConfig:
    def __init__(self, path: Path, metadata: Mapping[str, str]) -> None:
        self._suffix = cache(partial(_as_suffix, path))  # a file may have a key for every layer
        try:
            self._settings = dict(json.loads(metadata.get(_METADATA, "{}")))
        except (ValueError, TypeError, RecursionError):
            raise ModelError(f"{path} is damaged: its {_METADATA} cannot be read") from None
        if not self._settings and path.stem == "adapter_model":
            self._settings = read_config(path.with_name("adapter_config.json"))

    def scale(self, weight: str, rank: int | None) -> float | None:
        """Alpha over rank for that weight, if configured. `rank` comes from the tensors' shapes, where they show it."""
        if not self._settings:
            return None
        network, _, layer = weight.removesuffix(".weight").partition(".")

        def setting(key: str) -> object:
            return self._settings.get(f"{PARTS[network]}.{key}", self._settings.get(key))

        alpha = self._override(setting("alpha_pattern"), layer) or setting("lora_alpha") or setting("alpha")
        divisor = rank or self._override(setting("rank_pattern"), layer) or setting("r")
        if not alpha:
            return None
        if not (isinstance(alpha, int | float) and abs(alpha) < 1e9 and isinstance(divisor, int) and 0 < divisor < 1e9):
            raise ShapeMismatch
        return float(alpha / (divisor**0.5 if setting("use_rslora") else divisor))

    def _override(self, patterns: object, layer: str) -> object:
        items, whole = patterns.items() if isinstance(patterns, dict) else (), f"^.{layer}"
        return next((value for key, value in items if whole.endswith(self._suffix(key))), None)


def _as_suffix(path: Path, key: str) -> str:
    """PEFT reads a key as a regular expression, which could take any time to match. Most are plain suffixes."""
    if not (plain := re.fullmatch(r"(\^?)(?:text_model\.)?([\w.]+)\$?", key.replace(r"\.", "."))):
        raise ModelError(f"{path} picks layers by the pattern {key!r:.80}: sdcli reads only plain names")
    return f"{plain[1]}.{plain[2]}"
