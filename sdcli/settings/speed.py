from dataclasses import dataclass
from typing import Annotated, Literal

from sdcli.settings.declare import Group, Setting, Webui

ConvMethod = Literal["auto", "im2col", "direct", "implicit"]


@dataclass(frozen=True, kw_only=True)
class SpeedSettings(Group):
    title = "Device"

    conv_method: Annotated[ConvMethod, Setting("auto chooses for each layer; the others force every layer.")] = "auto"
    vae_conv_method: Annotated[ConvMethod | None, Setting("The same for the VAE alone.")] = None
    precision: Annotated[
        Literal["fp16", "fp32-sums", "int8"],
        Setting(
            "fp16 may sum partly in fp16, on cards where that is faster. "
            "int8 also multiplies the UNet's large layers in eight bits, which changes the picture.",
            webui=Webui("Precision", implied="fp16"),
        ),
    ] = "fp16"

    @property
    def float_precision(self) -> Literal["fp16", "fp32-sums"]:
        """For the networks other than the UNet, whose rounding shows directly in the pixels."""
        return "fp16" if self.precision == "int8" else self.precision
