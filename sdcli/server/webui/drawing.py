"""txt2img and img2img."""

import json
from typing import Any

from fastapi import APIRouter, Response
from PIL import Image
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from sdcli import __version__
from sdcli.errors import Cancelled
from sdcli.pictures import formats, parameters
from sdcli.pictures.record import Record
from sdcli.pipeline.picture import Picture
from sdcli.request import SETTINGS, Request
from sdcli.sampling.names import SAMPLERS
from sdcli.server.failures import json_response
from sdcli.server.orders import Drawing
from sdcli.server.pictures import as_text
from sdcli.server.waiting import AtDesk, Desk, Drawn
from sdcli.server.webui.controlnet import with_encoder
from sdcli.server.webui.fields import SAME_AS, UNSUPPORTED, Common, Img2img, Txt2img
from sdcli.server.webui.options import Options, changed
from sdcli.server.webui.progress import timestamp
from sdcli.server.webui.translate import settings_of_body

router = APIRouter(prefix="/sdapi/v1")
_PICTURES = [name for name, setting in SETTINGS.items() if setting.names == "picture"]
_NOT_ECHOED = {"init_images", "alwayson_scripts", "override_settings", *_PICTURES, *UNSUPPORTED, *SAME_AS}


class Images(BaseModel):
    images: list[str] = Field(description="In base64. If it was interrupted before the first, a blurred preview.")
    parameters: dict[str, Any]
    info: str = Field(description="JSON, with the seeds, each picture's settings as text, and sdcli's `notices`.")


@router.post("/txt2img", response_model=Images)
async def txt2img(body: Txt2img, desk: AtDesk) -> Response:  # type: ignore[valid-type]
    return await _answer(desk, body)


@router.post("/img2img", response_model=Images)
async def img2img(body: Img2img, desk: AtDesk) -> Response:  # type: ignore[valid-type]
    return await _answer(desk, body)


async def _answer(desk: Desk, body: Common) -> Response:
    def prepare() -> tuple[Drawing, Options]:
        named = {"sd_model_checkpoint": body.model} if body.model else {}
        options = changed(desk.service, named | body.override_settings)
        request = desk.resident.request(settings_of_body(body, options.settings), options.model)
        request = with_encoder(request, desk.resident.library)
        formats.check_format(options.extension, request, True)
        return Drawing(options.model, request, group=body.batch_size), options

    def encode(picture: Picture) -> tuple[str, Record]:
        return as_text(picture.encode(options.extension)) if body.send_images else "", picture.record()

    order, options = await run_in_threadpool(prepare)
    drawn = await desk.draw(order, encode)
    if drawn.error and not isinstance(drawn.error, Cancelled):
        raise drawn.error
    if not body.override_settings_restore_afterwards:
        desk.service.model, desk.service.options = options
    images = [file for file, _ in drawn.files]
    if not images and order.unfinished is not None:  # front ends take the first picture without looking
        images.append(await run_in_threadpool(_enlarged, order.unfinished, options.extension))
    echo = body.model_dump(exclude=_NOT_ECHOED) | {"init_images": None, "mask": None}
    info = json.dumps(_info(order.request, drawn, body))
    return json_response({"images": images if body.send_images else [], "parameters": echo, "info": info})


def _enlarged(preview: Image.Image, extension: str) -> str:
    """With no metadata, since no settings would make it again."""
    size = 8 * preview.width, 8 * preview.height
    return as_text(formats.encode(preview.resize(size, Image.Resampling.BICUBIC), extension, None))


def _info(asked: Request, drawn: Drawn, body: Common) -> dict[str, Any]:
    requests, records = [each.request for each in drawn.pictures] or [asked], [record for _, record in drawn.files]
    first, sources = requests[0], {source.role: source for source in records[0].sources} if records else {}
    info: dict[str, Any] = {}
    for name in ("prompt", "negative_prompt", "seed", "subseed"):
        values = [-1 if (value := getattr(each, name)) is None else value for each in requests]
        info |= {name: values[0], f"all_{name}s": values}
    for role, key in {"model": "sd_model", "vae": "sd_vae"}.items():
        _, info[f"{key}_name"], info[f"{key}_hash"] = sources.get(role, [None] * 3)
    return info | {
        **{name: getattr(first, name) for name in ("subseed_strength", "width", "height", "cfg_scale", "steps")},
        "infotexts": [*map(parameters.write, records)] or [""],
        "sampler_name": SAMPLERS[first.sampler or "euler"].label,
        "batch_size": body.batch_size,
        "denoising_strength": first.strength
        if first.init_img
        else first.hires_denoising_strength
        if first.hires
        else None,
        "clip_skip": first.clip_skip or 1,
        "extra_generation_params": {},
        "index_of_first_image": 0,
        "job_timestamp": timestamp(),
        "version": f"sdcli {__version__}",
        "interrupted": drawn.error is not None,
        "notices": drawn.notices,
    }
