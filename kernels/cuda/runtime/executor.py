"""The CUDA back end."""

import os
import platform
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache, partial
from math import prod

import numpy as np

from sdcli.kernels.backend import Array, Duration, Loaded, Progress, Stage
from sdcli.kernels.cuda.plan.card import MIB, Card
from sdcli.kernels.cuda.plan.durations import durations
from sdcli.kernels.cuda.plan.elementwise import THREADS, WEIGHTED_SUM
from sdcli.kernels.cuda.plan.fit import JobPlan, plan_batch, plan_job, total_bytes
from sdcli.kernels.cuda.plan.launch import Block, Kernel, Launch, ceil_div
from sdcli.kernels.cuda.plan.stage import ANY_SIZE, BatchGraph, FusedGraph, StagePlan
from sdcli.kernels.cuda.plan.twins import Twins
from sdcli.kernels.cuda.runtime.downloads import TO_BYTES, Downloads
from sdcli.kernels.cuda.runtime.gpu import Gpu
from sdcli.kernels.cuda.runtime.memory import DeviceMemory, lay_out
from sdcli.kernels.cuda.runtime.program import CudaProgram
from sdcli.kernels.cuda.runtime.structs import encode
from sdcli.kernels.cuda.runtime.weights import load_weights, packing_kernels
from sdcli.kernels.errors import Error, MemoryShortage, PinningFailed
from sdcli.kernels.graph import Graph
from sdcli.kernels.host import available_bytes
from sdcli.kernels.levels import Levels, to_levels
from sdcli.kernels.weights import Floats, Stored

# Of the card's free memory, for kernels, captured launches and the desktop. Windows, also under WSL, slows to a crawl
# well before the card is full.
MARGIN = (700 if os.name == "nt" or "microsoft" in platform.release().lower() else 320) * MIB
RECENT = 16  # plans that are kept
KEPT_LAUNCHES = 8192  # in the programs that are kept. Each takes about 3.5 KiB of the card's memory
RESCALE, RESCALE_THREADS = Kernel.of("rescale.cu", "rescale", "Rescale"), 1024


class CudaPlanner:
    """Plans for a card, which need not be present."""

    def __init__(self, card: Card, budget: int, host_budget: int = ANY_SIZE) -> None:
        self.card, self.budget, self._host_bytes = card, budget, host_budget
        self._fuse = fuse = lru_cache(RECENT)(partial(FusedGraph, card))
        self._widen = widen = lru_cache(RECENT)(BatchGraph)
        self._twins = twins = Twins(RECENT)

        def graph_of(name: str, stage: Stage, graph: Graph) -> FusedGraph | BatchGraph:
            alone = fuse(name, graph, stage.method, stage.precision)
            return (
                alone if stage.pictures == 1 else widen(alone, replace(stage, graph=graph, leaner=None, spare_bytes=0))
            )

        def fit(named: tuple[tuple[str, Stage], ...], budget: int, host_budget: int) -> JobPlan:
            stages, graphs = dict(named), {name: stage.graph for name, stage in named}
            originals = {name: twins.original(graph) for name, graph in graphs.items()}
            if originals != graphs:  # only the fastest plans are shared, since the others depend on the patches' sizes
                fused = {name: graph_of(name, stage, originals[name]) for name, stage in named}
                if (job := twins.repatched(plan_batch(fused, stages, ANY_SIZE), graphs)) and job.memory.peak <= budget:
                    return job
            if all(stage.pictures == 1 for _, stage in named):
                return plan_job(fuse, stages, budget, host_budget)
            return plan_batch({name: graph_of(name, stage, stage.graph) for name, stage in named}, stages, budget)

        self._graph_of, self._fit = graph_of, lru_cache(RECENT)(fit)

    @property
    def name(self) -> str:
        return self.card.name

    def durations(self, plan: JobPlan) -> dict[str, Duration]:
        return durations(self.card, plan)

    def run_seconds(self, name: str, stage: Stage) -> float:
        return self._graph_of(name, stage, self._twins.original(stage.graph)).run_us / 1e6

    def plan(self, stages: Mapping[str, Stage]) -> JobPlan:
        # The host's free memory changes all the time and seldom matters, so it is kept out of the first key.
        plan = self._fit(key := tuple(stages.items()), self.budget, ANY_SIZE)
        if plan.memory.host and plan.memory.host > (host_budget := self._host_budget()):
            return self._fit(key, self.budget, host_budget)
        return plan

    def _host_budget(self) -> int:
        return self._host_bytes


