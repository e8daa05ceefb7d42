"""`sdcli models`."""

from typing import Annotated

from typer import Option

from sdcli.commands.console import ProgressBar, print_json, result, table, terminal
from sdcli.commands.options import Given, Json, Preset, offer, spread
from sdcli.commands.saved import Saved
from sdcli.errors import RequestError
from sdcli.library.kinds import Kind
from sdcli.settings.load import LoadSettings


@spread
def models(
    folders: Annotated[Given, offer(LoadSettings, "models_dir", "lora_model_dir", "embd_dir")],
    kind: Annotated[Kind | None, Option(help="List only these.", metavar="KIND")] = None,
    preset: Preset = None,
    json: Json = False,
) -> None:
    """List what is in the model folders."""
    library = LoadSettings(**Saved.read(preset).of(LoadSettings) | folders).library()
    if not library.folders:
        raise RequestError("Give a folder with --models-dir, or save models_dir in the file that `sdcli config` names.")
    with ProgressBar() as progress:
        entries = library.entries(kind, progress)
    if json:
        print_json({"models": [entry._asdict() for entry in entries]})
    elif terminal.quiet:
        result("\n".join(entry.name for entry in entries))
    elif entries:
        rows = [(x.kind, x.family or "", f"{x.name}  ({x.remark})" if x.remark else x.name) for x in entries]
        result(table(("kind", "family", "name"), rows, text_columns=3))
    else:
        result(f"There is no {kind or 'model'} under {' or '.join(map(str, library.folders))}.")
