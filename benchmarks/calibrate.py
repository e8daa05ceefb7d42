"""How near `auto` comes to the best choice for each layer, and the costs that would bring it nearer.

    python -m benchmarks.calibrate [--arch sm_86] [--save times.pickle]
    python -m benchmarks.calibrate --load times.pickle --fit         # needs SciPy and no GPU

Layers are timed where they stand in the network, with cold weights and their neighbours overlapping them: each kernel
logs the time at which its turn came. Round k gives every layer its k-th choice by estimate.
"""

import argparse
import pickle
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import markdown
from sdcli.kernels.cuda.plan import choose, estimates
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.launch import Kernel
from sdcli.kernels.cuda.plan.nodes import Product
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.graph import Graph
from sdcli.models.load import load_model

LOG_ENTRIES, REPLAYS = 2**13, 5


class Measured(NamedTuple):
    card: Card
    layers: dict[str, Counter[Problem]]  # of each network
    us: dict[Problem, dict[Choice, float]]


def open_logging(arch: str | None) -> tuple[Any, Any]:
    from cuda.bindings import driver as cu

    from sdcli.kernels.cuda.runtime.context import checked, open_context
    from sdcli.kernels.cuda.runtime.driver import Driver
    from sdcli.kernels.cuda.runtime.executor import CudaBackend

    class Logging(Driver):
        def __init__(self) -> None:
            super().__init__(open_context(0), arch)
            self.compiler = replace(self.compiler, flags=(f"-DLOG_TIMES={LOG_ENTRIES}",))
            self.log = self.allocate(8 * (LOG_ENTRIES + 1))

        def prepare(self, kernel: Kernel) -> None:
            super().prepare(kernel)
            _, variable, _ = cu.cuModuleGetGlobal(checked(cu.cuFuncGetModule(self.functions[kernel])), b"time_log")
            address = np.array([self.log.ptr], np.uint64)
            self.copy(int(variable), address.ctypes.data, 8)

    driver = Logging()
    return driver, CudaBackend(driver)


def launch_times(driver: Any, backend: Any, graph: Graph, plan: JobPlan) -> np.ndarray:
    rng, log = np.random.default_rng(0), np.zeros(LOG_ENTRIES + 1, np.int64)
    values = {name: rng.standard_normal(x.shape) + 99 * (name == "key_counts") for name, x in graph.inputs.items()}
    inputs = {name: backend.upload(array) for name, array in values.items()}
    program = backend.load(plan).programs["net"]
    for replay in range(2 * REPLAYS):
        if replay == REPLAYS:  # the clock has settled
            driver.copy(driver.log.ptr, log.ctypes.data, 8)
        program(**inputs)
    driver.copy(log.ctypes.data, driver.log.ptr, log.nbytes)
    driver.synchronize()
    times = np.sort(log[1 : 1 + REPLAYS * len(plan.stages["net"].launches)])
    return np.median(np.diff(times, append=times[-1]).reshape(REPLAYS, -1), axis=0) / 1e3


def ranked(card: Card, problem: Problem) -> list[Choice]:
    return sorted(choose.candidates(card, problem, "auto"), key=lambda c: estimates.total_us(card, problem, c))


def measure(arch: str | None, rounds: int) -> Measured:
    driver, backend = open_logging(arch)
    sd1, sdxl, card = load_model("seeded:sd1"), load_model("seeded:sdxl"), backend.card
    graphs = {
        "SD 1.5 step, 512x512": sd1.unet_graph(512, 512, 77),
        "SDXL step, 1024x1024": sdxl.unet_graph(1024, 1024, 77),
        "VAE decode, 512x512": sd1.decoder_graph(512, 512),
    }
    layers, samples = {}, defaultdict(lambda: defaultdict(list))
    for name, graph in graphs.items():
        fused = FusedGraph(card, "net", graph, "auto")
        problems = {out: Problem.of(node, out) for out, node in fused.nodes.items() if isinstance(node, Product)}
        rankings = {problem: ranked(card, problem) for problem in set(problems.values())}
        for rank in range(rounds):
            choices = {out: rankings[p][rank % len(rankings[p])] for out, p in problems.items()}
            plan, totals = JobPlan({"net": fused.plan(choices)}, {"net": 0}), Counter()
            for launch, us in zip(plan.stages["net"].launches, launch_times(driver, backend, graph, plan), strict=True):
                if launch.result in problems and launch.layer.method not in ("group affine", "moments"):
                    totals[launch.result] += float(us)
            for out, us in totals.items():
                samples[problems[out]][choices[out]].append(us)
        layers[name] = Counter(problems[out] for out in totals)
    return Measured(card, layers, {p: {c: median(us) for c, us in found.items()} for p, found in samples.items()})


def report(measured: Measured) -> str:
    rows = []
    for name, counts in measured.layers.items():
        ours, best = (np.zeros(len(counts)) for _ in range(2))
        for i, problem in enumerate(counts):
            us = measured.us[problem]
            ours[i], best[i] = us[next(c for c in ranked(measured.card, problem) if c in us)], min(us.values())
        times = np.array(list(counts.values()))
        within = f"{times[ours <= 1.03 * best].sum()} of {times.sum()}"
        excess = f"{times @ ours / (times @ best) - 1:.1%}"
        rows.append([name, f"{times @ ours:.0f}", f"{times @ best:.0f}", excess, within])
    return markdown(["Products of", "auto, us", "Best of each, us", "Excess", "Layers within 3%"], rows)


def fit(measured: Measured) -> str:
    """Errors count by how near a choice is to winning, and little if all of a layer's choices share them."""
    from scipy.optimize import least_squares

    family = "HOPPER" if measured.card.is_hopper else "PORTABLE"
    start = np.array(getattr(estimates, family), float)
    scale = np.maximum(start, [100, 0.1, 0.1, 10, 10, 0.1, 0.1, 1, 1, 100, 0.01, 0.01, 0.01, 100])

    def errors(scaled: np.ndarray) -> np.ndarray:
        setattr(estimates, family, estimates.Costs(*scaled * scale))
        found = [0.03 * (scaled - start / scale)]
        for problem, times in measured.us.items():
            us = np.array(list(times.values()))
            error = np.log([estimates.total_us(measured.card, problem, choice) for choice in times] / us)
            weight = (us.min() / us) ** 3
            found.append(weight * (error - 0.8 * np.average(error, weights=weight)))
        return np.concatenate(found)

    best = least_squares(errors, start / scale + 1e-3, bounds=(0, np.inf), loss="soft_l1", f_scale=0.05, diff_step=1e-3)
    errors(best.x)
    costs = (float(f"{cost:.3g}") for cost in (best.x * scale).round(4))
    return f"{family} = Costs({', '.join(f'{cost:g}' for cost in costs)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", metavar="sm_XX")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--load", type=Path, help="a file of your own from --save")
    parser.add_argument("--fit", action="store_true", help="print costs for kernels/cuda/plan/estimates.py")
    options = parser.parse_args()
    if options.load:
        measured = Measured(*pickle.loads(options.load.read_bytes()))
    else:
        measured = measure(options.arch, options.rounds)
    if options.save:
        options.save.write_bytes(pickle.dumps(tuple(measured)))
    print(f"{measured.card.name}\n\n{report(measured)}")
    if options.fit:
        print(f"\n{fit(measured)}\n\n{report(measured)}")


if __name__ == "__main__":
    main()
