import csv
import io
import json
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdcli import Request
from sdcli.batch.columns import setting_named
from sdcli.batch.jobs import read_jobs
from sdcli.errors import FileError, RequestError
from sdcli.request import SETTINGS


def jobs_in(source, defaults):
    return read_jobs(source, defaults, extension=".png", metadata=True, notify=print, progress=lambda *counts: None)


def read(name, text, encoding="utf-8", **defaults):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return jobs_in(name, defaults)


@pytest.mark.parametrize("first", ["{a} 猫\u2028fox", '{"prompt": "{a} 猫\u2028fox", "seed": null}'])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "  \t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_ways_of_saving_change_nothing(first, ending, encoding, monkeypatch):
    data = f"\ufeff# animals{ending}{first}{ending}{ending} #{first}{ending}{first}".encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    want = Request(prompt="{a} 猫\u2028fox", seed=3)
    for jobs in (read("jobs.txt", data, seed=3), jobs_in("-", {"seed": 3})):
        assert [(job.line, job.request) for job in jobs] == [(2, want), (5, want)]


FOX, OWL = Request(prompt="a fox, blue", seed=1024, cfg_scale=7.5, circular=True), Request(prompt="an owl")
FOX_JSON = '{"prompt": "a fox, blue", "seed": 1024, "cfg_scale": 7.5, "circular": true}'


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.csv", 'prompt,seed,cfg_scale,circular\r\n"a fox, blue",1024,7.5,TRUE\r\nan owl,,,\r\n', [2, 3]),
        ("a.CSV", "sep=;\nPrompt;SEED;CFG Scale;Circular\na fox, blue;1.024;7,5;yes\n;;;\nan owl;;;\n", [3, 5]),
        ("a.csv", 'Seed,,\n,,\nseed,cfg-scale,circular,prompt,\n"1,024","7,5",1,"a fox, blue",\n,,,an owl,', [4, 5]),
        ("a.csv", 'prompt, seed, cfgScale, circular\n"a fox, blue", 1024, 7.5, y\n# ,"\n#a cat,1\nan owl', [2, 5]),
        ("a.csv", ',prompt,seed,cfg_scale,circular\n0,"a fox, blue",1024.0,7.5,True\n1,an owl,,,', [2, 3]),
        ("a.tsv", "prompt\tseed\tcfg_scale\tcircular\na fox, blue\t'1024\t750%\ton\nan owl\t\t\t", [2, 3]),
        ("a.txt", "Week 3\nprompt\tseed\tcfg_scale\tcircular\na fox, blue\t1024\t7.5\t1\nan owl", [3, 4]),
        ("a.json", f'[\n{FOX_JSON},\n {{\n  "Prompt": "an owl"\n }}\n]', [2, 3]),
        ("a.txt", f'```json\n[{FOX_JSON}, "an owl",]\n```', [2, 2]),
        ("a.json", f'{FOX_JSON}\n{{\n  "prompt": "an owl"\n}}', [1, 2]),
    ],
)
def test_tables_and_json(name, text, lines):
    assert [(job.line, job.request) for job in read(name, text)] == list(zip(lines, [FOX, OWL], strict=True))


@pytest.mark.parametrize("cell", ["a fox, blue; small", '"a fox, blue; small"'])
def test_one_column_has_no_delimiter(cell):
    [job] = read("a.csv", f"Prompt\n{cell}\nPrompt\n")
    assert job.request.prompt == "a fox, blue; small"


