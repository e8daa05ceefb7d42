from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from sdcli.settings.declare import Group, Setting


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Group):
    title = "Output"

    output: Annotated[
        str,
        Setting(
            "A .png, .jpg or .webp file, a folder for numbered names, or - for a PNG on standard output.",
            ["--output", "-o"],
            names="path",
            typer={"metavar": "PATH"},
        ),
    ] = "."
    name: Annotated[
        str | None,
        Setting(
            'Name the files, as in "{seed}-{prompt}". Fields: any setting, number, model, date, time.',
            typer={"metavar": "TEMPLATE"},
        ),
    ] = None
    overwrite: Annotated[bool, Setting("Replace a named file if it exists.", ["--overwrite/--no-overwrite"])] = False
    grid: Annotated[bool, Setting("Also write a contact sheet of the pictures.", ["--grid/--no-grid"])] = False
    show: Annotated[bool, Setting("Also draw the result in the terminal.", ["--show/--no-show"])] = False
    no_metadata: Annotated[
        bool, Setting("Write no prompt or settings into the files.", ["--no-metadata/--metadata"])
    ] = False
    json: Annotated[bool, Setting("Print one JSON object, and nothing else, on standard output.", ["--json"])] = False


@dataclass(frozen=True, kw_only=True)
class ExploreSettings(Group):
    title = "Exploring"

    sweep: Annotated[
        tuple[str, ...],
        Setting(
            "A picture for each value, and a labelled sheet: cfg_scale=3,7,11, seed=1-4, or prompt=fox,cat to replace "
            "a word. A second one makes rows.",
            typer={"metavar": "KEY=VALUES"},
        ),
    ] = ()
    preview: Annotated[
        Path | None,
        Setting("Keep rewriting this small picture during sampling.", names="path", typer={"metavar": "FILE"}),
    ] = None
