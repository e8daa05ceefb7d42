"""A UNet as samplers see it: from a noisy latent to an estimate of the clean one, guided by the prompts.

The latent's first axis is the picture. No picture's values depend on another's.
"""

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
    weights: Mapping[str, float]  # of its outputs. Those of a call's guides sum to 1, and the negative comes last


class _Call(NamedTuple):
    x: Array
    sigma: float
    negative: Array  # the UNet's output
    denoised: Array


@dataclass
class Denoiser:
    backend: Backend
    guides: Callable[[int], Sequence[Guide]]  # for each call, numbered from 0
    levels: NoiseLevels
    prediction: Prediction
    cfg_rescale: float = 0.0
    masked: tuple[Array, Array] | None = None  # 1 where to repaint; the input's latent, with 0 there
    calls: int = 0
    _latest: _Call | None = None

    def __call__(self, x: Array, sigma: float) -> Array:
        mix, self._latest = self.backend.weighted_sum, None
        timestep = np.full((1, 1, 1, 1), self.levels.timestep(sigma), np.float32)
        latent, terms = mix((1 / hypot(sigma, 1), x)), []
        for unet, inputs, weights in self.guides(self.calls):
            outputs = unet(latent=latent, timestep=timestep, **inputs)
            terms += [(weight, outputs[name]) for name, weight in weights.items()]
        self.calls += 1
        positive, negative = terms[0][1], terms[-1][1]
        while len(terms) > 5:  # a weighted sum takes six terms, and x is one
            terms[-5:] = [(1, mix(*terms[-5:]))]
        if self.cfg_rescale and terms[1:]:  # Lin and others (2024)
            terms = [(1, self.backend.rescale(mix(*terms), positive, self.cfg_rescale))]
        self._latest = _Call(x, sigma, negative, self._denoised(x, sigma, terms))
        return self._latest.denoised

    def unguided(self) -> Array:
        """The last call's result under the negative prompt alone."""
        assert self._latest is not None
        return self._denoised(self._latest.x, self._latest.sigma, [(1, self._latest.negative)])

    def estimate(self, pictures: int | None = None) -> Floats:
        """The last call's result for the first so many, on the host."""
        assert self._latest is not None
        return self.backend.download(self._latest.denoised[:pictures])

    def start_estimate(self, pictures: int | None = None) -> Callable[[], Floats]:
        assert self._latest is not None
        return self.backend.start_download(self._latest.denoised[:pictures])

    def _denoised(self, x: Array, sigma: float, outputs: Sequence[Term]) -> Array:
        mix, spread = self.backend.weighted_sum, hypot(sigma, 1)
        of_x, of_output = {"eps": (1, -sigma), "v": (spread**-2, -sigma / spread), "x0": (0, 1)}[self.prediction]
        denoised = mix((of_x, x), *((of_output * weight, output) for weight, output in outputs))
        return denoised if self.masked is None else mix((self.masked[0], denoised), (1, self.masked[1]))
