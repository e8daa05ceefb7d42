import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdcli
from sdcli.errors import FileError, RequestError
from sdcli.prompts.templates import has_wildcards
from sdcli.prompts.wildcards import Wildcards
from tests.sdcli.support import QUICK, TINY, files, same_pixels, save_lora

LISTS = {
    "animal": "fox\n# a comment\n\n  owl \ncat\nfox\n{red|blue} frog",
    "place/inside": "room\nhall",
    "place/outside": "field with __animal__\nsea",
}
DYNAMIC_PROMPTS = {  # the results of dynamicprompts 0.31.0 for seeds 1, 2, 3 and 42
    "{a|b|c|d|e}": ["c", "a", "c", "a"],
    "x{ a | b |}y": ["xb y", "xa y", "xb y", "xa y"],
    "{3::a|b|0.5::c} {d|{e|f}}": ["a d", "a e", "a d", "a d"],
    "{2$$a|b|c}": ["b,c", "a,b", "b,a", "a,b"],
    "{1-3$$ and $$a|b|c}": ["b", "a", "b", "a and c and b"],
    "{-2$$a|b|c}{2-$$d|e|f}": ["bd,e", "af,e,d", "be,f", "ad,e,f"],
    "a __animal__": ["a fox", "a cat", "a fox", "a cat"],
    "__place/*__, __inside__": ["hall, hall", "field with cat, hall", "hall, hall", "field with cat, room"],
}


