"""All that the back end asks of a GPU. It is narrow so that the tests can put an emulator behind it."""

from collections.abc import Callable
from typing import Protocol

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import Kernel, Launch, TensorMap

Action = Callable[[], None]


class Gpu(Protocol):
    """Copies and launches run in the order given, and may return before they are done."""

    card: Card

    def enter(self) -> None:
        """Make the device usable from this thread."""

    def free_bytes(self) -> int: ...

    def allocate(self, nbytes: int, on_host: bool = False) -> int:
        """Kernels and copies can reach either kind of memory."""

    def free(self, address: int, on_host: bool = False) -> None: ...

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """An ordinary host source may be reused at once. An ordinary host target is complete after synchronize()."""

    def copy_aside(self, target: int, source: int, nbytes: int) -> Action:
        """Starts after the work given so far, and runs beside what follows, until the result is called."""

    def prepare(self, kernel: Kernel) -> None:
        """Build and load a kernel. Several threads may do so at once."""

    def encode_map(self, tensor_map: TensorMap, address: int) -> bytes: ...

    def launch(self, launch: Launch, argument: bytes, early: bool = True) -> None:
        """`early` lets it start before the previous kernel has ended, on cards that can."""

    def capture(self, work: Action) -> Action:
        """Records the launches that `work` makes, and gives a way to replay them."""

    def milliseconds(self, work: Action) -> float: ...

    def mark(self) -> Action:
        """Gives a way for the host to wait for the work given so far."""

    def synchronize(self) -> None: ...
