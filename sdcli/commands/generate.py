"""`sdcli txt2img` and `sdcli img2img`."""

from dataclasses import replace
from functools import partial
from os.path import expanduser
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from sdcli.commands.common import describe, open_engine
from sdcli.commands.console import ProgressBar, notice, print_json, result
from sdcli.commands.options import Given, LoadOptions, offer, panel, spread
from sdcli.errors import FileError, RequestError
from sdcli.pictures.record import Record
from sdcli.request import Request, request_from
from sdcli.settings.hires import HiresSettings
from sdcli.settings.output import OutputSettings
from sdcli.settings.repaint import RepaintSettings

if TYPE_CHECKING:
    from sdcli import Engine, Report
    from sdcli.pictures.saving import Destination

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
    from sdcli.pictures.formats import check_format
    from sdcli.pictures.saving import Destination

    earlier = Record({}) if source is None else _read_settings(Path(expanduser(source)), repaints="init_img" in options)
    request = request_from(options, earlier.settings)
    destination = Destination(output.output, several=request.batch_count > 1, overwrite=output.overwrite)
    check_format(destination.extension, request, not output.no_metadata)
    destination.check()

    report = Report()
    with report.timing("load"):
        engine = open_engine({**earlier.model_options, **loading})
    files = _make(engine, request, report, destination, output, earlier)
    report.timings["total_s"] = perf_counter() - started
    if output.json:
        print_json(files | {"conv_method": request.conv_method} | vars(report))
    else:
        result(describe(report))


def _make(
    engine: "Engine",
    request: Request,
    report: "Report",
    destination: "Destination",
    output: OutputSettings,
    earlier: Record,
) -> dict[str, Any]:
    from sdcli.pictures.formats import encode
    from sdcli.pictures.saving import ContactSheet, Destination, Writer

    files: dict[str, Any] = {"images": []}
    announce = notice if output.json else result
    sheet = None

    def store(seed: int, data: bytes) -> None:
        path = destination.write(data)
        files["images"].append({"path": str(path), "seed": seed})
        announce(f"{path}  seed {seed}")

    with Writer() as writer, ProgressBar() as progress:
        for index, picture in enumerate(engine.stream(request, report, progress)):
            encoder = partial(picture.encode, destination.extension, metadata=not output.no_metadata)
            writer.submit(encoder, partial(store, picture.seed), picture.image.width * picture.image.height)
            if index == 0 and earlier.sources:
                for difference in earlier.differences(picture.record()):
                    notice(difference)
            if output.grid:
                sheet = sheet or ContactSheet(request.batch_count, *picture.image.size)
                sheet.add(picture.image)
    if sheet is not None:
        beside = Destination(output.output, several=True, label="-grid")
        files["grid"] = str(beside.write(encode(sheet.image, beside.extension, None)))
        announce(files["grid"])
    return files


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
