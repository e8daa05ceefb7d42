"""OpenAI's images API. Any of our settings may come beside its own fields, as `extra_body` sends them."""

import re
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, Field, create_model
from starlette.concurrency import run_in_threadpool

from sdcli.errors import RequestError
from sdcli.pictures.formats import check_format
from sdcli.request import SETTINGS
from sdcli.server.bodies import Lenient, fields_of, given
from sdcli.server.failures import Unsupported, json_response
from sdcli.server.orders import Drawing
from sdcli.server.pictures import as_text, decode_picture, has_clear_part
from sdcli.server.waiting import AtDesk, Desk
from sdcli.settings.declare import settings_of
from sdcli.settings.repaint import RepaintSettings

router = APIRouter(prefix="/v1")
_THEIR_MODELS = re.compile(r"|dall-e-\d|(chat)?gpt-image-[\w.-]+")  # front ends send one when none is chosen


class _Fields(Lenient):
    prompt: str
    model: str = ""
    n: int = Field(1, ge=1)
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="url gives a data: URL.")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    background: str = "auto"
    stream: bool = False


class _Uploads(_Fields):
    image: list[UploadFile] = Field([])
    images: list[UploadFile] = Field([], alias="image[]")
    mask: UploadFile | None = None


def _settings(*taken: str) -> dict[str, Any]:
    left_out = {"prompt", "batch_count", *taken}
    return fields_of(setting for name, setting in SETTINGS.items() if name not in left_out)


Generation = create_model("Generation", __base__=_Fields, **_settings(*settings_of(RepaintSettings)))
Edit = create_model("Edit", __base__=_Uploads, **_settings("init_img", "mask"))


class Datum(BaseModel):
    b64_json: str = ""
    url: str = ""
    seed: int


class Images(BaseModel):
    created: int
    output_format: str
    data: list[Datum]


class Listed(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "sdcli"


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Listed]


@router.get("/models")
def models(desk: AtDesk) -> Models:
    return Models(data=[Listed(id=entry.name) for entry in desk.resident.entries("model")])


@router.options("/images/generations", status_code=204)
async def ping() -> None:
    """SillyTavern's test of the connection."""


@router.post("/images/generations", response_model=Images)
async def generate(body: Generation, desk: AtDesk) -> Response:  # type: ignore[valid-type]
    return await _answer(desk, body, {})


@router.post("/images/edits", response_model=Images)
async def edit(form: Annotated[Edit, Form(media_type="multipart/form-data")], desk: AtDesk) -> Response:  # type: ignore[valid-type]
    """The transparent part of the mask, or else of the picture, is repainted; with none, all of it."""
    body: _Uploads = form
    if len(uploads := body.image + body.images) != 1:
        raise Unsupported(f"An edit takes one picture in `image`, and this has {len(uploads)}.")
    picture, mask = await uploads[0].read(), await body.mask.read() if body.mask else None

    def inputs() -> dict[str, Any]:
        found: dict[str, Any] = {"init_img": decode_picture(picture, "image")}
        marked = decode_picture(mask or picture, "mask")
        if has_clear_part(marked):
            return found | {"mask": marked, "mask_mode": "transparent", "strength": 1}
        if mask and "mask_mode" not in body.model_fields_set:
            raise RequestError("The mask has no transparent part, which is what an edit repaints.")
        return found | ({"mask": marked} if mask else {})

    return await _answer(desk, body, await run_in_threadpool(inputs))


async def _answer(desk: Desk, body: _Fields, inputs: dict[str, Any]) -> Response:
    if body.stream:
        raise Unsupported("sdcli does not stream partial images. Leave out `stream`.")
    if body.background == "transparent":
        raise Unsupported("sdcli cannot draw a transparent `background`.")
    extension, service = f".{body.output_format}", desk.service

    def order() -> Drawing:
        asked = {name: value for name, value in given(body).items() if name in SETTINGS and name != "mask"}
        size = (
            {} if body.size == "auto" else dict(zip(("width", "height"), map(int, body.size.split("x")), strict=True))
        )
        saved = {
            name: value for name, value in service.saved.items() if inputs or name not in settings_of(RepaintSettings)
        }
        model = service.model if _THEIR_MODELS.fullmatch(body.model) else desk.resident.model({"model": body.model})
        request = desk.resident.request(inputs | size | asked | {"batch_count": body.n}, model, saved)
        check_format(extension, request, True)
        return Drawing(model, request)

    drawn = await desk.draw(await run_in_threadpool(order), lambda each: as_text(each.encode(extension)))
    if drawn.error:
        raise drawn.error
    prefix = f"data:image/{body.output_format};base64," if body.response_format == "url" else ""
    pairs = zip(drawn.pictures, drawn.files, strict=True)
    data = [{body.response_format: prefix + file, "seed": picture.seed} for picture, file in pairs]
    return json_response({"created": int(time.time()), "output_format": body.output_format, "data": data})
