"""Samplers, in the formulation of Karras and others (2022): x = picture + sigma * noise.

Each is a generator that yields the latent after every step. It works out scalars and leaves the tensors to `mix`,
so the latent stays where the back end computes, and nothing here waits for it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import log, sqrt
from typing import Protocol

from sdcli.kernels.backend import Array

Term = tuple[float, Array]


class Mix(Protocol):
    def __call__(self, *terms: Term) -> Array: ...


@dataclass(frozen=True)
class Process:
    denoise: Callable[[Array, float], Array]
    mix: Mix  # a weighted sum
    noise: Callable[[], Array]  # the next draw


Sampler = Callable[[Process, Array, Sequence[float]], Iterator[Array]]


def _toward(x: Array, denoised: Array, kept: float) -> tuple[Term, Term]:
    """The point on the line from x to `denoised` with that share of x's noise: an Euler step."""
    return (kept, x), (1 - kept, denoised)


def _ancestral(p: Process, x: Array, denoised: Array, sigma: float, target: float, *noise: Term) -> Array:
    """Steps past the target, and returns to it with fresh noise."""
    if target == 0:
        return denoised
    kept = (target / sigma) ** 2
    fresh = target * sqrt(1 - kept)
    return p.mix(*_toward(x, denoised, kept), *((fresh * share, draw) for share, draw in noise or [(1, p.noise())]))


def euler(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        x = p.mix(*_toward(x, p.denoise(x, sigma), target / sigma))
        yield x


def euler_ancestral(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas):
        x = _ancestral(p, x, p.denoise(x, sigma), sigma, target)
        yield x


def heun(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas[:-1]):
        guess = p.mix(*_toward(x, p.denoise(x, sigma), target / sigma))
        half_step = (target - sigma) / (2 * target)
        x = p.mix((0.5, x), (0.5 + half_step, guess), (-half_step, p.denoise(guess, target)))
        yield x
    yield p.denoise(x, sigmas[-2])


def dpm2(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas[:-1]):
        middle = sqrt(sigma * target)
        guess = p.mix(*_toward(x, p.denoise(x, sigma), middle / sigma))
        step = (target - sigma) / middle
        x = p.mix((1, x), (step, guess), (-step, p.denoise(guess, middle)))
        yield x
    yield p.denoise(x, sigmas[-2])


def dpmpp_2s_ancestral(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas[:-1]):
        # Halfway, in log sigma, to where an ancestral step turns back is the target itself.
        guess = p.mix(*_toward(x, p.denoise(x, sigma), target / sigma))
        x = _ancestral(p, x, p.denoise(guess, target), sigma, target)
        yield x
    yield p.denoise(x, sigmas[-2])


def dpmpp_sde(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas[:-1]):
        middle, first = sqrt(sigma * target), p.noise()
        guess = _ancestral(p, x, p.denoise(x, sigma), sigma, middle, (1, first))
        denoised = p.denoise(guess, middle)
        share = (sigma - middle) / (sigma - target)  # both moves follow one Brownian path
        x = _ancestral(p, x, denoised, sigma, target, (sqrt(share), first), (sqrt(1 - share), p.noise()))
        yield x
    yield p.denoise(x, sigmas[-2])


def _multistep(p: Process, x: Array, sigmas: Sequence[float], stochastic: bool) -> Iterator[Array]:
    """DPM-Solver++(2M) of Lu and others (2022): the last two estimates are extrapolated to the step's middle."""
    last: tuple[float, Array] | None = None
    for sigma, target in pairwise(sigmas[:-1]):
        denoised, length = p.denoise(x, sigma), log(sigma / target)
        kept = (target / sigma) ** (2 if stochastic else 1)
        terms = list(_toward(x, denoised, kept))
        if last is not None:
            lead = (1 - kept) * length / (2 * last[0])
            terms[1:] = [(1 - kept + lead, denoised), (-lead, last[1])]
        if stochastic:
            terms.append((target * sqrt(1 - kept), p.noise()))
        x, last = p.mix(*terms), (length, denoised)
        yield x
    yield p.denoise(x, sigmas[-2])


def dpmpp_2m(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    return _multistep(p, x, sigmas, stochastic=False)


def dpmpp_2m_sde(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    return _multistep(p, x, sigmas, stochastic=True)


def lcm(p: Process, x: Array, sigmas: Sequence[float]) -> Iterator[Array]:
    for sigma, target in pairwise(sigmas[:-1]):
        x = p.mix((1, p.denoise(x, sigma)), (target, p.noise()))
        yield x
    yield p.denoise(x, sigmas[-2])


BY_NAME: dict[str, Sampler] = {
    "euler": euler,
    "euler_a": euler_ancestral,
    "heun": heun,
    "dpm2": dpm2,
    "dpm++2s_a": dpmpp_2s_ancestral,
    "dpm++2m": dpmpp_2m,
    "dpm++sde": dpmpp_sde,
    "dpm++2m_sde": dpmpp_2m_sde,
    "lcm": lcm,
}
