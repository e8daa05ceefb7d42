from dataclasses import dataclass
from typing import Annotated, Literal

from sdcli.settings.declare import Group, Setting

ConvMethod = Literal["auto", "im2col", "direct", "implicit"]


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(Group):
    title = "Device"

    conv_method: Annotated[ConvMethod, Setting("auto chooses for each layer; the others force every layer.")] = "auto"
    vae_conv_method: Annotated[ConvMethod | None, Setting("The same for the VAE alone.")] = None
    precision: Annotated[
        Literal["fp16", "fp32-sums"], Setting("fp16 may sum partly in fp16, on cards where that is faster.")
    ] = "fp16"
