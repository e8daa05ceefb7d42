"""The one thread that uses the device. It takes orders in turn, and draws those together that can share the card."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic

from sdcli.errors import Cancelled
from sdcli.kernels.weights import Floats
from sdcli.pipeline.events import Event, NoticeEvent, ProgressEvent
from sdcli.pipeline.preview import project
from sdcli.server.limits import MAX_QUEUE
from sdcli.server.orders import Call, Closing, Drawing, Order, QueueFull, Status, Step
from sdcli.server.resident import Resident

_SHARED_PICTURES = 8  # the most that orders draw together, so that none waits long for the others
_PREVIEW_SECONDS = 0.2
_PASSES = "sampling", "hires"


class Worker:
    def __init__(self, resident: Resident) -> None:
        self.status: Status | None = None
        self._resident, self._waiting, self._running = resident, deque[Order](), list[Order]()
        self._changed, self._is_closing = threading.Condition(), False
        self._previews, self._next_preview = ThreadPoolExecutor(1), 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, order: Order) -> None:
        with self._changed:
            if self._is_closing:
                raise Closing
            if len(self._waiting) >= MAX_QUEUE:
                raise QueueFull(f"{MAX_QUEUE} requests are waiting, which is this server's limit. Try again later.")
            self._waiting.append(order)
            self._changed.notify()

    def abandon(self, order: Order) -> None:
        with self._changed:
            order.stop = "gone"
            if order in self._waiting:
                self._waiting.remove(order)
        order.end(error=Cancelled("The client has gone."))

    def stop_taking(self) -> None:
        """All orders end at once. What is on the device stops at its next step."""
        with self._changed:
            self._is_closing = True
            orders, self._waiting = [*self._running, *self._waiting], deque()
            self._changed.notify()
        for order in orders:
            order.end(error=Closing())

    def close(self) -> None:
        self.stop_taking()
        self._thread.join()
        self._previews.shutdown()
        self._resident.device.close()

    def _work(self) -> None:
        while self._serve(self._take()):
            pass

    def _serve(self, orders: Sequence[Order]) -> bool:
        drawings = [order for order in orders if isinstance(order, Drawing)]
        try:
            if drawings:
                self._draw(drawings)
            elif orders and isinstance(call := orders[0], Call):
                call.end(call.function(lambda event: self._hear(event, orders)))
        except Cancelled:
            self._again(drawings)
        except Exception as error:  # noqa: BLE001 - it goes to the client, and the server goes on
            traceback.clear_frames(error.__traceback__)  # they hold arrays on the device
            if orders[1:]:  # the fault may be of one alone
                self._again(drawings)
            else:
                orders[0].end(error=error)
        return bool(orders)

    def _take(self) -> Sequence[Order]:
        with self._changed:
            self._running = []
            if not self._waiting:
                self.status = None
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            if self._is_closing:
                return []
            self._running = [first := self._waiting.popleft()]
            if isinstance(first, Drawing) and not first.is_alone:
                room = _SHARED_PICTURES - first.left
                for other in list(self._waiting):
                    if isinstance(other, Drawing) and other.left <= room and first.can_share_with(other):
                        self._waiting.remove(other)
                        self._running.append(other)
                        room -= other.left
            self.status, self._next_preview = Status(first), monotonic() + _PREVIEW_SECONDS / 2
            return self._running

    def _again(self, orders: Sequence[Drawing]) -> None:
        """What is left of them goes to the head of the queue."""
        with self._changed:
            for order in reversed(orders):
                if order.stop == "skip":
                    order.stop, order.done = None, (order.done // order.group + 1) * order.group
                if order.left <= 0:
                    order.end()
                elif not order.has_ended:
                    order.is_alone = True
                    self._waiting.appendleft(order)

    def _draw(self, orders: Sequence[Drawing]) -> None:
        engine = self._resident.engine(orders[0].model)
        hear = partial(self._hear, orders=orders, family=engine.model.family.name)
        for outcome in engine.stream_many([order.rest() for order in orders], listen=hear):
            if not (order := orders[outcome.place]).has_ended:
                order.add(outcome)

    def _hear(self, event: Event, orders: Sequence[Order], family: str = "") -> None:
        """An order that is stopped ends now. The work stops too, unless others share it."""
        rows = [orders[place] for place in event.requests] or [*orders]  # whose each picture on the card is
        if isinstance(event, NoticeEvent):
            for order in dict.fromkeys(rows):
                order.tell(event)
            return
        for order in orders:
            if order.stop == "interrupt" and not order.has_ended:
                if isinstance(order, Drawing) and event.estimate and order in rows:
                    order.unfinished = project(event.estimate()[rows.index(order) :], family)
                order.end(error=Cancelled("The request was interrupted."))
        live = [order for order in orders if not order.has_ended]
        if all(order.stop for order in live):
            raise Cancelled
        for order in live:
            if isinstance(order, Drawing) and order.is_followed and order in rows:
                latent = event.estimate()[:1] if order.wants_latents and event.estimate else None
                order.tell(Step(event.task, event.done, event.total, rows.count(order), latent))
        self._show(event, live[0], rows, family)

    def _show(self, event: ProgressEvent, order: Order, rows: Sequence[Order], family: str) -> None:
        if (status := self.status) is None or status.order is not order:
            status = self.status = Status(order)
        status.task, status.step, status.steps = event.task, event.done, event.total
        if isinstance(order, Drawing) and event.task in _PASSES and order in rows:
            part = (_PASSES.index(event.task) + event.done / max(event.total, 1)) / (1 + order.request.hires)
            status.fraction = (order.done + part * rows.count(order)) / order.request.batch_count
            if event.start_estimate and monotonic() >= self._next_preview:
                self._next_preview = monotonic() + _PREVIEW_SECONDS
                self._previews.submit(_keep_preview, status, event.start_estimate(), rows.index(order), family)


def _keep_preview(status: Status, estimate: Callable[[], Floats], row: int, family: str) -> None:
    status.preview = project(estimate()[row:], family)
