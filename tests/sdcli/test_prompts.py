from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sdcli.errors import FileError, RequestError
from sdcli.library.library import Library
from sdcli.models.tokenizer import COMMA
from sdcli.pipeline.steps.text import emphasize
from sdcli.prompts.chunks import Weighted, pack
from sdcli.prompts.syntax import check, parse

WEBUI = {
    "a (red) fox": [("a ", 1), ("red", 1.1), (" fox", 1)],
    "((red:1.5) fox)": [("red", 1.65), (" fox", 1.1)],
    "[fog]": [("fog", 0.9091)],
    "(fox: 1.2 )": [("fox", 1.2)],
    "(fox:-1)": [("fox", -1)],
    r"fox \(film\) \[a\] \\ \b": [(r"fox (film) [a] \ b", 1)],
    "(fox": [("fox", 1.1)],
    "smile :3) a]": [("smile :3) a]", 1)],
    "(a:b)": [("a:b", 1.1)],
    "(fox:1.2.3)": [("fox:1.2.3", 1.1)],
    "(a[b)c]": [("a", 1.1), ("b", 1), ("c", 0.9091)],
    "(a)(b)": [("ab", 1.1)],
    "BREAKFAST a|b (BREAK)": [("BREAKFAST a|b ", 1), ("BREAK", 1.1)],
    "[a:b:c:1]": [("a:b:c:1", 0.9091)],
    "": [],
}


@pytest.mark.parametrize("text", WEBUI)
def test_weights_as_in_webui(text):
    [runs] = parse(text).sections
    assert [(words, round(weight, 4)) for words, weight in runs] == WEBUI[text]


def test_break_and_lora_tags():
    prompt = parse("fox<lora:a> BREAK snow<lora:b c:0.5><lyco:d:1:-2><lora:e:unet=0.3>")
    assert prompt.sections == [[("fox ", 1)], [(" snow", 1)]]
    assert prompt.loras == [("a", 1, 1), ("b c", 0.5, 0.5), ("d", 1, -2), ("e", 1, 0.3)]


@pytest.mark.parametrize(
    "text",
    [
        "<hypernet:a:1>",
        "<lora:a:0,8>",
        "<lora:a:nan>",
        "<lora:a",
        "<lora:>",
        "(a:1001)",
    ],
)
def test_what_would_be_drawn_wrongly_is_refused(text):
    with pytest.raises(RequestError):
        parse(text)


def test_webui_syntax_that_stays_text_is_reported():
    assert [len(parse(text).notices) for text in ("a AND b", "a # b", "a and SAND")] == [1, 1, 0]


@given(st.lists(st.sampled_from([*"()[]\\:|<> a.1-\n", "BREAK", "<lora:", ":0.5)"]), max_size=30).map("".join))
def test_any_prompt_parses_or_is_refused(text):
    try:
        sections = parse(text).sections
    except RequestError:
        return
    assert all(abs(run.weight) <= 1000 for runs in sections for run in runs)
    if "<lora:" not in text:
        assert sum(run.text.count("a") for runs in sections for run in runs) == text.count("a")


@given(st.lists(st.sampled_from([*"()[]a", "(" * 40, ":40)", ": -40 )", ":4<lora:a>0)", "<lora:"])).map("".join))
@example("((a:4<lora:a>0): -40 )")
@example("(" * 73 + "a")
def test_checking_agrees_with_parsing(text):
    def outcome(read):
        try:
            return read(text)
        except RequestError as error:
            return str(error)

    assert outcome(check) == outcome(lambda text: parse(text).loras)


@given(st.text(st.characters(exclude_characters="<B"), min_size=1))
def test_escaped_text_comes_back_unchanged(text):
    assert parse("".join("\\" + c if c in "()[]\\" else c for c in text)).sections == [[(text, 1)]]


def test_deep_nesting_needs_no_recursion():
    assert parse("[" * 9000 + "]" * 9000 + "a").sections == [[("a", 1)]]


def units(*tokens):
    return [[Weighted(token, 1.0)] for token in tokens]


@pytest.mark.parametrize(
    ("before", "after", "sizes"),
    [(70, 10, [71, 10]), (55, 25, [56, 25]), (54, 25, [75, 5]), (74, 0, [75]), (75, 1, [75, 2])],
)
def test_chunks_end_at_a_near_comma(before, after, sizes):
    assert list(map(len, pack([units(*[1] * before, COMMA, *[2] * after)]))) == sizes


def test_sections_and_embeddings():
    embedding = [[Weighted({}, 1.0)] * 8]
    assert list(map(len, pack([units(*[1] * 70) + embedding, units(2), []]))) == [70, 8, 1]
    assert pack([[]]) == [[]]
    with pytest.raises(RequestError, match="64 chunks"):
        pack([units(1)] * 65)


@given(st.lists(st.tuples(st.sampled_from([1, COMMA]), st.integers(1, 90)), max_size=8))
def test_chunks_keep_every_token_in_order(stretches):
    tokens = [token for token, count in stretches for _ in range(count)]
    chunks = pack([units(*tokens)])
    assert [token for chunk in chunks for token, _ in chunk] == tokens and max(map(len, chunks)) <= 75


def test_emphasis_restores_the_mean():
    rows = np.array([[1], [3]], np.float32)
    np.testing.assert_allclose(emphasize(rows, [2], restore_mean=True).ravel(), [4 / 7, 24 / 7], rtol=1e-6)
    assert emphasize(rows, [2], restore_mean=False).ravel().tolist() == [1, 6]


@pytest.mark.parametrize("first", [-6, -5.999, -3.001, -4])
def test_emphasis_keeps_the_size_when_a_mean_is_near_zero(first):
    rows = np.array([[first], [3]], np.float32)
    weighted = emphasize(rows, [2], restore_mean=True)
    assert np.abs(weighted).sum() == pytest.approx(np.abs(rows).sum()) and (np.sign(weighted) == np.sign(rows)).all()


def test_library():
    for name in [
        "in/Ink.v2.pt",
        "in/Ink.v2.safetensors",
        "in/a/twin.pt",
        "in/b/twin.pt",
        "in/cafe\u0301.pt",
        "secret.pt",
    ]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    library = Library(loras=Path("in"))
    found = [library.find("lora", name).as_posix() for name in ("ink.v2", "Ink.v2.pt", "b\\twin", "café")]
    assert found == ["in/Ink.v2.safetensors", "in/Ink.v2.pt", "in/b/twin.pt", "in/cafe\u0301.pt"]
    refused = {
        "twin": "a/twin and b/twin",
        "inc.v2": "mean Ink.v2",
        "../secret": "no LoRA",
        f"{Path.cwd()}/secret": "no LoRA",
    }
    for name, message in refused.items():
        with pytest.raises(FileError, match=message):
            library.find("lora", name)
