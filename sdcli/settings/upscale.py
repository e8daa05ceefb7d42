from dataclasses import dataclass
from typing import Annotated

from sdcli.settings.declare import Group, Setting

MAX_UPSCALED_SIDE = 16_384


@dataclass(frozen=True, kw_only=True)
class UpscaleSettings(Group):
    title = "Upscaler"

    upscale_model: Annotated[
        str | None,
        Setting(
            "Enlarge with this ESRGAN or Compact file.", names="model", holds="upscaler", typer={"metavar": "MODEL"}
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ScaleSettings(Group):
    title = "Upscaler"

    scale: Annotated[
        float | None,
        Setting("Resize the network's result to this scale, by Lanczos. Default: the model's.", range=(0.1, 16)),
    ] = None
