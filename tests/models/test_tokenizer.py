import json
import subprocess
import sys
from pathlib import Path

import ftfy
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sdcli.models.tokenizer import COMMA, START, clean, is_changed_by_cleaning, tokenize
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
    first, second = clean(first), clean(second)
    assume(not is_changed_by_cleaning(f"{first} {second}"))  # ftfy guesses a wrong encoding from the whole line
    ids = tokenize(f"{first} {second}")
    assert ids == tokenize(first) + tokenize(second)
    assert all(0 <= token < START for token in ids)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("a fox\u2019s \u201cden\u201d", 'a fox\'s "den"'),
        ("fox\uff0c\u3000\uff21\uff01", "fox, A!"),
        ("salt &amp; pepper &#39;", "salt & pepper '"),
        ("\ufeffa \ufb01sh", "a fish"),
        ("caf\u00c3\u00a9", "caf\u00e9"),
    ],
)
def test_text_is_cleaned_as_in_training(typed, plain):
    assert tokenize(typed) == tokenize(plain)
    assert (is_changed_by_cleaning(typed), is_changed_by_cleaning(plain)) == (True, False)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["&", "amp", "#39", ";", "<", "\x1b[1m"]) | st.characters(codec="ascii")).map("".join))
def test_ascii_skips_ftfy_only_where_that_changes_no_word(text):
    assert clean(text).split() == ftfy.fix_text(text).split()


def test_plain_ascii_does_not_import_ftfy():
    code = (
        "from sdcli.models.tokenizer import *; import sys; tokenize('r&b,\\n a fox'); sys.exit('ftfy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
