"""`sdcli plan`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

from sdcli.commands.common import ON_CPU, concession_lines, open_engine
from sdcli.commands.console import notice, print_json, result, table
from sdcli.commands.options import Given, Json, RequestOptions, offer, spread
from sdcli.request import request_from
from sdcli.settings.load import DeviceSettings, LoadSettings

if TYPE_CHECKING:
    from sdcli.kernels.backend import Plan


@spread
def plan(
    options: RequestOptions,
    model: Annotated[Given, offer(LoadSettings, without=[DeviceSettings])],
    device: Annotated[Given, offer(DeviceSettings)],
    json: Json = False,
) -> None:
    """Show a job's memory and methods, without running it."""
    request = request_from(options)
    from sdcli.pipeline.device import open_planner
    from sdcli.pipeline.report import MIB

    planner = open_planner(DeviceSettings(**device), notice)
    engine = open_engine({"model": "seeded:sd1", **model, **ON_CPU})
    job = engine.job(request)
    planned = planner.plan(job.stages)
    if not json:
        result(_describe(planned, planner.name))
        return
    layers = [
        {key: getattr(layer, key) for key in ("stage", "name", "method", "detail", "estimate_ms")}
        | {"scratch_mib": layer.scratch_bytes / MIB}
        for layer in planned.layers
    ]
    needs = job.needs(planned)
    print_json({"device": planner.name, "layers": layers, "memory": needs.memory, "concessions": needs.concessions})


def _describe(planned: "Plan", device: str) -> str:
    from sdcli.pipeline.report import MIB

    def mib(size: int) -> str:
        return f"{size / MIB:,.1f}"

    layers = [
        (layer.stage, layer.name, layer.method, layer.detail, mib(layer.scratch_bytes), f"{layer.estimate_ms:.3f}")
        for layer in planned.layers
    ]
    memory, counts = planned.memory, Counter(layer.stage for layer in planned.layers)
    times = {stage: sum(layer.estimate_ms for layer in planned.layers if layer.stage == stage) for stage in counts}
    totals = [
        *((stage, str(counts[stage]), f"{times[stage]:,.2f}", mib(memory.stages.get(stage, 0))) for stage in counts),
        ("weights", "", "", mib(memory.weights)),
        ("peak", "", "", mib(memory.peak)),
        *([("pinned on the host", "", "", mib(memory.host))] if memory.host else []),
    ]
    return "\n".join(
        [
            table(("stage", "layer", "method", "detail", "scratch MiB", "estimated ms"), layers, text_columns=4),
            "",
            table((device, "layers", "estimated ms a run", "MiB"), totals),
            *concession_lines(planned.concessions),
        ]
    )
