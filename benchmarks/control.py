"""What a ControlNet or an IP-Adapter adds to a step, and both together under a cap on memory.

    python -m benchmarks.control [--cap GIB] [seeded:sd1] [seeded:sdxl]

Each time is the median of `sampling_s` over runs of 20 steps. The capped run is of the last model.
"""

import argparse
from statistics import median
from typing import Any

import numpy as np

import sdcli
from benchmarks.common import ROOT, markdown, psnr

RUNS, STEPS = 3, 20
PICTURE = ROOT / "docs" / "pictures" / "cat.webp"
COMMON = {"prompt": "a fox", "seed": 0, "steps": STEPS}


def cases(model: str) -> dict[str, dict[str, Any]]:
    control = {"control_net": model, "control_image": PICTURE}
    adapter = {"ip_adapter": f"{model}-plus", "clip_vision": "seeded:vit-h", "ip_adapter_image": PICTURE}
    return {
        "plain": {},
        "ControlNet at strength 0": control | {"control_strength": 0},
        "ControlNet": control,
        "ControlNet on half of the steps": control | {"control_end": 0.49},
        "ControlNet, `--control-mode control`": control | {"control_mode": "control"},
        "IP-Adapter Plus": adapter,
    }


def step_ms(engine: sdcli.Engine, case: dict[str, Any]) -> float:
    request = sdcli.Request(**COMMON | case)
    _warm_up, *seconds = (engine.generate(request).report.timings["sampling_s"] for _ in range(1 + RUNS))
    return 1000 * median(seconds) / STEPS


def measure(model: str) -> list[str]:
    engine = sdcli.load(model)
    plain, *others = (step_ms(engine, case) for case in cases(model).values())
    engine.device.close()
    return [f"{plain:.2f} ms", *(f"{ms:.2f} ms, {ms / plain:.3f}x" for ms in others)]


def capped(model: str, cap: float) -> str:
    both = cases(model)["ControlNet"] | cases(model)["IP-Adapter Plus"]

    def draw(max_vram: float | None) -> tuple[np.ndarray, sdcli.Report]:
        with sdcli.Device(max_vram=max_vram) as device:
            result = sdcli.load(model, device=device).generate(sdcli.Request(**COMMON | both | {"steps": 4}))
        return np.asarray(result.pictures[0].image, float), result.report

    (free, _), (lean, report) = draw(None), draw(cap)
    likeness = f"{psnr(free - lean):.1f} dB from the" if (free != lean).any() else "the same pixels as the"
    return f"{model} with both in {cap:g} GiB: peak {report.memory['peak_mib']:.0f} MiB, {likeness} uncapped run"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["seeded:sd1", "seeded:sdxl"])
    parser.add_argument("--cap", type=float, metavar="GIB", help="make only the capped run")
    options = parser.parse_args()
    if options.cap:
        print(capped(options.models[-1], options.cap))
    else:
        print(markdown(["Step", *options.models], zip(cases(""), *map(measure, options.models), strict=True)))
