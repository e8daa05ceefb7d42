"""`bench vae`, `bench unet` and `bench kernels`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Option, Typer

from sdcli.commands.common import concessions_line, open_engine
from sdcli.commands.console import ProgressBar, notice, print_json, result, table
from sdcli.commands.options import Given, Json, offer, spread
from sdcli.errors import RequestError
from sdcli.request import Request
from sdcli.settings.load import DeviceSettings, FolderSettings, LoadSettings
from sdcli.settings.speed import ConvMethod

if TYPE_CHECKING:
    from sdcli.kernels.backend import Layer

app = Typer(help="Time a network under each convolution method, or single kernels.", no_args_is_help=True)

Methods = Annotated[Literal["all", ConvMethod], Option(help="One convolution method, or all four in turn.")]
Profile = Annotated[bool, Option("--profile", help="Also give each layer's time beside its floor.")]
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
    @app.command(name, help=help)
    @spread
    def command(
        loading: Annotated[Given, offer(LoadSettings, without=[FolderSettings])],
        options: Annotated[Given, offer(Request, "width", "height", "precision")],
        conv_method: Methods = "all",
        profile: Profile = False,
        json: Json = False,
    ) -> None:
        from sdcli.bench.networks import measure

        engine = open_engine({"model": "seeded:sd1", **loading})
        request = engine.settle(Request(**options, cfg_scale=7))
        work = engine.job(request).stages[stage]
        # A guided step shares its first layers between the halves; the textbook count has them twice.
        flop = len(work.graph.outputs) * engine.job(replace(request, cfg_scale=1)).stages[stage].graph.flop
        backend = engine.device.borrow()
        methods = get_args(ConvMethod) if conv_method == "all" else (conv_method,)
        rows = []
        for number, method in enumerate(methods, 1):
            notice(f"Timing {method} ({number} of {len(methods)})")
            with ProgressBar() as progress:
                measured = measure(backend, stage, replace(work, method=method), progress, profile=profile)
            row = {"conv_method": method, "width": request.width, "height": request.height, "ms": measured.ms}
            row |= {"tflops": flop / measured.ms / 1e9, "scratch_mib": measured.scratch_bytes / 2**20}
            row["concessions"] = list(measured.concessions)
            rows.append(row | ({"layers": _layer_rows(measured.profile)} if profile else {}))
        if json:
            print_json({"device": backend.name, "rows": rows})
        else:
            _show_network(f"{name} of {engine.model.name}, {request.width}x{request.height}", backend.name, rows)


_network_command("vae", "decode", "Time one decode.")
_network_command("unet", "sampling", "Time one guided step.")


@app.command()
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
    cells = [[row.kernel, row.case, f"{row.us:.1f}", _rate(row.tflops), _rate(row.gib_s)] for row in rows]
    result(f"{backend.name}\n\n{table(['kernel', 'case', 'us', 'TFLOP/s', 'GiB/s'], cells, text_columns=2)}")
    if {row.kernel for row in rows} & {"im2col", "conv2d"}:
        notice(_LAYOUT)


def _rate(value: float | None) -> str:
    return "" if not value else f"{value:.3f}" if value < 10 else f"{value:.0f}"


def _layer_rows(profile: Sequence[tuple["Layer", float]]) -> list[dict[str, Any]]:
    keys = ("name", "method", "detail", "floor_ms", "estimate_ms", "flop")
    return [{key: getattr(layer, key) for key in keys} | {"ms": ms} for layer, ms in profile]


def _show_network(work: str, device: str, rows: Sequence[dict[str, Any]]) -> None:
    for row in rows:
        if "layers" in row:
            result(f"Layers under {row['conv_method']}\n\n{_profile_tables(row['layers'])}\n")
        for line in concessions_line(row["concessions"]):
            notice(f"{row['conv_method']}: {line}")
    cells = [
        [row["conv_method"], f"{row['ms']:.2f}", _rate(row["tflops"]), f"{row['scratch_mib']:.0f}"] for row in rows
    ]
    result(f"{work}, on {device}\n\n{table(['method', 'ms', 'TFLOP/s', 'scratch MiB'], cells)}")


def _profile_tables(layers: Sequence[dict[str, Any]]) -> str:
    """Each layer in order, and then each method's sum, with the largest gap to the floor first."""

    def figures(group: Sequence[dict[str, Any]]) -> list[str]:
        ms, floor, estimate, flop = (sum(x[key] for x in group) for key in ("ms", "floor_ms", "estimate_ms", "flop"))
        return [f"{ms:.4f}", f"{floor:.4f}", f"{estimate:.4f}", _rate(flop / ms / 1e9 if ms else None)]

    groups: dict[str, list[dict[str, Any]]] = {}
    for layer in layers:
        groups.setdefault(layer["method"], []).append(layer)
    by_gap = sorted(groups.items(), key=lambda item: sum(layer["floor_ms"] - layer["ms"] for layer in item[1]))
    header = ["ms", "floor", "estimate", "TFLOP/s"]
    each = [[layer["name"], layer["method"], layer["detail"], *figures([layer])] for layer in layers]
    sums = [[method, str(len(group)), *figures(group)] for method, group in [*by_gap, ("all", list(layers))]]
    listing = table(["layer", "method", "detail", *header], each, text_columns=3)
    return f"{listing}\n\n{table(['method', 'layers', *header], sums)}"
