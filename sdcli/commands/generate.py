"""`sdcli txt2img` and `sdcli img2img`."""

from collections.abc import Iterator
from dataclasses import replace
from os.path import expanduser
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from sdcli.commands.common import describe, open_engine
from sdcli.commands.console import PicturesBar, notice, print_json, summary
from sdcli.commands.options import Given, LoadOptions, offer, panel, spread
from sdcli.commands.pipes import PIPE, read_piped
from sdcli.errors import FileError, RequestError
from sdcli.pictures.record import Record
from sdcli.request import Request, request_from
from sdcli.settings.hires import HiresSettings
from sdcli.settings.output import OutputSettings
from sdcli.settings.repaint import RepaintSettings

if TYPE_CHECKING:
    from sdcli import Engine, Picture, Report

Txt2imgOptions = Annotated[Given, offer(Request, without=[RepaintSettings])]
Img2imgOptions = Annotated[Given, offer(Request, without=[HiresSettings])]
OutputOptions = Annotated[Given, offer(OutputSettings)]
From = Annotated[Path | None, panel("Input")("Take this picture's settings. Other options override them.", "--from")]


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
    earlier = Record({}) if source is None else _read_settings(Path(expanduser(source)), repaints="init_img" in options)
    request = request_from(options, earlier.settings)
    outputs = Outputs(output, request)

    report = Report()
    with report.timing("load"):
        engine = open_engine({**earlier.model_options, **loading})
    with PicturesBar(request.batch_count, hires=request.hires) as bar:
        files = outputs.write(_draw(engine, request, report, bar, earlier))
    report.timings["total_s"] = perf_counter() - started
    if output.json:
        print_json(files | {"conv_method": request.conv_method} | vars(report))
    else:
        summary(describe(report))


def _draw(
    engine: "Engine", request: Request, report: "Report", bar: PicturesBar, earlier: Record
) -> Iterator["Picture"]:
    for index, picture in enumerate(engine.stream(request, report, bar)):
        bar.finish_one()
        yield picture
        if index == 0 and earlier.sources:
            for difference in earlier.differences(picture.record()):
                notice(difference)


def _read_settings(source: Path, *, repaints: bool) -> Record:
    from sdcli.pictures.formats import read_record

    if (found := read_record(source)) is None:
        raise FileError(f"{source} holds no settings from sdcli or webui. Editors and websites often strip them.")
    record, unhonoured = found
    if unhonoured:
        notice(f"sdcli cannot honour these settings of {source}: {'; '.join(unhonoured[:40])}.")
    if "strength" in record.settings and not repaints:
        notice(f"{source} was repainted from another picture. To repeat it, use img2img with --from and -i.")
    if repaints and "strength" not in record.settings:  # its size and second pass were those of txt2img
        return replace(record, settings={**record.settings, "width": None, "height": None, "hires": False})
    return record
