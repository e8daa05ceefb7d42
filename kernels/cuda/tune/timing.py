"""Times each product's likeliest choices where it stands in a network.

There its weights are cold and its neighbours overlap it, as in real use. Each kernel logs the time at which its turn
came, and round k gives every layer its k-th choice by estimate.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import inf
from statistics import median
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cuda.bindings import driver as cu
from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.stage import FusedGraph, StagePlan
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.cuda.runtime.context import checked
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.kernels.cuda.tune.fitting import Times, ranked
from sdcli.kernels.graph import Graph, Tensor

if TYPE_CHECKING:
    from sdcli.kernels.cuda.runtime.driver import Driver

LOG_ENTRIES, WARM_UPS, REPLAYS = 2**14, 2, 3
FEWEST_ROUNDS = 3


class Timer:
    """Takes over a driver that has built no kernel yet."""

    def __init__(self, driver: "Driver") -> None:
        driver.compiler = replace(driver.compiler, flags=(f"-DLOG_TIMES={LOG_ENTRIES}",))
        self._driver, self._backend = driver, CudaBackend(driver)
        self._log = driver.allocate(8 * (1 + LOG_ENTRIES))

    def measure(
        self, graphs: list[Graph], rounds: int, progress: Progress, card: Card | None = None, seconds: float = inf
    ) -> Times:
        """`card` ranks the choices. Each graph's rounds end early once its share of `seconds` is spent."""
        card = card or self._driver.card
        fused = [FusedGraph(card, "tuning", graph, "auto", "fp16") for graph in graphs]
        rankings = {problem: ranked(card, problem) for each in fused for problem in set(each.problems.values())}
        plans = {each: list(_rounds(each, rankings, rounds)) for each in fused}

        kernels = {launch.kernel for each in fused for plan in plans[each] for launch in plan.launches}
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for done, _ in enumerate(pool.map(self._driver.compiler.binary_of, kernels), 1):
                progress("compiling", done, len(kernels))
        finally:
            pool.shutdown(cancel_futures=True)

        samples = defaultdict[Problem, defaultdict[Choice, list[float]]](lambda: defaultdict(list))
        deadline, seconds_per_flop = monotonic(), seconds / sum(graph.flop for graph in graphs)
        for index, (graph, each) in enumerate(zip(graphs, fused, strict=True)):
            deadline += seconds_per_flop * graph.flop
            for done, plan in enumerate(plans[each], 1):
                for out, us in self._product_us(plan).items():
                    samples[each.problems[out]][plan.choices[out]].append(us)
                progress("measuring", index * rounds + done, len(graphs) * rounds)
                if done >= FEWEST_ROUNDS and monotonic() > deadline:
                    break
        self._backend.close()
        return {problem: {choice: median(us) for choice, us in found.items()} for problem, found in samples.items()}

    def _product_us(self, plan: StagePlan) -> dict[Tensor, float]:
        """Of those that are not hoisted."""
        totals = dict.fromkeys(plan.choices, 0.0)
        for launch, us in zip(plan.launches, self.launch_us(plan), strict=True):
            if launch.result in totals:
                totals[launch.result] += us
        return {out: float(us) for out, us in totals.items() if us}

    def launch_us(self, plan: StagePlan) -> list[float]:
        """From each launch's start to the next one's. The last gets 0."""
        rng, log = np.random.default_rng(0), np.zeros(1 + LOG_ENTRIES, np.int64)
        program = self._backend.load(JobPlan({"tuning": plan}, {"tuning": 0})).programs["tuning"]
        for function in self._driver.functions.values():
            _, variable, _ = cu.cuModuleGetGlobal(checked(cu.cuFuncGetModule(function)), b"time_log")
            self._write(int(variable), np.array([self._log.ptr]))
        inputs = {
            name: self._backend.upload(rng.standard_normal(x.shape, np.float32) + 99 * (name == "key_counts"))
            for name, x in plan.graph.inputs.items()
        }
        for replay in range(-WARM_UPS, REPLAYS):
            if replay == 0:  # the clock has settled
                self._write(self._log.ptr, log[:1])
            program(**inputs)
        self._driver.copy(log.ctypes.data, self._log.ptr, log.nbytes)
        self._driver.synchronize()
        starts = np.sort(log[1 : 1 + REPLAYS * len(plan.launches)]).reshape(REPLAYS, -1)
        return list(np.median(np.diff(starts, append=starts[:, -1:]), axis=0) / 1e3)

    def _write(self, address: int, values: NDArray[np.int64]) -> None:
        self._driver.copy(address, values.ctypes.data, values.nbytes)


def _rounds(fused: FusedGraph, rankings: Mapping[Problem, list[Choice]], rounds: int) -> Iterator[StagePlan]:
    for rank in range(rounds):
        yield fused.plan({out: rankings[p][rank % len(rankings[p])] for out, p in fused.problems.items()})
