"""Options that several commands share. A dataclass is a group of them, which `spread` lays out for Typer."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from sdcli.request import ConvMethod, Emphasis, Rng
from sdcli.sampling.names import SAMPLERS, SCHEDULERS


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter whose type is a dataclass by that class's fields."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def gathered(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat = [
        part.replace(kind=part.KEYWORD_ONLY)
        for name, whole in parameters.items()
        for part in (inspect.signature(groups[name]).parameters.values() if name in groups else [whole])
    ]
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathered


def given(*groups: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for group in groups for name, value in vars(group).items() if value is not None}


def panel(title: str) -> Callable[..., Any]:
    return lambda help, *names, **more: Option(*names, help=help, rich_help_panel=title, **more)


_model, _device, _prompt = panel("Model"), panel("Device"), panel("Prompt")
_sampling, _hires, _input, _output = panel("Sampling"), panel("Second pass"), panel("Input"), panel("Output")

Json = Annotated[bool, _output("Print one JSON object, and nothing else, on standard output.", "--json")]
Width = Annotated[int | None, _sampling("64 to 8192. Default: the model's own size.", "--width", "-W")]
Height = Annotated[int | None, _sampling("64 to 8192. Default: the model's own size.", "--height", "-H")]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str | None,
        _model(
            "A file, a diffusers folder, a Hugging Face id, demo, seeded:sd1, seeded:sd2 or seeded:sdxl. "
            "Default: SD 1.5 from Hugging Face; seeded:sd1 for plan and bench.",
            "--model",
            "-m",
            envvar="SDCLI_MODEL",
        ),
    ] = None
    vae: Annotated[str | None, _model("Another VAE: a file, a folder or a Hugging Face id.")] = None
    diffusion_model: Annotated[str | None, _model("Another UNet, used with the other parts of --model.")] = None
    prediction: Annotated[
        Literal["eps", "v", "x0"] | None, _model("What the UNet predicts. Default: from the file.")
    ] = None
    type: Annotated[str | None, _model("Quantize at load: q8_0, q5_1, q5_0, q4_1 or q4_0.")] = None


@dataclass(frozen=True)
class DeviceOptions:
    device: Annotated[str, _device("auto, cpu, cuda or cuda:N.")] = "auto"
    arch: Annotated[str | None, _device("Use the kernels and limits of this architecture.", metavar="sm_XX")] = None
    max_vram: Annotated[
        float | None, _device("Cap on all memory taken on the card. Default: what is free.", metavar="GIB")
    ] = None


@dataclass(frozen=True)
class FolderOptions:
    lora_model_dir: Annotated[Path, _prompt("Where <lora:name:0.8> is looked for.")] = Path()
    embd_dir: Annotated[Path | None, _prompt("Where embeddings, called by file name, are looked for.")] = None


@dataclass(frozen=True)
class RequestOptions:
    """Fields of a Request. None stands for an option that was not given."""

    prompt: Annotated[str | None, _prompt("What to draw, in webui's syntax.", "--prompt", "-p")] = None
    negative_prompt: Annotated[str | None, _prompt("What to avoid.", "--negative-prompt", "-n")] = None
    clip_skip: Annotated[int | None, _prompt("Read the text encoder's Nth layer from the end.")] = None
    emphasis: Annotated[Emphasis | None, _prompt("no_norm applies (weights) without restoring the mean.")] = None
    width: Width = None
    height: Height = None
    steps: Annotated[int | None, _sampling("Default: 20, or a few-step model's own.")] = None
    cfg_scale: Annotated[float | None, _sampling("Guidance; 1 turns it off. Default: 7, or the model's own.")] = None
    cfg_rescale: Annotated[float | None, _sampling("0 to 1; about 0.7 suits zero-SNR models. Default: 0.")] = None
    sampler: Annotated[
        str | None,
        _sampling(
            f"{', '.join(SAMPLERS)}. Default: dpm++2m.",
            "--sampler",
            "--sampling-method",
            autocompletion=lambda: list(SAMPLERS),
        ),
    ] = None
    scheduler: Annotated[
        str | None,
        _sampling(f"{', '.join(SCHEDULERS)}. Default: the sampler's own.", autocompletion=lambda: list(SCHEDULERS)),
    ] = None
    seed: Annotated[int | None, _sampling("0 to 2^64 - 1. Default, or -1: random.", "--seed", "-s")] = None
    batch_count: Annotated[
        int | None, _sampling("How many pictures. Picture k has seed + k.", "--batch-count", "-b")
    ] = None
    rng: Annotated[Rng | None, _sampling("The noise of a seed: Philox (default), or PyTorch's CPU stream.")] = None
    circular: Annotated[bool | None, _sampling("Make a picture that tiles.", "--circular/--no-circular")] = None
    conv_method: Annotated[
        ConvMethod | None, _device("auto (default) chooses for each layer; the others force every layer.")
    ] = None
    vae_conv_method: Annotated[ConvMethod | None, _device("The same for the VAE alone.")] = None


@dataclass(frozen=True)
class HiresOptions:
    """The fields of a Request that add a second pass."""

    hires: Annotated[bool | None, _hires("Enlarge the latent and sample it again.")] = None
    hires_scale: Annotated[float | None, _hires("Default: 2.")] = None
    hires_width: Annotated[int | None, _hires("The final width, in place of a scale.")] = None
    hires_height: Annotated[int | None, _hires("The final height, in place of a scale.")] = None
    hires_steps: Annotated[int | None, _hires("Default, or 0: as many as --steps.")] = None
    hires_denoising_strength: Annotated[float | None, _hires("0 to 1. Default: 0.7.")] = None


@dataclass(frozen=True)
class InputOptions:
    """The fields of a Request that repaint a picture."""

    init_img: Annotated[Path | None, _input("The picture to repaint.", "--init-img", "-i")] = None
    strength: Annotated[float | None, _input("0 keeps the picture, 1 replaces it. Default: 0.75.")] = None
    mask: Annotated[Path | None, _input("Repaint only where this picture is white.")] = None


From = Annotated[Path | None, _input("Take the settings of this picture. Other options override them.", "--from")]
Overwrite = Annotated[bool, _output("Replace a named file if it exists.", "--overwrite")]
NoMetadata = Annotated[bool, _output("Write no prompt or settings into the files.", "--no-metadata")]


@dataclass(frozen=True)
class OutputOptions:
    output: Annotated[
        str,
        _output("A .png, .jpg or .webp file, or a folder for numbered names.", "--output", "-o", metavar="PATH"),
    ] = "."
    overwrite: Overwrite = False
    grid: Annotated[bool, _output("Also write a contact sheet of the pictures.", "--grid")] = False
    no_metadata: NoMetadata = False
    json: Json = False
