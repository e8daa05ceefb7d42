import errno
import os
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from sdcli import Request
from sdcli.errors import FileError, RequestError
from sdcli.files import atomic_write
from sdcli.pictures import png
from sdcli.pictures.masks import fitted_mask, read_mask
from sdcli.pictures.reading import flattened, read_input
from sdcli.pictures.saving import Destination, Writer
from sdcli.pictures.sheet import ContactSheet
from sdcli.pipeline.repainting import read_repainting
from tests.sdcli.support import files

INPUTS = {
    "transparent.png": (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), (255, 255, 255)),
    "half-transparent.png": (Image.new("LA", (2, 2), (0, 51)), (204, 204, 204)),
    "palette.gif": (Image.new("RGB", (2, 2), (10, 20, 30)).quantize(), (10, 20, 30)),
    "grey.jpg": (Image.new("L", (2, 2), 100), (100, 100, 100)),
    "one-bit.bmp": (Image.new("1", (2, 2), 1), (255, 255, 255)),
    "cmyk.tif": (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), (255, 0, 0)),
    "16-bits.png": (Image.new("I;16", (2, 2), 257 * 77), (77, 77, 77)),
    "float.tif": (Image.new("F", (2, 2), 0.2), (51, 51, 51)),
    "float-to-255.tif": (Image.new("F", (2, 2), 77), (77, 77, 77)),
    "32-bits-to-255.tif": (Image.new("I", (2, 2), 77), (77, 77, 77)),
    "32-bits-to-65535.tif": (Image.new("I", (2, 2), 257 * 77), (77, 77, 77)),
    "dark-16-bits.png": (Image.new("I;16", (2, 2), 257), (1, 1, 1)),
}


def read_picture(path):
    return flattened(read_input(path).image)


@pytest.mark.parametrize("name", INPUTS)
def test_input_modes(name):
    image, colour = INPUTS[name]
    image.save(name)
    assert read_picture(Path(name)).getpixel((0, 0)) == colour


def test_levels_of_no_known_range_are_refused():
    Image.new("F", (2, 2), -40).save("depth.tif")
    with pytest.raises(FileError, match="levels go from -40 to -40"):
        read_picture(Path("depth.tif"))


@pytest.mark.parametrize("name", ["junk.png", "junk.jpg", "junk.webp"])
def test_damaged_exif_is_passed_over(name):
    Image.new("RGB", (3, 2), "white").save(name, exif=b"Exif\0\0junkjunkjunk")
    assert read_picture(Path(name)).getpixel((2, 1)) == (255, 255, 255)


def test_a_calibrated_displays_large_profile():
    Image.new("RGB", (3, 2)).save("screenshot.png", icc_profile=bytes(3 << 20))
    assert len(read_input(Path("screenshot.png")).profile) == 3 << 20


def test_exif_rotation_is_applied_and_the_rest_dropped():
    image, exif = Image.new("RGB", (3, 2)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0))
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    image.save("turned.png", exif=exif)
    upright = read_repainting(Request(init_img="turned.png", width=64), 64, print).pasted(None)
    assert (upright.size, upright.getpixel((63, 0)), upright.info) == ((64, 96), (255, 0, 0), {})


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "CMYK"])
def test_rotated_raw_tiff(mode):
    upright, exif = Image.radial_gradient("L").crop((0, 0, 96, 72)).convert(mode), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.tif", exif=exif)
    assert np.array_equal(read_picture(Path("turned.tif")), upright.convert("RGB"))


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
def test_rotation_beside_a_mistyped_tag(name):
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    Image.new("RGB", (3, 2)).save(name, exif=exif)
    assert read_picture(Path(name)).size == (2, 3)


@pytest.mark.parametrize(
    ("mode", "keep", "repaint"),
    [("L", 9, 240), ("RGBA", (255, 255, 255, 0), (0, 0, 0, 255)), ("LA", (0, 254), (255, 255))],
    ids=["grey", "alpha", "nearly-opaque"],
)
def test_mask_of_another_size(mode, keep, repaint):
    mask = Image.new(mode, (2, 1), keep)
    mask.putpixel((1, 0), repaint)
    mask.save("mask.png")
    assert np.array(fitted_mask(read_mask(Path("mask.png")), (4, 2))).tolist() == [[0, 0, 255, 255]] * 2


CLEAR, BLACK, WHITE, RED = (0, 0, 0, 0), (0, 0, 0, 255), (255, 255, 255, 255), (255, 0, 0, 255)


def layer(ground, spot, corner=None):
    image = Image.new("RGBA", (5, 5), ground)
    image.putpixel((2, 2), spot)
    image.putpixel((0, 0), corner or ground)
    return image


