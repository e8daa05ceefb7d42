"""`sdcli plan`: whether a job fits, and how long it takes."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, get_args

from typer import Option

from sdcli.commands.common import ON_CPU, concession_lines, open_engine
from sdcli.commands.console import notice, print_json, result, table
from sdcli.commands.options import Given, Json, Preset, RequestOptions, offer, spread
from sdcli.commands.pipes import read_piped
from sdcli.commands.saved import Saved
from sdcli.kernels.errors import MemoryShortage
from sdcli.pipeline.report import MIB
from sdcli.request import Request, request_from
from sdcli.settings.load import DeviceSettings, GroupSettings, LoadSettings
from sdcli.settings.repaint import RepaintSettings
from sdcli.settings.speed import ConvMethod

if TYPE_CHECKING:
    from sdcli.kernels.backend import Plan
    from sdcli.pipeline.job import Job

_METHODS = (*(method for method in get_args(ConvMethod) if method != "auto"), "gemm", "attention")


@spread
def plan(
    options: RequestOptions,
    model: Annotated[Given, offer(LoadSettings, without=[DeviceSettings])],
    device: Annotated[Given, offer(DeviceSettings)],
    layers: Annotated[bool, Option("--layers", help="Also list each layer's method, scratch and time.")] = False,
    preset: Preset = None,
    json: Json = False,
) -> None:
    """Say if a job fits, and how long it takes. Needs no GPU."""
    saved = Saved.read(preset)
    defaults = (saved if "init_img" in options else saved.without(RepaintSettings)).of(Request)
    request, loading = request_from(read_piped(options), defaults), saved.of(LoadSettings) | model
    from sdcli.pipeline.device import open_planner
    from sdcli.pipeline.groups import group_size

    planner = open_planner(DeviceSettings(**saved.of(DeviceSettings) | device), notice)
    if "upscale_model" in options and not ("model" in model or options.keys() & {"prompt", "hires"}):
        job = _upscale_job(request, request.located(LoadSettings(**loading).library()).upscale_model or "")
    else:
        job = open_engine({"model": "seeded:sd1", **loading, **ON_CPU}).job(request)
    try:
        size = group_size(
            job, planner, request.batch_count, GroupSettings(batch_size=loading.get("batch_size")).batch_size
        )
        planned = planner.plan(job.stages_for(size))
    except MemoryShortage as error:
        raise MemoryShortage(f"It does not fit on the {planner.name}: {error}") from None
    seconds = job.estimate(planner.durations(planned), size)
    if not json:
        result(_summary(planned, planner.name, planner.budget, seconds, job.runs(), size))
        if layers:
            result(f"\n{_layer_table(planned)}")
        return
    rows = [
        {key: getattr(layer, key) for key in ("stage", "name", "method", "detail", "estimate_ms")}
        | {"scratch_mib": layer.scratch_bytes / MIB}
        for layer in planned.layers
    ]
    needs = job.needs(planned)
    answer = {"device": planner.name, "estimate_s": sum(seconds.values()), "budget_mib": planner.budget / MIB}
    reported = {key: getattr(needs, key) for key in ("memory", "concessions", "int8_layers")}
    print_json(answer | {"batch_size": size, **reported, "layers": rows})


def _upscale_job(request: Request, upscaler: str) -> "Job":
    """With no model or prompt, the job is that of `sdcli upscale`."""
    from sdcli import load_upscaler
    from sdcli.pictures.reading import opened

    size = request.width or 512, request.height or 512
    if request.init_img is not None:
        with opened(request.init_img) as image:
            size = image.size
    return load_upscaler(upscaler, device="cpu").job(size, request)


def _summary(
    planned: "Plan", device: str, budget: int, seconds: Mapping[str, float], runs: Mapping[str, int], at_once: int
) -> str:
    memory = planned.memory
    verdict = [
        f"It fits on the {device}{', at a cost in speed' if planned.concessions else ''}.",
        f"Memory: {_gib(memory.peak)} of the {_gib(budget)} that it may use"
        + (f", and {_gib(memory.host)} on the host." if memory.host else "."),
        f"Time:   about {_two_figures(sum(seconds.values()))} s for a picture, once the model is loaded.",
        *([f"Batch:  {at_once} pictures at once."] if at_once > 1 else []),
        *concession_lines(planned.concessions),
    ]
    stages = [(name, str(runs[name]), f"{seconds[name]:,.3f}", _mib(size)) for name, size in memory.stages.items()]
    totals = [("weights", "", "", _mib(memory.weights)), ("peak", "", "", _mib(memory.peak))]
    return "\n\n".join(
        ["\n".join(verdict), table(("stage", "runs", "seconds", "MiB"), stages + totals), _methods(planned)]
    )


def _methods(planned: "Plan") -> str:
    """How many layers take each method. Those with no arithmetic of note, such as norms, are counted together."""
    counts = Counter((x.method if x.method in _METHODS else "other", x.stage) for x in planned.layers)
    stages = list(planned.memory.stages)
    rows = [[method, *(str(counts[method, stage] or "-") for stage in stages)] for method in (*_METHODS, "other")]
    if int8 := Counter(layer.stage for layer in planned.layers if layer.is_int8):
        rows.append(["of these, in int8", *(str(int8[stage] or "-") for stage in stages)])
    return table(["layers by method", *stages], rows)


def _layer_table(planned: "Plan") -> str:
    rows = [
        (layer.stage, layer.name, layer.method, layer.detail, _mib(layer.scratch_bytes), f"{layer.estimate_ms:.3f}")
        for layer in planned.layers
    ]
    return table(("stage", "layer", "method", "detail", "scratch MiB", "estimated ms"), rows, text_columns=4)


def _mib(size: int) -> str:
    return f"{size / MIB:,.1f}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _two_figures(seconds: float) -> str:
    return f"{seconds:.2g}" if seconds < 10 else f"{seconds:,.0f}"
