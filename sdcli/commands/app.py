"""The `sdcli` command: its subcommands, and how failures end it."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from sdcli import __version__
from sdcli.commands import batch, bench, convert, generate, inspect, plan
from sdcli.commands.console import notice
from sdcli.errors import OUT_OF_MEMORY, RequestError
from sdcli.kernels.errors import Error


def _examples(*lines: str) -> str:
    return "\n\n".join(["Examples:", *(f"sdcli {line}" for line in lines)])


app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples(
        'txt2img -m demo -p "a fox on a blue background"',
        'txt2img -m model.safetensors -p "a lighthouse at dusk" -o lighthouse.png',
    ),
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


app.command(
    epilog=_examples(
        'txt2img -m demo -p "a fox on a blue background" -b 4 --grid',
        'txt2img -m sdxl.safetensors -p "a (red:1.2) kite <lora:ink:0.8>" -n blurry -W 832 -H 1216',
        "txt2img -m sdxl.safetensors --from kite.png --steps 40",
    )
)(generate.txt2img)
app.command(
    epilog=_examples(
        'img2img -i sketch.png -p "an oil painting" --strength 0.6',
        'img2img -i room.jpg --mask sofa.png -p "a green sofa"',
    )
)(generate.img2img)
app.command(epilog=_examples("batch prompts.txt -o pictures --steps 30", "batch jobs.jsonl -o pictures --ray local"))(
    batch.batch
)
app.command(epilog=_examples("plan -m seeded:sdxl --arch sm_86 --max-vram 4"))(plan.plan)
app.command(epilog=_examples("inspect model.safetensors", "inspect picture.png --json"))(inspect.inspect)
app.command(epilog=_examples("convert sdxl.safetensors -o sdxl-q8_0.gguf --type q8_0"))(convert.convert)
app.add_typer(bench.app, name="bench")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # paths come out as they went in
    try:
        app(arguments, prog_name="sdcli", windows_expand_args=False)  # it would rewrite ~, $ and * in prompts
    except Error as error:
        notice(f"Error: {error}")
        sys.exit(2 if isinstance(error, RequestError) else 1)
    except MemoryError:
        notice(f"Error: {OUT_OF_MEMORY}")
        sys.exit(1)
    except OSError as error:  # such as a full disk under standard output
        notice(f"Error: {error}")
        sys.exit(1)
    sys.exit(0)
