import pkgutil
import tomllib
from pathlib import Path

import pytest

import sdcli

ROOT = Path(__file__).parents[2]


def test_kernels_stays_a_namespace_package():
    """As a plain package it would hide Hugging Face's `kernels` from transformers, in a checkout."""
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize("layer", ["models", "kernels"])
def test_lower_layers_are_barred_from_every_higher_module(layer):
    banned = tomllib.loads((ROOT / layer / "ruff.toml").read_text())["lint"]["flake8-tidy-imports"]["banned-api"]
    higher = {module.name for module in pkgutil.iter_modules(sdcli.__path__)} - {"__main__", "kernels", layer}
    assert {f"sdcli.{name}" for name in higher} <= banned.keys()
