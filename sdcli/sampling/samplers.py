"""Samplers, in the formulation of Karras and others (2022): x = picture + sigma * noise.

Each is a generator that yields the latent after every step between positive sigmas. It works out scalars and leaves the
tensors to `mix`, so the latent stays where the back end computes, nothing here waits for it, and pictures that share
its first axis do not affect each other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import expm1, factorial, log, sqrt
from typing import Protocol

import numpy as np

from sdcli.kernels.backend import Array

Term = tuple[float, Array]


class Mix(Protocol):
    def __call__(self, *terms: Term) -> Array: ...


@dataclass(frozen=True)
class Process:
    denoise: Callable[[Array, float], Array]
    unguided: Callable[[], Array]  # what the last estimate was under the negative prompt alone
    mix: Mix  # a weighted sum
    noise: Callable[[], Array]  # the next draw, of unit variance
    eta: float  # how much of the latent's noise a step replaces


Sampler = Callable[[Process, Array, Sequence[float]], Iterator[Array]]


def sample(name: str, p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    """The latent after every step. A step to zero is one estimate, whatever the sampler."""
    positive, latest = [sigma for sigma in sigmas if sigma], x
    for latest in _BY_NAME[name](p, x, positive):
        yield latest
    if not sigmas[-1]:
        yield p.denoise(latest, positive[-1])


def noise_levels(name: str, sigmas: Sequence[float]) -> list[float]:
    """The sigmas from each of which to the next an SDE sampler asks for noise."""
    positive = [sigma for sigma in sigmas if sigma]
    middles = [sqrt(sigma * target) for sigma, target in pairwise(positive)] if _BY_NAME[name] is dpmpp_sde else []
    return sorted([*positive, *middles], reverse=True)


def _toward(x: Array, denoised: Array, kept: float, *others: Term) -> list[Term]:
    """The point on the line from x to `denoised` with that share of x's noise: an Euler step.

    Each of the `others` is another estimate, and adds its weight times its difference from `denoised`.
    """
    return [(kept, x), (1 - kept - sum(weight for weight, _ in others), denoised), *others]


def _overshoot(p: Process, sigma: float, target: float) -> float:
    """An ancestral step goes down to this sigma, and returns to its target with fresh noise."""
    return target * sqrt(1 - p.eta**2 + (p.eta * target / sigma) ** 2)


def _fresh(sigma: float, target: float) -> float:
    """The noise that takes a latent from one sigma up to another."""
    return sqrt(max(target**2 - sigma**2, 0))


def _noise(p: Process, target: float, down: float) -> list[Term]:
    return [(_fresh(down, target), p.noise())] if p.eta else []


def euler(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    """With eta it is ancestral, and on DDIM's levels it is DDIM."""
    for sigma, target in pairwise(sigmas):
        down = _overshoot(p, sigma, target)
        x = p.mix(*_toward(x, p.denoise(x, sigma), down / sigma), *_noise(p, target, down))
        yield x


