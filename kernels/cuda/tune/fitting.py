"""Costs that make the planner choose what was measured to be fastest. No GPU is needed."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.choose import candidates
from sdcli.kernels.cuda.plan.estimates import total_us
from sdcli.kernels.cuda.plan.tiling import Choice, Problem

Times = Mapping[Problem, Mapping[Choice, float]]  # microseconds
Vector = NDArray[np.float64]

ITERATIONS = 8
LOYALTY = 0.02  # to the starting costs, which settles those that the measurements say little about
OUTLIER = 0.03  # an error beyond this counts less than its square


def ranked(card: Card, problem: Problem) -> list[Choice]:
    return sorted(candidates(card, problem, "auto"), key=lambda choice: total_us(card, problem, choice))


def chosen_us(card: Card, layers: Counter[Problem], times: Times) -> float:
    """Of all these layers, under the measured choice that the card's costs like best."""
    return sum(
        count * times[problem][min(times[problem], key=lambda choice: total_us(card, problem, choice))]
        for problem, count in layers.items()
        if problem in times
    )


def best_us(layers: Counter[Problem], times: Times) -> float:
    return sum(count * min(times[problem].values()) for problem, count in layers.items() if problem in times)


def best_card(cards: list[Card], networks: list[Counter[Problem]], times: Times) -> Card:
    """The one whose costs choose best, and the first of equals."""
    return min(cards, key=lambda card: sum(chosen_us(card, each, times) / best_us(each, times) for each in networks))


def fit(card: Card, networks: list[Counter[Problem]], times: Times, progress: Progress, seconds: float = inf) -> Card:
    """The card with the costs that choose best, which may be those that it has. No step starts after `seconds`."""
    deadline = monotonic() + seconds
    share = Counter[Problem]()  # of its networks' times
    for layers in networks:
        total = best_us(layers, times)
        share.update({p: count * min(times[p].values()) / total for p, count in layers.items() if p in times})

    def card_at(logs: Vector) -> Card:
        return replace(card, tuned=type(card.costs)(*(float(f"{cost:.3g}") for cost in card.costs * np.exp(logs))))

    def errors(logs: Vector) -> Vector:
        """They count by how near a choice is to winning, and little if all of a layer's choices share them."""
        trial, found = card_at(logs), [LOYALTY * logs]
        for problem, measured in times.items():
            us = np.array([*measured.values()])
            error = np.log([total_us(trial, problem, choice) for choice in measured] / us)
            weight = (us.min() / us) ** 4
            error -= 0.75 * np.average(error, weights=weight)
            softened = error / (1 + (error / OUTLIER) ** 2) ** 0.25
            found.append(softened * weight * (0.2 + len(times) * share[problem]) ** 0.5)
        return np.concatenate(found)

    logs, trials = np.zeros(len(card.costs)), [card]
    for done in range(1, ITERATIONS + 1):
        trials.append(card_at(logs := _gauss_newton_step(errors, logs)))
        progress("fitting", done, ITERATIONS)
        if monotonic() > deadline:
            break
    return best_card(trials[::-1], networks, times)


def _gauss_newton_step(errors: Callable[[Vector], Vector], x: Vector, nudge: float = 0.05) -> Vector:
    here = errors(x)
    slopes = np.stack([(errors(x + step) - here) / nudge for step in nudge * np.eye(len(x))], axis=1)
    steps = (
        np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(x)), -slopes.T @ here).clip(-1, 1)
        for damping in (1e-4, 1e-3, 1e-2, 1e-1)
    )
    return min((x, *(x + step for step in steps)), key=lambda trial: float(np.square(errors(trial)).sum()))
