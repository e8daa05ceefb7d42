"""The noise that webui's SDE samplers take from torchsde's Brownian tree.

One Brownian path spans the schedule's sigmas. Its value at a sigma is found by halving that span again and again, each
time with a draw that depends only on the seed and the place in the tree. So a seed keeps its path at any step count.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from math import prod, sqrt

import numpy as np

from sdcli.kernels.weights import Floats
from sdcli.sampling.noise import joint_draws

_DIGITS = 6  # of the sigmas that the tree tells apart
_POOL = 24  # torchsde's words of entropy
_THREADS = min(os.cpu_count() or 1, 4)  # more only wait for Python's lock
_CELLS_AT_ONCE = 2**14  # on a thread: enough that it seldom waits for Python's lock, and few enough for its cache

_Place = tuple[int, ...]  # a node's index and depth, or nothing for the whole span


def brownian_draws(
    rng: str, seeds: Sequence[int], cells: tuple[int, int], extremes: tuple[float, float], sigmas: Sequence[float]
) -> Iterator[Floats]:
    """Noise of unit variance for the way from each of the sigmas to the next."""

    def draw(places: Sequence[_Place]) -> Floats:
        mixed = (np.random.SeedSequence(seed, spawn_key=place, pool_size=_POOL) for place in places for seed in seeds)
        drawn = next(joint_draws(rng, [int(each.generate_state(1)[0]) for each in mixed], cells))
        return drawn.reshape(len(places), len(seeds), *cells, 4)

    ways = [_weights(sigma, *extremes) for sigma in sigmas]
    new = [place for before, way in pairwise([{}, *ways]) for place in way if place not in before]
    drawn, held = _ahead(draw, new, max(_CELLS_AT_ONCE // (len(seeds) * prod(cells)), 1)), dict[_Place, Floats]()
    for (sigma, start), (target, end) in pairwise(zip(sigmas, ways, strict=True)):
        held = {place: held[place] for place in start} if held else dict(zip(start, drawn, strict=False))
        held |= {place: next(drawn) for place in end if place not in start}
        scale = 1 / sqrt(sigma - target)
        terms = (np.float32(scale * (end.get(place, 0) - start.get(place, 0))) * each for place, each in held.items())
        yield sum(terms, next(terms))


def _weights(sigma: float, lowest: float, highest: float) -> dict[_Place, float]:
    """The path at a sigma is the sum of these places' draws, each times its weight."""
    low, high, sigma = (round(value, _DIGITS) for value in (lowest, highest, sigma))
    weights: dict[_Place, float] = {(): sqrt(highest - lowest) * (sigma - low) / (high - low) if high > low else 0}
    index = depth = 0
    while low < sigma < high:  # each draw bends the line between its span's ends, most of all in the middle
        middle = round((low + high) / 2, _DIGITS)
        spread = sqrt((middle - low) * (high - middle) / (high - low))
        if sigma < middle:
            weights[index, depth] = spread * (sigma - low) / (middle - low)
            high, index = middle, 2 * index
        else:
            weights[index, depth] = spread * (high - sigma) / (high - middle)
            low, index = middle, 2 * index + 1
        depth += 1
    return weights


def _ahead(draw: Callable[[Sequence[_Place]], Floats], places: Sequence[_Place], at_once: int) -> Iterator[Floats]:
    """A step takes about 16 new draws, which one thread makes more slowly than a GPU takes the step."""
    threads, pending = ThreadPoolExecutor(_THREADS), deque[Future[Floats]]()
    for first in range(0, len(places), at_once):
        pending.append(threads.submit(draw, places[first : first + at_once]))
        if len(pending) > 2 * _THREADS:
            yield from pending.popleft().result()
    threads.shutdown(wait=False)
    for rest in pending:
        yield from rest.result()