def euler_cfg_pp(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    """CFG++ (Chung and others, 2024): the guided estimate gets the noise that the unguided one leaves."""
    for sigma, target in pairwise(sigmas):
        denoised, down = p.denoise(x, sigma), _overshoot(p, sigma, target)
        x = p.mix((1, denoised), (down / sigma, x), (-down / sigma, p.unguided()), *_noise(p, target, down))
        yield x


def heun(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        guess = p.mix(*_toward(x, p.denoise(x, sigma), target / sigma))
        half_step = (target - sigma) / (2 * target)
        x = p.mix((0.5, x), (0.5 + half_step, guess), (-half_step, p.denoise(guess, target)))
        yield x


def dpm2(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        middle = sqrt(sigma * target)
        guess = p.mix(*_toward(x, p.denoise(x, sigma), middle / sigma))
        step = (target - sigma) / middle
        x = p.mix((1, x), (step, guess), (-step, p.denoise(guess, middle)))
        yield x


def dpmpp_2s_ancestral(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        down = _overshoot(p, sigma, target)
        middle = sqrt(sigma * down)
        guess = p.mix(*_toward(x, p.denoise(x, sigma), middle / sigma))
        x = p.mix(*_toward(x, p.denoise(guess, middle), down / sigma), *_noise(p, target, down))
        yield x


def dpmpp_sde(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        middle = sqrt(sigma * target)
        first, down = p.noise(), _overshoot(p, sigma, middle)
        guess = p.mix(*_toward(x, p.denoise(x, sigma), down / sigma), (_fresh(down, middle), first))
        denoised, down = p.denoise(guess, middle), _overshoot(p, sigma, target)
        fresh, share = _fresh(down, target), (sigma - middle) / (sigma - target)  # both moves follow one Brownian path
        noise = (fresh * sqrt(share), first), (fresh * sqrt(1 - share), p.noise())
        x = p.mix(*_toward(x, denoised, down / sigma), *noise)
        yield x


def _multistep(
    weights: Callable[..., Sequence[float]], history: int, p: Process, x: Array, sigmas: Sequence[float]
) -> Iterator[Array]:
    """DPM-Solver++ of Lu and others (2022): earlier estimates are extrapolated over the step.

    `weights` gives theirs, from the step's decay and the earlier steps' lengths relative to this one.
    """
    earlier: list[tuple[float, Array]] = []  # the latest first, with their steps' lengths
    for sigma, target in pairwise(sigmas):
        denoised, length = p.denoise(x, sigma), log(sigma / target)
        kept = (target / sigma) ** (1 + p.eta)
        shares = weights(length * (1 + p.eta), *(other / length for other, _ in earlier)) if earlier else ()
        others = zip(shares, (estimate for _, estimate in earlier), strict=True)
        x = p.mix(*_toward(x, denoised, kept, *others), *_noise(p, target, kept * sigma))
        earlier = [(length, denoised), *earlier][:history]
        yield x


def _midpoint_weights(decay: float, last: float) -> Sequence[float]:
    return [expm1(-decay) / (2 * last)]


def _third_order_weights(decay: float, last: float, before: float | None = None) -> Sequence[float]:
    slope = 1 + expm1(-decay) / decay
    if before is None:
        return [-slope / last]
    bend = (slope * last - slope / decay + 0.5) / (last + before)
    return [-(slope + bend) / last - bend / before, bend / before]


def unipc(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    """UniPC of Zhao and others (2023), of order 3 with B(h) = h. The estimate at a step's end also corrects the step."""
    known: list[tuple[float, Array]] = []  # sigmas with their estimates, the latest first
    for done, (sigma, target) in enumerate(pairwise(sigmas), 1):
        left = len(sigmas) - done
        known = (known or [(sigma, p.denoise(x, sigma))])[: min(3, left)]
        start, x = x, p.mix(*_unipc_step(x, target, known))
        if left > 1:
            ahead = target, p.denoise(x, target)
            x, known = p.mix(*_unipc_step(start, target, [*known, ahead])), [ahead, *known]
        yield x


def _unipc_step(x: Array, target: float, known: Sequence[tuple[float, Array]]) -> list[Term]:
    (sigma, denoised), *others = known
    length = log(sigma / target)
    places = np.array([log(sigma / other) / length for other, _ in others])
    moments, phi = [], -expm1(-length) / length - 1
    for order in range(1, len(others) + 1):
        moments.append(-factorial(order) * phi / length)
        phi = -phi / length - 1 / factorial(order + 1)
    shares = np.linalg.solve(np.vander(places, increasing=True).T, moments) if others[1:] else 0.5
    weights = (length * shares / places).tolist()
    return _toward(x, denoised, target / sigma, *zip(weights, (estimate for _, estimate in others), strict=True))


def lcm(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        x = p.mix((1, p.denoise(x, sigma)), (target, p.noise()))
        yield x


_BY_NAME: dict[str, Sampler] = {  # those that share a function differ in eta or in their levels
    "euler": euler,
    "euler_a": euler,
    "heun": heun,
    "dpm2": dpm2,
    "dpm++2s_a": dpmpp_2s_ancestral,
    "dpm++2m": partial(_multistep, _midpoint_weights, 1),
    "dpm++sde": dpmpp_sde,
    "dpm++2m_sde": partial(_multistep, _midpoint_weights, 1),
    "dpm++3m_sde": partial(_multistep, _third_order_weights, 2),
    "ddim": euler,
    "unipc": unipc,
    "euler_cfg_pp": euler_cfg_pp,
    "euler_a_cfg_pp": euler_cfg_pp,
    "lcm": lcm,
}
