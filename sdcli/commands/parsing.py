"""What all commands have in common: `--quiet`, and a help page that reads well in 80 columns."""

from collections.abc import Callable
from typing import Any

from typer import Typer
from typer._click import Context, HelpFormatter
from typer._click.exceptions import NoSuchOption
from typer.core import TyperCommand, TyperOption

from sdcli.commands.console import terminal
from sdcli.commands.foreign_flags import answer
from sdcli.errors import RequestError


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        help = "Print no notices, progress or report: only paths, results and errors."
        self.params.append(TyperOption(param_decls=["--quiet", "-q"], is_flag=True, default=False, help=help))

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        typed = list(args)
        terminal.json = "--json" in typed  # a wrong option is reported in JSON too
        try:
            rest = super().parse_args(ctx, args)
        except NoSuchOption as error:
            ours = {flag for parameter in self.params for flag in parameter.opts}
            if answers := answer(error.option_name, [word for word in typed if word not in ours]):
                raise RequestError(answers) from None
            raise
        terminal.json, terminal.quiet = bool(ctx.params.get("json")), ctx.params.pop("quiet")
        return rest

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title in sorted(sections, key="Options".__eq__):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=24)

    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        if self.epilog:
            formatter.write(f"\n{self.epilog}\n")


def add_command(app: Typer, function: Callable[..., None], *examples: str, **options: Any) -> None:
    """Examples are not wrapped, so that they can be copied."""
    epilog = "\n  sdcli ".join(["Examples:", *examples]) if examples else None
    app.command(cls=Command, epilog=epilog, **options)(function)
