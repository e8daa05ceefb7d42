"""webui's options, which last until the server stops. Only those that change a picture mean anything here."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool

from sdcli.errors import RequestError
from sdcli.library.listing import without_extension
from sdcli.request import SETTINGS
from sdcli.server.failures import Unsupported
from sdcli.server.waiting import AtDesk, Service
from sdcli.server.webui.lists import file_name
from sdcli.settings.load import ModelSettings

router = APIRouter(prefix="/sdapi/v1")

_SETTINGS = {
    "CLIP_stop_at_last_layers": "clip_skip", "eta_noise_seed_delta": "ensd", "randn_source": "rng",
    "emphasis": "emphasis",
}  # fmt: skip
_DEFAULTS = {
    "sd_vae": "Automatic", "samples_format": "png", "CLIP_stop_at_last_layers": 1, "eta_noise_seed_delta": 0,
    "randn_source": "NV", "emphasis": "Original",
}  # fmt: skip
_HARMLESS = re.compile(  # of files that webui saves, and of its own pages
    r"(outdir|samples|grid|save|show|return|live_previews?|directories|add|jpeg|webp)_\w+|\w+_cache"
    r"|enable_pnginfo|sd_checkpoint_hash|control_net_no_detectmap"
)
_NEUTRAL = {"face_restoration": False, "tiling": False, "token_merging_ratio": 0, "forge_additional_modules": []}


class Options(NamedTuple):
    model: ModelSettings
    values: dict[str, Any]  # by webui's keys

    @property
    def settings(self) -> dict[str, Any]:
        return {name: _setting(key, self.values[key]) for key, name in _SETTINGS.items() if key in self.values}

    @property
    def extension(self) -> str:
        return f".{self.values.get('samples_format', 'png')}"


def changed(service: Service, changes: Mapping[str, Any]) -> Options:
    """The options in force, with these changes."""
    changes = {key: value for key, value in changes.items() if value is not None}
    if changes.get("forge_additional_modules") == [changes.get("sd_vae")]:  # SillyTavern names its VAE both ways
        del changes["forge_additional_modules"]
    for key, value in changes.items():
        if (
            key not in (*_DEFAULTS, "sd_model_checkpoint")
            and not _HARMLESS.fullmatch(key)
            and value != _NEUTRAL.get(key)
        ):
            raise Unsupported(f"sdcli has no option `{re.sub(r'[^A-Za-z0-9_]', '?', key[:40])}`.")
        if key in _SETTINGS:
            _setting(key, value)
    if changes.get("samples_format", "png") not in ("png", "jpg", "jpeg", "webp"):
        raise Unsupported("`samples_format` must be png, jpg or webp.")
    values = service.options | {key: value for key, value in changes.items() if key in _DEFAULTS}
    if not changes.keys() & {"sd_model_checkpoint", "sd_vae"}:
        return Options(service.model, values)

    resident, name, vae = service.resident, changes.get("sd_model_checkpoint"), values.get("sd_vae", "Automatic")
    if not isinstance(name or "", str) or not isinstance(vae, str):
        raise RequestError("`sd_model_checkpoint` and `sd_vae` take names.")
    model = resident.model({"model": name}) if name else service.model
    if vae == "Automatic":
        path = resident.first.vae if model.model == resident.first.model else _own_vae(service, model)
    else:
        path = None if vae in ("None", "") else resident.model({"vae": vae}).vae
    return Options(replace(model, vae=path), values)


def _own_vae(service: Service, model: ModelSettings) -> str | None:
    """As in webui, NAME.vae.pt goes with the model NAME."""
    path = service.resident.library.search("vae", f"{without_extension(Path(model.model or '').name)}.vae")
    return str(path) if path else None


def _setting(key: str, value: Any) -> Any:
    setting = SETTINGS[_SETTINGS[key]]
    if isinstance(value, str):
        labels = setting.webui.labels if setting.webui else {}
        value = int(value) if re.fullmatch("[0-9]{1,20}", value) else labels.get(value, value)
    return setting.check(value)


@router.get("/options")
def get_options(desk: AtDesk) -> dict[str, str | int | float]:
    entries = desk.resident.entries("model")
    title = next((file_name(each) for each in entries if each.path == desk.service.model.model), "")
    return {"sd_model_checkpoint": title} | _DEFAULTS | desk.service.options  # type: ignore[return-value]


@router.post("/options")
async def set_options(changes: dict[str, Any], desk: AtDesk) -> None:
    """A model that cannot run is an error, and changes nothing."""
    options = await run_in_threadpool(changed, desk.service, changes)
    await desk.describe(options.model)
    desk.service.model, desk.service.options = options
