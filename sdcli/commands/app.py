"""The `sdcli` command: its subcommands, and how failures end it."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import typer
from typer._click.exceptions import NoArgsIsHelpError, NoSuchOption, UsageError

from sdcli import __version__
from sdcli.commands import batch, bench, check, convert, generate, inspect, plan, tune, upscale
from sdcli.commands.console import failure, print_json, result, terminal
from sdcli.commands.parsing import add_command
from sdcli.errors import OUT_OF_MEMORY, RequestError
from sdcli.kernels.errors import Error

_INTERRUPTED = 130

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut options' names short in 80 columns
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog='\b\nTry:  sdcli txt2img -m demo -p "a fox on a blue background"\nMore: sdcli COMMAND --help',
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"sdcli {__version__}")
        raise typer.Exit


@app.callback()
def sdcli(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Stable Diffusion on its own CUDA kernels."""


add_command(
    app,
    generate.txt2img,
    'txt2img -m demo -p "a fox on a blue background" -b 4 --grid',
    'txt2img -m sdxl.safetensors -p "a (red:1.2) kite <lora:ink:0.8>"',
    "txt2img -m sdxl.safetensors --from kite.png --steps 40",
)
add_command(
    app,
    generate.img2img,
    'img2img -i sketch.png -p "an oil painting" --strength 0.6',
    'img2img -i room.jpg --mask sofa.png -p "a green sofa"',
)
add_command(
    app,
    upscale.upscale,
    "upscale -i photo.jpg --upscale-model RealESRGAN_x4plus.pth",
    "upscale -i scans -o large --upscale-model 4x-UltraSharp.pth --scale 2",
)
add_command(app, batch.batch, "batch prompts.txt -o pictures --steps 30", "batch jobs.jsonl -o pictures --ray local")
add_command(app, plan.plan, "plan -m seeded:sdxl --arch sm_86 --max-vram 4")
add_command(app, inspect.inspect, "inspect model.safetensors", "inspect picture.png --json")
add_command(app, convert.convert, "convert sdxl.safetensors -o sdxl-q8_0.gguf --type q8_0")
add_command(app, check.check, "check", "check --json")
add_command(app, tune.tune, "tune", "tune --forget")
app.add_typer(bench.app, name="bench")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # paths come out as they went in
    terminal.reset()
    try:  # on Windows, Typer would expand ~, $ and * in prompts
        status = app(arguments, prog_name="sdcli", standalone_mode=False, windows_expand_args=False)
    except NoArgsIsHelpError as error:
        result(error.format_message())
        sys.exit(2)
    except UsageError as error:
        _fail(_with_advice(error), 2)
    except Error as error:
        _fail(str(error), 2 if isinstance(error, RequestError) else 1)
    except MemoryError:
        _fail(OUT_OF_MEMORY, 1)
    except OSError as error:  # such as a full disk under standard output
        _fail(str(error), 1)
    if status == _INTERRUPTED and terminal.json:
        _fail("Interrupted.", status)
    sys.exit(status or 0)


def _with_advice(error: UsageError) -> str:
    command = error.ctx.command_path if error.ctx else "sdcli"
    if isinstance(error, NoSuchOption) and command == "sdcli":
        return f'{error.format_message()}\nOptions follow a command, as in: sdcli txt2img -m demo -p "a fox"'
    return f"{error.format_message()}\nSee {command} --help."


def _fail(message: str, status: int) -> NoReturn:
    failure(f"Error: {message}")
    if terminal.json:
        with suppress(OSError):  # standard output may be what failed
            print_json({"error": message})
    sys.exit(status)
