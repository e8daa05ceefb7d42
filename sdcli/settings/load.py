"""The keywords of `sdcli.load`: what all requests to one engine share."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from sdcli.errors import RequestError
from sdcli.models.containers.types import WRITABLE
from sdcli.settings.declare import Group, Setting

if TYPE_CHECKING:
    from sdcli.library.library import Library

MAX_BATCH_SIZE = 64
_Unrecorded = partial(Setting, recorded=False)


def weight_type(name: str) -> str:
    if name and name.lower() not in WRITABLE:
        from sdcli.kernels.formats import BLOCKS

        fault = "can be read but not written" if name.upper() in BLOCKS else "is not a known type"
        raise RequestError(f"--type {name[:80]} {fault}: choose from {', '.join(WRITABLE)}")
    return name


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Group):
    title = "Model"

    model: Annotated[
        str | None,
        Setting(
            "A file, a diffusers folder, a name in --models-dir, a Hugging Face id, demo, seeded:sd1, seeded:sd2 or seeded:sdxl. "
            "Default: SD 1.5 from Hugging Face; seeded:sd1 for plan and bench.",
            ["--model", "-m"],
            names="model",
            holds="model",
            built_in=["demo"],
            env="SDCLI_MODEL",
        ),
    ] = None
    vae: Annotated[
        str | None, Setting("Another VAE, given as the model is.", names="model", holds="vae", built_in=["demo"])
    ] = None
    diffusion_model: Annotated[
        str | None,
        Setting("Another UNet, with the model's other parts.", names="model", holds="unet", built_in=["demo"]),
    ] = None
    prediction: Annotated[Literal["eps", "v", "x0"] | None, Setting("The UNet's target. Default: the file's.")] = None
    type: Annotated[str | None, Setting("Quantize at load: q8_0, q5_1, q5_0, q4_1 or q4_0.", parse=weight_type)] = None


@dataclass(frozen=True, kw_only=True)
class LibrarySettings(Group):
    title = "Model"

    models_dir: Annotated[
        tuple[Path, ...],
        Setting(
            "A folder of webui, Forge or ComfyUI, or any other, whose files then go by their names.",
            names="path",
            env="SDCLI_MODELS_DIR",
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class FolderSettings(Group):
    title = "Prompt"

    lora_model_dir: Annotated[Path, Setting("Where <lora:name:0.8> is looked for.", names="path")] = Path()
    embd_dir: Annotated[Path | None, Setting("Where embeddings are looked for, by file name.", names="path")] = None
    wildcards_dir: Annotated[Path | None, Setting("Where __name__ finds the lines of name.txt.", names="path")] = None


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Group):
    title = "Device"

    device: Annotated[str, _Unrecorded("auto, cpu, cuda or cuda:N.")] = "auto"
    arch: Annotated[
        str | None, _Unrecorded("Use the kernels and limits of this architecture.", typer={"metavar": "sm_XX"})
    ] = None
    max_vram: Annotated[
        float | None,
        _Unrecorded("Cap on all memory taken on the card. Default, or 0: what is free.", typer={"metavar": "GIB"}),
    ] = None

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_vram is None else int(self.max_vram * 2**30)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise RequestError(f"There is no device {self.device!r}. Choose from auto, cpu, cuda and cuda:N.")
        if self.arch is not None:
            from sdcli.kernels.cuda.plan.card import TYPICAL_CARDS

            if self.arch not in TYPICAL_CARDS:
                raise RequestError(f"--arch takes one of {', '.join(TYPICAL_CARDS)}, not {self.arch!r}.")
        if self.arch is not None and self.device == "cpu":
            raise RequestError("--arch names a GPU architecture, so it cannot go with --device cpu.")
        if self.max_vram == 0:  # stable-diffusion.cpp's way to say "no cap"
            vars(self)["max_vram"] = None
        if self.max_vram is not None and not 0 < self.max_vram < 2**20:
            raise RequestError(f"--max-vram must be a number of GiB above 0, not {self.max_vram:g}.")


@dataclass(frozen=True, kw_only=True)
class GroupSettings(Group):
    title = "Device"

    batch_size: Annotated[
        int | None,
        _Unrecorded(
            "Pictures on the card at once. It changes no pixel. Default: what is fastest and fits.",
            range=(1, MAX_BATCH_SIZE),
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LoadSettings(GroupSettings, DeviceSettings, FolderSettings, LibrarySettings, ModelSettings):
    def library(self, *, current_folder: bool = True) -> "Library":
        """Unless LoRAs have a folder, the current one is the last that is searched for them."""
        from sdcli.library.library import Library

        loras = None if self.lora_model_dir == Path() else self.lora_model_dir
        last = Path() if current_folder and loras is None else None
        return Library(self.models_dir, loras=loras, embeddings=self.embd_dir, last_loras=last)
