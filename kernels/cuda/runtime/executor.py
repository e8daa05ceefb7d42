"""The CUDA back end."""

import os
import time
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import lru_cache, partial
from math import prod

import numpy as np
import psutil

from sdcli.kernels.backend import Array, Loaded, Progress, Stage
from sdcli.kernels.cuda.plan.card import MIB, Card
from sdcli.kernels.cuda.plan.elementwise import THREADS, WEIGHTED_SUM
from sdcli.kernels.cuda.plan.fit import JobPlan, plan_job, total_bytes
from sdcli.kernels.cuda.plan.launch import Block, Kernel, Launch, ceil_div
from sdcli.kernels.cuda.plan.stage import ANY_SIZE, FusedGraph, StagePlan
from sdcli.kernels.cuda.runtime.gpu import Gpu
from sdcli.kernels.cuda.runtime.memory import DeviceMemory, lay_out
from sdcli.kernels.cuda.runtime.program import CudaProgram
from sdcli.kernels.cuda.runtime.structs import encode
from sdcli.kernels.cuda.runtime.weights import load_weights, packing_kernels
from sdcli.kernels.weights import Floats

MARGIN = 320 * MIB  # of the free memory, for kernels, captured launches and the desktop
RECENT = 16  # plans and programs


class CudaPlanner:
    """Plans for a card, which need not be present."""

    def __init__(self, card: Card, budget: int, host_budget: int = ANY_SIZE) -> None:
        self.card, self.budget = card, budget
        graphs = lru_cache(RECENT)(partial(FusedGraph, card))
        self._plan = lru_cache(RECENT)(lambda stages: plan_job(graphs, dict(stages), budget, host_budget))

    @property
    def name(self) -> str:
        return self.card.name

    def plan(self, stages: Mapping[str, Stage]) -> JobPlan:
        return self._plan(tuple(stages.items()))


class CudaBackend(CudaPlanner):
    def __init__(self, device: Gpu, max_bytes: int | None = None) -> None:
        free = max(device.free_bytes() - MARGIN, 0)
        budget = free if max_bytes is None else min(free, max_bytes)
        super().__init__(device.card, budget, psutil.virtual_memory().available)
        self._device, self._memory = device, DeviceMemory(device)
        weakref.finalize(self, self._memory.release).atexit = False
        self._kernels: set[Kernel] = set()
        self._programs: dict[tuple[StagePlan, bool], CudaProgram] = {}

    def load(self, plan: JobPlan, progress: Progress | None = None) -> Loaded:
        self._device.enter()
        stages, start = plan.stages.values(), time.perf_counter()
        new = [stage for stage in stages if (stage, plan.swaps_weights) not in self._programs]
        kernels = {launch.kernel for stage in new for launch in (*stage.hoisted, *stage.launches)}
        self._prepare(kernels | packing_kernels(r for stage in new for r in stage.layouts), progress)
        compile_s = time.perf_counter() - start

        memory = self._memory
        try:
            memory.make_room(plan, self.budget - plan.memory.peak)
            for slabs, wanted in ((memory.weights, plan.resident), (memory.host_weights, plan.streamed)):
                if missing := slabs.add(wanted):
                    memory.arena_owner = None
                    load_weights(self._device, missing, memory.arena.ptr, progress)
        except BaseException:
            memory.release()  # a half-written slab must not pass for a loaded one
            raise
        self._programs = {
            key: program for key, program in self._programs.items() if program.generation == memory.generation
        }

        start = time.perf_counter()
        programs = {name: self._program(stage, plan.swaps_weights) for name, stage in plan.stages.items()}
        return Loaded(programs, compile_s + time.perf_counter() - start)

    def _prepare(self, kernels: Iterable[Kernel], progress: Progress | None = None) -> None:
        # The slowest to build go first.
        missing = sorted({WEIGHTED_SUM, *kernels} - self._kernels, key=lambda kernel: "hopper" not in kernel.file)
        if not missing:
            return
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for done, future in enumerate(as_completed(pool.submit(self._device.prepare, k) for k in missing), 1):
                future.result()
                if progress:
                    progress("compiling", done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)
        self._kernels.update(missing)

    def _program(self, plan: StagePlan, swaps_weights: bool) -> CudaProgram:
        program = self._programs.pop((plan, swaps_weights), None) or self._bind(plan, swaps_weights)
        self._programs[plan, swaps_weights] = program
        if len(self._programs) > RECENT:
            del self._programs[next(iter(self._programs))]
        return program

    def _bind(self, plan: StagePlan, swaps_weights: bool) -> CudaProgram:
        base, reload_weights, weights = self._memory.arena.ptr, None, self._memory.weights.addresses
        if swaps_weights:
            weights = lay_out(plan.resident, base)
            base += total_bytes(plan.resident)
            reload_weights = partial(load_weights, self._device, weights, base) if weights else None
        addresses: dict[Block, int] = {layout: weights[layout] for layout in plan.resident}
        addresses |= {layout: self._memory.host_weights.addresses[layout] for layout in plan.streamed}
        addresses |= {block: base + offset for block, offset in plan.offsets.items()}
        addresses |= {block: self._memory.host_arena.ptr + offset for block, offset in plan.host_offsets.items()}
        return CudaProgram(self._memory, plan, addresses, reload_weights)

    def upload(self, values: Floats) -> Array:
        self._device.enter()
        values, array = np.ascontiguousarray(values, np.float32), self._device.empty(values.shape)
        self._device.copy(self._device.address_of(array), values.ctypes.data, values.nbytes)
        return array

    def download(self, array: Array) -> Floats:
        self._device.enter()
        values = np.empty(array.shape, np.float32)
        self._device.copy(values.ctypes.data, self._device.address_of(array), values.nbytes)
        self._device.synchronize()
        return values

    def weighted_sum(self, *terms: tuple[float | Array, Array]) -> Array:
        self._device.enter()
        if not self._kernels:
            self._prepare([])
        shape = terms[0][1].shape
        if any(not isinstance(x, int | float) and x.shape != shape for term in terms for x in term):
            raise ValueError("a weighted sum needs arrays of one shape")
        out, address_of = self._device.empty(shape), self._device.address_of
        fields: dict[str, object] = dict(
            terms=[address_of(array) for _, array in terms],
            masks=[0 if isinstance(weight, int | float) else address_of(weight) for weight, _ in terms],
            weights=[weight if isinstance(weight, int | float) else 0 for weight, _ in terms],
            out=address_of(out), count=len(terms), size=prod(shape),
        )  # fmt: skip
        launch = Launch(WEIGHTED_SUM, (ceil_div(prod(shape), THREADS),), THREADS, fields)
        self._device.launch(launch, encode(launch, lambda at: at.offset, self._device.encode_map), early=False)
        return out

    def synchronize(self) -> None:
        self._device.enter()
        self._device.synchronize()
