"""`sdcli inspect`: what a checkpoint, a LoRA or a generated picture holds."""

from dataclasses import asdict
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from sdcli.commands.console import print_json, result, table
from sdcli.commands.options import Given, Json, offer, spread
from sdcli.commands.saved import Saved
from sdcli.pictures.record import Record
from sdcli.settings.load import LibrarySettings, LoadSettings
from sdcli.settings.upscale import MAX_UPSCALED_SIDE

if TYPE_CHECKING:
    from sdcli.models.summary import Summary


@spread
def inspect(
    file: Annotated[
        str, Argument(help="A model as -m takes it, a VAE, a LoRA, an embedding, an upscaler or a picture.")
    ],
    folders: Annotated[Given, offer(LibrarySettings)],
    json: Json = False,
) -> None:
    """Show what a checkpoint, a LoRA or a generated picture holds."""
    from sdcli.models.summary import summarize
    from sdcli.pictures.reading import is_picture

    file = expanduser(file)
    if is_picture(Path(file)):
        _show_picture(Path(file), json)
        return
    if file != "demo":
        file = LoadSettings(**Saved.read().of(LibrarySettings) | folders).library().locate(None, file)
    if json:
        print_json(_as_json(summarize(file)))
    else:
        result(_as_text(summarize(file)))


def _show_picture(path: Path, json: bool) -> None:
    from sdcli.pictures.metadata import read_metadata
    from sdcli.pictures.reading import opened

    with opened(path, side=MAX_UPSCALED_SIDE) as image:
        facts = {"kind": "picture", "format": image.format, "width": image.width, "height": image.height}
    metadata = read_metadata(path)
    text, found = metadata.parameters, metadata.record()
    if not json:
        unread = f"It holds {metadata.other_format}, which sdcli does not read." if metadata.other_format else ""
        lines = [text] if found else [unread, text]
        result(
            "{format} picture, {width}x{height}\n".format_map(facts)
            + ("\n".join(lines).strip() or "It holds no settings.")
        )
        return
    record, unhonoured = found or (Record({}), [])
    sources = [source._asdict() for source in record.sources]
    print_json(facts | {"parameters": text, "settings": record.settings, "sources": sources, "unhonoured": unhonoured})


def _as_json(summary: "Summary") -> dict[str, Any]:
    return asdict(summary) | {
        "prediction": summary.settings.prediction if summary.settings else None,
        "parts": list(summary.parts),
        "parameters": {name: part.parameters for name, part in summary.parts.items()},
        "types": {name: part.types for name, part in summary.parts.items()},
    }


def _as_text(summary: "Summary") -> str:
    facts = [("Kind", summary.kind), ("Stored as", summary.container), ("Family", summary.family or "not known")]
    if summary.scale:
        facts.append(("Scale", f"{summary.scale}x"))
    if summary.variant:
        facts.append(("Variant", summary.variant))
    if summary.settings:
        facts += [("" if index else "Settings", choice) for index, choice in enumerate(summary.settings.choices())]
    if summary.refusal:
        facts.append(("Refused" if "upscaler" in summary.parts else "Not for -m", summary.refusal))
    rows = [
        (name, ", ".join(f"{count} {format}" for format, count in part.types.items()), f"{part.parameters:,}")
        for name, part in summary.parts.items()
    ]
    lines = [f"{label:<12}{fact}" for label, fact in facts]
    return "\n".join([*lines, "", table(("part", "tensors", "parameters"), rows, text_columns=2)])
