"""Between a request's coroutine and the worker's thread."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from fastapi import Depends
from fastapi import Request as Connection
from starlette.concurrency import run_in_threadpool

from sdcli.pipeline.drawing import Outcome
from sdcli.pipeline.events import NoticeEvent
from sdcli.pipeline.picture import Picture
from sdcli.server.orders import Call, Drawing, Ended, Order
from sdcli.server.resident import Described, Resident
from sdcli.server.worker import Worker
from sdcli.settings.load import ModelSettings


@dataclass
class Service:
    """What all routes share."""

    resident: Resident
    worker: Worker
    saved: dict[str, Any]  # the owner's defaults, for the API that has no field for most settings
    model: ModelSettings  # the one that front ends have switched to
    options: dict[str, Any] = field(default_factory=dict)  # those of webui's that they have set


class Drawn(NamedTuple):
    pictures: list[Picture]
    files: list[Any]
    notices: list[str]
    error: BaseException | None


class Desk:
    """One client's way to the worker. Its order is dropped if it hangs up."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.service: Service = connection.app.state.service
        self.resident = self.service.resident

    def place(self, order: Order) -> AsyncIterator[object]:
        """Raises at once if the order is refused. Its events follow, to the last, which is `Ended`."""
        loop, events, worker = asyncio.get_running_loop(), asyncio.Queue[object](), self.service.worker

        def tell(event: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        async def watch() -> None:
            while (await self._connection.receive())["type"] != "http.disconnect":
                pass
            worker.abandon(order)

        async def told() -> AsyncIterator[object]:
            try:
                while not isinstance(event := await events.get(), Ended):
                    yield event
                yield event
            finally:
                watcher.cancel()
                worker.abandon(order)

        order.tell = tell
        worker.submit(order)
        watcher = loop.create_task(watch())
        return told()

    async def call(self, function: Callable[..., Any]) -> Any:
        """The result of `function(listen)` on the worker's thread."""
        *_, ended = [event async for event in self.place(Call(function))]
        assert isinstance(ended, Ended)
        if ended.error:
            raise ended.error
        return ended.result

    async def describe(self, model: ModelSettings) -> Described:
        described: Described = self.resident.known(model) or await self.call(lambda _: self.resident.describe(model))
        return described

    async def draw(self, order: Drawing, encode: Callable[[Picture], Any]) -> Drawn:
        """Each picture is encoded on a thread while the next is drawn."""
        pictures, files, notices, error = [], [], [], None
        async for event in self.place(order):
            if isinstance(event, Outcome):
                pictures.append(event.picture())
                files.append(asyncio.ensure_future(run_in_threadpool(encode, event.picture())))
            elif isinstance(event, NoticeEvent):
                notices.append(self.resident.without_paths(event.text))
            elif isinstance(event, Ended):
                error = event.error
        return Drawn(pictures, await asyncio.gather(*files), notices, error)


async def _desk(connection: Connection) -> Desk:
    return Desk(connection)


AtDesk = Annotated[Desk, Depends(_desk)]
