"""How long a plan's stages take. CPUs differ too much for one rate of products, so this one's is measured."""

from collections.abc import Callable, Iterable
from functools import cache
from math import prod
from time import perf_counter

import numpy as np

from sdcli.kernels.backend import Duration
from sdcli.kernels.cpu.plan import FLOP_PER_MS, CpuPlan, Step

LAYER_S = 30e-6  # of Python, whatever the size


def durations(plan: CpuPlan) -> dict[str, Duration]:
    per_flop, per_weight = _unit_seconds()

    def seconds(steps: Iterable[Step]) -> float:
        layers = [layer for step in steps for layer in step.layers]
        flop = sum(layer.flop for layer in layers)
        passes_ms = sum(layer.estimate_ms for layer in layers) - flop / FLOP_PER_MS  # these use one core on any CPU
        return flop * per_flop + passes_ms / 1000 + len(layers) * LAYER_S

    found = {}
    for name, schedule in plan.schedules.items():
        converted = [*(weight for weight, held in schedule.unpacked.items() if held), *schedule.int8_weights]
        converting = per_weight * sum(prod(weight.shape) for weight in converted)
        setup = seconds(step for step in schedule.steps if step.tensor.step_invariant)
        run = seconds(step for step in schedule.steps if not step.tensor.step_invariant)
        pictures = plan.stages[name].pictures
        found[name] = Duration(converting + pictures * setup, pictures * run)
    return found


@cache
def _unit_seconds() -> tuple[float, float]:
    """For one operation of a product, and for one weight made float32."""
    rows, matrix = np.ones((1024, 1152), np.float32), np.ones((1152, 320), np.float32)
    halves = np.ones((320, 320, 9), np.float16)
    return (
        _timed(lambda: rows @ matrix) / (2 * rows.size * matrix.shape[1]),
        _timed(lambda: halves.astype(np.float32).transpose(0, 2, 1).copy()) / halves.size,
    )


def _timed(work: Callable[[], object], seconds: float = 0.05) -> float:
    work()
    start, calls = perf_counter(), 0
    while (elapsed := perf_counter() - start) < seconds or not calls:
        work()
        calls += 1
    return elapsed / calls