def folder(**lists):
    for name, text in (lists or LISTS).items():
        Path("cards", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cards", f"{name}.txt").write_text(text)
    return Path("cards")


@pytest.mark.parametrize("text", DYNAMIC_PROMPTS)
def test_choices_of_dynamic_prompts(text):
    wildcards = Wildcards(folder(), pytest.fail)
    assert [wildcards.choose(text, seed) for seed in (1, 2, 3, 42)] == DYNAMIC_PROMPTS[text]


@pytest.mark.parametrize(
    "text", ["{{best}}", "{a|b", "a|b}", r"\{a|b}", r"{a\|b}", "{[a|b]}", "50% a__b", r"\__a__", "____"]
)
def test_what_stays_text(text):
    assert not has_wildcards(text) and Wildcards(None, pytest.fail).choose(text, 1) == text


def test_braces_around_and_edits_within_a_choice_stay():
    assert {Wildcards(None, print).choose("{{[a|b]|[c}}", seed) for seed in range(9)} == {"{[a|b]}", "{[c}"}


@given(
    st.lists(st.sampled_from([*"{}[]|\\ a", "__", "2$$", "0::", "-$$"]), max_size=20).map("".join), st.integers(0, 9)
)
def test_any_text_gives_a_choice_that_is_no_longer(text, seed):
    chosen = Wildcards(None, lambda notice: None).choose(text, seed)
    assert len(chosen) <= len(text) and (has_wildcards(text) or chosen == text)


@pytest.mark.parametrize("piece", ["{", "{[", "}", "__a", "_", "{|}", "{a|[", "\\"])
def test_long_texts_need_no_recursion(piece):
    assert has_wildcards(piece * 30_000) == (piece in ("{|}", "__a"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    (folder() / "Café Names.TXT").write_bytes("# x\r\ncrème\r\n".encode(encoding))
    wildcards = Wildcards(Path("cards"), pytest.fail)
    assert wildcards.choose(r"__café names__ __Place\Inside__", 1) in ("crème room", "crème hall")


def test_a_missing_file_stays_text_with_a_notice():
    assert Wildcards(folder(), (notices := []).append).choose("a __animals__", 1) == "a __animals__"
    assert "Did you mean animal?" in notices[0]


@pytest.mark.parametrize(
    ("lists", "text", "message"),
    [
        ({"a": "x\n__b__", "b": "y\n{z|__a__}"}, "{1000::x|__a__}", "refers to itself: __a__ -> __b__ -> __a__"),
        ({"a": "__*__"}, "__a__", "refers to itself"),
        ({"../secret": "x"}, "__../secret__", "leads out"),
        ({"a": r"__sub\..\..\secret__"}, "__a__", "leads out"),
        ({"a": "__/secret__"}, "__a__", "leads out"),
        ({"a": r"__C:\secret__"}, "__a__", "leads out"),
        ({f"n{n}": f"__n{n + 1}__" * 9 for n in range(20)} | {"n20": "{|}"}, "__n0__", "20,000 characters"),
        ({f"n{n}": f"__n{n + 1}__" for n in range(60)}, "__n40__ __n20__ __n0__", "32 deep"),
        ({}, "{a|" * 2000 + "}" * 2000, "32 deep"),
        ({}, "{200$$" + "|" * 200 + "}", "limit is 100"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refused_whatever_the_seed(lists, text, message):
    Path("cards").mkdir()
    with pytest.raises(RequestError, match=message):
        Wildcards(folder(**lists), print).choose(text, 1)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX's symbolic links")
def test_a_link_out_of_the_folder_is_refused():
    Path("secret.txt").write_text("x")
    (folder() / "link.txt").symlink_to(Path("secret.txt").absolute())
    with pytest.raises(RequestError, match="leads out"):
        Wildcards(Path("cards"), print).choose("__link__", 1)


def test_each_picture_has_its_seeds_choice_and_records_it():
    save_lora("ink.safetensors")
    engine = sdcli.load("demo", device="cpu", wildcards_dir=folder(style="<lora:ink:{0.5|1}>"))
    request = sdcli.Request(**TINY, prompt="{a|b|c|d|e} __style__", batch_count=2)
    first, second = engine.generate(request).pictures
    assert [picture.record().settings["prompt"][:11] for picture in (first, second)] == ["c <lora:ink", "a <lora:ink"]
    assert second.seed == 2 and second.record().sources[-1].name == "ink"
    assert same_pixels(second.image, engine.generate(second.request).pictures[0].image)
    assert engine.settle(request).prompt == request.prompt and engine.plan(request).layers
    with pytest.raises(FileError, match="--wildcards-dir"):
        sdcli.load("demo", device="cpu", wildcards_dir="absent")


def test_a_batch_checks_wildcards_first_and_follows_their_files(cli):
    Path("jobs.txt").write_text("a __good__\na __loop__\n")
    batch = ["batch", "jobs.txt", *QUICK, "--wildcards-dir", folder(good="fox", loop="__loop__"), "-o", "out", "--json"]
    assert "refers to itself" in cli(*batch).err and not [name for name in files() if name.endswith("png")]
    folder(loop="owl")
    assert [len(cli(*batch).json["images"]) for _ in range(2)] == [2, 0]
    folder(loop="panda")
    assert [image["line"] for image in cli(*batch).json["images"]] == [2]


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("{a|b <lora:x>} <3 <lora:y:1>", "<lora:x><lora:y:1>"),
        ("<lora:ink_{a|b}:{0.5|1}>", "<lora:ink_a:0.5><lora:ink_a:1><lora:ink_b:0.5><lora:ink_b:1>"),
        ("<lora:__names__> __tagged__", "<lora:deep><lora:p><lora:q>"),
        ("{0::<lora:never>|a}", ""),
    ],
)
def test_the_tags_of_all_seeds(text, tags):
    assert Wildcards(folder(names="p\nq", tagged="a\n{b|<lora:deep>}"), print).tags(text) == tags


def test_a_tag_of_countless_spellings_is_left_to_its_seed():
    assert Wildcards(None, print).tags("<lora:" + "{a|b}" * 99 + "> <lora:x>") == "<lora:x>"


@pytest.mark.parametrize(
    ("option", "message"), [("-p", "no LoRA 'absent'"), ("-n", "not the negative"), ("--hires-prompt", "no LoRA")]
)
def test_a_lora_that_another_seed_would_miss_is_refused(cli, option, message):
    Path("jobs.txt").write_text("a fox")
    rare = [*QUICK, "--hires", option, "{999::a|<lora:absent>}", "--json"]
    assert message in cli("txt2img", "-p", "a fox", *rare).json["error"]
    if option != "-p":
        assert message in cli("batch", "jobs.txt", "-o", "out", *rare).json["error"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("{embedding:a|b}", ["a"]),
        ("embedding:ink_{a|b}, embedding:__names__.", ["ink_a", "ink_b", "p", "q"]),
        ("{(embedding:a:1.2)|[embedding:b|embedding:c]|embedding:d<lora:x>}", ["a", "b", "c", "d"]),
        (r"{embedding:sd1\a.pt|embedding:b\(2\)|embedding: c|0::embedding:never}", ["b(2)", r"sd1\a.pt"]),
    ],
)
def test_the_embeddings_of_all_seeds(text, names):
    assert Wildcards(folder(names="p\nq"), print).embeddings(text) == names


@pytest.mark.parametrize("option", ["-p", "-n", "--hires-prompt"])
def test_an_embedding_that_another_seed_would_miss_is_refused(cli, option):
    Path("jobs.txt").write_text("{999::a|embedding:absent}" if option == "-p" else "a fox")
    rare = [option, "{999::a|embedding:absent}"]
    common = [*QUICK, "--hires", "-s", 1, "--json"]
    assert "the embedding 'absent'" in cli("txt2img", "-p", "a fox", *rare, *common).json["error"]
    batch = cli("batch", "jobs.txt", "-o", "out", *common, *rare * (option != "-p"))
    assert "the embedding 'absent'" in batch.json["error"]


def test_a_batch_names_files_by_their_choices(cli):
    Path("jobs.txt").write_text("{a|b|c|d|e}")
    cli("batch", "jobs.txt", *QUICK, "-s", 1, "-b", 2, "--name", "{seed}-{prompt}", "-o", "out")
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["1-c.png", "2-a.png"]


def test_requests_in_a_row_read_a_file_once_and_each_get_their_notices():
    wildcards, notices = Wildcards(folder(animal="fox"), print), []
    wildcards.choose("__animal__", 1)
    folder(animal="owl")
    assert wildcards.telling(print).choose("__animal__", 1) == "fox"
    for _ in range(2):
        wildcards.telling(notices.append).choose("__absent__", 1)
    assert len(notices) == 2
