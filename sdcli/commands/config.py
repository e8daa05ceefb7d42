"""`sdcli config`."""

import json as jsonlib
from typing import Annotated

from typer import Option

from sdcli.commands.console import print_json, result, table
from sdcli.commands.options import Json, Preset
from sdcli.commands.saved import KEYS, Saved, Value, config_path


def config(
    preset: Preset = None,
    all: Annotated[bool, Option("--all", help="Also list the settings that are at their defaults.")] = False,
    json: Json = False,
) -> None:
    """Show the saved settings, and where each comes from."""
    saved, path = Saved.read(preset), config_path()
    values = {name: Value(setting.default, "default") for name, setting in KEYS.items() if all or json} | {
        **saved.values
    }
    texts = {
        name: jsonlib.dumps("(hidden)" if KEYS[name].secret and value else value, ensure_ascii=False, default=str)
        for name, (value, _) in values.items()
    }
    if json:
        settings = {name: {"value": jsonlib.loads(texts[name]), "source": values[name].source} for name in values}
        print_json({"path": str(path), "exists": path.exists(), "presets": saved.presets, "settings": settings})
        return
    result(f"Config file: {path}" + ("" if path.exists() else " (there is none yet)"))
    if saved.presets:
        result(f"Presets:     {', '.join(saved.presets)}")
    rows = [(name, source, "" if value is None else texts[name]) for name, (value, source) in values.items()]
    result(
        "\n"
        + (table(("key", "from", "value"), rows, text_columns=3) if rows else "All settings are at their defaults.")
    )
