"""A UNet as samplers see it: from a noisy latent to an estimate of the clean one, guided by the prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

import numpy as np

from sdcli.kernels.backend import Array, Backend, Program
from sdcli.kernels.weights import Floats
from sdcli.models.settings import Prediction
from sdcli.sampling.samplers import Term
from sdcli.sampling.schedules import NoiseLevels


class Guide(NamedTuple):
    """One run of a UNet, on one or more conditionings."""

    unet: Program
    inputs: Mapping[str, Array]  # the step-invariant ones
    weights: Mapping[str, float]  # of its outputs. Those of a call's guides sum to 1, and the positive comes first


@dataclass
class Denoiser:
    backend: Backend
    guides: Callable[[int], Sequence[Guide]]  # for each call, numbered from 0
    levels: NoiseLevels
    prediction: Prediction
    cfg_rescale: float = 0.0
    masked: tuple[Array, Array] | None = None  # 1 where to repaint; the input's latent, with 0 there
    calls: int = 0
    _latest: Array | None = None

    def __call__(self, x: Array, sigma: float) -> Array:
        mix, spread, self._latest = self.backend.weighted_sum, hypot(sigma, 1), None
        timestep = self.backend.upload(np.full((1, 1, 1, 1), self.levels.timestep(sigma), np.float32))
        latent, terms = mix((1 / spread, x)), []
        for unet, inputs, weights in self.guides(self.calls):
            outputs = unet(latent=latent, timestep=timestep, **inputs)
            terms += [(weight, outputs[name]) for name, weight in weights.items()]
        self.calls += 1
        while len(terms) > 5:  # a weighted sum takes six terms, and x is one
            terms[-5:] = [(1, mix(*terms[-5:]))]
        of_x, of_output = {"eps": (1, -sigma), "v": (spread**-2, -sigma / spread), "x0": (0, 1)}[self.prediction]
        of_output *= self._rescaling(terms) if self.cfg_rescale and terms[1:] else 1
        denoised = mix((of_x, x), *((of_output * weight, output) for weight, output in terms))
        self._latest = denoised if self.masked is None else mix((self.masked[0], denoised), (1, self.masked[1]))
        return self._latest

    def estimate(self) -> Floats:
        """The last call's result, on the host."""
        assert self._latest is not None
        return self.backend.download(self._latest)

    def _rescaling(self, terms: Sequence[Term]) -> float:
        """Lin and others (2024). The only case in which a step waits for the device."""
        positive, guided = (self.backend.download(x).std() for x in (terms[0][1], self.backend.weighted_sum(*terms)))
        return 1 + self.cfg_rescale * (float(positive / guided) - 1) if guided else 1
