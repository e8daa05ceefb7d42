"""What waits for the worker, and what the worker tells of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Literal

from PIL import Image

from sdcli.kernels.errors import Error
from sdcli.kernels.weights import Floats
from sdcli.pipeline.drawing import Outcome
from sdcli.pipeline.events import Listener
from sdcli.pipeline.groups import group_key
from sdcli.request import Request
from sdcli.settings.load import ModelSettings


class QueueFull(Error):
    pass


class Closing(Error):
    def __init__(self) -> None:
        super().__init__("The server is shutting down.")


@dataclass(frozen=True)
class Step:
    """A ProgressEvent that stays valid after the device has gone on."""

    task: str
    done: int
    total: int
    pictures: int
    latent: Floats | None


@dataclass(frozen=True)
class Ended:
    """An order's last event."""

    result: object = None
    error: BaseException | None = None


@dataclass(eq=False, kw_only=True)
class Order:
    tell: Callable[[object], None] = lambda event: None  # called on the worker's thread
    stop: Literal["gone", "interrupt", "skip"] | None = None
    has_ended: bool = False

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.tell(Ended(result, error))


@dataclass(eq=False)
class Call(Order):
    """Any other use of the device or its models."""

    function: Callable[[Listener], object]


@dataclass(eq=False)
class Drawing(Order):
    """Tells the Outcome of each picture."""

    model: ModelSettings
    request: Request
    group: int = 1  # the pictures that webui calls a batch, of which `skip` drops the rest
    is_followed: bool = False  # its client wants each Step
    wants_latents: bool = False
    is_alone: bool = False  # shares the card with no other
    done: int = 0
    unfinished: Image.Image | None = None  # the preview at which it was interrupted

    @property
    def left(self) -> int:
        return self.request.batch_count - self.done

    def can_share_with(self, other: "Drawing") -> bool:
        return not other.is_alone and self.model == other.model and group_key(self.request) == group_key(other.request)

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome.result, Error):
            self.end(error=outcome.result)
            return
        self.tell(outcome)
        self.done += 1
        if not self.left:
            self.end()

    def rest(self) -> Request:
        return replace(self.request.single(self.done), batch_count=self.left) if self.done else self.request


@dataclass
class Status:
    """Of the order that is running, or of the first of several."""

    order: Order
    started: float = field(default_factory=monotonic)
    task: str = ""
    step: int = 0
    steps: int = 0
    fraction: float = 0.0
    preview: Image.Image | None = None
