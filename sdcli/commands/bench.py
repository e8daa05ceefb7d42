"""`bench vae`, `bench unet`, `bench upscale` and `bench kernels`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Option, Typer

from sdcli.commands.bench_tables import comparison, profile_tables, rate
from sdcli.commands.common import open_engine, refuse_int8
from sdcli.commands.console import ProgressBar, notice, print_json, result, status, table
from sdcli.commands.options import Given, Json, offer, spread
from sdcli.commands.parsing import add_command
from sdcli.commands.saved import Saved
from sdcli.errors import RequestError
from sdcli.request import Request
from sdcli.settings.load import DeviceSettings, FolderSettings, GroupSettings, LoadSettings
from sdcli.settings.speed import ConvMethod
from sdcli.settings.upscale import UpscaleSettings

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Layer, Stage

app = Typer(help="Compare the convolution methods, or time single kernels.", no_args_is_help=True)

Methods = Annotated[Literal["all", ConvMethod], Option(help="One convolution method, or all four in turn.")]
Profile = Annotated[bool, Option("--profile", help="Also list the layers, costliest first.")]
Only = Annotated[
    list[str] | None,
    Option(
        help="im2col, conv2d, linear, quantized, attention, group_norm, layer_norm or timestep_embedding. "
        "May be repeated. Default: all.",
        metavar="KERNEL",
    ),
]

_LAYOUT = (
    "Tensors are NHWC, in fp16 on a GPU and fp32 on the CPU. The im2col and conv2d shapes are those of ggml's "
    "test-backend-ops, which uses NCHW in fp32: on a GPU it moves twice our bytes, so compare rates and not times."
)


def _network_command(name: str, stage: Literal["sampling", "decode"], help: str) -> None:
    @spread
    def command(
        loading: Annotated[Given, offer(LoadSettings, without=[FolderSettings, GroupSettings])],
        options: Annotated[Given, offer(Request, "width", "height", "precision")],
        conv_method: Methods = "all",
        profile: Profile = False,
        json: Json = False,
    ) -> None:
        if stage == "decode":
            refuse_int8(options, "the VAE")
        engine = open_engine({"model": "seeded:sd1", **Saved.read().of(LoadSettings, "model", "models_dir"), **loading})
        request = engine.settle(Request(**options, cfg_scale=7))
        work = engine.job(request).stages[stage]
        # Operations are counted as other tools do: the whole UNet for each prompt, though we run some layers once.
        flop = len(work.graph.outputs) * engine.job(replace(request, cfg_scale=1)).stages[stage].graph.flop
        backend, size = engine.device.borrow(), (request.width, request.height)
        rows = _compare(backend, stage, work, flop, size, conv_method, profile=profile)
        title = f"{name} of {engine.model.name}, {request.width}x{request.height}"
        _show(title + (f", {request.precision}" if "precision" in options else ""), backend.name, rows, json)

    add_command(app, command, f"bench {name} -m seeded:sdxl", name=name, help=help)


_network_command("vae", "decode", "Time one decode.")
_network_command("unet", "sampling", "Time one guided step.")


@spread
def upscale(
    model: Annotated[Given, offer(UpscaleSettings)],
    device: Annotated[Given, offer(DeviceSettings)],
    options: Annotated[Given, offer(Request, "width", "height", "precision")],
    conv_method: Methods = "all",
    profile: Profile = False,
    json: Json = False,
) -> None:
    """Time an upscaler. Default: seeded:x4plus, from 512x512."""
    from sdcli import load_upscaler

    refuse_int8(options, "an upscaler")
    request = Request(**model, **options)
    size = request.width or 512, request.height or 512
    engine = load_upscaler(request.upscale_model or "seeded:x4plus", **device, notify=notice)
    job, backend = engine.job(size, request), engine.device.borrow()
    work, runs = job.stages["upscale"], job.runs()["upscale"]
    rows = _compare(backend, "upscale", work, work.graph.flop, size, conv_method, profile=profile, runs=runs)
    _show(f"upscale by {engine.model.name}, from {size[0]}x{size[1]}", backend.name, rows, json)


add_command(app, upscale, "bench upscale", "bench upscale --upscale-model RealESRGAN_x2plus.pth -W 1024 -H 768")


@spread
def kernels(
    device: Annotated[Given, offer(DeviceSettings)],
    options: Annotated[Given, offer(Request, "precision")],
    only: Only = None,
    json: Json = False,
) -> None:
    """Time single kernels on standard shapes."""
    from sdcli.bench.cases import KERNELS
    from sdcli.bench.kernels import measure
    from sdcli.pipeline.device import open_backend

    if unknown := [name for name in only or () if name not in KERNELS]:
        raise RequestError(f"There is no kernel {unknown[0]!r}. Choose from {', '.join(KERNELS)}.")
    backend = open_backend(DeviceSettings(**device), notice)
    chosen, precision = dict.fromkeys(only or KERNELS), Request(**options).precision
    with ProgressBar() as progress:
        rows = [row for kernel in chosen for row in measure(backend, kernel, progress, precision)]
    if json:
        fields = [{key: value for key, value in vars(row).items() if value is not None} for row in rows]
        print_json({"device": backend.name, "rows": fields})
        return
    cells = [[row.kernel, row.case, f"{row.us:.1f}", rate(row.tflops), rate(row.gib_s)] for row in rows]
    result(f"{backend.name}\n\n{table(['kernel', 'case', 'us', 'TFLOP/s', 'GiB/s'], cells, text_columns=2)}")
    if {row.kernel for row in rows} & {"im2col", "conv2d"}:
        notice(_LAYOUT)


add_command(app, kernels, "bench kernels --only conv2d --only attention")


def _compare(
    backend: "Backend", stage: str, work: "Stage", flop: int, size: tuple[int | None, int | None],
    conv_method: Literal["all", ConvMethod], *, profile: bool, runs: int = 1,
) -> list[dict[str, Any]]:  # fmt: skip
    """A row for each method. A picture of that size takes so many `runs` of the work."""
    from sdcli.bench.networks import measure

    methods = get_args(ConvMethod) if conv_method == "all" else (conv_method,)
    rows = []
    for number, method in enumerate(methods, 1):
        status(f"Timing {method} ({number} of {len(methods)})")
        with ProgressBar() as progress:
            measured = measure(backend, stage, replace(work, method=method), progress, profile=profile)
        row = {"conv_method": method, "width": size[0], "height": size[1], "ms": runs * measured.ms}
        row |= {"tflops": flop / measured.ms / 1e9, "scratch_mib": measured.scratch_bytes / 2**20}
        row |= {"spread_ms": measured.spread_ms and runs * measured.spread_ms}
        row |= {"concessions": list(measured.concessions)}
        rows.append(row | ({"layers": _layer_rows(measured.profile)} if profile else {}))
    return rows


def _layer_rows(profile: Sequence[tuple["Layer", float]]) -> list[dict[str, Any]]:
    keys = ("name", "method", "detail", "floor_ms", "estimate_ms", "flop")
    return [{key: getattr(layer, key) for key in keys} | {"ms": ms} for layer, ms in profile]


def _show(work: str, device: str, rows: Sequence[dict[str, Any]], json: bool) -> None:
    winner = min(rows, key=lambda row: row["ms"])
    rows = [row | {"relative": row["ms"] / winner["ms"]} for row in rows]
    if json:
        print_json({"device": device, "winner": winner["conv_method"], "rows": rows})
        return
    result(f"{work}, on {device}\n\n{comparison(rows)}")
    for row in sorted(rows, key=lambda row: row["ms"]):
        if "layers" in row:
            result(f"\nLayers under {row['conv_method']}, costliest first\n\n{profile_tables(row['layers'])}")
