"""What a file of weights holds, whether or not we can run it."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from math import prod

from sdcli.kernels.weights import Stored
from sdcli.models.addons import addon_of
from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.families import Family
from sdcli.models.identify.architecture import read_unet
from sdcli.models.identify.checkpoint import Checkpoint
from sdcli.models.identify.kinds import LORA, PART_TITLES, adapter_kind, lone_addon_kind, trained_family
from sdcli.models.identify.upscalers import upscaler_kind
from sdcli.models.ip_adapter import VisionEncoder
from sdcli.models.load import assemble, open_source
from sdcli.models.settings import Settings
from sdcli.models.upscaler import upscaler_of


@dataclass(frozen=True)
class Part:
    parameters: int
    types: dict[str, int]  # how many tensors have each


@dataclass(frozen=True)
class Summary:
    container: str
    kind: str
    family: str | None
    parts: dict[str, Part]
    settings: Settings | None  # of a model that we run
    refusal: str | None  # why `-m` would not take it, for what is no LoRA or embedding
    scale: int | None = None  # of an upscaler that we run
    variant: str | None = None  # of a ControlNet, an IP-Adapter or a vision encoder


def summarize(source: str) -> Summary:
    checkpoint = open_source(source)
    if kind := lone_addon_kind(checkpoint):
        parts = {"all": _part(checkpoint.listed.values())}
        try:
            addon = addon_of(kind, checkpoint)
        except ModelError as refusal:
            return Summary(checkpoint.container, kind, None, parts, None, str(refusal))
        made_for = None if isinstance(addon, VisionEncoder) else addon.family.name
        return Summary(checkpoint.container, kind, made_for, parts, None, None, variant=addon.variant)

    if kind := adapter_kind(checkpoint):
        parts = {"lora" if kind == LORA else "embedding": _part(checkpoint.listed.values())}
        trained_for = _adapter_family(checkpoint) or trained_family(checkpoint.metadata)
        return Summary(checkpoint.container, kind, trained_for, parts, None, None)

    if "unet.conv_in.weight" not in checkpoint.tensors and (kind := upscaler_kind(checkpoint.listed)):
        parts = {"upscaler": _part(checkpoint.listed.values())}
        try:
            upscaler = upscaler_of(checkpoint.listed, source, checkpoint.name)
        except ModelError as refusal:
            return Summary(checkpoint.container, kind, None, parts, None, str(refusal))
        return Summary(checkpoint.container, kind, str(upscaler.shape), parts, None, None, upscaler.scale)

    parts = {network: _part(checkpoint.part(network).values()) for network in checkpoint.networks}
    try:
        model = assemble(checkpoint, {})
        model.check()
    except ModelError as refusal:
        family: Family | None = None
        with suppress(ModelError):
            family, _ = read_unet(checkpoint.part("unet"), source)
        lone = f"a {PART_TITLES[checkpoint.networks[0]]}" if len(parts) == 1 else "a checkpoint" if parts else None
        kind = refusal.args[1] if isinstance(refusal, UnsupportedModel) else lone or "a file of other tensors"
        parts = parts or {"all": _part(checkpoint.listed.values())}
        return Summary(checkpoint.container, kind, family.name if family else None, parts, None, str(refusal))
    kind = "an inpainting model" if model.inpaints else "a model"
    return Summary(checkpoint.container, kind, model.family.name, parts, model.settings, None)


def _part(tensors: Collection[Stored]) -> Part:
    types = Counter(tensor.format for tensor in tensors)
    return Part(sum(prod(tensor.shape) for tensor in tensors), dict(types.most_common()))


def _adapter_family(checkpoint: Checkpoint) -> str | None:
    """By the width of the text that its cross-attention takes, or of its vectors."""
    tensors = {name.replace(".", "_"): tensor for name, tensor in checkpoint.listed.items() if len(tensor.shape) == 2}
    keys = [tensor for name, tensor in tensors.items() if "attn2" in name and "to_k" in name]
    inputs = [key for key in keys if any(word in key.name for word in (".down.", "lora_down", "lora_A", "hada_w1_b"))]
    widths = {tensor.shape[1] for tensor in (inputs if adapter_kind(checkpoint) == LORA else tensors.values())}
    return {(768,): "sd1", (1024,): "sd2", (2048,): "sdxl", (768, 1280): "sdxl"}.get(tuple(sorted(widths)))
