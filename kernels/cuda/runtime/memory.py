"""Who owns device memory: arenas, slabs of weights, and the caller's arrays."""

import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Self

from sdcli.kernels.cuda.plan.fit import JobPlan, total_bytes
from sdcli.kernels.cuda.plan.layouts import WeightLayout
from sdcli.kernels.cuda.runtime.gpu import Action, Gpu
from sdcli.kernels.errors import DeviceError

WORTH_KEEPING = 0.9  # of a slab's bytes still in use: another size may need a few weights packed another way


def lay_out(layouts: Sequence[WeightLayout], base: int) -> dict[WeightLayout, int]:
    return dict(zip(layouts, accumulate((layout.nbytes for layout in layouts), initial=base), strict=False))


class DeviceMemory:
    """All of one back end's memory, which its programs share."""

    def __init__(self, device: Gpu) -> None:
        self.device, self.pool = device, Pool(device)
        self.arena, self.host_arena = Arena(device), Arena(device, on_host=True)
        self.weights, self.host_weights = Slabs(device), Slabs(device, on_host=True)
        self.generation = 0  # captured launches hold addresses, so a program ends with its generation
        self.occupant: object = None  # the program whose hoisted results, or weights, the arena holds
        self.running = deque[Action]()

    def make_room(self, plan: JobPlan, slack: int) -> None:
        """Keep what earlier plans left, as far as `slack` spare bytes allow."""
        before = len(self.weights.addresses) + len(self.host_weights.addresses)
        self.pool.trim()
        slack -= self.weights.keep_for(plan.resident, slack)
        self.host_weights.keep_for(plan.streamed, 0)
        if len(self.weights.addresses) + len(self.host_weights.addresses) < before:
            self._next_generation()
        if not plan.arena_bytes <= self.arena.nbytes <= plan.arena_bytes + slack:
            self._next_generation()
            self.arena.resize(plan.arena_bytes)
        if self.host_arena.nbytes != plan.host_arena_bytes:
            self._next_generation()
            self.host_arena.resize(plan.host_arena_bytes)

    def release(self) -> None:
        self._next_generation()
        with suppress(DeviceError):  # a GPU that has failed refuses every call, and has said so once already
            for slabs, arena in ((self.weights, self.arena), (self.host_weights, self.host_arena)):
                slabs.keep_for([], 0)
                arena.resize(0)
        self.pool.trim()

    def _next_generation(self) -> None:
        self.generation += 1
        self.occupant = None


class Arena:
    def __init__(self, device: Gpu, on_host: bool = False) -> None:
        self._device, self._on_host = device, on_host
        self.address = self.nbytes = 0

    def resize(self, nbytes: int) -> None:
        if self.nbytes:
            self._device.free(self.address, self._on_host)
        self.address = self.nbytes = 0
        if nbytes:
            self.address, self.nbytes = self._device.allocate(nbytes, self._on_host), nbytes


class Slabs:
    """Weights, in one allocation for each network: the driver would round each of its own up to 2 MiB."""

    def __init__(self, device: Gpu, on_host: bool = False) -> None:
        self._device, self._on_host = device, on_host
        self._slabs: dict[int, list[WeightLayout]] = {}
        self.addresses: dict[WeightLayout, int] = {}

    def keep_for(self, wanted: Sequence[WeightLayout], slack: int) -> int:
        """Free the slabs that serve `wanted` badly. Gives the bytes kept in vain, which are at most `slack`."""
        needed, wasted = set(wanted), 0
        for base, layouts in list(self._slabs.items()):
            waste = total_bytes(layout for layout in layouts if layout not in needed)
            if waste <= min(slack - wasted, (1 - WORTH_KEEPING) * total_bytes(layouts)):
                wasted += waste
            else:
                self.free(base)
        return wasted

    def add(self, wanted: Sequence[WeightLayout]) -> list[WeightLayout]:
        """Make room for those that are missing, and give them."""
        networks = defaultdict[str, list[WeightLayout]](list)
        for layout in wanted:
            if layout not in self.addresses:
                networks[layout.name.partition(".")[0]].append(layout)
        for layouts in networks.values():
            base = self._device.allocate(total_bytes(layouts), self._on_host)
            self._slabs[base] = layouts
            self.addresses |= lay_out(layouts, base)
        return [layout for layouts in networks.values() for layout in layouts]

    def free(self, base: int) -> None:
        for layout in self._slabs.pop(base):
            del self.addresses[layout]
        self._device.free(base, self._on_host)


class Pool:
    """Arrays come and go at every step. All work is in one order, so a dropped one can be reused at once."""

    def __init__(self, device: Gpu) -> None:
        self._device = device
        self.idle = defaultdict[int, list[int]](list)
        weakref.finalize(self, _free_all, device, self.idle).atexit = False  # once its last array is gone too

    def array(self, shape: tuple[int, ...]) -> "DeviceArray":
        nbytes = 4 * prod(shape)
        address = self.idle[nbytes].pop() if self.idle[nbytes] else self._device.allocate(nbytes)
        return DeviceArray(address, shape, Lease(self, nbytes, address))

    def trim(self) -> None:
        _free_all(self._device, self.idle)


def _free_all(device: Gpu, idle: Mapping[int, list[int]]) -> None:
    with suppress(DeviceError):
        for addresses in [*idle.values()]:
            while addresses:
                device.free(addresses.pop())


@dataclass(eq=False)
class Lease:
    pool: Pool
    nbytes: int
    address: int

    def __del__(self) -> None:
        self.pool.idle[self.nbytes].append(self.address)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    lease: Lease

    @property
    def nbytes(self) -> int:
        return 4 * prod(self.shape)

    def __getitem__(self, images: slice, /) -> Self:
        kept, image_bytes = range(self.shape[0])[images], self.nbytes // self.shape[0]
        if kept.step != 1:
            raise ValueError("images must be neighbours")
        return type(self)(self.address + kept.start * image_bytes, (len(kept), *self.shape[1:]), self.lease)
