"""A model's prediction type and sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Prediction = Literal["eps", "v", "x0"]


@dataclass(frozen=True)
class Settings:
    prediction: Prediction
    zero_snr: bool
    size: int  # pixels a side
    latent_scale: float
    # These four are set only for few-step models.
    steps: int | None = None
    cfg_scale: float | None = None
    sampler: str | None = None
    scheduler: str | None = None
    reasons: Mapping[str, str] = field(default_factory=dict)  # why each was chosen, by the keys in `choices`

    def choices(self) -> list[str]:
        """Each setting with its reason. Those with no reason are the family's defaults, and are left out."""
        phrases = {
            "prediction": f"{self.prediction}-prediction",
            "zero_snr": "zero terminal SNR" if self.zero_snr else "no zero terminal SNR",
            "size": f"{self.size} px",
            "few_step": f"{self.steps}-step {self.sampler} at CFG {self.cfg_scale or 1:g}",
            "latent_scale": f"latent scale {self.latent_scale:g}",
            "vocabulary": "CLIP's own vocabulary",
        }
        return [f"{phrase} ({self.reasons[key]})" for key, phrase in phrases.items() if key in self.reasons]

    def describe(self) -> str:
        return ", ".join(self.choices())
