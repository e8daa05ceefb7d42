from dataclasses import dataclass
from typing import Annotated, Literal

from sdcli.settings.declare import Group, Setting, Webui
from sdcli.settings.sampling import SEEDS

_ANY_SEED = 0, SEEDS - 1


@dataclass(frozen=True, kw_only=True)
class NoiseSettings(Group):
    title = "Noise"

    subseed: Annotated[
        int | None,
        Setting(
            "The seed of a variation. Default, or -1: random.",
            range=_ANY_SEED,
            unset=-1,
            needs="subseed_strength",
            webui=Webui("Variation seed"),
        ),
    ] = None
    subseed_strength: Annotated[
        float,
        Setting(
            "How far the noise turns to the subseed's. With it, -b keeps the seed and counts subseeds.",
            range=(0, 1),
            webui=Webui("Variation seed strength", implied=0),
        ),
    ] = 0.0
    eta: Annotated[
        float | None,
        Setting("Scales the noise of each step. Default: 1; 0 for ddim.", range=(0, 1), webui=Webui("Eta")),
    ] = None
    ensd: Annotated[
        int, Setting("Added to the seed for the steps' noise.", range=_ANY_SEED, webui=Webui("ENSD", implied=0))
    ] = 0
    sde_noise: Annotated[
        Literal["plain", "brownian"],
        Setting(
            "brownian gives the SDE samplers webui's noise, which is slower to draw.",
            webui=Webui("SDE noise", implied="plain", theirs="brownian"),
        ),
    ] = "plain"
