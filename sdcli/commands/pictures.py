"""What `inspect` shows of a picture."""

from pathlib import Path

from sdcli.commands.console import print_json, result
from sdcli.pictures.record import Record


def show_picture(path: Path, json: bool) -> None:
    from sdcli.pictures.formats import read_record, read_texts
    from sdcli.pictures.reading import opened

    with opened(path) as image:
        facts = {"kind": "picture", "format": image.format, "width": image.width, "height": image.height}
    text = read_texts(path)[0]
    if not json:
        result("{format} picture, {width}x{height}".format_map(facts) + "\n" + (text or "It holds no settings."))
        return
    record, unhonoured = read_record(path) or (Record({}), [])
    sources = [source._asdict() for source in record.sources]
    print_json(facts | {"parameters": text, "settings": record.settings, "sources": sources, "unhonoured": unhonoured})