class CudaBackend(CudaPlanner):
    def __init__(self, device: Gpu, max_bytes: int | None = None) -> None:
        super().__init__(device.card, 0)
        self._device, self._memory = device, DeviceMemory(device)
        weakref.finalize(self, self._memory.release).atexit = False
        self._max_bytes = ANY_SIZE if max_bytes is None else max_bytes
        self._free_bytes = -MARGIN
        self._unpinnable = ANY_SIZE  # the least that the host has refused to pin
        self._kernels: set[Kernel] = set()
        self._downloads = Downloads(device)
        self._prepared = weakref.WeakSet[StagePlan]()
        self._programs: dict[Hashable, CudaProgram] = {}
        self._stages_of = weakref.WeakKeyDictionary[JobPlan, Mapping[str, Stage]]()
        self._stored = frozenset[Stored]()  # of the last job planned
        self._measure_budget()

    def pin_ahead(self) -> None:
        """What the first load needs, for a thread to call during planning. Any failure is left for that load."""
        with suppress(Error):
            self._memory.ring.enough_for(ANY_SIZE)

    def plan(self, stages: Mapping[str, Stage]) -> JobPlan:
        stored = frozenset[Stored]().union(*(stage.graph.stored for stage in stages.values()))
        if stored.isdisjoint(self._stored):  # another model: the last one's plans would keep its file open
            self._forget_plans()
        self._stored = stored
        self._measure_budget()
        plan = super().plan(stages)
        if plan.memory.host >= self._unpinnable:
            with suppress(MemoryShortage):  # with no other plan, pinning is worth another try
                plan = self._fit(tuple(stages.items()), self.budget, self._unpinnable - 1)
        self._stages_of[plan] = dict(stages)
        return plan

    def _measure_budget(self) -> None:
        self._device.enter()
        free = max(self._device.free_bytes() + self._memory.card_bytes - MARGIN, 0)
        if abs(free - self._free_bytes) > MARGIN // 2:  # the margin absorbs less, so that plans stay the same
            self._free_bytes = free
        self.budget = min(self._free_bytes, self._max_bytes)

    def _host_budget(self) -> int:
        return available_bytes() + self._memory.host_bytes

    def _forget_plans(self) -> None:
        self._fuse.cache_clear()
        self._widen.cache_clear()
        self._twins.clear()
        self._fit.cache_clear()
        self._programs, self._stored = {}, frozenset()

    def close(self) -> None:
        self._forget_plans()
        self._memory.release()
        self._downloads.clear()

    def load(self, plan: JobPlan, progress: Progress | None = None) -> Loaded:
        while True:
            try:
                return self._load(plan, progress)
            except PinningFailed:
                if not (refused := plan.memory.host) or plan not in self._stages_of:
                    raise
                self._unpinnable = min(self._unpinnable, refused)
                if (plan := self.plan(self._stages_of[plan])).memory.host >= refused:
                    raise

    def _load(self, plan: JobPlan, progress: Progress | None) -> Loaded:
        self._device.enter()
        stages, start = plan.stages.values(), time.perf_counter()
        new = [stage for stage in stages if stage not in self._prepared]
        kernels = {launch.kernel for stage in new for launch in (*stage.hoisted, *stage.launches)}
        self._prepare(kernels | packing_kernels(r for stage in new for r in stage.layouts), progress)
        self._prepared.update(new)
        compile_s = time.perf_counter() - start

        memory = self._memory
        try:
            if plan.memory.host:  # that comes first, where the host pins little
                memory.ring.release()
            memory.make_room(plan, self.budget - plan.memory.peak)
            for slabs, wanted in ((memory.host_weights, plan.streamed), (memory.weights, plan.resident)):
                if missing := slabs.add(wanted):
                    memory.arena_owner = None
                    load_weights(self._device, missing, memory.arena.ptr, memory.ring, progress)
        except BaseException:
            memory.release()  # a half-written slab must not pass for a loaded one
            raise
        self._programs = {
            key: program for key, program in self._programs.items() if program.generation == memory.generation
        }

        start = time.perf_counter()
        programs = {name: self._program(stage, plan.swaps(name)) for name, stage in plan.stages.items()}
        return Loaded(plan, programs, compile_s + time.perf_counter() - start)

    def _prepare(self, kernels: Iterable[Kernel], progress: Progress | None = None) -> None:
        missing = []
        for kernel in {WEIGHTED_SUM, TO_BYTES, *kernels} - self._kernels:
            if self._device.has_built(kernel):  # threads would only pass Python's lock around
                self._device.prepare(kernel)
                self._kernels.add(kernel)
            else:
                missing.append(kernel)
        if not missing:
            return
        missing.sort(key=lambda kernel: "hopper" not in kernel.file)  # the slowest to build go first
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
        """Twins share one, since each one's weights take the other's place."""
        slabs = self._memory.weights.addresses, self._memory.host_weights.addresses
        places = [slabs[layout in plan.streamed].get(layout) for layout in plan.layouts]
        key = plan if swaps_weights else plan.original or plan, swaps_weights, *places
        program = self._programs.pop(key, None) or self._bind(plan, swaps_weights)
        self._programs[key] = program
        while len(self._programs) > 1 and sum(each.launches for each in self._programs.values()) > KEPT_LAUNCHES:
            del self._programs[next(iter(self._programs))]
        return program

    def _bind(self, plan: StagePlan, swaps_weights: bool) -> CudaProgram:
        base, reload_weights, weights = self._memory.arena.ptr, None, self._memory.weights.addresses
        if swaps_weights:
            weights = lay_out(plan.resident, base)
            base += total_bytes(plan.resident)
            reload_weights = partial(load_weights, self._device, weights, base, self._memory.ring) if weights else None
        addresses: dict[Block, int] = {layout: weights[layout] for layout in plan.resident}
        addresses |= {layout: self._memory.host_weights.addresses[layout] for layout in plan.streamed}
        if plan.original:
            addresses = {old: addresses[new] for old, new in zip(plan.original.layouts, plan.layouts, strict=True)}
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

    def start_download(self, array: Array) -> Callable[[], Floats]:
        try:
            return self._downloads.start(array)
        except PinningFailed:
            return partial(np.asarray, self.download(array))

    def start_bytes(self, picture: Array, black: float) -> AbstractContextManager[Levels | None]:
        if picture.shape[::3] != (1, 3):
            raise ValueError(f"{picture.shape} is not one picture in RGB")
        self._prepare([TO_BYTES])
        try:
            return self._downloads.start_bytes(picture, black)
        except PinningFailed:
            return nullcontext(to_levels(self.download(picture), black))

    def weighted_sum(self, *terms: tuple[float | Array, Array]) -> Array:
        self._device.enter()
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
        self._launch(Launch(WEIGHTED_SUM, (ceil_div(prod(shape), THREADS),), THREADS, fields))
        return out

    def rescale(self, values: Array, like: Array, amount: float) -> Array:
        self._device.enter()
        if values.shape != like.shape:
            raise ValueError("rescaling needs arrays of one shape")
        out, (images, *image) = self._device.empty(values.shape), values.shape
        arrays = {"values": values, "like": like, "out": out}
        fields = {name: self._device.address_of(array) for name, array in arrays.items()}
        self._launch(Launch(RESCALE, (images,), RESCALE_THREADS, {**fields, "amount": amount, "size": prod(image)}))
        return out

    def _launch(self, launch: Launch) -> None:
        if launch.kernel not in self._kernels:
            self._prepare([launch.kernel])
        self._device.launch(launch, encode(launch, lambda at: at.offset, self._device.encode_map))

    def synchronize(self) -> None:
        self._device.enter()
        self._device.synchronize()
