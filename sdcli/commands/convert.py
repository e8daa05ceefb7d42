"""`sdcli convert`: a model as one GGUF or safetensors file."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sdcli.commands.console import ProgressBar, notice, print_json, written
from sdcli.commands.options import Given, Json, Overwrite, offer, spread
from sdcli.commands.pipes import refuse_pipe
from sdcli.commands.saved import Saved
from sdcli.errors import RequestError
from sdcli.files import atomic_write, check_writable
from sdcli.models.containers.types import WRITABLE
from sdcli.settings.load import LibrarySettings, LoadSettings, ModelSettings, weight_type


@spread
def convert(
    model: Annotated[str, Argument(help="A model, as -m takes it.")],
    output: Annotated[Path, Option("--output", "-o", help="A .gguf or .safetensors file.")],
    parts: Annotated[Given, offer(ModelSettings, "vae", "diffusion_model", "prediction")],
    folders: Annotated[Given, offer(LibrarySettings)],
    type: Annotated[str, Option(help=f"{', '.join(WRITABLE)}. Only GGUF holds the quantized ones.")] = "f16",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a model as one GGUF or safetensors file."""
    from sdcli.kernels.formats import is_quantized
    from sdcli.models.export import export, misfits
    from sdcli.models.load import load_model

    refuse_pipe(output, "-o", "convert")
    format, output = weight_type(type).upper() or "F16", Path(expanduser(output))
    settings = LoadSettings(model=model, **parts, **Saved.read().of(LibrarySettings) | folders)
    settings = settings.located(settings.library())
    as_gguf = output.suffix.lower() == ".gguf"
    if not as_gguf and output.suffix.lower() != ".safetensors":
        raise RequestError(f"The output must end in .gguf or .safetensors, and {output} does not.")
    if not as_gguf and is_quantized(format):
        raise RequestError(f"safetensors cannot hold {type}. Name a .gguf file.")
    check_writable(output, overwrite=overwrite)

    loaded = load_model(settings.model or "", **{name: getattr(settings, name) for name in parts})
    total, pieces = export(loaded, format, as_gguf=as_gguf)
    notice(f"{loaded.name}: {loaded.family.title}, {loaded.settings.describe()}")
    if unfit := misfits(loaded, format):
        notice(f"{len(unfit)} linear layers, such as {unfit[0].name}, stay f16: their rows do not fill {type} blocks.")
    with atomic_write(output, overwrite=overwrite) as file, ProgressBar() as progress:
        for piece in pieces:
            file.write(piece)
            progress("converting", min(file.tell(), total), total)
    size_mib = output.stat().st_size / 2**20
    if json:
        print_json({"path": str(output), "type": format.lower(), "size_mib": round(size_mib, 1)})
    else:
        written(output, f"{format.lower()}  {size_mib:,.0f} MiB")
