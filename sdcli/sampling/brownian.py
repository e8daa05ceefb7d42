"""The noise that webui's SDE samplers take from torchsde's Brownian tree.

One Brownian path spans the schedule's sigmas. Its value at a sigma is found by halving that span again and again, each
time with a draw that depends only on the seed and the place in the tree. So a seed keeps its path at any step count.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import sqrt

import numpy as np

from sdcli.kernels.weights import Floats
from sdcli.sampling.noise import joint_draws
from sdcli.sampling.schedules import Doubles

_DIGITS = 6  # of the sigmas that the tree tells apart
_POOL = 24  # torchsde's words of entropy
_KEPT_DRAWS = 40  # more than a way down the tree takes, whose top the next one shares


class BrownianTree:
    def __init__(self, rng: str, seeds: Sequence[int], cells: tuple[int, int], lowest: float, highest: float) -> None:
        def draw(*place: int) -> Floats:
            mixed = (np.random.SeedSequence(seed, spawn_key=place, pool_size=_POOL) for seed in seeds)
            return next(joint_draws(rng, [int(each.generate_state(1)[0]) for each in mixed], cells))

        self._draw, self._lowest, self._highest = lru_cache(_KEPT_DRAWS)(draw), lowest, highest
        self._last: tuple[float, Doubles] | None = None  # a step starts where the one before it ended

    def __call__(self, sigma: float, target: float) -> Floats:
        start = self._last[1] if self._last and self._last[0] == sigma else self._path_at(sigma)
        self._last = target, self._path_at(target)
        return ((self._last[1] - start) / sqrt(sigma - target)).astype(np.float32)

    def _path_at(self, sigma: float) -> Doubles:
        low, high, sigma = (round(value, _DIGITS) for value in (self._lowest, self._highest, sigma))
        rise = self._draw().astype(np.float64) * sqrt(self._highest - self._lowest)  # from low to high
        path, index, depth = np.zeros_like(rise), 0, 0
        while low < sigma < high:
            middle = round((low + high) / 2, _DIGITS)
            share = (middle - low) / (high - low)
            left = share * rise + sqrt(share * (high - middle)) * self._draw(index, depth)
            if sigma < middle:
                high, rise, index = middle, left, 2 * index
            else:
                low, rise, index, path = middle, rise - left, 2 * index + 1, path + left
            depth += 1
        return path + rise if sigma >= high else path
