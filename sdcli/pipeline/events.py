"""What a running job tells its caller. A listener stops the job by raising `Cancelled`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdcli.kernels.weights import Floats

log_notice = logging.getLogger("sdcli").warning


@dataclass(frozen=True)
class ProgressEvent:
    task: str
    done: int
    total: int
    estimate: Callable[[], "Floats"] | None = None  # fetches the clean latent as the sampler now expects it
    start_estimate: Callable[[], Callable[[], "Floats"]] | None = None  # the same, with the waiting left for later
    requests: tuple[int, ...] = ()  # for each picture that it is about, the place of its request in the call


@dataclass(frozen=True)
class NoticeEvent:
    text: str
    requests: tuple[int, ...] = ()


Event = ProgressEvent | NoticeEvent
Listener = Callable[[Event], object]
