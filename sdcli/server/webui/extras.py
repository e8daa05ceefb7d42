"""Enlarging a picture, and reading its settings."""

from math import prod
from typing import Annotated, Literal

from fastapi import APIRouter
from PIL import Image
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from sdcli.pictures import formats, infotext
from sdcli.pictures.geometry import fitted
from sdcli.pictures.metadata import read_metadata
from sdcli.pictures.reading import read_input
from sdcli.request import SETTINGS
from sdcli.server.bodies import Lenient, Whole
from sdcli.server.failures import Unsupported
from sdcli.server.limits import MAX_PICTURES, check_total
from sdcli.server.pictures import as_text, decode_picture, size_of
from sdcli.server.upscaling import upscale
from sdcli.server.waiting import AtDesk, Desk
from sdcli.settings.upscale import MAX_UPSCALED_SIDE

router = APIRouter(prefix="/sdapi/v1")
_Side = Annotated[Whole, Field(ge=1, le=MAX_UPSCALED_SIDE)]


class _Enlarging(Lenient):
    upscaler_1: str = Field("None", description="None leaves the picture as it is, as in webui.")
    resize_mode: Literal[0, 1] = Field(0, description="0 scales by upscaling_resize; 1 goes to a width and height.")
    upscaling_resize: float = Field(2, ge=0.1, le=16)
    upscaling_resize_w: _Side = 512
    upscaling_resize_h: _Side = 512
    upscaling_crop: bool = True
    upscaler_2: str = "None"
    extras_upscaler_2_visibility: float = 0
    gfpgan_visibility: float = 0
    codeformer_visibility: float = 0

    def scale_for(self, size: tuple[int, int]) -> float:
        if self.upscaler_1 == "None":
            return 1
        sides = self.upscaling_resize_w / size[0], self.upscaling_resize_h / size[1]
        return max(sides) if self.resize_mode else self.upscaling_resize


class One(_Enlarging):
    image: str


class _File(BaseModel):
    data: str


class Several(_Enlarging):
    imageList: list[_File] = Field(max_length=MAX_PICTURES)


class Enlarged(BaseModel):
    image: str
    html_info: str = ""


class AllEnlarged(BaseModel):
    images: list[str]
    html_info: str = ""


class Unread(Lenient):
    image: str


class Read(BaseModel):
    info: str
    items: dict[str, str]
    parameters: dict[str, str]


@router.post("/extra-single-image")
async def enlarge(body: One, desk: AtDesk) -> Enlarged:
    return Enlarged(image=(await _enlarge(desk, body, [body.image]))[0])


@router.post("/extra-batch-images")
async def enlarge_several(body: Several, desk: AtDesk) -> AllEnlarged:
    return AllEnlarged(images=await _enlarge(desk, body, [each.data for each in body.imageList]))


async def _enlarge(desk: Desk, body: _Enlarging, files: list[str]) -> list[str]:
    if body.gfpgan_visibility or body.codeformer_visibility:
        raise Unsupported("sdcli restores no faces: `gfpgan_visibility` and `codeformer_visibility` must be 0.")
    if body.upscaler_2 != "None" and body.extras_upscaler_2_visibility:
        raise Unsupported("sdcli does not blend in `upscaler_2`.")
    pictures = await run_in_threadpool(lambda: [decode_picture(each, "image") for each in files])
    check_total(sum(prod(size) * max(body.scale_for(size), 1) ** 2 for size in map(size_of, pictures)))
    path, results = None, []
    if body.upscaler_1 not in ("None", "Lanczos"):
        path = await run_in_threadpool(desk.resident.locate, SETTINGS["upscale_model"], body.upscaler_1)
    for picture in pictures:
        image, size, profile = await run_in_threadpool(read_input, picture)
        if path:
            image = (await upscale(desk, path, picture, None, {})).image
        results.append(await run_in_threadpool(_finished, image, body, size, profile))
    return results


def _finished(image: Image.Image, body: _Enlarging, size: tuple[int, int], profile: bytes | None) -> str:
    scale = body.scale_for(size)
    if body.resize_mode and body.upscaling_crop and body.upscaler_1 != "None":
        image = fitted(image, (body.upscaling_resize_w, body.upscaling_resize_h), "crop")
    else:
        image = fitted(image, (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)), "stretch")
    image.info = {"icc_profile": profile}
    return as_text(formats.encode(image, ".png", None))


@router.post("/png-info")
def read_settings(body: Unread) -> Read:
    text = read_metadata(decode_picture(body.image, "image")).parameters
    found = infotext.split(text, {"steps", "sampler", "cfgscale", "seed", "size"})
    pairs = {"Prompt": found.prompt, "Negative prompt": found.negative_prompt} | dict(found.pairs) if found else {}
    if "x" in pairs.get("Size", ""):
        pairs["Size-1"], _, pairs["Size-2"] = pairs["Size"].partition("x")
    return Read(info=text, items={}, parameters=pairs)
