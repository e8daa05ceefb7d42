"""`sdcli txt2img` and `sdcli img2img`."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from sdcli.commands.common import describe
from sdcli.commands.console import PicturesBar, notice, print_json, summary
from sdcli.commands.earlier import Earlier
from sdcli.commands.options import ClientOptions, Given, LoadOptions, Preset, offer, panel, spread
from sdcli.commands.pipes import PIPE, read_piped
from sdcli.commands.saved import Saved
from sdcli.commands.workplace import Here, workplace
from sdcli.errors import RequestError
from sdcli.pipeline.device import warm_up
from sdcli.pipeline.events import Event, Listener, ProgressEvent
from sdcli.request import Request
from sdcli.settings.load import LoadSettings
from sdcli.settings.output import ExploreSettings, OutputSettings
from sdcli.settings.repaint import RepaintSettings

if TYPE_CHECKING:
    from sdcli import Engine, Picture, Report
    from sdcli.client.engine import RemoteEngine
    from sdcli.client.workplace import Remote

Txt2imgOptions = Annotated[Given, offer(Request, without=[RepaintSettings])]
Img2imgOptions = Annotated[Given, offer(Request)]
OutputOptions = Annotated[Given, offer(OutputSettings)]
ExploreOptions = Annotated[Given, offer(ExploreSettings)]
From = Annotated[
    Path | None,
    panel("Input")(
        "Take the settings of this picture or text; - is standard input. Other options override them.", "--from"
    ),
]


@spread
def txt2img(
    options: Txt2imgOptions,
    loading: LoadOptions,
    output: OutputOptions,
    explore: ExploreOptions,
    client: ClientOptions,
    source: From = None,
    preset: Preset = None,
) -> None:
    """Make pictures from a prompt."""
    _generate(options, loading, output, explore, client, source, Saved.read(preset).without(RepaintSettings))


@spread
def img2img(
    options: Img2imgOptions,
    loading: LoadOptions,
    output: OutputOptions,
    explore: ExploreOptions,
    client: ClientOptions,
    source: From = None,
    preset: Preset = None,
) -> None:
    """Repaint a picture, or the white part of a mask."""
    saved = Saved.read(preset)
    if "init_img" not in saved.of(Request) | options:
        raise RequestError("Give the picture to repaint with -i.")
    _generate(options, loading, output, explore, client, source, saved)


def _generate(
    options: Given, loading: Given, writing: Given, exploring: Given, client: Given, source: Path | None, saved: Saved
) -> None:
    started = perf_counter()
    output = OutputSettings(**saved.of(OutputSettings) | writing)
    explore = ExploreSettings(**saved.of(ExploreSettings) | exploring)
    if "prompt" not in saved.of(Request) | options and source is None:
        raise RequestError("Give a prompt with -p, or a picture's settings with --from.")
    place = workplace(client, saved, options | loading)
    defaults, usual = place.defaults(saved.of(Request)), place.defaults(saved.of(LoadSettings))
    if isinstance(place, Here):  # before the slow imports
        warm_up((usual | loading).get("device", "auto"))
    from sdcli import Report
    from sdcli.commands.outputs import Outputs
    from sdcli.pictures.formats import limits_size

    options = read_piped(options, taken_by="--from" if str(source) == PIPE else None)
    earlier = Earlier.read(source, options, defaults | ({"batch_count": 1} if explore.sweep else {}))
    earlier, loading = earlier.with_files(place.recall, options, loading, usual)
    swept = None
    if explore.sweep:
        from sdcli.commands.sweep import sweep

        swept = sweep(explore.sweep, options, earlier.defaults, earlier.request)
    requests = swept.requests if swept else [earlier.request(options)]
    outputs = Outputs(output, requests[0], swept)
    if explore.preview:
        from sdcli.pipeline.preview import PreviewFile, check_preview

        in_use = [output.output, source, *requests[0].named("picture")]
        check_preview(explore.preview, in_use, overwrite=output.overwrite)

    report = Report()
    with report.timing("load"):
        engine = place.engine(loading, previews=bool(explore.preview))
        if isinstance(place, Here):  # while the device opens
            outputs.rehearse()
        asked = [options | values for values in swept.settings] if swept else [options]
        requests = [earlier.checked(engine, request, given) for request, given in zip(requests, asked, strict=True)]
        if swept or limits_size(outputs.extension):  # so that nothing fails after the work
            checker = engine.checker()
            for request in requests:
                checker.files(request, outputs.extension)
    count, hires = sum(each.batch_count for each in requests), any(each.hires for each in requests)
    previews = PreviewFile(explore.preview, engine.model.family.name, notice) if explore.preview else nullcontext()
    with previews as listen, PicturesBar(count, hires=hires) as bar:
        files = outputs.write(_draw(engine, requests, report, bar, listen, place), engine.model.name)
    report.timings["total_s"] = perf_counter() - started
    if output.json:
        print_json(files | {"conv_method": requests[0].conv_method} | vars(report))
    else:
        summary(describe(report))


def _draw(
    engine: "Engine | RemoteEngine",
    requests: Sequence[Request],
    report: "Report",
    bar: PicturesBar,
    listen: Listener | None,
    place: "Here | Remote",
) -> Iterator["Picture"]:
    def follow(event: Event) -> None:
        if isinstance(event, ProgressEvent):
            bar.at_once = len(event.requests)
            bar(event.task, event.done, event.total)
            if event.task == "sampling" and event.done and isinstance(place, Here):
                place.tidy_up()
        if listen:
            listen(event)

    for outcome in engine.stream_many(requests, listen=follow):
        picture = outcome.picture(report)
        bar.finish_one()
        yield picture
