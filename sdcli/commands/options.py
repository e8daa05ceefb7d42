"""Typer's options, derived from the declarations in `sdcli.settings`."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from types import GenericAlias
from typing import Annotated, Any, get_args

from typer import Option

from sdcli.commands.completion import names_in_library
from sdcli.request import Request
from sdcli.settings.declare import Setting, settings_of
from sdcli.settings.load import LoadSettings
from sdcli.settings.output import OutputSettings
from sdcli.settings.server import ClientSettings

Given = dict[str, Any]  # the options that the user set, by their settings' names


def offer(group: type, *only: str, without: Iterable[type] = ()) -> list[Setting]:
    """For a parameter `Annotated[Given, offer(...)]` of a command that is `spread`."""
    left_out = {name for other in without for name in settings_of(other)}
    return [settings_of(group)[name] for name in only or settings_of(group) if name not in left_out]


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer an option for each offered setting, and gathers their values for the command."""
    parameters = inspect.signature(command).parameters
    offers = {name: get_args(p.annotation)[1] for name, p in parameters.items() if Given in get_args(p.annotation)}

    @wraps(command)
    def gathered(**values: Any) -> None:
        groups = {
            name: {each.name: value for each in settings if (value := values.pop(each.name)) is not None}
            for name, settings in offers.items()
        }
        command(**values, **groups)

    flat = [
        part.replace(kind=part.KEYWORD_ONLY)
        for name, whole in parameters.items()
        for part in (map(_parameter, offers[name]) if name in offers else [whole])
    ]
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathered


def _parameter(setting: Setting) -> inspect.Parameter:
    kind = setting.kind
    if setting.repeatable:  # Typer has no list of choices, so the setting checks those
        kind = GenericAlias(list, str if get_args(kind) else kind)
    annotation = Annotated[kind | None, _option(setting)]  # type: ignore[valid-type]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _option(setting: Setting) -> Any:
    purpose, word, default = setting.help.partition("Default")
    help = [purpose]
    if setting.range:
        help.append("From {} to {}.".format(*setting.range).replace(str(2**64 - 1), "2^64 - 1"))
    help.append(word + default)
    if setting.default not in (None, "", ()) and setting.kind is not bool:
        help.append(f"Default: {setting.default}".removesuffix(".0") + ("" if setting.names else "."))
    if setting.repeatable:
        help.append("May be repeated.")
    if setting.env:
        help.append(f"Or set {setting.env}.")
    more = {"autocompletion": names_in_library(setting)} if setting.names == "model" else {}
    return panel(setting.title)(" ".join(help).replace("  ", " ").strip(), *setting.flags, **setting.typer, **more)


def panel(title: str) -> Callable[..., Any]:
    """For options that are no settings."""
    return lambda help, *names, **more: Option(*names, help=help, rich_help_panel=title, **more)


RequestOptions = Annotated[Given, offer(Request)]
LoadOptions = Annotated[Given, offer(LoadSettings)]
ClientOptions = Annotated[Given, offer(ClientSettings)]
Preset = Annotated[str | None, Option(help="Take defaults from [preset.NAME] in the config file.", metavar="NAME")]
Json = Annotated[bool, _option(settings_of(OutputSettings)["json"])]
Overwrite = Annotated[bool, _option(settings_of(OutputSettings)["overwrite"])]
NoMetadata = Annotated[bool | None, _option(settings_of(OutputSettings)["no_metadata"])]
