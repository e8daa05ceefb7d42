"""Masks, regions and margins. The literal numbers are results of webui's own code."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from sdcli import Request
from sdcli.pictures import parameters
from sdcli.pictures.geometry import blurred, fitted, region_around
from sdcli.pictures.reading import read_input
from sdcli.pipeline.job import State
from sdcli.pipeline.repainting import read_repainting
from sdcli.pipeline.steps.image import ClearMasked
from tests.sdcli.support import psnr, same_pixels

REPAINT = ["img2img", "-m", "demo", "-i", "in.png", "--steps", 1, "--cfg-scale", 1]


def box_mask(size, box, level=255):
    mask = Image.new("L", size)
    mask.paste(level, box)
    return mask


def speckled(width, height, channels=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8))


def prepared(**settings):
    return read_repainting(Request(**settings), 64, print)


def test_webuis_blur_and_region():
    mask = blurred(box_mask((512, 512), (100, 200, 300, 240)), 4)
    assert np.array(mask)[220, 97:103].tolist() == [67, 90, 115, 140, 165, 188]
    assert mask.getbbox() == (90, 190, 310, 250)
    assert region_around(mask.getbbox(), 32, (512, 512), (512, 512)) == (58, 78, 342, 362)


@pytest.mark.parametrize(("box", "sigma"), [((0, 0, 9, 30), 2), ((20, 8, 22, 11), 1), ((3, 3, 30, 20), 25)])
def test_blur_against_the_plain_sum(box, sigma):
    mask, radius = box_mask((40, 30), box), int(2.5 * sigma + 0.5)
    levels, weights = np.array(mask, float), np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * sigma**2))
    for _ in range(2):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(levels, [(0, 0), (radius,) * 2], "reflect"), len(weights), 1
        )
        levels = (windows @ weights / weights.sum()).round().T
    assert np.array_equal(blurred(mask, sigma), levels)


@given(*[st.integers(1, 300)] * 6, st.integers(0, 99), st.sampled_from([(64, 64), (64, 512), (200, 72)]))
def test_a_region_holds_the_mask_and_stays_in_the_picture(left, top, wide, high, right, below, padding, proportions):
    limits = left + wide + right, top + high + below
    region = region_around((left, top, left + wide, top + high), padding, proportions, limits)
    assert 0 <= region[0] <= left and left + wide <= region[2] <= limits[0]
    assert 0 <= region[1] <= top and top + high <= region[3] <= limits[1]


def test_resize_modes():
    picture = speckled(101, 50)
    covering = picture.resize((129, 64), Image.Resampling.LANCZOS).crop((32, 0, 96, 64))
    assert psnr(fitted(picture, (64, 64), "crop"), covering) > 60
    filled, inside = np.array(fitted(picture, (64, 64), "fill")), picture.resize((64, 31), Image.Resampling.LANCZOS)
    assert (
        np.array_equal(filled[17:48], inside)
        and (filled[:17] == filled[17]).all()
        and (filled[48:] == filled[47]).all()
    )


@pytest.mark.parametrize(("mode", "marked"), [("stretch", (16, 0, 32, 64)), ("crop", (0, 0, 32, 64))])
def test_the_mask_is_fitted_like_the_picture(mode, marked):
    mask = box_mask((8, 8), (2, 0, 4, 8))  # of other proportions than the picture
    assert (
        prepared(init_img=speckled(128, 64), mask=mask, width=64, height=64, resize_mode=mode).mask.getbbox() == marked
    )


@pytest.mark.parametrize(("only_masked", "level"), [(False, 128), (True, 64)])
def test_grey_blends_as_in_webui(only_masked, level):
    mask = box_mask((64, 64), (8, 8, 24, 24), 64)
    output = prepared(init_img=Image.new("RGB", (64, 64)), mask=mask, only_masked=only_masked).pasted(
        Image.new("RGB", (64, 64), "white")
    )
    assert np.array_equal(output.convert("L"), box_mask((64, 64), (8, 8, 24, 24), level))


def test_a_jpegs_ringing_is_no_part_of_the_mask():
    mask = box_mask((64, 64), (13, 11, 37, 42))
    mask.save("mask.jpg")
    assert np.array_equal(prepared(init_img=speckled(64, 64), mask="mask.jpg").opacity, mask)


def test_only_the_region_is_drawn_and_it_goes_back_in_place():
    picture = Image.merge("RGB", [Image.radial_gradient("L"), Image.linear_gradient("L"), Image.new("L", (256, 256))])
    repainting = prepared(
        init_img=picture, mask=box_mask((256, 256), (200, 10, 216, 18)), only_masked=True, mask_padding=8
    )
    assert (repainting.region, repainting.picture.size) == ((192, 0, 224, 32), (64, 64))
    assert repainting.mask.getbbox() == (16, 20, 48, 36) and psnr(repainting.pasted(repainting.picture), picture) > 60


@pytest.mark.parametrize("settings", [{}, {"mask_blur": 2}, {"only_masked": True, "width": 64, "height": 64}])
def test_pixels_and_transparency_stay_where_the_mask_is_black(demo, settings):
    picture, mask = speckled(75, 67, 4), box_mask((75, 67), (20, 21, 45, 40))
    [made] = demo.generate(Request(init_img=picture, mask=mask, steps=1, cfg_scale=1, **settings)).pictures
    kept, output = np.array(blurred(mask, settings.get("mask_blur", 0))) == 0, np.array(made.image)
    assert np.array_equal(output[kept], np.array(picture)[kept]) and (output[25:35, 25:40, 3] == 255).all()
    assert made.encode(".jpg") and made.encode(".webp")


def test_outpainting_keeps_the_input_and_paints_the_margins():
    picture = speckled(64, 64)
    output = prepared(init_img=picture, outpaint="8, 0,16,3").pasted(Image.new("RGB", (88, 67), "red"))
    expected = Image.new("RGB", (88, 67), "red")
    expected.paste(picture, (8, 0))
    assert same_pixels(output, expected)


def test_masked_content():
    picture, mask = Image.new("RGB", (64, 64), (0, 200, 0)), box_mask((64, 64), (16, 16, 48, 48))
    picture.paste("red", mask=mask)
    filled = np.array(prepared(init_img=picture, mask=mask, masked_content="fill").picture, int)
    assert abs(filled - (0, 200, 0)).max() <= 10
    repaint = np.zeros((1, 64, 64, 1), np.float32)
    repaint[0, 0, :2] = 1
    state = State(seed=42, values=np.ones((1, 64, 64, 4), np.float32), repaint=repaint)
    assert ClearMasked("cuda").run(state, None).values[0, 0, :3, 0] == pytest.approx([0.194019, 2.161374, 1], abs=1e-5)
    assert ClearMasked(None).run(state, None).values[0, 0, :3, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("--mask mask.png", "--only-masked --mask-padding 4 --mask-blur 1 --masked-content noise -W 64 -H 64"),
        ("", "--outpaint 8,0,0,0 --mask-blur 2 --masked-content fill --resize-mode crop -W 64 -H 64"),
    ],
)
def test_from_repeats_it(cli, inputs, options):
    speckled(80, 64).save("in.png")
    box_mask((80, 64), (20, 20, 40, 40)).save("mask.png")
    assert cli(*REPAINT, "-p", "a fox", *inputs.split(), *options.split(), "-o", "a.png").status == 0
    Path("a.txt").write_text(Image.open("a.png").info["parameters"])
    for source in ("a.png", "a.txt"):
        assert cli(*REPAINT, *inputs.split(), "--from", source, "-o", "b.png", "--overwrite").status == 0
        assert same_pixels("a.png", "b.png")


def test_webuis_keys():
    record, unhonoured = parameters.read(
        "Steps: 2, Seed: 1, Denoising strength: 0.4, Mask blur: 4, Mask mode: Inpaint not masked, "
        "Inpaint area: Only masked, Masked area padding: 64, Masked content: latent noise"
    )
    read = {"mask_blur": 4, "mask_mode": "black", "only_masked": True, "mask_padding": 64, "masked_content": "noise"}
    assert unhonoured == [] and record.settings.items() >= read.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only-masked", "no effect without --mask"),
        ("--mask-blur 4", "no effect without --mask"),
        ("--mask in.png --mask-padding 4", "no effect without --only-masked"),
        ("--mask in.png --only-masked --outpaint 8,8,8,8", "cannot go with --outpaint"),
        ("--mask in.png --only-masked --resize-mode crop", "cannot go with --resize-mode"),
        ("--outpaint 8,8,8,8 --strength 0", "cannot go with --strength 0"),
        ("--outpaint 8,8", "left, top, right and bottom"),
        ("--outpaint 99999,99999,0,0 -W 64", "past the limit"),
    ],
)
def test_contradictions(cli, options, message):
    speckled(64, 64).save("in.png")
    run = cli(*REPAINT, "-p", "a fox", *options.split())
    assert run.status == 2 and message in run.err


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_at_a_fraction_of_its_size(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.radial_gradient("L").resize((800, 400)).convert("RGB").save("in.jpg", exif=exif)
    whole, draft = read_input(Path("in.jpg")), read_input(Path("in.jpg"), 130)
    assert draft.size == whole.size == whole.image.size and 130 <= draft.image.width <= 260
    quick = prepared(init_img="in.jpg", width=130).picture
    assert psnr(quick, whole.image.resize(quick.size, Image.Resampling.LANCZOS)) > 45
