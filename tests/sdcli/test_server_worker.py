"""The server's queue, with no HTTP."""

import shutil
import threading
from pathlib import Path
from queue import Queue

import pytest

from sdcli import Outcome
from sdcli.kernels.errors import MemoryShortage
from sdcli.models.identify.checkpoint import DEMO
from sdcli.pipeline.engine import Engine
from sdcli.server.orders import Call, Drawing, Ended
from sdcli.server.resident import Resident
from sdcli.server.worker import Worker
from sdcli.settings.load import LoadSettings
from tests.sdcli.support import TINY


@pytest.mark.parametrize("shortage", [None, MemoryShortage("no room"), MemoryError()])
def test_compatible_orders_share_a_call_and_one_that_does_not_fit_fails_alone(monkeypatch, shortage):
    calls, real = [], Engine.stream_many

    def stream_many(engine, requests, **options):
        calls.append([each.seed for each in requests])
        if shortage and 3 in calls[-1]:
            raise shortage
        return real(engine, requests, **options)

    monkeypatch.setattr(Engine, "stream_many", stream_many)
    resident, go = Resident(LoadSettings(model="demo", device="cpu"), {}, print), threading.Event()
    worker, events = Worker(resident), {seed: Queue() for seed in (1, 2, 3)}
    worker.submit(Call(lambda listen: go.wait(60)))
    for seed, width in (1, 64), (2, 72), (3, 64):
        request = resident.request(TINY | {"seed": seed, "width": width, "prompt": f"fox {seed}"}, resident.first)
        worker.submit(Drawing(resident.first, request, tell=events[seed].put))
    go.set()
    first = {seed: queue.get(timeout=60) for seed, queue in events.items()}
    worker.close()
    assert calls == ([[1, 3], [1], [3], [2]] if shortage else [[1, 3], [2]])
    seeds = {seed: each.picture().seed for seed, each in first.items() if isinstance(each, Outcome)}
    assert seeds == {1: 1, 2: 2} | ({} if shortage else {3: 3})
    assert not shortage or first[3] == Ended(error=shortage)


def test_the_first_model_keeps_its_name_in_a_folder_of_loras():
    shutil.copytree(DEMO, "my files/mine")
    settings = LoadSettings(model="my files/mine", lora_model_dir=Path("my files").absolute(), device="cpu")
    resident = Resident(settings, {}, print)
    assert [each.name for each in resident.entries("model")] == ["mine"]
    assert resident.model({"model": "mine"}) == resident.first
    assert resident.without_paths(f"{resident.first.model} and /a/b/c.pt") == f"{Path('my files/mine')} and c.pt"
