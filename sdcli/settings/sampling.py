from dataclasses import dataclass
from typing import Annotated, Literal

from sdcli.errors import RequestError
from sdcli.sampling.names import SAMPLERS, SCHEDULERS, sampler_named, scheduler_named
from sdcli.settings.declare import Group, Setting, Webui

SIDES = MIN_SIDE, MAX_SIDE = 64, 8192
SEEDS, RANDOM_SEEDS = 2**64, 2**32

_SIZE = "Default: the model's own size."


def sized(
    size: tuple[int, int], width: int | None, height: int | None, subject: str, scale: float = 1.0
) -> tuple[int, int]:
    """A side that is not given follows the other in proportion, or else the scale."""
    scale = width / size[0] if width else height / size[1] if height else scale
    width, height = width or round(size[0] * scale), height or round(size[1] * scale)
    if min(width, height) < MIN_SIDE or max(width, height) > MAX_SIDE:
        raise RequestError(
            f"{subject} comes to {width}x{height}, and sides go from {MIN_SIDE} to {MAX_SIDE}. Ask for another size."
        )
    return width, height


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Group):
    title = "Sampling"

    steps: Annotated[
        int | None, Setting("Default: 20, or a few-step model's own.", range=(1, 1000), webui=Webui("Steps"))
    ] = None
    sampler: Annotated[
        str | None,
        Setting(
            f"{', '.join(SAMPLERS)}. Default: dpm++2m; euler at zero SNR.",
            ["--sampler", "--sampling-method"],
            parse=lambda typed: " ".join(filter(None, sampler_named(typed))),
            webui=Webui("Sampler", {names.label: name for name, names in SAMPLERS.items()}),
            typer={"autocompletion": lambda: list(SAMPLERS)},
        ),
    ] = None
    scheduler: Annotated[
        str | None,
        Setting(
            f"{', '.join(SCHEDULERS)}. Default: the sampler's own.",
            parse=scheduler_named,
            webui=Webui("Schedule type", {names.label: name for name, names in SCHEDULERS.items()}),
            typer={"autocompletion": lambda: list(SCHEDULERS)},
        ),
    ] = None
    cfg_scale: Annotated[
        float | None,
        Setting(
            "Guidance; 1 turns it off. Default: 7, or the model's or sampler's.",
            range=(0, 100),
            webui=Webui("CFG scale"),
        ),
    ] = None
    seed: Annotated[
        int | None,
        Setting("Default, or -1: random.", ["--seed", "-s"], range=(0, SEEDS - 1), unset=-1, webui=Webui("Seed")),
    ] = None
    width: Annotated[int | None, Setting(_SIZE, ["--width", "-W"], range=SIDES, webui=Webui("Size"))] = None
    height: Annotated[int | None, Setting(_SIZE, ["--height", "-H"], range=SIDES, webui=Webui("Size"))] = None
    batch_count: Annotated[
        int,
        Setting("How many pictures. The kth has seed + k.", ["--batch-count", "-b"], range=(1, 10**5), recorded=False),
    ] = 1
    cfg_rescale: Annotated[
        float, Setting("About 0.7 suits zero-SNR models.", range=(0, 1), webui=Webui("CFG Rescale", implied=0))
    ] = 0.0
    rng: Annotated[
        Literal["cuda", "cpu"],
        Setting(
            "The noise of a seed: Philox, or PyTorch's CPU stream.",
            webui=Webui("RNG", {"NV": "cuda", "GPU": "cuda", "CPU": "cpu"}),
        ),
    ] = "cuda"
    circular: Annotated[bool, Setting("Make a picture that tiles.", webui=Webui("Tiling", implied=False))] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler is not None:
            sampler, _, joined = self.sampler.partition(" ")  # webui's older names include the schedule
            vars(self).update(sampler=sampler, scheduler=self.scheduler or joined or None)
