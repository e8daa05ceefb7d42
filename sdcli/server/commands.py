"""The routes behind `--server`. They take our own settings under their own names."""

import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, create_model
from starlette.concurrency import run_in_threadpool

from sdcli.pictures.formats import encode, limits_size
from sdcli.pictures.record import Source
from sdcli.pipeline.drawing import Outcome
from sdcli.pipeline.events import NoticeEvent
from sdcli.pipeline.recall import recall
from sdcli.request import SETTINGS
from sdcli.server.bodies import Exact, fields_of, given
from sdcli.server.failures import failure_of, json_response
from sdcli.server.orders import Drawing, Ended, Step
from sdcli.server.pictures import as_text, decode_picture
from sdcli.server.upscaling import upscale
from sdcli.server.waiting import AtDesk, Desk
from sdcli.settings.declare import MAX_TEXT, settings_of
from sdcli.settings.load import ModelSettings
from sdcli.settings.speed import SpeedSettings

router = APIRouter(prefix="/sdcli/v1")
_LINES = "application/x-ndjson"

Model: Any = create_model("Model", __base__=Exact, **fields_of(settings_of(ModelSettings).values()))
Settings: Any = create_model("Settings", __base__=Exact, **fields_of(SETTINGS.values()))
Speed: Any = create_model("Speed", __base__=Exact, **fields_of(settings_of(SpeedSettings).values()))


class Job(Exact):
    model: Model = Model()
    settings: Settings
    latents: bool = Field(False, description="Also send the expected latent after each step.")
    hashes: bool = Field(True, description="For `record`: wait for the hashes of files that are new.")
    extension: str = Field(".png", description="For `record`: refuse a picture that is too large for this format.")


class Upscaling(Exact):
    upscale_model: str
    picture: str | None = Field(None, description="In base64. With none, the upscaler is only described.")
    scale: float | None = None
    speed: Speed = Speed()


class NamedFile(BaseModel):
    role: str
    name: str = Field(max_length=1000)
    hash: str


class Recalling(Exact):
    sources: list[NamedFile] = Field(max_length=100)
    prompts: dict[str, Annotated[str, Field(max_length=MAX_TEXT)]] = Field(max_length=3)


@router.post("/model")
async def describe(body: Model, desk: AtDesk) -> dict[str, str | int]:
    return (await desk.describe(await run_in_threadpool(desk.resident.model, given(body))))._asdict()


@router.post("/draw", responses={200: {"content": {_LINES: {}}}})
async def draw(body: Job, desk: AtDesk) -> Response:
    """A line of JSON for each `notice`, `progress` and `picture`, and last an `error` if it failed."""
    events = desk.place(await run_in_threadpool(_order, desk, body))

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                if isinstance(event, Ended) and event.error:
                    raise event.error
                if isinstance(event, Outcome):
                    yield _line(picture=await run_in_threadpool(_picture, event))
                elif isinstance(event, Step):
                    yield _line(progress=_progress(event))
                elif isinstance(event, NoticeEvent):
                    yield _line(notice=desk.resident.without_paths(event.text))
        except Exception as error:  # noqa: BLE001 - the status has been sent
            _, kind, message = failure_of(error, f"{router.prefix}/draw")
            yield _line(error=kind, detail=desk.resident.without_paths(message))

    return StreamingResponse(lines(), media_type=_LINES)


@router.post("/record")
async def record(body: Job, desk: AtDesk) -> Response:
    """What the first picture's metadata would hold. It draws nothing."""
    order = await run_in_threadpool(_order, desk, body)
    if limits_size(body.extension):
        await desk.call(lambda _: desk.resident.engine(order.model).checker().files(order.request, body.extension))
    found = await desk.call(lambda _: desk.resident.engine(order.model).record(order.request, hashes=body.hashes))
    return Response(found.to_json(), media_type="application/json")


@router.post("/recall")
def recall_files(body: Recalling, desk: AtDesk) -> dict[str, str | list[str]]:
    """The settings that name a picture's files in the server's library."""
    resident = desk.resident
    sources, first = [Source(each.role, each.name, each.hash) for each in body.sources], vars(resident.first)
    found = recall(resident.library, sources, body.prompts, first, lambda notice: None)
    return {role: resident.name_of_first(role) if name == first.get(role) else name for role, name in found.items()}


@router.post("/upscale")
async def upscale_picture(body: Upscaling, desk: AtDesk) -> Response:
    path = await run_in_threadpool(desk.resident.locate, SETTINGS["upscale_model"], body.upscale_model)
    if body.picture is None:
        model = await desk.call(lambda _: desk.resident.upscaler(path).model)
        return json_response({"name": model.name, "scale": model.scale, "description": str(model)})
    picture = await run_in_threadpool(decode_picture, body.picture, "init_img")
    result = await upscale(desk, path, picture, body.scale, given(body.speed))
    png = await run_in_threadpool(encode, result.image, ".png", None)
    return json_response({"png": as_text(png), "report": asdict(result.report)})


def _order(desk: Desk, body: Job) -> Drawing:
    model = desk.resident.model(given(body.model))
    request = desk.resident.request(given(body.settings), model)
    return Drawing(model, request, is_followed=True, wants_latents=body.latents, is_alone=body.latents)


def _line(**fields: object) -> str:
    return json.dumps(fields) + "\n"


def _picture(outcome: Outcome) -> dict[str, Any]:
    picture = outcome.picture()
    made = {"seed": picture.seed, "record": picture.record().to_json(), "report": asdict(outcome.report)}
    return made | {"png": as_text(picture.encode())}


def _progress(step: Step) -> dict[str, Any]:
    if step.latent is None:
        return vars(step)
    return vars(step) | {
        "latent": {"shape": step.latent.shape, "float32": as_text(step.latent.astype("<f4").tobytes())}
    }
