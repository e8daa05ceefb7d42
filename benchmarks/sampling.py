"""What prompts that change, guidance rescaling and other noise cost, as shares of the plain sampling time.

    python -m benchmarks.sampling [MODEL ...]

The cases take turns on one loaded model. Each figure is the median of `sampling_s` over its runs of 20 steps.
"""

import sys
from statistics import median
from time import sleep
from typing import Any

import sdcli
from benchmarks.common import markdown

RUNS = 15
REST_S = 0.2  # before each, or a case would inherit the clock that the one before it left
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "`--cfg-rescale 0.7`": {"cfg_rescale": 0.7},
    "`[a:b:0.5]`": {"prompt": "a [fox:frog:0.5]"},
    r"`[a\|b]`": {"prompt": "a [fox|frog]"},
    "`a AND b`": {"prompt": "a fox AND a frog"},
    "`unipc`": {"sampler": "unipc"},
    "`dpm++2m_sde`, Brownian": {"sampler": "dpm++2m_sde", "sde_noise": "brownian"},
}


def measure(model: str, **common: Any) -> list[str]:
    engine = sdcli.load(model)
    requests = [
        sdcli.Request(**{"prompt": "a fox", "seed": 0, "steps": 20, **common, **case}) for case in CASES.values()
    ]

    def sampling_s(request: sdcli.Request) -> float:
        sleep(REST_S)
        return engine.generate(request).report.timings["sampling_s"]

    _warm_up, *rounds = ([*map(sampling_s, requests)] for _ in range(1 + RUNS))
    plain, *others = map(median, zip(*rounds, strict=True))
    engine.device.close()
    return [f"{1000 * plain:.1f} ms", *(f"{seconds / plain:.3f}x" for seconds in others)]


if __name__ == "__main__":
    models = sys.argv[1:] or ["seeded:sd1", "seeded:sdxl"]
    print(markdown(["Sampling", *models], zip(CASES, *map(measure, models), strict=True)))