PROMPTS = [
    "art, prompt",
    "writing, prompt, paper",
    "seed",
    "mask, seed, gold",
    "{red|blue} fox",
    "[blurry] fox",
    "a -- b",
    "x: 1 #2",
]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_prompts_that_resemble_other_formats(prompt):
    assert [job.request.prompt for job in read("a.txt", f"{prompt}\nan owl")] == [prompt, "an owl"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "- a fox", "is YAML"),
        ("a.txt", r"{\rtf1\ansi a fox}", "is rich text"),
        ("a.csv", b"PK\x03\x04", "is a workbook"),
        ("a.txt", "a fox\na café".encode("cp1252"), r"not UTF-8 or UTF-16 \(line 2\)"),
        ("a.txt", b"a fox\n" + "an owl".encode("utf-16-le"), "mixes encodings"),
        ("a.txt", "# nothing", "holds no jobs"),
        ("a.txt", 'a fox\n{"prompt": "an owl"}', "line 2: This is JSON"),
        ("a.txt", "{'prompt': 'a fox'}", "line 1: This is not JSON"),
        ("a.txt", "{“prompt”: “a fox”}", "line 1: This is not JSON"),
        ("a.txt", '--prompt "a fox"\na cat --n blurry --d 11', "line 1: Options.*\nline 2: Options"),
        ("a.txt", "a fox\nNegative prompt: blurry", "line 2: Negative prompt is a setting"),
        ("a.txt", "- prompt: a fox\n  seed: 3", "line 1: prompt is a setting"),
        ("a.txt", "a fox\t3", "line 1: This is a table's row"),
        ("a.txt", "| prompt | seed |\n|---|---|", "line 1: This is a table's row"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: The array has no closing"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": b}]', "line 2: This is not JSON"),
        ("a.json", '{"prompt": "a", "options": {"seed": 1}}', "options is nested"),
        ("a.txt", "promt,seed,steps\na fox,1,2", "line 1: .*Did you mean prompt"),
        ("a.csv", "a fox,3\nan owl,4", "has no header"),
        ("a.csv", "prompt,seed\na fox, blue,3", "line 2: .*quotation marks"),
        ("a.csv", "prompt,negative_prompt\na fox, blue", "line 2: 'blue' could be the rest"),
        ("a.csv", 'prompt,seed\n"a fox,3\nan owl,4', "line 2: The quotation marks do not pair up"),
        ("a.csv", "prompt,Sampler,sampling_method\na,euler,heun", "line 1: Two columns"),
        ("a.csv", "prompt,seed\na,1.23457E+11", "line 2: .*lost digits"),
        ("a.csv", "prompt,seed\na,12.000", "line 2: .*12 or 12000"),
        ("a.csv", "prompt,steps\na,7.5", "line 2: steps must be a whole number"),
        ("a.csv", "prompt,circular\na,maybe", "line 2: circular must be true or false"),
        ("a.csv", "prompt,seed\n#NAME?,1", "line 2: .*missing value"),
        ("a.csv", "prompt,steps\na,20\nTotal,20", "line 3: .*row of totals"),
        ("a.csv", "id,prompt\n#1,a fox", "line 2: This could be a job or a comment"),
        ("a.csv", "prompt,Model\na,b", "line 1: Model is the same for all jobs"),
    ],
)
def test_refusals_name_the_format_or_the_line(name, text, message):
    with pytest.raises(FileError, match=message):
        read(name, text)


@pytest.mark.parametrize(
    "pair", ["sead seed", "Negative negative_prompt", "CFG cfg_scale", "num_inference_steps steps", "Width(px) width"]
)
def test_near_miss_is_an_error(pair):
    typed, meant = pair.split()
    with pytest.raises(FileError, match=f"line 1: .*Did you mean {meant}"):
        read("a.csv", f"prompt,{typed}\na fox,1")


def test_other_columns_are_kept():
    [job] = read("a.csv", "#,prompt,prompt_id,Notes,_seed\n007,a fox,b,c,4")
    assert (job.request, job.extra) == (
        Request(prompt="a fox"),
        {"#": "007", "prompt_id": "b", "Notes": "c", "_seed": "4"},
    )


def test_every_setting_is_a_column():
    assert [setting_named(name.replace("_", " ").title()) for name in SETTINGS] == list(SETTINGS)


def test_prompt_option_is_used_or_refused():
    assert [job.request.prompt for job in read("a.csv", "prompt,seed\n,1\nb,2", prompt="a")] == ["a", "b"]
    with pytest.raises(RequestError, match="--prompt has no effect"):
        read("a.txt", "a fox", prompt="an owl")


TEXTS = st.text("ab 猫,;|\t\n\"'#", max_size=8).map(lambda text: f"x{text}y")
ROWS = st.tuples(TEXTS, st.integers(0, 2**64 - 1), st.integers(0, 10_000).map(lambda number: number / 100), TEXTS)


@settings(max_examples=60)
@given(st.lists(ROWS, min_size=1, max_size=3), st.sampled_from(",;\t"), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_what_csv_and_json_write_is_read_back(rows, delimiter, encoding):
    names, table = ["prompt", "seed", "cfg_scale", "id"], io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([names, *rows])
    array = json.dumps([dict(zip(names, row, strict=True)) for row in rows], indent=1, ensure_ascii=False)
    for jobs in (read("a.csv", table.getvalue(), encoding), read("a.json", array, encoding)):
        assert [(job.request.prompt, job.request.seed, job.request.cfg_scale, job.extra["id"]) for job in jobs] == rows


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=2)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from([*SETTINGS, "output", "id"]), VALUES, max_size=2))
def test_any_job_is_read_or_refused_by_line(job):
    try:
        assert len(read("a.jsonl", json.dumps({"prompt": "a fox"} | job))) == 1
    except FileError as error:
        assert "line 1" in str(error)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["prompt", "seed", "1", '"prompt":', *',;\t\n"#[]{} '])), st.sampled_from(["csv", "txt"])
)
def test_any_text_is_read_or_refused(pieces, extension):
    try:
        assert read(f"a.{extension}", "".join(pieces))
    except FileError as error:
        assert re.search(r"line \d|no jobs|no header", str(error))
