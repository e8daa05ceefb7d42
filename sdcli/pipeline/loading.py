"""Opening a model and a device at the same time."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sdcli.errors import RequestError
from sdcli.pipeline.devices import check_device, open_device
from sdcli.prompts.library import Library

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


def load(
    model: StrPath | None = None,
    *,
    vae: StrPath | None = None,
    diffusion_model: StrPath | None = None,
    prediction: Literal["eps", "v", "x0"] | None = None,
    type: str | None = None,
    lora_model_dir: StrPath = ".",
    embd_dir: StrPath | None = None,
    device: str = "auto",
    arch: str | None = None,
    max_vram: float | None = None,
    notify: Callable[[str], None] = _log.warning,
) -> "Engine":
    """The arguments are the command line's options. Weights go to the device with the first request."""
    check_device(device, arch, max_vram)
    if prediction not in (None, "eps", "v", "x0"):
        raise RequestError(f"prediction must be one of eps, v, x0, not {prediction!r}.")
    loras = Library("LoRA", "--lora-model-dir", Path(lora_model_dir))
    embeddings = Library("embedding", "--embd-dir", None if embd_dir is None else Path(embd_dir))
    opener = ThreadPoolExecutor(1)
    backend = opener.submit(open_device, device, arch, max_vram, notify=notify)
    opener.shutdown(wait=False)

    # Creating a CUDA context takes long enough to hide these imports, the model's header and the first graphs.
    from sdcli.models.load import DEFAULT_MODEL, load_model
    from sdcli.pipeline.engine import Engine

    loaded = load_model(
        DEFAULT_MODEL if model is None else os.fspath(model),
        vae=None if vae is None else os.fspath(vae),
        diffusion_model=None if diffusion_model is None else os.fspath(diffusion_model),
        weight_type=type and weight_format(type),
        prediction=prediction,
        probe_on=backend.result,
    )
    options = {name: value for name, value in {"prediction": prediction, "type": type}.items() if value is not None}
    return Engine(loaded, backend.result, loras=loras, embeddings=embeddings, model_options=options, notify=notify)
