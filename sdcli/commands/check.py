"""`sdcli check`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit

from sdcli import __version__
from sdcli.commands.console import ProgressBar, notice, print_json, result
from sdcli.commands.options import Given, Json, offer, spread
from sdcli.settings.load import DeviceSettings

if TYPE_CHECKING:
    from sdcli.kernels.backend import Backend, Progress

_LISTED = 20  # failures in Markdown; the JSON has all


@spread
def check(device: Annotated[Given, offer(DeviceSettings, "device", "arch")], json: Json = False) -> None:
    """Test this card's kernels, and print a report to share."""
    from sdcli.pipeline.device import open_gpu

    driver = open_gpu(DeviceSettings(**device), notice, "check")
    from sdcli.bench import check, variants
    from sdcli.kernels.cuda.runtime.executor import CudaBackend
    from sdcli.kernels.errors import Error

    card, backend, timings = driver.card, CudaBackend(driver), {}
    with ProgressBar() as progress:
        outcomes = list(check.check(backend, variants.cases(card), progress))
        failures = [
            {"case": each.case, "failure": each.failure, "kernels": sorted(kernel.name for kernel in each.kernels)}
            for each in outcomes
            if each.failure
        ]
        try:
            timings = {} if failures else _timings(backend, progress)
        except Error as error:
            failures.append({"case": "whole networks", "failure": str(error), "kernels": []})

    def largest(tolerance: float) -> float:
        return max((each.error for each in outcomes if each.tolerance == tolerance and not each.failure), default=0)

    report = {
        "device": card.name, "arch": f"sm_{card.arch}", "multiprocessors": card.multiprocessors,
        "tuned": card.tuned is not None, "versions": _versions(), "passed": not failures, "cases": len(outcomes),
        "kernels": len({kernel for each in outcomes for kernel in each.kernels}),
        "largest_error": largest(check.TOLERANCE), "tolerance": check.TOLERANCE,
        "largest_int8_error": largest(check.INT8_TOLERANCE), "int8_tolerance": check.INT8_TOLERANCE,
        "failures": failures, "timings_ms": timings,
    }  # fmt: skip
    print_json(report) if json else result(_markdown(report))
    if failures:
        raise Exit(1)


def _timings(backend: "Backend", progress: "Progress") -> dict[str, float]:
    from sdcli.bench.networks import measure
    from sdcli.kernels.backend import Precision, Stage
    from sdcli.models.load import load_model

    model = load_model("seeded:sd1")
    graphs = {"SD 1.5 step": model.unet_graph(512, 512, 77), "VAE decode": model.decoder_graph(512, 512)}
    precisions: tuple[Precision, ...] = ("fp16", "fp32-sums")
    stages = {f"{name}, 512x512, {p}": Stage(graph, precision=p) for name, graph in graphs.items() for p in precisions}
    return {name: measure(backend, name, stage, progress, profile=False).ms for name, stage in stages.items()}


def _versions() -> dict[str, str]:
    import platform

    import cupy
    import numpy as np

    from sdcli.kernels.cuda.runtime.compiler import compiler_version
    from sdcli.kernels.cuda.runtime.context import driver_version

    return {
        "Driver": "for CUDA {}.{}".format(*divmod(driver_version() // 10, 100)),
        "NVRTC": "{}.{}".format(*compiler_version()),
        "sdcli": __version__,
        "CuPy": cupy.__version__,
        "NumPy": np.__version__,
        "Python": platform.python_version(),
        "System": platform.platform(),
    }


def _markdown(report: dict[str, Any]) -> str:
    failures, ran = report["failures"], f"{report['cases']} cases on {report['kernels']} kernels"
    errors = f"largest error {report['largest_error']:.2%}, of {report['tolerance']:.2%} allowed"
    errors += f"; in INT8, {report['largest_int8_error']:.2%} of {report['int8_tolerance']:.2%}"
    rows = {
        "Verdict": f"**failed** {len(failures)} of {ran}" if failures else f"**passed** {ran}; {errors}",
        "Kernels": f"{report['arch']}, {report['multiprocessors']} multiprocessors" + ", tuned" * report["tuned"],
        **report["versions"],
        **{name: f"{ms:.1f} ms" for name, ms in report["timings_ms"].items()},
    }
    lines = [f"| sdcli check | {report['device']} |", "|---|---|", *(f"| {key} | {rows[key]} |" for key in rows)]
    if failures:
        lines += ["", *(f"- {each['case']}: {each['failure']}" for each in failures[:_LISTED])]
        lines += [f"- and {len(failures) - _LISTED} more, which `--json` lists"] * (len(failures) > _LISTED)
    return "\n".join(lines)
