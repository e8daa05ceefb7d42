"""How long a plan's stages take, with the time that weights and activations spend on the bus."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from sdcli.kernels.backend import Duration
from sdcli.kernels.cuda.plan.card import GIB, Card
from sdcli.kernels.cuda.plan.fit import JobPlan, total_bytes
from sdcli.kernels.cuda.plan.launch import Launch, Transfer, View
from sdcli.kernels.cuda.plan.stage import StagePlan

# From the measurements on an H200 in docs/performance.md.
LOAD_BYTES_PER_S = 6 * GIB  # weights, from the page cache to their packed form on the card
ARRAY_BYTES_PER_S = 4 * GIB  # a stage's inputs and outputs, which pass through pageable memory and NumPy
STREAM_SHARE = 0.9  # of the bus's rate, for a queue of copies of single weights
SLOWDOWN = 1.18  # of a whole network against its layers' estimates
SPILL_SHARE = 0.57  # of the bus's rate, for kernels that read and write the host's memory


def durations(card: Card, job: JobPlan) -> dict[str, Duration]:
    found = {}
    for name, stage in job.stages.items():
        reloaded = total_bytes(stage.resident) if job.swaps(name) and len(job.stages) > 1 else 0
        setup = reloaded / min(LOAD_BYTES_PER_S, card.bus_bytes_per_s) + stage.array_bytes / ARRAY_BYTES_PER_S
        found[name] = Duration(setup + _seconds(card, stage, stage.hoisted), _seconds(card, stage, stage.launches))
    return found


def _seconds(card: Card, stage: StagePlan, launches: Sequence[Launch]) -> float:
    """Plays the launches beside the queue of copies. A kernel starts once its streamed weights have arrived."""
    launches_of = Counter(id(launch.layer) for launch in launches)
    now = bus_free = 0.0
    arrivals: dict[Transfer, float] = {}
    for launch in launches:
        for copy in launch.starts:
            arrivals[copy] = bus_free = max(now, bus_free) + copy.target.nbytes / (STREAM_SHARE * card.bus_bytes_per_s)
        now = max([now, *(arrivals[copy] for copy in launch.awaits)])
        spilled = [view for view in _views(launch) if launch.resolved(view.data)[0] in stage.host_offsets]
        on_host = sum(2 * prod(view.shape) for view in spilled)
        working = launch.layer.estimate_ms / 1000 / launches_of[id(launch.layer)] if launch.layer else 0
        now += SLOWDOWN * working + on_host / (SPILL_SHARE * card.bus_bytes_per_s)
    return now


def _views(launch: Launch) -> Iterator[View]:
    for value in launch.fields.values():
        yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, View))
