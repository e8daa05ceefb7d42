"""What front ends fill their menus from. A file's path is given from its library's folder."""

import os
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from sdcli.files import name_as_text
from sdcli.library.library import Entry
from sdcli.library.listing import EXTENSIONS, without_extension
from sdcli.sampling.names import SAMPLERS, SCHEDULERS
from sdcli.server.waiting import AtDesk

router = APIRouter(prefix="/sdapi/v1")


class Checkpoint(BaseModel):
    title: str
    model_name: str
    filename: str
    hash: None = None
    sha256: None = None
    config: None = None


class Vae(BaseModel):
    model_name: str
    filename: str


class Lora(BaseModel):
    name: str
    alias: str
    path: str
    metadata: dict[str, str] = {}


class Sampler(BaseModel):
    name: str
    aliases: list[str]
    options: dict[str, str] = {}


class Scheduler(BaseModel):
    name: str
    label: str


class Upscaler(BaseModel):
    name: str
    model_name: str | None = None
    model_path: None = None
    model_url: None = None
    scale: float = 4


def file_name(entry: Entry) -> str:
    """Its name with its extension, as webui's titles have it."""
    extension = name_as_text(os.path.splitext(entry.path)[1])
    return without_extension(entry.name) + extension if extension.lower() in EXTENSIONS else entry.name


@router.get("/sd-models")
def models(desk: AtDesk) -> list[Checkpoint]:
    return [
        Checkpoint(title=file_name(each), model_name=each.name.replace("/", "_"), filename=file_name(each))
        for each in desk.resident.entries("model")
    ]


@router.get("/sd-vae")
def vaes(desk: AtDesk) -> list[Vae]:
    return [Vae(model_name=name, filename=name) for name in map(file_name, desk.resident.entries("vae"))]


@router.get("/loras")
def loras(desk: AtDesk) -> list[Lora]:
    return [Lora(name=each.name, alias=each.name, path=file_name(each)) for each in desk.resident.entries("lora")]


@router.get("/embeddings")
def embeddings(desk: AtDesk) -> dict[str, dict[str, dict[str, str | None]]]:
    """Those of another family than the model's are skipped."""
    described = desk.resident.known(desk.service.model) or desk.resident.first_described
    listed: dict[str, dict[str, dict[str, str | None]]] = {"loaded": {}, "skipped": {}}
    for each in desk.resident.entries("embedding"):
        word = without_extension(each.name.rpartition("/")[2])
        listed["loaded" if each.family in (None, described.family) else "skipped"][word] = {"family": each.family}
    return listed


@router.get("/samplers")
async def samplers() -> list[Sampler]:
    """Front ends preselect the first."""
    names = sorted(SAMPLERS, key="dpm++2m".__ne__)
    return [Sampler(name=SAMPLERS[name].label, aliases=[name, *SAMPLERS[name].others]) for name in names]


@router.get("/schedulers")
async def schedulers() -> list[Scheduler]:
    labels = ["Automatic", *(names.label for names in SCHEDULERS.values())]
    return [Scheduler(name=label.lower().replace(" ", "_"), label=label) for label in labels]


@router.get("/upscalers")
def upscalers(desk: AtDesk) -> list[Upscaler]:
    networks = [Upscaler(name=each.name, model_name="ESRGAN") for each in desk.resident.entries("upscaler")]
    return [Upscaler(name="None"), Upscaler(name="Lanczos"), *networks]


@router.get("/latent-upscale-modes")
async def latent_upscale_modes() -> list[dict[str, str]]:
    return [{"name": "Latent"}]


@router.get("/scripts")
async def scripts() -> dict[str, list[str]]:
    """webuiapi knows ControlNet by the second name."""
    return {"txt2img": ["controlnet", "controlnet m2m"], "img2img": ["controlnet", "controlnet m2m"]}


@router.get("/prompt-styles")
@router.get("/face-restorers")
@router.get("/hypernetworks")
async def none() -> list[str]:
    return []


@router.get("/cmd-flags")
async def flags() -> dict[str, Any]:
    return {"api": True}


@router.post("/refresh-checkpoints")
@router.post("/refresh-loras")
@router.post("/refresh-vae")
async def refresh() -> None:
    """Lists are always up to date."""
