"""The noise levels that a model was trained on, and those that a run visits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sdcli.sampling.traits import TRAITS

Doubles = NDArray[np.float64]
_TIMESTEPS = np.arange(1000)

# From "Align Your Steps" (Sabour, Fidler and Kreis, 2024).
ALIGNED_SD = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
ALIGNED_SDXL = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)


class Schedule(NamedTuple):
    """A run starts from of_noise * noise + of_input * input, visits the sigmas, and gives of_result * its latent."""

    sigmas: Sequence[float]
    extremes: tuple[float, float]  # the lowest and highest positive sigma, also of the part that an input skips
    of_noise: float
    of_input: float = 1.0
    of_result: float = 1.0


@dataclass(frozen=True)
class NoiseLevels:
    zero_snr: bool = False
    aligned: Sequence[float] = ALIGNED_SD

    @cached_property
    def _logs(self) -> Doubles:
        signal = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)
        if self.zero_snr:
            root = np.sqrt(signal)
            signal = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
            signal[-1] = 4.8973451890853435e-08  # webui's stand-in for zero, which keeps the last sigma finite
        return np.asarray(np.log((1 - signal) / signal) / 2)

    def timestep(self, sigma: float) -> float:
        return float(np.interp(np.log(sigma), self._logs, _TIMESTEPS))

    def schedule(self, name: str, steps: int) -> list[float]:
        """Falling sigmas, then zero. A schedule with fewer levels than `steps` gives each of them once."""
        if name == "kl_optimal":  # Sabour and others again. As in webui, it ends at the lowest sigma in place of zero
            angles = np.arctan(np.exp(self._logs))
            return [float(sigma) for sigma in np.tan(np.linspace(angles[-1], angles[0], steps + 1))]
        return [*dict.fromkeys(np.exp(self._schedule_logs(name, steps)).tolist()), 0.0]

    def _schedule_logs(self, name: str, steps: int) -> Doubles:
        highest, lowest, index = self._logs[-1], self._logs[0], np.arange(steps)
        match name:
            case "karras":
                return 7 * np.log(np.linspace(np.exp(highest / 7), np.exp(lowest / 7), steps))
            case "exponential":
                return np.linspace(highest, lowest, steps)
            case "beta":  # Lee and others (2024), over sigmas as in webui
                share = _beta_quantiles(np.linspace(1, 0, steps))
                return np.asarray(np.log(share * np.exp(highest) + (1 - share) * np.exp(lowest)))
            case "ays":
                return np.interp(np.linspace(0, 1, steps), np.linspace(0, 1, len(self.aligned)), np.log(self.aligned))
        timesteps: dict[str, NDArray[Any]] = {
            "discrete": np.linspace(999, 0, steps),
            "sgm_uniform": np.linspace(999, 0, steps, endpoint=False),
            "simple": 999 - 1000 * index // steps,
            "lcm": 999 - 20 * (50 * index // steps),
        }
        return np.asarray(np.interp(timesteps[name], _TIMESTEPS, self._logs))

    def for_run(self, sampler: str, scheduler: str | None, steps: int, strength: float | None = None) -> Schedule:
        """webui's sigmas for a run. From an input it is the end of the schedule, and at least one step."""
        if scheduler is None:
            return self._own_levels(sampler, steps, None if strength is None else int(steps * min(strength, 0.999)))
        whole = self._whole(sampler, scheduler, steps)
        return _end_of(whole, steps if strength is None else int(steps * strength) + 1)

    def for_second_pass(self, sampler: str, scheduler: str | None, steps: int, strength: float) -> Schedule:
        """All of `steps`, as the end of a schedule that is longer by 1 / strength. Fewer, if that lacks the levels."""
        longer = int(steps / min(strength, 0.999))
        if scheduler is None:
            return self._own_levels(sampler, longer, steps - 1)
        whole = self._whole(sampler, scheduler, longer)
        return _end_of(whole, max(1, round(steps * (len(whole) - 1) / longer)))

    def _whole(self, sampler: str, scheduler: str, steps: int) -> list[float]:
        if not TRAITS[sampler].skips_last_level:
            return self.schedule(scheduler, steps)
        *kept, _, end = self.schedule(scheduler, steps + 1)
        return [*kept, end]

    def _own_levels(self, sampler: str, steps: int, noised_to: int | None) -> Schedule:
        """webui's DDIM and UniPC, whose latents have unit variance, and end at a small sigma.

        An input gets the noise of one level, and is sampled from the level below. If that leaves no step, it takes one.
        """
        rising = np.unique(np.minimum(np.arange(0, 1000, max(1000 // steps, 1)) + 1, 999))
        count, rising = len(rising), rising if steps > 1 else np.array([1, 999])
        if noised_to is None:
            noised, top = None, 999 if sampler == "unipc" else rising[-1]
        else:
            count = min(max(noised_to, 1), len(rising) - 1)
            noised, top = self._sigmas_at([rising[count]])[0], rising[max(count - 1, 1)]
        sigmas = self._sigmas_at(np.linspace(top, 0, count + 1) if sampler == "unipc" else rising[rising <= top][::-1])
        spread = hypot(sigmas[0], 1)
        of_input = 1.0 if noised is None else spread / hypot(noised, 1)
        of_noise = spread if noised is None else noised * of_input
        return Schedule(sigmas, (sigmas[-1], sigmas[0]), of_noise, of_input, 1 / hypot(sigmas[-1], 1))

    def _sigmas_at(self, timesteps: ArrayLike) -> list[float]:
        """Between whole timesteps it is the signal's logarithm that is linear here, and not sigma's."""
        faded = np.interp(np.asarray(timesteps), _TIMESTEPS, np.log1p(np.exp(2 * self._logs)))
        return [float(sigma) for sigma in np.sqrt(np.expm1(faded))]


def _end_of(whole: Sequence[float], steps: int) -> Schedule:
    sigmas = whole[-steps - 1 :]
    return Schedule(sigmas, (whole[-1] or whole[-2], whole[0]), of_noise=sigmas[0])


def _beta_quantiles(shares: Doubles) -> Doubles:
    """Of Beta(0.6, 0.6), within 1e-7. Its lower half is tabulated by a power series, and the upper one mirrors it."""
    a, terms = 0.6, np.arange(40)
    powers = np.linspace(0, 0.5**a, 2000)  # of x. The distribution function is nearly linear in them
    series = np.cumprod([1, *(terms[1:] - a) / terms[1:]]) / (terms + a)
    below = powers * np.polyval(series[::-1], powers ** (1 / a))
    lower = np.interp(np.minimum(shares, 1 - shares), below / below[-1] / 2, powers) ** (1 / a)
    return np.where(shares <= 0.5, lower, 1 - lower)
