"""A back end's large allocations: the arena that all its programs compute in, and slabs of weights."""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from types import SimpleNamespace

from sdcli.kernels.cuda.plan.fit import JobPlan, total_bytes
from sdcli.kernels.cuda.plan.layouts import Matrix, WeightLayout
from sdcli.kernels.cuda.runtime.gpu import Action, Allocation, Gpu
from sdcli.kernels.cuda.runtime.ring import RingMemory
from sdcli.kernels.errors import DeviceError

MOST_WASTE = 0.1  # of a slab that is kept, in weights that the plan does not use in any form
EMPTY: Allocation = SimpleNamespace(ptr=0, size=0)


def lay_out(layouts: Sequence[WeightLayout], base: int) -> dict[WeightLayout, int]:
    return dict(zip(layouts, accumulate((layout.nbytes for layout in layouts), initial=base), strict=False))


class DeviceMemory:
    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.arena = self.host_arena = EMPTY
        self.weights, self.host_weights = Slabs(device), Slabs(device, on_host=True)
        self.ring = RingMemory(device)
        self.generation = 0  # rises whenever memory is freed: programs of an earlier one hold dead addresses
        self.arena_owner: object = None  # the program whose hoisted results, or weights, are in the arena
        self.in_flight = deque[Action]()  # for each recent run, a way to wait for it

    @property
    def card_bytes(self) -> int:
        return self.arena.size + self.weights.nbytes

    @property
    def host_bytes(self) -> int:
        return self.host_arena.size + self.host_weights.nbytes

    def make_room(self, plan: JobPlan, slack: int) -> None:
        """Keep what earlier plans left, as far as `slack` spare bytes allow."""
        before = len(self.weights.addresses) + len(self.host_weights.addresses)
        self.device.free_idle_arrays()
        slack -= self.weights.keep_for(plan.resident, slack)
        self.host_weights.keep_for(plan.streamed, 0)
        if len(self.weights.addresses) + len(self.host_weights.addresses) < before:
            self._next_generation()
        if not plan.arena_bytes <= self.arena.size <= plan.arena_bytes + slack:
            self._next_generation()
            self.arena = EMPTY  # the old one goes first
            self.arena = self.device.allocate(plan.arena_bytes)
        if self.host_arena.size != plan.host_arena_bytes:
            self._next_generation()
            self.host_arena = EMPTY
            self.host_arena = self.device.allocate(plan.host_arena_bytes, on_host=True)

    def release(self) -> None:
        with suppress(DeviceError):  # a GPU that has failed refuses every call, and has said so once already
            self._next_generation()
            self.weights.keep_for([], 0)
            self.host_weights.keep_for([], 0)
            self.arena = self.host_arena = EMPTY
            self.ring.release()
            self.device.free_idle_arrays()

    def _next_generation(self) -> None:
        self.generation += 1
        self.arena_owner = None
        self.device.synchronize()


class Slabs:
    """Weights, in one allocation for each network: the driver would round each of its own up to 2 MiB."""

    def __init__(self, device: Gpu, on_host: bool = False) -> None:
        self._device, self._on_host = device, on_host
        self._slabs: dict[Allocation, list[WeightLayout]] = {}
        self.addresses: dict[WeightLayout, int] = {}
        self._unwritten: dict[WeightLayout, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(slab.size for slab in self._slabs)

    def keep_for(self, wanted: Sequence[WeightLayout], slack: int) -> int:
        """Free the slabs that `wanted` has little use for. Gives the unused bytes that stay, at most `slack`."""
        needed, wasted = set(wanted), 0
        self._hand_over(wanted, needed)
        convs = cache(lambda: {layout.convs for layout in wanted if isinstance(layout, Matrix)})
        for slab, layouts in list(self._slabs.items()):
            unused = [layout for layout in layouts if layout not in needed]
            # Another picture size may want a weight packed another way, and the next one this way again.
            foreign = (layout for layout in unused if not (isinstance(layout, Matrix) and layout.convs in convs()))
            if total_bytes(foreign) <= MOST_WASTE * slab.size and total_bytes(unused) <= slack - wasted:
                wasted += total_bytes(unused)
                continue
            self._device.synchronize()
            for layout in self._slabs.pop(slab):
                del self.addresses[layout]
                self._unwritten.pop(layout, None)
        return wasted

    def _hand_over(self, wanted: Sequence[WeightLayout], needed: set[WeightLayout]) -> None:
        """A weight with other patches takes the place of the one before it."""
        heirs = {(layout.stored, layout.nbytes): layout for layout in wanted if layout not in self.addresses}
        for layouts in self._slabs.values() if heirs else ():
            for index, old in enumerate(layouts):
                if old not in needed and (heir := heirs.pop((old.stored, old.nbytes), None)):
                    layouts[index] = heir
                    self.addresses[heir] = self._unwritten[heir] = self.addresses.pop(old)

    def add(self, wanted: Sequence[WeightLayout]) -> dict[WeightLayout, int]:
        """Allocate those that are missing. Gives the addresses of all that must now be loaded."""
        networks = defaultdict[str, list[WeightLayout]](list)
        added, self._unwritten = self._unwritten, {}
        for layout in wanted:
            if layout not in self.addresses:
                networks[layout.stored.name.partition(".")[0]].append(layout)
        for layouts in networks.values():
            slab = self._device.allocate(total_bytes(layouts), self._on_host)
            self._slabs[slab] = layouts
            added |= lay_out(layouts, slab.ptr)
            self.addresses |= added
        return added
