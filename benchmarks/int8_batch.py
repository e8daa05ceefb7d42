"""Pictures a second in a batch, in fp16 and in int8: seeded SDXL, 1024x1024, 20 Euler steps with guidance.

    python -m benchmarks.int8_batch [--pictures N] [--batch-size N] [--arch sm_XX]

Each precision has a process of its own, and each picture a prompt. The rate is over the wall time of `stream_many` less
its report's `load_s` and `compile_s`: from prompts to pixels on the host. The UNet's weights are those of a plan for its
stage alone.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any

from benchmarks.common import markdown
from sdcli import Report, Request, load


def measure(precision: str, pictures: int, size: int, **loading: Any) -> tuple[Report, float, float]:
    """The report, pictures a second, and the MiB of the UNet's weights."""
    settings = {"width": size, "height": size, "steps": 20, "sampler": "euler", "cfg_scale": 7, "precision": precision}
    requests = [Request(prompt=f"a lighthouse with {seed} windows", seed=seed, **settings) for seed in range(pictures)]
    engine, report, start = load(**loading), Report(), perf_counter()
    for outcome in engine.stream_many(requests):
        outcome.picture(report)
    seconds = perf_counter() - start - report.timings["load_s"] - report.timings["compile_s"]
    unet = engine.device.backend.plan({"sampling": engine.job(requests[0]).stages["sampling"]})
    return report, pictures / seconds, unet.memory.weights / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pictures", type=int, default=8)
    parser.add_argument("--batch-size", type=int, help="default: the planner's")
    parser.add_argument("--model", default="seeded:sdxl")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--arch")
    given, rows = parser.parse_args(), []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = {each: pool.submit(measure, each, **vars(given)).result() for each in ("fp16", "int8")}
    for precision, (report, rate, mib) in results.items():
        parts = (
            f"{1000 * report.timings[f'{part}_s'] / given.pictures:.1f}" for part in ("text", "sampling", "decode")
        )
        weights, loading = f"{mib:,.0f} ({mib / results['fp16'][2]:.2f}x)", f"{report.timings['load_s']:.2f}"
        rows.append([precision, str(report.int8_layers), f"{rate:.2f}", "; ".join(parts), weights, loading])
    header = ["Precision", "INT8 layers", "Pictures a second", "Text; sampling; decode, ms", "UNet, MiB", "Loading, s"]
    print(f"{report.device}\n\n{markdown(header, rows)}")


if __name__ == "__main__":
    main()
