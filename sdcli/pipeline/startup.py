"""`sdcli.load`, which opens a model and a device at the same time."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sdcli.errors import RequestError
from sdcli.library.library import Library
from sdcli.library.listing import check_folder
from sdcli.pipeline.device import Device
from sdcli.pipeline.events import log_notice
from sdcli.settings.load import DeviceSettings, LoadSettings
from sdcli.settings.upscale import UpscaleSettings

if TYPE_CHECKING:
    from sdcli.pipeline.engine import Engine
    from sdcli.pipeline.upscaling import UpscaleEngine


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    device: str | Device = "auto",
    notify: Callable[[str], None] = log_notice,
    library: Library | None = None,
    **options: Any,
) -> "Engine":
    """`options` are the command line's: see `LoadSettings`. Weights go to the device with the first request.

    Engines may share a `library`, which then takes the place of the options for its folders.
    """
    settings = LoadSettings(model=None if model is None else os.fspath(model), **options)
    library = library or settings.library()
    check_folder("--wildcards-dir", settings.wildcards_dir)
    device = _opened(device, settings, notify)

    # Creating a CUDA context takes long enough to hide these imports, the model's header and the first graphs.
    from sdcli.models.load import DEFAULT_MODEL, load_model
    from sdcli.pipeline.engine import Engine

    settings = settings.located(library)
    loaded = load_model(
        DEFAULT_MODEL if settings.model is None else settings.model,
        vae=settings.vae,
        diffusion_model=settings.diffusion_model,
        weight_type=settings.type,
        prediction=settings.prediction,
        probe_on=device.borrow,
    )
    recorded = {name: value for name, value in settings.recorded().items() if value is not None}
    return Engine(
        loaded,
        device,
        library=library,
        wildcards=settings.wildcards_dir or library.wildcards,
        model_options=recorded,
        batch_size=settings.batch_size,
        notify=notify,
    )


def load_upscaler(
    model: str | os.PathLike[str],
    *,
    device: str | Device = "auto",
    notify: Callable[[str], None] = log_notice,
    **options: Any,
) -> "UpscaleEngine":
    """`options` are `models_dir`, `arch` and `max_vram`."""
    settings = LoadSettings(**options)
    source = UpscaleSettings(upscale_model=os.fspath(model)).located(settings.library()).upscale_model or ""
    device = _opened(device, settings, notify)
    from sdcli.models import upscaler
    from sdcli.pipeline.upscaling import UpscaleEngine

    return UpscaleEngine(upscaler.load_upscaler(source), device, notify)


def _opened(device: str | Device, settings: DeviceSettings, notify: Callable[[str], None]) -> Device:
    if not isinstance(device, Device):
        return Device(device, arch=settings.arch, max_vram=settings.max_vram, notify=notify)
    if settings.arch or settings.max_vram:
        raise RequestError("The device is open already. Give arch and max_vram to sdcli.Device.")
    return device
