"""The kinds of file in a library, and where webui, Forge and ComfyUI keep each."""

from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal[
    "model", "vae", "unet", "text_encoder", "lora", "embedding", "controlnet", "upscaler", "ip_adapter",
    "clip_vision", "other", "damaged",
]  # fmt: skip
_TITLES = {"vae": "VAE", "unet": "UNet", "lora": "LoRA", "controlnet": "ControlNet", "ip_adapter": "IP-Adapter"}
WEBUI_NAMES = {"r-esrgan 4x+": "RealESRGAN_x4plus", "r-esrgan 4x+ anime6b": "RealESRGAN_x4plus_anime_6B"}

# A header tells a file's kind. These folders only shorten names, and spare reading every header for embeddings.
USUAL_FOLDERS = {
    "stable-diffusion", "checkpoints", "diffusers", "vae", "lora", "loras", "lycoris", "embeddings", "esrgan",
    "realesrgan", "upscale_models", "controlnet", "text_encoder", "text_encoders", "clip", "diffusion_models", "unet",
    "ipadapter", "clip_vision",
}  # fmt: skip


def title_of(kind: Kind | None) -> str:
    return _TITLES.get(kind or "", kind or "model")


class Layout(NamedTuple):
    folders: list[Path]
    wildcards: Path | None = None


def layout_of(folder: Path) -> Layout:
    """Of a whole installation only the folders of models count, and not its Python packages or pictures."""
    if any((folder / "models" / name).is_dir() for name in ("Stable-diffusion", "checkpoints")):
        folder = folder / "models"
    if folder.name != "models" or not (folder / "Stable-diffusion").is_dir():
        return Layout([folder])
    webui = folder.parent
    others = [webui / "embeddings", webui / "extensions/sd-webui-controlnet/models"]
    wildcards = webui / "extensions/sd-dynamic-prompts/wildcards"
    return Layout([folder, *filter(Path.is_dir, others)], wildcards if wildcards.is_dir() else None)
