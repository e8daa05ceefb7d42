"""Times each product's likeliest choices where it stands in a network.

There its weights are cold and its neighbours overlap it, as in real use. Each kernel logs the time at which its turn
came, and round k gives every layer its k-th choice by estimate.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import numpy as np
from numpy.typing import NDArray

from cuda.bindings import driver as cu
from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.stage import FusedGraph, StagePlan
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.cuda.runtime.context import checked
from sdcli.kernels.cuda.runtime.driver import Driver
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.kernels.cuda.tune.fitting import Times, ranked
from sdcli.kernels.graph import Graph

LOG_ENTRIES, REPLAYS = 2**14, 3
NOT_OF_THE_CHOICE = ("group affine", "moments")


class Timer:
    """Takes over a driver that has built no kernel yet."""

    def __init__(self, driver: Driver) -> None:
        driver.compiler = replace(driver.compiler, flags=(f"-DLOG_TIMES={LOG_ENTRIES}",))
        self._driver, self._backend = driver, CudaBackend(driver)
        self._log = driver.allocate(8 * (1 + LOG_ENTRIES))

    def measure(self, graphs: list[Graph], rounds: int, progress: Progress) -> Times:
        card = self._driver.card
        fused = [FusedGraph(card, "tuning", graph, "auto", "fp16") for graph in graphs]
        rankings = {problem: ranked(card, problem) for each in fused for problem in set(each.problems.values())}
        plans = [(each, plan) for each in fused for plan in _rounds(each, rankings, rounds)]

        kernels = {launch.kernel for _, plan in plans for launch in plan.launches}
        with ThreadPoolExecutor() as pool:
            for done, _ in enumerate(pool.map(self._driver.compiler.binary_of, kernels), 1):
                progress("compiling", done, len(kernels))

        samples = defaultdict[Problem, defaultdict[Choice, list[float]]](lambda: defaultdict(list))
        for done, (each, plan) in enumerate(plans, 1):
            totals = dict.fromkeys(each.problems, 0.0)
            for launch, us in zip(plan.launches, self.launch_us(plan), strict=True):
                if launch.result in totals and launch.layer and launch.layer.method not in NOT_OF_THE_CHOICE:
                    totals[launch.result] += us
            for out, us in totals.items():
                if us:  # the others were hoisted
                    samples[each.problems[out]][plan.choices[out]].append(us)
            progress("measuring", done, len(plans))
        self._backend.close()
        return {problem: {choice: median(us) for choice, us in found.items()} for problem, found in samples.items()}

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
        for replay in range(-2, REPLAYS):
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
