"""`sdcli txt2img` and `sdcli img2img`."""

from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from sdcli.commands.common import describe, open_engine
from sdcli.commands.console import PicturesBar, print_json, summary
from sdcli.commands.earlier import Earlier
from sdcli.commands.options import Given, LoadOptions, offer, panel, spread
from sdcli.commands.pipes import PIPE, read_piped
from sdcli.errors import RequestError
from sdcli.request import Request
from sdcli.settings.hires import HiresSettings
from sdcli.settings.output import OutputSettings
from sdcli.settings.repaint import RepaintSettings

if TYPE_CHECKING:
    from sdcli import Engine, Picture, Report

Txt2imgOptions = Annotated[Given, offer(Request, without=[RepaintSettings])]
Img2imgOptions = Annotated[Given, offer(Request, without=[HiresSettings])]
OutputOptions = Annotated[Given, offer(OutputSettings)]
From = Annotated[
    Path | None,
    panel("Input")(
        "Take the settings of this picture or text; - is standard input. Other options override them.", "--from"
    ),
]


@spread
def txt2img(options: Txt2imgOptions, loading: LoadOptions, output: OutputOptions, source: From = None) -> None:
    """Make pictures from a prompt."""
    _generate(options, loading, OutputSettings(**output), source)


@spread
def img2img(options: Img2imgOptions, loading: LoadOptions, output: OutputOptions, source: From = None) -> None:
    """Repaint a picture, or the white part of a mask."""
    if "init_img" not in options:
        raise RequestError("Give the picture to repaint with -i.")
    _generate(options, loading, OutputSettings(**output), source)


def _generate(options: Given, loading: Given, output: OutputSettings, source: Path | None) -> None:
    started = perf_counter()
    if "prompt" not in options and source is None:
        raise RequestError("Give a prompt with -p, or a picture's settings with --from.")
    from sdcli import Report
    from sdcli.commands.outputs import Outputs

    options = read_piped(options, taken_by="--from" if str(source) == PIPE else None)
    earlier = Earlier.read(source, options)
    request = earlier.request(options)
    outputs = Outputs(output, request)

    report = Report()
    with report.timing("load"):
        engine = open_engine({**earlier.record.model_options, **loading})
        request = earlier.checked(engine, request, options)
    with PicturesBar(request.batch_count, hires=request.hires) as bar:
        files = outputs.write(_draw(engine, request, report, bar))
    report.timings["total_s"] = perf_counter() - started
    if output.json:
        print_json(files | {"conv_method": request.conv_method} | vars(report))
    else:
        summary(describe(report))


def _draw(engine: "Engine", request: Request, report: "Report", bar: PicturesBar) -> Iterator["Picture"]:
    for picture in engine.stream(request, report, bar):
        bar.finish_one()
        yield picture
