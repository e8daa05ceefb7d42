from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_kernels_stays_a_namespace_package():
    """As a plain package it would hide Hugging Face's `kernels` from transformers, in a checkout."""
    assert not (ROOT / "kernels" / "__init__.py").exists()
