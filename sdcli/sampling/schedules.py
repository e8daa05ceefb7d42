"""The noise levels that a model was trained on, and those that a run visits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
_TIMESTEPS = np.arange(1000)

# From "Align Your Steps" (Sabour, Fidler and Kreis, 2024).
ALIGNED_SD = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
ALIGNED_SDXL = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)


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
        return [*dict.fromkeys(np.exp(self._schedule_logs(name, steps)).tolist()), 0.0]

    def _schedule_logs(self, name: str, steps: int) -> Doubles:
        highest, lowest, index = self._logs[-1], self._logs[0], np.arange(steps)
        match name:
            case "karras":
                return 7 * np.log(np.linspace(np.exp(highest / 7), np.exp(lowest / 7), steps))
            case "exponential":
                return np.linspace(highest, lowest, steps)
            case "ays":
                return np.interp(np.linspace(0, 1, steps), np.linspace(0, 1, len(self.aligned)), np.log(self.aligned))
        timesteps: dict[str, NDArray[Any]] = {
            "discrete": np.linspace(999, 0, steps),
            "sgm_uniform": np.linspace(999, 0, steps, endpoint=False),
            "simple": 999 - 1000 * index // steps,
            "lcm": 999 - 20 * (50 * index // steps),
        }
        return np.asarray(np.interp(timesteps[name], _TIMESTEPS, self._logs))

    def for_run(self, sampler: str, scheduler: str, steps: int, strength: float = 1.0) -> list[float]:
        """webui's sigmas for a run. Below full strength it is the end of the schedule, and at least one step."""
        if sampler == "dpm2":
            sigmas = self.schedule(scheduler, steps + 1)
            del sigmas[-2]
        else:
            sigmas = self.schedule(scheduler, steps)
        return sigmas[-int(steps * strength) - 2 :]

    def for_second_pass(self, sampler: str, scheduler: str, steps: int, strength: float) -> list[float]:
        """All of `steps`, as the end of a schedule that is longer by 1 / strength. Fewer, if that lacks the levels."""
        whole = int(steps / min(strength, 0.999))
        sigmas = self.for_run(sampler, scheduler, whole)
        return sigmas[-max(1, round(steps * (len(sigmas) - 1) / whole)) - 1 :]