@pytest.mark.parametrize(
    ("mask", "mode"),
    [
        (layer(BLACK, RED), None),
        (layer(BLACK, (0, 0, 255, 255)), None),
        (layer(CLEAR, BLACK), None),
        (layer(CLEAR, RED), None),
        (layer(BLACK, WHITE, CLEAR), "white"),
        (layer(WHITE, BLACK, CLEAR), "black"),
        (layer(RED, CLEAR), "transparent"),
        (layer((9, 9, 9, 0), RED), "opaque"),
    ],
)
def test_the_marked_part_of_a_mask(mask, mode):
    assert read_mask(mask, mode).getbbox() == (2, 2, 3, 3)


@pytest.mark.parametrize(
    ("mask", "mode"),
    [
        (layer(BLACK, WHITE, CLEAR), None),
        (layer(RED, CLEAR), None),
        (layer(CLEAR, WHITE, BLACK), None),
        (layer(BLACK, WHITE), "opaque"),
    ],
    ids=["one-clear-pixel", "erased-hole", "two-colours", "nothing-clear"],
)
def test_an_ambiguous_mask_is_refused(mask, mode):
    with pytest.raises(RequestError, match="--mask-mode"):
        read_mask(mask, mode)


@pytest.mark.parametrize("side", [8193, 100_000])
def test_huge_picture_is_refused_by_its_header(side):
    Image.new("L", (1, 1)).save("huge.png")
    data = bytearray(Path("huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    with pytest.raises(FileError, match="limit"):
        read_picture(Path("huge.png"))


def test_cut_off_picture():
    Image.effect_noise((64, 64), 50).save("cut.png")
    os.truncate("cut.png", 500)
    with pytest.raises(FileError, match=r"Cannot read the picture cut\.png"):
        read_picture(Path("cut.png"))


@pytest.mark.parametrize("shape", [(1, 1), (9, 7, 2), (300, 301, 3), (2, 40_000, 4)])
@pytest.mark.parametrize("step", [1, 85], ids=["any-levels", "many-ties"])
def test_pillow_reads_our_png(shape, step):
    levels = np.random.default_rng(0).integers(0, 256, shape, np.uint8) // step * step
    Path("a.png").write_bytes(png.encode(Image.fromarray(levels), icc_profile=b"profile"))
    with Image.open("a.png") as checked, Image.open("a.png") as image:
        checked.verify()
        assert np.array_equal(image, levels) and image.info == {"icc_profile": b"profile"}


@pytest.mark.parametrize(
    ("output", "several", "name"),
    [
        (".", False, "sdcli-00001.png"),
        ("new/deep", False, "new/deep/sdcli-00001.png"),
        ("v1.5/", False, "v1.5/sdcli-00001.png"),
        ("new/a.JPG", False, "new/a.JPG"),
        ("a.webp", True, "a-00001.webp"),
    ],
)
def test_output_names(output, several, name):
    destination = Destination(output, several=several)
    destination.check()
    assert os.listdir() == []
    assert destination.write(b"") == Path(name) and files() == [name]


@pytest.mark.parametrize("has_links", [True, False])
def test_numbers_never_replace_a_picture(has_links, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no links on this disk")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    Path("sdcli-00007.png").write_bytes(b"old")

    def run(mark):
        destination = Destination(".", several=True)
        return {destination.write(data): data for data in (bytes([mark, index]) for index in range(10))}

    with ThreadPoolExecutor(3) as pool:
        written = {path: data for each in pool.map(run, range(3)) for path, data in each.items()}
    assert files() == [f"sdcli-{number:05}.png" for number in range(7, 38)]
    assert {path: path.read_bytes() for path in Path().iterdir()} == written | {Path("sdcli-00007.png"): b"old"}


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(errno.ENOSPC, "full"), FileError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_failed_write_keeps_the_old_file(failure, raised):
    Path("a").write_bytes(b"old")
    with pytest.raises(raised), atomic_write(Path("a"), overwrite=True) as file:
        file.write(b"half")
        raise failure
    assert files() == ["a"] and Path("a").read_bytes() == b"old"


def test_contact_sheet_stays_small():
    sheet = ContactSheet(5)
    for level in range(5):
        sheet.add(Image.new("RGB", (2048, 1024), (level, 0, 0)))
    assert sheet.image.size == (4095, 1364)
    assert np.array(sheet.image)[::682, ::1365, 0].tolist() == [[0, 1, 2], [3, 4, 255]]


def test_drawing_goes_on_while_an_early_picture_waits_and_the_order_holds():
    released, stored = threading.Event(), []

    def encode(number):
        assert released.wait(10)
        return number

    with Writer() as writer:
        for number in range(30):
            writer.submit(partial(encode, number), stored.append, 512 * 512)
        released.set()
    assert stored == list(range(30))
