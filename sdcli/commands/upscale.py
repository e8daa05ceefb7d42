"""`sdcli upscale`."""

import os
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from sdcli.commands.common import describe, refuse_int8
from sdcli.commands.console import ProgressBar, notice, print_json, summary, written
from sdcli.commands.options import ClientOptions, Given, Preset, offer, panel, spread
from sdcli.commands.pipes import PIPE, read_piped_picture, reserve_output, write_piped
from sdcli.commands.saved import Saved
from sdcli.errors import FileError, RequestError
from sdcli.files import check_writable, failing_as, write_file
from sdcli.request import checked
from sdcli.settings.declare import InputPicture, settings_of
from sdcli.settings.load import DeviceSettings, LoadSettings
from sdcli.settings.output import OutputSettings
from sdcli.settings.speed import SpeedSettings
from sdcli.settings.upscale import ScaleSettings, UpscaleSettings

if TYPE_CHECKING:
    from sdcli import UpscaleEngine
    from sdcli.client.upscaler import RemoteUpscaler

Source = Annotated[
    str | None,
    panel("Input")("A picture, a folder of them, or - for standard input.", "--init-img", "-i", metavar="PATH"),
]
Output = Annotated[
    str | None,
    panel("Output")(
        "A .png, .jpg or .webp file, a folder for names such as photo-x4.png, or - for a PNG on standard output. "
        "Default: .",
        "--output",
        "-o",
        metavar="PATH",
        show_default=False,
    ),
]


@spread
def upscale(
    source: Source = None,
    *,
    model: Annotated[Given, offer(UpscaleSettings)],
    scaling: Annotated[Given, offer(ScaleSettings)],
    output: Output = None,
    writing: Annotated[Given, offer(OutputSettings, "overwrite", "no_metadata", "json")],
    speed: Annotated[Given, offer(SpeedSettings, "conv_method", "precision")],
    loading: Annotated[Given, offer(LoadSettings, "models_dir", *settings_of(DeviceSettings))],
    client: ClientOptions,
    preset: Preset = None,
) -> None:
    """Enlarge a picture, or each in a folder."""
    from sdcli.commands.workplace import workplace

    refuse_int8(speed, "an upscaler")
    started, saved = perf_counter(), Saved.read(preset)
    place = workplace(client, saved, model | loading)
    writing |= {"output": output} if output else {}
    settings = OutputSettings(**saved.of(OutputSettings, "output", "overwrite", "no_metadata") | writing)
    scale = ScaleSettings(**saved.of(ScaleSettings) | scaling).scale
    name = UpscaleSettings(**place.defaults(saved.of(UpscaleSettings)) | model).upscale_model
    speed = saved.of(SpeedSettings, "conv_method", "precision") | speed
    if not source:
        raise RequestError("Give the picture to enlarge, or a folder of them, with -i.")
    if not name:
        raise RequestError("Give an upscaler with --upscale-model, such as RealESRGAN_x4plus.pth.")
    from sdcli import Report
    from sdcli.pictures.saving import Writer

    report, images = Report(), list[dict[str, object]]()
    sources = _pictures_at(source)
    with report.timing("load"):
        engine = place.upscaler(name, saved.of(LoadSettings) | loading)
    notice(f"{engine.model.name}: {engine.model}")
    targets = _targets(sources, settings, f"-x{scale or engine.model.scale:g}")
    for each, target in zip(sources, targets, strict=True):
        _check(engine, each, scale, target, metadata=not settings.no_metadata)

    def store(target: Path | None, data: bytes) -> None:
        if target is None:
            write_piped(data)
        else:
            write_file(target, data, overwrite=settings.overwrite)
        images.append({"path": str(target or PIPE), "seed": None})
        written(target or PIPE)

    with ProgressBar() as bar, Writer() as writer:
        for done, (each, target) in enumerate(zip(sources, targets, strict=True)):
            if sources[1:]:
                bar("pictures", done, len(sources))
            result = engine.upscale(each, scale, None if sources[1:] else bar, **speed)
            report.add(result.report)
            encode = partial(result.encode, target.suffix if target else ".png", metadata=not settings.no_metadata)
            writer.submit(encode, partial(store, target), result.image.width * result.image.height)
    report.timings["total_s"] = perf_counter() - started
    if settings.json:
        print_json({"images": images, "conv_method": SpeedSettings(**speed).conv_method} | vars(report))
    else:
        summary(describe(report))


def _pictures_at(source: str) -> list[InputPicture]:
    from sdcli.pictures.reading import is_picture

    if source == PIPE:
        return [read_piped_picture()]
    if not (path := checked("init_img", source)).is_dir():
        return [path]
    with failing_as("list", path):  # hidden files include the ._ twins that macOS leaves on other disks
        found = [each for each in sorted(path.iterdir()) if is_picture(each) and not each.name.startswith(".")]
    if not (pictures := list[InputPicture](each for each in found if each.is_file())):
        raise FileError(f"There are no pictures in {path}.")
    return pictures


def _targets(sources: list[InputPicture], settings: OutputSettings, label: str) -> list[Path | None]:
    """None is standard output. In a folder a taken name gets a number, and no input is ever replaced."""
    from sdcli.pictures.names import FreeNames
    from sdcli.pictures.saving import is_folder

    output = Path(settings.output)
    if settings.output == PIPE or not is_folder(settings.output):
        if sources[1:]:
            raise RequestError(f"-o {settings.output} takes one picture, and there are {len(sources)}. Name a folder.")
        if settings.output == PIPE:
            reserve_output()
            return [None]
        check_writable(output, overwrite=settings.overwrite)
        return [output]

    inputs = {each.resolve() for each in sources if isinstance(each, Path)}

    def is_taken(name: str) -> bool:
        return (output / name).resolve() in inputs if settings.overwrite else os.path.lexists(output / name)

    names, stems = FreeNames(), [each.stem if isinstance(each, Path) else "sdcli" for each in sources]
    targets = [output / names.take(stem + label, ".png", is_taken) for stem in stems]
    for target in targets:
        check_writable(target, overwrite=True)
    return [*targets]


def _check(
    engine: "UpscaleEngine | RemoteUpscaler",
    source: InputPicture,
    scale: float | None,
    target: Path | None,
    *,
    metadata: bool,
) -> None:
    """Raises now what would fail after the work."""
    from PIL import Image

    from sdcli.pictures import formats
    from sdcli.pictures.carrying import Carried
    from sdcli.pictures.reading import name_of, opened

    extension = target.suffix if target else ".png"
    formats.check_size(extension, engine.result_size(source, scale))
    if extension.lower() != ".png":
        formats.encode_with(
            Image.new("RGB", (1, 1)), extension, Carried.read(source).options(extension, "") if metadata else {}
        )
    with opened(source) as image:
        if image.has_transparency_data and extension.lower() in (".jpg", ".jpeg"):
            notice("A JPEG has no transparency, so clear parts become white.")
        if getattr(image, "is_animated", False) and image.format != "MPO":
            notice(f"Only the first frame of the picture {name_of(source)} is enlarged.")
