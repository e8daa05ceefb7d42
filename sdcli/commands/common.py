"""From options to an engine, and from its report to text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sdcli.commands.console import notice, table
from sdcli.commands.options import Given
from sdcli.errors import RequestError

if TYPE_CHECKING:
    from sdcli import Engine, Report

ON_CPU = {"device": "cpu", "arch": None, "max_vram": None}  # for an engine that only reads headers and builds graphs


def open_engine(options: Given) -> "Engine":
    from sdcli import load

    engine = load(**options, notify=notice)
    notice(f"{engine.model.name}: {engine.model.settings.describe()}")
    return engine


def refuse_int8(options: Given, network: str) -> None:
    """For a command that runs no UNet. A saved int8 is no mistake, so only what was typed is checked."""
    if options.get("precision") == "int8":
        raise RequestError(f"--precision int8 is for the UNet alone, and {network} stays in fp16. Leave it out.")


def concession_lines(concessions: Sequence[str]) -> list[str]:
    return ["Given up:", *(f"  {phrase}" for phrase in concessions)] if concessions else []


def describe(report: "Report") -> str:
    """Each stage's time and memory, as a table."""
    timings, memory = report.timings, report.memory
    rate = report.steps / timings["sampling_s"] if report.steps else 0
    sizes = memory | {"load_mib": memory["weights_mib"], "total_mib": memory["peak_mib"]}
    remarks = {"load": "weights", "sampling": f"{report.steps} steps, {rate:.3g} it/s", "total": "peak"}
    names = sorted((key.removesuffix("_s") for key in timings if timings[key]), key="total".__eq__)
    cells = [
        (
            name,
            f"{timings[f'{name}_s']:.3f}",
            f"{size:,.1f}" if (size := sizes.get(f"{name}_mib")) else "",
            remarks.get(name, ""),
        )
        for name in names
    ]
    int8 = [f"{report.int8_layers} layers of the UNet ran in int8."] if report.int8_layers else []
    return "\n".join(
        [table((report.device, "seconds", "MiB", ""), cells), *int8, *concession_lines(report.concessions)]
    )
