"""Opening a model and a device at the same time."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from sdcli.errors import RequestError
from sdcli.pipeline.devices import open_device
from sdcli.prompts.library import Library
from sdcli.settings.load import LoadSettings

if TYPE_CHECKING:
    from sdcli.pipeline.engine import Engine

StrPath = str | os.PathLike[str]
_log = logging.getLogger("sdcli")


def weight_format(type: str) -> str:
    from sdcli.models.containers.quantize import writable_format
    from sdcli.models.errors import ModelError

    try:
        return writable_format(type)
    except ModelError as error:
        raise RequestError(f"--type {error}") from None


def load(model: StrPath | None = None, *, notify: Callable[[str], None] = _log.warning, **options: Any) -> "Engine":
    """`options` are the command line's, as `LoadSettings` has them. Weights go to the device with the first request."""
    settings = LoadSettings(model=None if model is None else os.fspath(model), **options)
    loras = Library("LoRA", "--lora-model-dir", settings.lora_model_dir)
    embeddings = Library("embedding", "--embd-dir", settings.embd_dir)
    opener = ThreadPoolExecutor(1)
    backend = opener.submit(open_device, settings, notify)
    opener.shutdown(wait=False)

    # Creating a CUDA context takes long enough to hide these imports, the model's header and the first graphs.
    from sdcli.models.load import DEFAULT_MODEL, load_model
    from sdcli.pipeline.engine import Engine

    loaded = load_model(
        DEFAULT_MODEL if settings.model is None else settings.model,
        vae=settings.vae,
        diffusion_model=settings.diffusion_model,
        weight_type=settings.type and weight_format(settings.type),
        prediction=settings.prediction,
        probe_on=backend.result,
    )
    options = {name: value for name, value in settings.recorded().items() if value is not None}
    return Engine(loaded, backend.result, loras=loras, embeddings=embeddings, model_options=options, notify=notify)
