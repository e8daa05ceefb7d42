"""The units of webui's ControlNet extension, and its own routes."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, Literal

from fastapi import APIRouter
from PIL import ImageOps
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from sdcli.errors import RequestError
from sdcli.library.library import Library
from sdcli.models.addons import open_ip_adapter, open_vision_encoder
from sdcli.pictures.canny import HIGH, LOW, canny
from sdcli.pictures.control_units import ADAPTER_MODULE, MODES, MODULES, is_adapter_module
from sdcli.pictures.formats import encode
from sdcli.pictures.geometry import fitted
from sdcli.pictures.reading import flattened, read_input
from sdcli.request import Request, checked
from sdcli.server.bodies import Lenient
from sdcli.server.failures import Unsupported
from sdcli.server.limits import MAX_PICTURES, MAX_PIXELS, check_size
from sdcli.server.pictures import as_text, decode_picture, size_of
from sdcli.server.waiting import AtDesk
from sdcli.settings.control import MAX_CONTROLS
from sdcli.settings.declare import EncodedPicture

router = APIRouter(prefix="/controlnet")

_RESIZING = {"Just Resize": "stretch", "Crop and Resize": "crop", "Resize and Fill": "fill"}
_UNION_TYPES = {
    "Unknown": "auto", "OpenPose": "pose", "Depth": "depth", "Soft Edge": "softedge", "Hard Edge": "canny",
    "Normal Map": "normal", "Segmentation": "segmentation", "Tile": "tile", "Inpaint": "inpaint",
}  # fmt: skip


class Unit(Lenient):
    enabled: bool = False
    image: str | dict[str, str | None] = ""
    input_image: str = ""
    mask: str = ""
    mask_image: str = ""
    effective_region_mask: str = ""
    module: str = "none"
    model: str = "None"
    weight: float = 1
    guidance_start: float = 0
    guidance_end: float = 1
    control_mode: int | str = 0
    resize_mode: int | str = 1
    threshold_a: float = -1
    threshold_b: float = -1
    hr_option: int | str = "Both"
    union_control_type: str = "Unknown"
    advanced_weighting: list[float] = Field([])


def control_settings(scripts: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Any other script must be switched off."""
    units: list[Unit] = []
    for name, script in scripts.items():
        arguments = script.get("args") or [] if isinstance(script, dict) else None
        if not isinstance(arguments, list):
            raise Unsupported("Each of `alwayson_scripts` must be an object with a list in `args`.")
        if name.lower() == "controlnet":
            units += [unit for unit in map(_unit, arguments) if unit.enabled]
        elif arguments and arguments[0] is not False:
            raise Unsupported("Of `alwayson_scripts`, sdcli runs only controlnet. Switch the others off.")
    if len(units) > MAX_CONTROLS:
        raise Unsupported(f"There are {len(units)} ControlNet units, and the limit is {MAX_CONTROLS}.")
    found: dict[str, Any] = {}
    for unit in units:
        picture = _picture_of(unit, settings)
        if not is_adapter_module(unit.module):
            for name, value in _control(unit, picture, settings).items():
                found.setdefault(f"control_{name}", []).append(value)
        elif "ip_adapter" in found or (unit.guidance_start, unit.guidance_end) != (0, 1):
            raise Unsupported("sdcli takes one IP-Adapter unit, with `guidance_start` 0 and `guidance_end` 1.")
        else:
            found |= {"ip_adapter": unit.model, "ip_adapter_image": picture, "ip_adapter_strength": unit.weight}
    if set(found.get("control_type", ())) == {"auto"}:  # which leaves it to our own field
        del found["control_type"]
    return found


def with_encoder(request: Request, library: Library) -> Request:
    """A unit names no vision encoder, so its adapter gets the library's first that fits."""
    if not request.ip_adapter or request.clip_vision:
        return request
    adapter, paths = open_ip_adapter(request.ip_adapter), [each.path for each in library.entries("clip_vision")]
    fitting = (path for path in paths if adapter.takes(open_vision_encoder(path).shape))
    return replace(request, clip_vision=next(fitting, None))


def _unit(fields: object) -> Unit:
    """One that is switched off may hold anything."""
    if not isinstance(fields, dict):
        raise Unsupported("Each ControlNet unit must be an object.")
    try:
        return Unit.model_validate(fields if fields.get("enabled") else {})
    except ValidationError as error:
        fault = error.errors()[0]
        raise Unsupported(f"A ControlNet unit's {fault['loc'][0]}: {fault['msg']}.") from None


