from dataclasses import dataclass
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
    overwrite: Annotated[bool, Setting("Replace a named file if it exists.", ["--overwrite"])] = False
    grid: Annotated[bool, Setting("Also write a contact sheet of the pictures.", ["--grid"])] = False
    no_metadata: Annotated[bool, Setting("Write no prompt or settings into the files.", ["--no-metadata"])] = False
    json: Annotated[bool, Setting("Print one JSON object, and nothing else, on standard output.", ["--json"])] = False
