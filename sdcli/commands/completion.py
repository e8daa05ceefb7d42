"""Completing the names of models in the shell."""

from collections.abc import Callable

from typer import Context

from sdcli.commands.saved import Saved
from sdcli.kernels.errors import Error
from sdcli.settings.declare import Setting
from sdcli.settings.load import LibrarySettings, LoadSettings


def names_in_library(setting: Setting) -> Callable[..., list[str]]:
    """Where no name fits, the shell completes paths."""

    def complete(ctx: Context, incomplete: str) -> list[str]:
        try:
            typed = {"models_dir": folders} if (folders := ctx.params.get("models_dir")) else {}
            saved = Saved.read(ctx.params.get("preset")).of(LibrarySettings)
            names = [entry.name for entry in LoadSettings(**saved | typed).library().entries(setting.holds)]
        except Error:  # the command itself will report it
            names = []
        return [name for name in (*names, *setting.words, *setting.built_in) if names and name.startswith(incomplete)]

    return complete
