"""What follows from one declaration."""

import pickle
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import pytest
import typer
from PIL import ExifTags, Image
from typer.testing import CliRunner

from sdcli import Request
from sdcli.commands.options import Given, offer, spread
from sdcli.errors import RequestError
from sdcli.request import SETTINGS, request_from
from sdcli.settings.declare import Group, InputPicture, Setting
from tests.sdcli.references.cases import input_picture, mask
from tests.sdcli.support import TINY, same_pixels


@dataclass(frozen=True, kw_only=True)
class Hints(Group):
    title = "Hints"

    hint: Annotated[tuple[InputPicture, ...], Setting("A hint.", names="picture")] = ()
    hint_weight: Annotated[tuple[float, ...], Setting("Its weight.", range=(0, 2), needs="hint")] = ()


def test_a_repeatable_setting():
    app, seen = typer.Typer(), []

    @app.command()
    @spread
    def command(options: Annotated[Given, offer(Hints)]):
        seen.append(Hints(**options))

    for arguments in ["--hint a.png --hint b.png --hint-weight 2", ""]:
        assert CliRunner().invoke(app, arguments).exit_code == 0
    assert seen == [Hints(hint=["a.png", "b.png"], hint_weight=2), Hints()]
    assert list(seen[0].named("picture")) == [Path("a.png"), Path("b.png")]
    assert [each.recorded() for each in seen] == [{"hint_weight": (2.0,)}, {}]
    with pytest.raises(RequestError, match="hint_weight must be a number from 0 to 2, not 3"):
        Hints(hint_weight=[1, 3])


def test_a_tilde_is_the_home_folder_in_paths_alone():
    request = Request(prompt="~/a", init_img="~/a.png")
    assert (request.prompt, request.init_img) == ("~/a", Path.home() / "a.png")


def test_pillow_images_serve_as_their_files(demo):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    input_picture().save("in.jpg", exif=exif)
    mask().save("mask.png")
    with Image.open("in.jpg") as photograph:
        inputs = [{"init_img": "in.jpg", "mask": "mask.png"}, {"init_img": photograph, "mask": mask()}]
        from_files, from_images = (demo.generate(Request(**TINY, **each)).pictures[0] for each in inputs)
        assert photograph.getexif()[ExifTags.Base.Orientation] == 6 and "exif" in photograph.info
    assert same_pixels(from_files.image, from_images.image) and from_files.encode() == from_images.encode()


def test_a_default_of_only_masked_waits_for_a_mask():
    saved, asked = {"only_masked": True, "mask_padding": 8}, {"init_img": "in.png"}
    assert not request_from(asked | {"outpaint": "8,8,8,8"}, saved).only_masked
    assert request_from(asked | {"mask": "mask.png"}, saved).only_masked


def test_a_request_stores_only_what_is_not_at_its_default():
    request = Request(prompt="a fox", steps=3)
    assert vars(request) == request.changed() == {"prompt": "a fox", "steps": 3}
    assert asdict(request) == {name: setting.default for name, setting in SETTINGS.items()} | vars(request)
    assert pickle.loads(pickle.dumps(request)) == request != replace(request, steps=None) == Request(prompt="a fox")
    needed = {name for setting in SETTINGS.values() for name in (setting.needs, setting.or_needs) if name}
    assert not any(SETTINGS[name].default for name in needed)  # `has_effect` takes what is absent as off
