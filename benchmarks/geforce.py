"""Whole networks on a model of a GeForce: a Hopper card held to its matrix rates and blocks (see stand_in.py).

    python -m benchmarks.geforce [--json] [--arch sm_86] [--int8] [WORK ...]

The figure is textbook operations a second, over the stand-in's measured peak with fp32 sums.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

from benchmarks.common import markdown
from benchmarks.stand_in import CLOCKS, StandIn
from sdcli.bench.networks import measure
from sdcli.kernels.backend import Precision, Stage
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.kernels.graph import Graph
from sdcli.models.load import load_model

SUMS = {"float": "fp32", "u32": "fp16", "int": "integer"}
WORK = ["sd1:512x512", "sd1:512x768", "sdxl:1024x1024", "sdxl:832x1216", "vae:512x512", "vae:1024x1024"]


@cache
def seeded(name: str) -> Any:
    return load_model(f"seeded:{name}")


def graph_of(work: str) -> Graph:
    name, size = work.split(":")
    width, height = map(int, size.split("x"))
    return seeded("sd1").decoder_graph(height, width) if name == "vae" else seeded(name).unet_graph(height, width, 77)


def proven_peak(card: StandIn, int8: bool) -> float:
    """Operations a second with fp32 sums, once a bare loop has shown a GeForce's rates."""
    loops = {(sums, warps): card.bare_loop(sums, warps) for sums in CLOCKS if int8 or sums != "int" for warps in (1, 2)}
    for (sums, warps), (clocks, rate) in loops.items():
        line = f"sm_{card.card.arch}, {SUMS[sums]} sums, {warps} warps for each scheduler"
        print(f"{line}: {clocks:.1f} clocks, {rate / 1e12:.1f} TFLOP/s", file=sys.stderr)
        if not abs(clocks / CLOCKS[sums] - 1) <= 0.1:
            raise SystemExit(f"A GeForce takes {CLOCKS[sums]}, so this card is no stand-in for one.")
    return max(rate for (sums, _), (_, rate) in loops.items() if sums == "float")


def rows_of(arch: str, works: list[str], int8: bool) -> Iterator[dict[str, Any]]:
    card = StandIn(arch)
    peak, backend = proven_peak(card, int8), CudaBackend(card)
    precisions: list[Precision] = ["fp16", "int8"] if int8 else ["fp16"]
    for work, precision in product(works, precisions):
        graph, name = graph_of(work), work.replace(":", "+int8:") if precision == "int8" else work
        ms = measure(backend, work, Stage(graph, precision=precision), lambda *_: None, profile=False).ms
        yield {"arch": arch, "work": name, "ms": round(ms, 2), "of_peak": round(graph.flop / ms * 1e3 / peak, 3)}
    backend.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=WORK, help="sd1, sdxl or vae, then :WIDTHxHEIGHT")
    parser.add_argument("--arch", action="append", choices=["sm_86", "sm_75"], help="default: both")
    parser.add_argument("--int8", action="store_true", help="each work in eight bits too; with --arch sm_86")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = [row for arch in options.arch or ["sm_86", "sm_75"] for row in rows_of(arch, options.work, options.int8)]
    table = markdown(["Architecture", "Work", "ms", "Of peak"], ([*map(str, row.values())] for row in rows))
    print(json.dumps({"rows": rows}) if options.json else table)


if __name__ == "__main__":
    main()
