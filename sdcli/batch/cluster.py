"""Generating a batch's pictures on a Ray cluster, with one actor for each GPU."""

import logging
import os
import re
import signal
import socket
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from sdcli.batch import local
from sdcli.batch.local import Generated
from sdcli.batch.tasks import Failure, Task
from sdcli.errors import RequestError
from sdcli.kernels.errors import Error
from sdcli.pipeline.engine import Engine
from sdcli.pipeline.startup import load
from sdcli.settings.load import LoadSettings

_CALLS_AT_ONCE = 3  # on an actor: one picture is drawn while others are encoded and sent
_TRIES = 4  # of a task whose worker dies
_CONNECT_SECONDS = 10
_PATIENCE_SECONDS = 20  # before saying that no worker has started
_CPU_ACTORS = 2  # on a machine. Each holds its own copy of the weights


class ClusterError(Error):
    """Ray is missing, cannot be reached, or has nothing to run on."""


class Worker:
    def __init__(self, folder: str, options: Mapping[str, Any], metadata: bool) -> None:
        with suppress(OSError):  # a machine that lacks the command's folder can still serve absolute paths
            os.chdir(folder)
        self._options, self._metadata = options, metadata
        self._engine: Engine | None = None
        self._notices: dict[str, None] = {}
        self._engine_lock = threading.Lock()

    def ready(self) -> None:
        """Returns once the actor runs."""

    def work(self, task: Task) -> tuple[Generated | Failure, list[str]]:
        """The task's outcome, and the notices so far."""
        try:
            with self._engine_lock:
                self._engine = self._engine or load(**self._options, notify=self._notices.setdefault)
                (outcome,) = local.generate_all(self._engine, [task], metadata=self._metadata)
            if isinstance(outcome, Generated):
                outcome = replace(outcome, encode=partial(bytes, outcome.encode()))
        except Error as error:
            outcome = Failure(task.line, f"On a worker: {error}")
        return outcome, list(self._notices)


def check_ray(device: str) -> None:
    if find_spec("ray") is None:
        raise ClusterError('--ray needs Ray. Install sdcli with its ray extra: pip install ".[ray]" in the checkout.')
    if ":" in device:
        raise RequestError("Ray gives each worker its GPU, so --device cannot name one. Use auto, cuda or cpu.")


def generate_all(
    address: str,
    tasks: Sequence[Task],
    settings: LoadSettings,
    *,
    workers: int | None,
    metadata: bool,
    notify: Callable[[str], None],
) -> Generator[Generated | Failure, None, None]:
    """Outcomes come as they are ready."""
    with _connected(address) as ray:
        count, resources = _actors(ray.nodes(), settings.device, workers, ray.available_resources().get("CPU", 0))
        notify(f"Ray: up to {count} {'GPU' if resources['num_gpus'] else 'CPU'} workers.")
        options = vars(settings) | {"device": "cuda" if resources["num_gpus"] else "cpu"}
        actor_class = ray.remote(max_concurrency=_CALLS_AT_ONCE, **resources)(Worker)
        yield from _dispatch(ray, tasks, partial(actor_class.remote, os.getcwd(), options, metadata), count, notify)


def _dispatch(
    ray: Any, tasks: Sequence[Task], new_actor: Callable[[], Any], count: int, notify: Callable[[str], None]
) -> Iterator[Generated | Failure]:
    """Ray keeps an actor pending while its GPU is busy, and a restarted one too, with its calls stuck behind it.

    So dead actors are replaced here, and not by Ray's `max_restarts`.
    """
    waiting, tries, cause = deque(tasks), Counter[str](), ""
    starting: dict[Any, Any] = {}  # actors, by the call that tells when they run
    calls: dict[Any, tuple[Any, Task]] = {}
    running: dict[Any, int] = {}  # actors, with how many calls each has

    def start() -> None:
        actor = new_actor()
        starting[actor.ready.remote()] = actor

    for _ in range(count):
        start()
    while calls or (waiting and (running or starting)):
        while waiting and running and running[actor := min(running, key=running.__getitem__)] < _CALLS_AT_ONCE:
            task = waiting.popleft()
            calls[actor.work.remote(task)] = actor, task
            running[actor] += 1

        answered, _ = ray.wait([*calls, *starting], timeout=_PATIENCE_SECONDS)
        if not answered:
            if not running:
                notify("No worker has started yet. Waiting for the cluster to have room for one.")
        elif (call := answered[0]) in starting:
            actor = starting.pop(call)
            try:
                ray.get(call)
                running[actor] = 0
            except ray.exceptions.RayError as error:  # its machine may lack sdcli, and another try would fail too
                cause = _last_line(error)
                notify(f"A worker could not start: {cause}")
        else:
            actor, task = calls.pop(call)
            if actor in running:
                running[actor] -= 1
            try:
                outcome, notices = ray.get(call)
            except ray.exceptions.RayError as error:
                if not isinstance(error, ray.exceptions.RayTaskError) and running.pop(actor, None) is not None:
                    ray.kill(actor)
                    start()
                tries[task.key] += 1
                if tries[task.key] < _TRIES:
                    waiting.append(task)
                    continue
                outcome, notices = Failure(task.line, f"No worker finished it: {_last_line(error)}"), []
            for notice in notices:
                notify(notice)
            yield outcome
    if waiting:
        raise ClusterError(f"No worker is left, with {len(waiting):,} pictures to go: {cause}")


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


def _actors(
    nodes: Sequence[Mapping[str, Any]], device: str, wanted: int | None, free_cpus: float
) -> tuple[int, dict[str, int]]:
    """How many actors to ask for, and what each one takes."""
    gpus, cpus = ([int(node["Resources"].get(kind, 0)) for node in nodes if node["Alive"]] for kind in ("GPU", "CPU"))
    on_gpus = device == "cuda" or (device == "auto" and any(gpus))
    room = sum(gpus if on_gpus else cpus)
    count = wanted or (room if on_gpus else sum(min(_CPU_ACTORS, cores) for cores in cpus))
    if not 0 < count <= room:
        raise ClusterError(f"The Ray cluster has {room} {'GPU' if on_gpus else 'CPU'}s, and each worker needs one.")
    if on_gpus:
        return count, {"num_gpus": 1, "num_cpus": 0}
    share = max(share for share in range(1, room + 1) if sum(cores // share for cores in cpus) >= count)
    return count, {"num_gpus": 0, "num_cpus": max(1, min(share, int(free_cpus) // count))}


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    if address == "local":
        # Ray reads these when it is imported. The second keeps every port on the loopback address.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if head := re.fullmatch(r"([\w.-]+):([0-9]{1,5})", address):
            socket.create_connection((head[1], int(head[2])), _CONNECT_SECONDS).close()  # Ray would retry for minutes
        with _no_dashboard() as options:
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(f"Cannot use Ray at {address}: {error}") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would end the cluster under us
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def _no_dashboard() -> Iterator[dict[str, Any]]:
    """Options for `ray.init`, which ignores them when it joins a running cluster.

    With the dashboard off Ray still starts its process, which asks cloud metadata addresses where it runs.
    If the dashboard's port is taken, Ray goes on without that process.
    """
    with socket.socket() as taken:
        if sys.platform == "win32":
            taken.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        yield {"include_dashboard": False, "dashboard_host": "127.0.0.1", "dashboard_port": taken.getsockname()[1]}
