"""`plan`'s estimate beside the measured time of a picture, with and without a cap on memory.

python -m benchmarks.estimates [MODEL:SIDE[:CAP] ...]

MODEL is a file, demo, or sd1, sd2 or sdxl for seeded weights. Those are first written to a file, since swapped weights
are read again for each picture. The exit status is 1 if an estimate is more than 25% off.
"""

import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import sdcli
from benchmarks import common

JOBS = ["sd1:512", "sd1:512:1", "sd1:2048", "sd1:2048:2", "sdxl:1024", "sdxl:1024:6.5", "sdxl:1024:2"]
STAGES = ("text", "sampling", "decode")


@cache
def model_file(name: str, folder: str) -> str:
    if name not in ("sd1", "sd2", "sdxl"):
        return name
    return str(common.sdcli("convert", f"seeded:{name}", "-o", Path(folder, f"{name}.safetensors"))["path"])


def compare(model: str, side: int, cap: float | None) -> tuple[list[float], list[float]]:
    """The estimated and the measured seconds of each stage. The first picture only warms up."""
    with sdcli.Device(max_vram=cap) as device:
        engine = sdcli.load(model, device=device)
        request = sdcli.Request(prompt="a lighthouse", width=side, height=side, steps=20, seed=0)
        estimates = engine.job(request).estimate(device.backend.durations(engine.plan(request)))
        engine.generate(request).pictures[0].record()  # waits for the file's hash, which would compete for the CPU
        timings = engine.generate(request).report.timings
        return [estimates[stage] for stage in STAGES], [timings[f"{stage}_s"] for stage in STAGES]


def main() -> None:
    rows, worst = [], 0.0
    with TemporaryDirectory() as folder:
        for job in sys.argv[1:] or JOBS:
            name, side, *cap = job.split(":")
            estimated, measured = compare(model_file(name, folder), int(side), float(cap[0]) if cap else None)
            error = sum(estimated) / sum(measured) - 1
            worst = max(worst, abs(error))
            pairs = [*zip(estimated, measured, strict=True), (sum(estimated), sum(measured))]
            cells = [f"{1000 * ours:,.0f} / {1000 * real:,.0f}" for ours, real in pairs]
            rows.append([f"{Path(name).stem}, {side}x{side}", *(cap or ["none"]), *cells, f"{error:+.0%}"])
    print("Estimated / measured milliseconds, for 20 steps.\n")
    print(common.markdown(["Model and size", "Cap, GiB", "Text", "Sampling", "Decode", "Picture", "Error"], rows))
    sys.exit(worst > 0.25)


if __name__ == "__main__":
    main()
