"""All that the back end asks of a GPU. It is narrow so that the tests can put an emulator behind it."""

from collections.abc import Callable
from typing import Protocol

from sdcli.kernels.backend import Array
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import Kernel, Launch, TensorMap

Action = Callable[[], None]


class Allocation(Protocol):
    """Memory that is freed when the last reference to it goes."""

    ptr: int
    size: int


class Gpu(Protocol):
    """Copies and launches run in the order given, and may return before they are done."""

    card: Card

    def enter(self) -> None:
        """Make the device usable from this thread."""

    def free_bytes(self) -> int:
        """Counts the memory of our arrays as free, since plans count it as needed."""

    def allocate(self, nbytes: int, on_host: bool = False) -> Allocation:
        """Kernels and copies can reach either kind of memory. Synchronize before dropping it."""

    def pin(self, nbytes: int) -> Allocation:
        """Host memory like `allocate`'s, if the host surely has that much. Other threads go on meanwhile."""

    def empty(self, shape: tuple[int, ...]) -> Array:
        """A float32 array. It may be dropped while work on it is pending."""

    def address_of(self, array: Array) -> int:
        """Raises ValueError unless that is a contiguous array of this device."""

    def free_idle_arrays(self) -> None:
        """The memory of dropped arrays is kept for new ones, until this call."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """A pageable source may be reused at once. A pageable target is complete after synchronize()."""

    def prefetch(self, target: int, source: int, nbytes: int) -> Action:
        """A copy that starts after the work so far and runs beside what follows. Call the result to wait for it."""

    def has_built(self, kernel: Kernel) -> bool:
        """Then preparing it is quick."""

    def prepare(self, kernel: Kernel) -> None:
        """Build and load a kernel. Several threads may do so at once."""

    def encode_map(self, tensor_map: TensorMap, address: int) -> bytes: ...

    def launch(self, launch: Launch, argument: bytes, early: bool = True) -> None:
        """`early` lets it start before the previous kernel has ended (programmatic dependent launch)."""

    def capture(self, work: Action) -> Action:
        """Records the launches that `work` makes, and gives a way to replay them."""

    def milliseconds(self, work: Action) -> float: ...

    def record_event(self) -> Action:
        """Gives a way for the host to wait for the work given so far."""

    def synchronize(self) -> None: ...