def _picture_of(unit: Unit, settings: Mapping[str, Any]) -> EncodedPicture:
    sent = unit.image if isinstance(unit.image, dict) else {"image": unit.image or unit.input_image}
    masks = [each for each in (unit.mask, unit.mask_image, unit.effective_region_mask, sent.get("mask")) if each]
    if unit.advanced_weighting or any(_marks_something(each) for each in masks):
        raise Unsupported("sdcli does not support a ControlNet unit's own `mask` or `advanced_weighting`.")
    if settings.get("hires") and unit.hr_option not in (0, "Both"):
        raise Unsupported("sdcli controls both passes, so a ControlNet unit's `hr_option` must be Both.")
    if not (data := sent.get("image")) and "init_img" not in settings:
        raise Unsupported("A ControlNet unit has no `image`.")
    picture: EncodedPicture = decode_picture(data, "controlnet image") if data else settings["init_img"]
    return picture


def _control(unit: Unit, picture: EncodedPicture, settings: Mapping[str, Any]) -> dict[str, Any]:
    if (preprocess := MODULES.get(unit.module.lower())) is None:
        raise Unsupported("A unit's `module` is none, canny, invert or ip-adapter. Send any other hint ready made.")
    # The engine crops a hint to the picture's proportions, and has fixed thresholds. Anything else is done here.
    thresholds, resizing = _thresholds(unit.threshold_a, unit.threshold_b), _choice("resize_mode", unit, _RESIZING)
    size, own = (checked("width", settings["width"]), checked("height", settings["height"])), size_of(picture)
    has_edges_found = preprocess == "canny" and thresholds != (LOW, HIGH)
    if has_edges_found or (resizing != "crop" and own[0] * size[1] != own[1] * size[0]):
        check_size(size)
        hint = flattened(read_input(picture).image)
        if "init_img" not in settings:  # or else it goes the way of the input picture, as in webui
            hint = fitted(hint, size, resizing)
        if has_edges_found:
            check_size(hint.size)
            hint, preprocess = canny(hint, *thresholds), "none"
        picture = replace(picture, data=encode(hint, ".png", None))
    schedule = {"strength": unit.weight, "start": unit.guidance_start, "end": unit.guidance_end}
    choices = {"mode": _choice("control_mode", unit, MODES), "type": _choice("union_control_type", unit, _UNION_TYPES)}
    return {"net": unit.model, "image": picture, "preprocess": preprocess} | choices | schedule


def _marks_something(mask: str) -> bool:
    return flattened(read_input(decode_picture(mask, "controlnet mask")).image, "black").getbbox() is not None


def _choice(field: str, unit: Unit, labels: Mapping[str, Any]) -> Any:
    """By its label, or by its place among them."""
    choices: dict[int | str, Any] = {**dict(enumerate(labels.values())), **labels}  # type: ignore[dict-item]
    if getattr(unit, field) not in choices:
        raise Unsupported(f"A ControlNet unit's `{field}` must be one of: {'; '.join(labels)}.")
    return choices[getattr(unit, field)]


def _thresholds(low: float, high: float) -> tuple[int, int]:
    low, high = sorted(usual if given < 0 else min(given, 255) for given, usual in [(low, LOW), (high, HIGH)])
    return int(low), int(high)


class Detection(Lenient):
    controlnet_module: Literal["none", "canny", "invert"] = "none"
    controlnet_input_images: list[str] = Field(  # webuiapi uses the second name
        max_length=MAX_PICTURES, validation_alias=AliasChoices("controlnet_input_images", "controlnet_images")
    )
    controlnet_threshold_a: float = -1
    controlnet_threshold_b: float = -1


class Detected(BaseModel):
    images: list[str]
    info: str = "Success"


@router.post("/detect")
def detect(body: Detection) -> Detected:
    """At each picture's own size."""
    pictures = [decode_picture(each, "controlnet_input_images") for each in body.controlnet_input_images]
    if sum(prod(size_of(each)) for each in pictures) > MAX_PIXELS:
        raise RequestError(f"The pictures are past this server's limit of {MAX_PIXELS:,} pixels in all.")
    thresholds = _thresholds(body.controlnet_threshold_a, body.controlnet_threshold_b)
    hints = (flattened(read_input(each).image) for each in pictures)
    if body.controlnet_module == "canny":
        hints = (canny(each, *thresholds) for each in hints)
    elif body.controlnet_module == "invert":
        hints = (ImageOps.invert(each) for each in hints)
    return Detected(images=[as_text(encode(each, ".png", None)) for each in hints])


@router.get("/model_list")
def models(desk: AtDesk) -> dict[str, list[str]]:
    return {"model_list": [each.name for kind in ("controlnet", "ip_adapter") for each in desk.resident.entries(kind)]}


@router.get("/module_list")
async def modules() -> dict[str, list[str] | dict[str, dict[str, Any]]]:
    names = [*dict.fromkeys(MODULES.values()), ADAPTER_MODULE]
    return {"module_list": names, "module_detail": {name: {"model_free": False, "sliders": []} for name in names}}


@router.get("/version")
async def version() -> dict[str, int]:
    return {"version": 3}


@router.get("/settings")
async def limits() -> dict[str, int]:
    return {"control_net_unit_count": MAX_CONTROLS}
