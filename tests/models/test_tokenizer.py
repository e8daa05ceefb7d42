import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcli.models.tokenizer import COMMA, START, tokenize
from tests.references import cases

EXPECTED = [json.loads(line) for line in Path(cases.__file__).with_name("tokens.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("text", "ids"), list(zip(cases.TEXTS, EXPECTED, strict=True)), ids=range(len(EXPECTED)))
def test_agrees_with_transformers(text, ids):
    assert tokenize(text) == ids


def test_punctuation_is_never_padding():
    assert tokenize("wow!,") != tokenize("wow! ,") == [2781, 256, COMMA]


def test_typed_special_tokens_are_text():
    assert max(tokenize("<|endoftext|><|startoftext|>")) < START


def test_a_very_long_word():
    assert len(set(tokenize("ha" * 50_000))) <= 4


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.characters(), max_size=30), st.text(st.characters(), max_size=30))
def test_words_are_independent(first, second):
    ids = tokenize(f"{first} {second}")
    assert ids == tokenize(first) + tokenize(second)
    assert all(0 <= token < START for token in ids)
