from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from sdcli.prompts.syntax import check
from sdcli.prompts.templates import has_wildcards
from sdcli.sampling.names import SAMPLERS, SCHEDULERS, sampler_named, scheduler_named
from sdcli.settings.declare import Group, Setting, Webui
from sdcli.settings.sampling import SIDES

_Hires = partial(Setting, needs="hires")
_SIDE = _Hires("The final size, in place of a scale.", range=SIDES, unset=0, webui=Webui("Hires resize"))


@dataclass(frozen=True, kw_only=True)
class HiresSettings(Group):
    title = "Second pass"

    hires: Annotated[bool, Setting("Enlarge the picture and sample it again.")] = False
    hires_scale: Annotated[
        float,
        _Hires("How much larger.", range=(1, 8), webui=Webui("Hires upscale", unless=("hires_width", "hires_height"))),
    ] = 2.0
    hires_upscaler: Annotated[
        str,
        _Hires(
            "latent, lanczos, or an upscaler's file. The last two enlarge pixels, and suit a strength of 0.3 to 0.5.",
            names="model",
            holds="upscaler",
            words=("latent", "lanczos"),
            webui=Webui("Hires upscaler", {"Latent": "latent", "Lanczos": "lanczos"}),
        ),
    ] = "latent"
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
    hires_prompt: Annotated[
        str | None, _Hires("Its LoRA tags replace the prompt's. Default: the prompt.", webui=Webui("Hires prompt"))
    ] = None
    hires_sampler: Annotated[
        str | None,
        _Hires(
            "Default: as --sampler.",
            parse=lambda typed: " ".join(filter(None, sampler_named(typed))),
            webui=Webui("Hires sampler", {names.label: name for name, names in SAMPLERS.items()}),
        ),
    ] = None
    hires_scheduler: Annotated[
        str | None,
        _Hires(
            "Default: as --scheduler.",
            parse=scheduler_named,
            webui=Webui("Hires schedule type", {names.label: name for name, names in SCHEDULERS.items()}),
        ),
    ] = None
    hires_cfg_scale: Annotated[
        float | None, _Hires("Default: as --cfg-scale.", range=(0, 100), webui=Webui("Hires CFG Scale"))
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hires_prompt and not has_wildcards(self.hires_prompt):
            check(self.hires_prompt)
