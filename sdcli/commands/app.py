"""The `sdcli` command: its subcommands, and how failures end it."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Annotated, NoReturn

import typer
from typer._click.exceptions import NoArgsIsHelpError, NoSuchOption, UsageError

from sdcli import __version__
from sdcli.commands.console import failure, print_json, result, terminal
from sdcli.commands.parsing import add_command
from sdcli.errors import OUT_OF_MEMORY, RequestError
from sdcli.kernels.errors import Error

_INTERRUPTED = 130

_EXAMPLES = {
    "txt2img": [
        '-m demo -p "a fox on a blue background" -b 4 --grid',
        '-m sdxl.safetensors -p "a (red:1.2) kite <lora:ink:0.8>"',
        "-m sdxl.safetensors --from kite.png --steps 40",
    ],
    "img2img": [
        '-i sketch.png -p "an oil painting" --strength 0.6',
        '-i room.jpg --mask sofa.png -p "a green sofa"',
    ],
    "upscale": [
        "-i photo.jpg --upscale-model RealESRGAN_x4plus.pth",
        "-i scans -o large --upscale-model 4x-UltraSharp.pth --scale 2",
    ],
    "batch": ["prompts.txt -o pictures --steps 30", "jobs.jsonl -o pictures --ray local"],
    "plan": ["-m seeded:sdxl --arch sm_86 --max-vram 4"],
    "inspect": ["model.safetensors", "picture.png --json"],
    "convert": ["sdxl.safetensors -o sdxl-q8_0.gguf --type q8_0"],
    "models": ["--models-dir ~/stable-diffusion-webui", "--kind lora --json"],
    "config": ["", "--preset fast --all"],
    "serve": ["-m demo", "--models-dir ~/ComfyUI --host 0.0.0.0 --api-key KEY"],
    "check": ["", "--json"],
    "tune": ["", "--forget"],
}
_MODULES = {"txt2img": "generate", "img2img": "generate"}  # the other commands have one of their own name


def _print_version(asked: bool) -> None:
    if asked:
        print(f"sdcli {__version__}")
        raise typer.Exit


def sdcli(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Stable Diffusion on its own CUDA kernels."""


def make_app(command: str | None = None) -> typer.Typer:
    """With that command alone if it is one of ours, since building all their options takes time."""
    app = typer.Typer(
        callback=sdcli,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's tables cut options' names short in 80 columns
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog='\b\nTry:  sdcli txt2img -m demo -p "a fox on a blue background"\nMore: sdcli COMMAND --help',
    )
    for name in [command] if command in _EXAMPLES else _EXAMPLES:
        function = getattr(import_module(f"sdcli.commands.{_MODULES.get(name, name)}"), name)
        add_command(app, function, *(f"{name} {example}".strip() for example in _EXAMPLES[name]))
    if command not in _EXAMPLES:
        from sdcli.commands import bench

        app.add_typer(bench.app, name="bench")
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # paths come out as they went in
    terminal.reset()
    app = make_app(next(iter(sys.argv[1:] if arguments is None else arguments), None))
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
