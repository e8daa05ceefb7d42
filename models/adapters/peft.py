"""PEFT stores no alpha among a LoRA's tensors. It is in diffusers' metadata, or in PEFT's own file beside them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from sdcli.models.adapters.factors import Misfit
from sdcli.models.errors import ModelError
from sdcli.models.files.folders import PARTS, read_config

_METADATA = "lora_adapter_metadata"


class PeftConfig:
    def __init__(self, path: Path, metadata: Mapping[str, str]) -> None:
        self._path = path
        try:
            self._settings = dict(json.loads(metadata.get(_METADATA, "{}")))
        except (ValueError, TypeError, RecursionError):
            raise ModelError(f"{path} is damaged: its {_METADATA} cannot be read") from None
        if not self._settings and path.stem == "adapter_model":
            self._settings = read_config(path.with_name("adapter_config.json"))

    def scale(self, weight: str, rank: int | None) -> float | None:
        """What multiplies that weight's change, if the configuration says. `rank` is the tensors', where they show it."""
        network, _, layer = weight.removesuffix(".weight").partition(".")

        def setting(key: str) -> object:
            return self._settings.get(f"{PARTS[network]}.{key}", self._settings.get(key))

        alpha = self._exception(setting("alpha_pattern"), layer) or setting("lora_alpha") or setting("alpha")
        divisor = rank or self._exception(setting("rank_pattern"), layer) or setting("r")
        if not alpha:
            return None
        if not (isinstance(alpha, int | float) and abs(alpha) < 1e9 and isinstance(divisor, int) and 0 < divisor < 1e9):
            raise Misfit
        return float(alpha / (divisor**0.5 if setting("use_rslora") else divisor))

    def _exception(self, patterns: object, layer: str) -> object:
        """PEFT reads a key as a regular expression, which could take any time to match. Most are a name's end."""
        for key, value in patterns.items() if isinstance(patterns, dict) else ():
            if not (plain := re.fullmatch(r"(\^?)(?:text_model\.)?([\w.]+)\$?", key.replace(r"\.", "."))):
                raise ModelError(f"{self._path} picks layers by the pattern {key!r:.80}: sdcli reads only plain names")
            if layer == plain[2] or (not plain[1] and layer.endswith(f".{plain[2]}")):
                return value
        return None
