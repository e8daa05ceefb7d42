"""Time and memory of whole pictures: under each convolution method, and under a cap.

python -m benchmarks.memory
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import difference, markdown, psnr, sdcli
from sdcli.kernels.cuda.plan.card import GIB
from sdcli.kernels.cuda.runtime.context import open_context
from sdcli.kernels.cuda.runtime.driver import Driver

METHODS = ("auto", "im2col", "direct", "implicit")
SIZES = [("sd1", 512, 768), ("sd1", 768, 1024), ("sdxl", 1024, 1280)]
CAPS = [("sdxl", 1024, 1024, 2), ("sdxl", 1024, 1024, 6.5), ("sd1", 2048, 2048, 2)]


def draw(folder: Path, model: str, width: int, height: int, *options: object) -> Any:
    """Two pictures, so that no time is that of a first run alone."""
    request = ["-m", f"seeded:{model}", "-p", "a lighthouse", "-s", 0, "-W", width, "-H", height, "--steps", 20]
    return sdcli("txt2img", *request, "-b", 2, "-o", folder, *options)


def method_table(folder: Path) -> str:
    rows = []
    for model, width, height in SIZES:
        for method in METHODS:
            result = draw(folder, model, width, height, "--conv-method", method)
            cells = [f"{model}, {width}x{height}", method]
            for stage in ("sampling", "decode"):
                cells += [f"{500 * result['timings'][f'{stage}_s']:.1f}", f"{result['memory'][f'{stage}_mib']:,.0f}"]
            rows.append(cells)
    return markdown(["Model and size", "Method", "20 steps, ms", "Their MiB", "Decode, ms", "Its MiB"], rows)


def cap_table(folder: Path) -> str:
    rows = []
    for *job, cap in CAPS:
        free, capped = draw(folder, *job), draw(folder, *job, "--max-vram", cap)
        agreement = f"{psnr(difference(free['images'][0]['path'], capped['images'][0]['path'])):.1f}"
        for result, limit, decibels in ((free, "none", ""), (capped, str(cap), agreement)):
            step_ms = 1000 * result["timings"]["sampling_s"] / result["steps"]
            cells = [f"{result['memory']['peak_mib']:,.0f}", f"{step_ms:.1f}", decibels]
            rows.append(["{}, {}x{}".format(*job), limit, *cells, "; ".join(result["concessions"])])
    return markdown(["Model and size", "Cap, GiB", "Peak MiB", "Step, ms", "dB against no cap", "Given up"], rows)


def copy_rates() -> str:
    driver = Driver(open_context(0), None)
    target, card, host = (driver.allocate(GIB, on_host) for on_host in (False, False, True))
    within, across = (
        min(driver.milliseconds(partial(driver.copy, target.ptr, source.ptr, GIB)) for _ in range(5)) / 1000
        for source in (card, host)
    )
    return f"{driver.card.name}: a copy reads and writes {2 / within:,.0f} GiB/s; the bus moves {1 / across:.1f} GiB/s."


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for table in (method_table, cap_table):
            print(table(Path(scratch)), end="\n\n", flush=True)
    print(copy_rates())
