"""Watching and stopping the running request. These answer while it runs."""

import time

import psutil
from fastapi import APIRouter
from pydantic import BaseModel, Field

from sdcli.pictures.formats import encode
from sdcli.server.orders import Drawing
from sdcli.server.pictures import as_text
from sdcli.server.waiting import AtDesk

router = APIRouter(prefix="/sdapi/v1")


class State(BaseModel):
    skipped: bool = False
    interrupted: bool = False
    stopping_generation: bool = False
    job: str = ""
    job_count: int = 0
    job_no: int = 0
    job_timestamp: str = "0"
    sampling_step: int = 0
    sampling_steps: int = 0


class Progress(BaseModel):
    progress: float = 0
    eta_relative: float = 0
    state: State = State()
    current_image: str | None = None
    textinfo: str | None = None
    waiting: int = Field(0, description="The requests in the queue.")


@router.get("/progress")
async def progress(desk: AtDesk, skip_current_image: bool = False) -> Progress:
    """Exactly 0 when idle. `current_image` has one pixel for each cell of the latent."""
    waiting = desk.service.worker.waiting
    if (status := desk.service.worker.status) is None or status.order.has_ended:
        return Progress(waiting=waiting)
    order, seconds, preview = status.order, time.monotonic() - status.started, status.preview
    state = State(
        skipped=order.stop == "skip",
        interrupted=order.stop == "interrupt",
        job=status.task,
        job_count=1,
        job_timestamp=timestamp(time.time() - seconds),
        sampling_step=status.step,
        sampling_steps=status.steps,
    )
    if isinstance(order, Drawing):
        state.job_count, state.job_no = order.request.batch_count // order.group, order.done // order.group
    fraction = min(0.01 + status.fraction, 1)
    image = None if skip_current_image or preview is None else as_text(encode(preview, ".png", None))
    return Progress(
        progress=fraction, eta_relative=seconds / fraction - seconds, state=state, current_image=image, waiting=waiting
    )


def timestamp(seconds: float | None = None) -> str:
    return time.strftime("%Y%m%d%H%M%S", time.localtime(seconds))


@router.post("/interrupt")
async def interrupt(desk: AtDesk) -> dict[str, str]:
    """Stops the request that `progress` describes, and no other that shares the card with it."""
    if status := desk.service.worker.status:
        status.order.stop = "interrupt"
    return {}


@router.post("/skip")
async def skip(desk: AtDesk) -> None:
    """Drops the batch that is being drawn, and goes on with the next of `n_iter`."""
    if (status := desk.service.worker.status) and isinstance(status.order, Drawing):
        status.order.stop = status.order.stop or "skip"


@router.get("/memory")
def memory() -> dict[str, dict[str, int]]:
    used, total = psutil.Process().memory_info().rss, psutil.virtual_memory().total
    return {"ram": {"free": total - used, "used": used, "total": total}, "cuda": {}}
