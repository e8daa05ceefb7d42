"""A UNet as samplers see it: from a noisy latent to an estimate of the clean one, guided by the prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import hypot

import numpy as np

from sdcli.kernels.backend import Array, Backend, Program
from sdcli.models.settings import Prediction
from sdcli.sampling.samplers import Term
from sdcli.sampling.schedules import NoiseLevels


@dataclass(frozen=True)
class Denoiser:
    backend: Backend
    unet: Program
    step_invariant: Mapping[str, Array]
    levels: NoiseLevels
    prediction: Prediction
    cfg_scale: float
    cfg_rescale: float = 0.0
    masked: tuple[Array, Array] | None = None  # 1 where to repaint; the input's latent, with 0 there

    def __call__(self, x: Array, sigma: float) -> Array:
        mix, spread = self.backend.weighted_sum, hypot(sigma, 1)
        timestep = self.backend.upload(np.full((1, 1, 1, 1), self.levels.timestep(sigma), np.float32))
        outputs = self.unet(latent=mix((1 / spread, x)), timestep=timestep, **self.step_invariant)
        of_x, of_output = {"eps": (1, -sigma), "v": (spread**-2, -sigma / spread), "x0": (0, 1)}[self.prediction]
        denoised = mix((of_x, x), *((of_output * weight, output) for weight, output in self._guided(outputs)))
        if self.masked is None:
            return denoised
        repaint, kept = self.masked
        return mix((repaint, denoised), (1, kept))

    def _guided(self, outputs: Mapping[str, Array]) -> list[Term]:
        if "negative" not in outputs:
            return [(1, outputs["positive"])]
        gain = 1.0
        if self.cfg_rescale:  # Lin and others (2024). The only case in which a step waits for the device
            positive, negative = (self.backend.download(outputs[name]) for name in ("positive", "negative"))
            if guided := float((negative + self.cfg_scale * (positive - negative)).std()):
                gain += self.cfg_rescale * (float(positive.std()) / guided - 1)
        return [(gain * self.cfg_scale, outputs["positive"]), (gain * (1 - self.cfg_scale), outputs["negative"])]
