import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdcli import Request
from sdcli.errors import RequestError
from sdcli.pipeline.settle import settle
from sdcli.prompts.editing import Clock, Edited
from sdcli.prompts.syntax import newly_syntax, weighted_parts
from tests.sdcli.support import TINY, same_pixels

WEBUI = {  # for each call of the denoiser, in two passes of 8 steps
    "[a:b:0.5]": ("aaaaabbb", "bbbbbbbb"),
    "[a:b:1]": ("aabbbbbb", "bbbbbbbb"),
    "[a:b:1.5]": ("aaaaaaaa", "aaaaabbb"),
    "[a:b: 10 ]": ("aaaaaaaa", "aaabbbbb"),
    "[a:3]": ("----aaaa", "aaaaaaaa"),
    "[a::3]": ("aaaa----", "--------"),
    "[a:[b:c:4]:1]": ("aabbbccc", "cccccccc"),
    "[a|b]": ("aabababa", "aabababa"),
    "[a||[b:c:4]]": ("aa-ba-ca", "aa-ca-ca"),
}


def settled(engine, notices=None, **settings):
    return settle(Request(**settings), engine.model, engine._reader, ([] if notices is None else notices).append)


def spelled(of, calls=8):
    return "".join(of.guidance.at(call)[0].words or "-" for call in range(calls))


@pytest.mark.parametrize("prompt", WEBUI)
def test_edits_as_in_webui(demo, prompt):
    both = settled(demo, prompt=prompt, steps=8, hires=True)
    assert (spelled(both.first), spelled(both.second)) == WEBUI[prompt]


def test_samplers_of_two_calls_count_them(demo):
    assert spelled(settled(demo, prompt="[a:b:0.5]", steps=4, sampler="heun").first, 7) == "aaaaabb"


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("x [(a:1.2): b :1] y", ["x (a:1.2) y", "x  b  y"]),
        ("([a|[b]]:1.3)", ["(a:1.3)", "([b]:1.3)"]),
        ("((a][:b:c [d:1]", ["((a][:b:c ", "((a][:b:c d"]),
        (r"[a\:b:c\|d:1]", [r"a\:b", r"c\|d"]),
        ("[embedding:a:1]", ["", "embedding:a"]),
    ],
)
def test_what_surrounds_an_edit_stays(prompt, texts):
    assert Edited(prompt).texts(Clock(2)) == texts


@pytest.mark.parametrize(
    "prompt", ["[a:b:c]", "[a:b:c:1]", "[a:1", "[(a:b:1]", "[a|b:1]", r"\[a:1]", "[a:(1)]", "[a|b] c|d"]
)
def test_malformed_edits_stay_text(prompt):
    assert Edited(prompt).texts(Clock(4)) == [prompt]


def test_a_stray_bar_and_an_idle_negative_are_reported_once(demo):
    settled(demo, notices := [], prompt="[a:b:0.5] | c", negative_prompt="d", cfg_scale=1, hires=True)
    assert [notice[:12] for notice in notices] == ["A | outside ", "The negative"]


WORDS = st.text("ab ,", max_size=2).map(lambda text: (text, lambda step: text))


def nested(inner):
    def edit(before, after, when):
        return f"[{before[0]}:{after[0]}:{when}]", lambda step: (before if step <= when else after)[1](step)

    def turns(options):
        return f"[{'|'.join(text for text, _ in options)}]", lambda step: options[(step - 1) % len(options)][1](step)

    def weighted(first, second):
        return f"{first[0]}({second[0]}:2)", lambda step: f"{first[1](step)}({second[1](step)}:2)"

    edits = st.builds(edit, inner, inner, st.integers(-1, 7))
    return edits | st.builds(turns, st.lists(inner, min_size=2, max_size=3)) | st.builds(weighted, inner, inner)


@given(st.recursive(WORDS, nested, max_leaves=8))
def test_nested_edits_mean_what_they_were_built_from(built):
    prompt, at = built
    texts = Edited(prompt).texts(Clock(6))
    assert texts * (6 // len(texts)) == [at(step) for step in range(1, 7)]


@given(st.lists(st.sampled_from([*"()[]\\:| a1.", ":1]", "[a|"]), max_size=20).map("".join))
def test_any_text_only_loses_characters(prompt):
    for text in Edited(prompt).texts(Clock(3)):
        rest = iter(prompt)
        assert all(character in rest for character in text)


def test_deep_edits_need_no_recursion():
    assert Edited("[" * 40_000 + "a" + ":1]" * 40_000).texts(Clock(2)) == ["", "a"]


@pytest.mark.parametrize(
    ("prompt", "parts"),
    [
        ("cat :1.2 AND dog AND fog:-0.5", [("cat ", 1.2), (" dog ", 1), (" fog", -0.5)]),
        ("(a:2) AND b:2 <lora:AND:1>", [("(a:2) ", 1), (" b", 2)]),
        ("SAND and time 12:30", [("SAND and time 12:30", 1)]),
    ],
)
def test_parts(prompt, parts):
    assert weighted_parts(prompt) == parts


@pytest.mark.parametrize(
    ("prompt", "limit"),
    [
        ("a AND " * 32, "limit is 32"),
        ("a AND b:1001", "over 1000"),
        ("".join(f"[a:{step}]" for step in range(300)), "256 versions"),
        ("BREAK " * 60 + "[a|b|c|d|e|f|g|h|i]", "512 chunks"),
    ],
    ids=lambda text: text[:12],
)
def test_limits(demo, prompt, limit):
    with pytest.raises(RequestError, match=re.escape(limit)):
        settled(demo, prompt=prompt, steps=300)


def test_parts_need_the_negative_unless_their_weights_make_one(demo):
    weights = [settled(demo, prompt=f"a:{w} AND b:{w}", cfg_scale=1).first.guidance.weights for w in (0.5, 1)]
    assert weights == [[0.5, 0.5], [1, 1, -1]]


def test_equal_parts_give_the_plain_picture(demo):
    prompts = ("a fox", "a fox:0.5 AND a fox:0.5", "[a fox|a fox]")
    plain, *others = (demo.generate(Request(**TINY, prompt=prompt)).pictures[0].image for prompt in prompts)
    assert all(same_pixels(plain, other) for other in others)


def test_texts_are_encoded_once_and_padded_to_the_longest(demo):
    request = Request(prompt="[a|b BREAK c] AND a", negative_prompt="[b:a:0.5]", hires=True)
    assert [text.length for text in settle(request, demo.model, demo._reader, print).first.guidance.at(0)] == [2, 1, 1]
    [tokens] = demo.job(request).stages["text"].graph.inputs.values()
    assert tokens.shape[0] == len(["a", "b", "c", ""])


def test_a_change_of_text_uploads_nothing(demo, monkeypatch):
    backend, sizes = demo.device.backend, []
    monkeypatch.setattr(backend, "upload", lambda x, upload=backend.upload: sizes.append(x.size) or upload(x))
    marks = {}
    request = Request(**TINY | {"steps": 5}, prompt="[a|b BREAK c]")
    demo.generate(request, lambda task, done, total: marks.update({(task, done): len(sizes)}))
    assert 0 < marks["sampling", 0] == marks["sampling", 5]


def test_what_the_first_release_read_as_text():
    assert newly_syntax("a AND b", "__c__") == ["AND", "wildcards"]
    assert newly_syntax(r"{a} and \{b|c} <lora:AND>", "a AND b") == []
