import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdcli.pipeline.events import ProgressEvent
from sdcli.pipeline.preview import PreviewFile, project
from tests.sdcli.support import QUICK, files, pixels, psnr, same_pixels

DRAW = ["txt2img", "-p", "a fox", *QUICK]


def test_the_last_preview_resembles_the_picture(cli):
    draw = ["txt2img", "-m", "demo", "-p", "a fox on a blue background", "-s", 1, "--steps", 4, "-W", 128, "-H", 96]
    assert cli(*draw, "--preview", "p.png", "-o", "a.png").status == 0
    with Image.open("a.png") as picture:
        assert psnr("p.png", picture.resize((16, 12), Image.Resampling.BOX)) > 15
    assert cli(*DRAW, "--preview", "p.png", "-o", "b.png").status == 0 and pixels("p.png").shape == (8, 8, 3)
    assert files() == ["a.png", "b.png", "p.png"]


def test_the_projection():
    latent = np.array([[[[0, 0, 0, 0], [1, 0, 0, -1], [np.nan, 0, 0, 0]]]], np.float32)
    assert pixels(project(latent, "sd1")).tolist() == [[[128, 128, 128], [199, 190, 255], [128, 128, 128]]]
    assert pixels(project(latent, "sdxl"))[0, 0].tolist() == [141, 125, 127]


def test_a_slow_preview_drops_frames_and_never_holds_up_a_step():
    sampled, started = threading.Event(), []

    def start(step):
        started.append(step)
        return lambda: np.full((1, 1, 1, 4), step * sampled.wait(10), np.float32)

    with PreviewFile(Path("p.png"), "sd1", print) as preview:
        for step in range(1, 6):
            preview(ProgressEvent("sampling", step, 5, start_estimate=lambda step=step: start(step)))
        assert not files()
        sampled.set()
    assert started == [1, 5] and same_pixels("p.png", project(np.full((1, 1, 1, 4), 5, np.float32), "sd1"))


@pytest.mark.parametrize("extension", ["jpg", "webp"])
def test_a_later_run_replaces_a_preview_of_any_format(cli, extension):
    assert [cli(*DRAW, "--preview", f"p.{extension}").status for _ in range(2)] == [0, 0]


def test_a_preview_that_cannot_be_written_loses_no_picture(cli, monkeypatch):
    def in_use(self, target):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", in_use)
    run = cli(*DRAW, "--preview", "p.png", "-o", "a.png")
    assert run.status == 0 and files() == ["a.png"] and "A preview was skipped" in run.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["proj"], "such as preview.png"),
        (["mine.png"], "mine.png exists already"),
        (["a.png", "-o", "./a.png"], "also the output or an input"),
        (["mine.png", "-i", "mine.png", "--overwrite"], "also the output or an input"),
    ],
)
def test_no_other_file_is_taken_for_the_preview(cli, options, message):
    Image.new("RGB", (64, 64)).save("mine.png")
    run = cli("img2img" if "-i" in options else "txt2img", *DRAW[1:], "--preview", *options)
    assert run.status and message in run.err and files() == ["mine.png"] and pixels("mine.png").shape == (64, 64, 3)
