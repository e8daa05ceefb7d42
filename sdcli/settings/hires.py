from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from sdcli.settings.declare import Group, Setting, Webui
from sdcli.settings.sampling import SIDES

_Hires = partial(Setting, needs="hires")
_SIDE = _Hires("The final size, in place of a scale.", range=SIDES, unset=0, webui=Webui("Hires resize"))


@dataclass(frozen=True, kw_only=True)
class HiresSettings(Group):
    title = "Second pass"

    hires: Annotated[bool, Setting("Enlarge the latent and sample it again.")] = False
    hires_scale: Annotated[
        float,
        _Hires("How much larger.", range=(1, 8), webui=Webui("Hires upscale", unless=("hires_width", "hires_height"))),
    ] = 2.0
    hires_sizing: Annotated[
        Literal["exact", "webui"],
        _Hires(
            "webui rounds down to multiples of 8, and crops where exact stretches.",
            webui=Webui("Hires sizing", implied="exact", theirs="webui"),
        ),
    ] = "exact"
    hires_width: Annotated[int | None, _SIDE] = None
    hires_height: Annotated[int | None, _SIDE] = None
    hires_steps: Annotated[
        int | None, _Hires("Default, or 0: as many as --steps.", range=(1, 1000), unset=0, webui=Webui("Hires steps"))
    ] = None
    hires_denoising_strength: Annotated[
        float, _Hires("How much the second pass may change.", range=(0.01, 1), webui=Webui("Denoising strength"))
    ] = 0.7
