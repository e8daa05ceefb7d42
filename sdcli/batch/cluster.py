"""Doing tasks on a Ray cluster: one actor for each GPU. Ray places the actors, restarts them and repeats lost calls."""

import logging
import os
import re
import socket
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

from sdcli.batch.local import Made, make
from sdcli.batch.tasks import Failure, Task
from sdcli.errors import RequestError
from sdcli.kernels.errors import Error
from sdcli.pipeline.engine import Engine
from sdcli.pipeline.startup import load

_CALLS_AT_ONCE = 3  # on an actor: one picture is drawn while others are encoded and sent
_CONNECT_SECONDS = 10
_CPU_ACTORS = 2  # on a machine. Each holds its own copy of the weights


class ClusterError(Error):
    """Ray is missing, cannot be reached, or has nothing to run on."""


class Worker:
    def __init__(self, options: Mapping[str, Any], metadata: bool) -> None:
        self._options, self._metadata = options, metadata
        self._engine: Engine | None = None
        self._notices: dict[str, None] = {}
        self._turn = threading.Lock()

    def work(self, task: Task) -> tuple[str, Made | Failure, list[str]]:
        """The task's key, its outcome, and the notices so far."""
        try:
            with self._turn:
                self._engine = self._engine or load(**self._options, notify=self._notices.setdefault)
                outcome = make(self._engine, task, metadata=self._metadata)
            if isinstance(outcome, Made):
                outcome = replace(outcome, encode=partial(bytes, outcome.encode()))
        except Error as error:
            outcome = Failure(task.line, f"On a worker: {error}")
        return task.key, outcome, list(self._notices)


def check_ray(device: str) -> None:
    if find_spec("ray") is None:
        raise ClusterError('--ray needs Ray. Install sdcli with its ray extra: pip install ".[ray]" in the checkout.')
    if ":" in device:
        raise RequestError("Ray gives each worker its GPU, so --device cannot name one. Use auto, cuda or cpu.")


def make_all(
    address: str,
    tasks: Sequence[Task],
    options: Mapping[str, Any],
    *,
    workers: int | None,
    metadata: bool,
    notify: Callable[[str], None],
) -> Generator[Made | Failure, None, None]:
    """`options` are those of `load`. Outcomes come as they are ready."""
    with _connected(address) as ray:
        count, resources = _actors(ray.nodes(), options["device"], workers)
        notify(f"Ray: {count} {'GPU' if resources['num_gpus'] else 'CPU'} workers.")
        options = {name: _anchored(name, value) for name, value in options.items()}
        options["device"] = "cuda" if resources["num_gpus"] else "cpu"
        kind = ray.remote(max_restarts=-1, max_task_retries=3, max_concurrency=_CALLS_AT_ONCE, **resources)(Worker)
        pool = ray.util.ActorPool([kind.remote(options, metadata) for _ in range(count)] * _CALLS_AT_ONCE)
        for task in tasks:
            inputs = {name: path.absolute() for name in ("init_img", "mask") if (path := getattr(task.request, name))}
            anchored = replace(task, request=replace(task.request, **inputs))
            pool.submit(lambda actor, task: actor.work.remote(task), anchored)

        unanswered, cause = {task.key: task for task in tasks}, ""
        while pool.has_next():
            try:
                key, outcome, notices = pool.get_next_unordered()
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                continue
            del unanswered[key]
            for notice in notices:
                notify(notice)
            yield outcome
        for task in unanswered.values():
            yield Failure(task.line, f"No worker finished it: {cause}")


def _anchored(name: str, value: Any) -> Any:
    """A worker has its own working folder."""
    is_path = name in ("model", "vae", "diffusion_model", "lora_model_dir", "embd_dir") and value != "demo"
    return os.path.abspath(value) if is_path and os.path.exists(value) else value


def _actors(nodes: Sequence[Mapping[str, Any]], device: str, wanted: int | None) -> tuple[int, dict[str, int]]:
    """How many actors to start, and what each one takes."""
    gpus, cpus = ([int(node["Resources"].get(kind, 0)) for node in nodes if node["Alive"]] for kind in ("GPU", "CPU"))
    on_gpus = device == "cuda" or (device == "auto" and any(gpus))
    room = sum(gpus if on_gpus else cpus)
    count = wanted or (room if on_gpus else sum(min(_CPU_ACTORS, cores) for cores in cpus))
    if not 0 < count <= room:
        raise ClusterError(f"The Ray cluster has {room} {'GPU' if on_gpus else 'CPU'}s, and each worker needs one.")
    if on_gpus:
        return count, {"num_gpus": 1, "num_cpus": 0}
    share = max(share for share in range(1, room + 1) if sum(cores // share for cores in cpus) >= count)
    return count, {"num_gpus": 0, "num_cpus": share}


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    if address == "local":
        # Ray reads these when it is imported. The second keeps every port on the loopback address.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    try:
        if head := re.fullmatch(r"([\w.-]+):([0-9]{1,5})", address):
            socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()  # Ray would retry for minutes
        # With the dashboard off Ray still starts its server, which asks cloud metadata addresses where it runs.
        with mock.patch("ray._private.node.Node.start_api_server"):
            settings: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(f"Cannot use Ray at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()
