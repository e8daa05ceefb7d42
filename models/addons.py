"""Opening the networks that a request adds to a model: ControlNets, IP-Adapters and vision encoders.

Only headers are read. While one is in use and its files are unchanged, opening it again gives the same object, so its
graphs, plans and packed weights are found again.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from sdcli.kernels.weights import Stored, Weight
from sdcli.models.containers.file import stamp
from sdcli.models.containers.folders import LONE_CONFIG, read_config
from sdcli.models.controlnet import ControlNet, Purpose
from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.identify.checkpoint import DEMO, Checkpoint, open_checkpoint
from sdcli.models.identify.controlnets import control_tensors, read_control
from sdcli.models.identify.ip_adapters import adapter_tensors, read_adapter, read_vision, vision_tensors
from sdcli.models.identify.kinds import ADDON_OPTIONS, CONTROL_NET, IP_ADAPTER, VISION, addon_kind, require_unet_config
from sdcli.models.ip_adapter import BIG_G, VIT_H, IpAdapter, VisionEncoder, cross_attentions
from sdcli.models.networks.controlnet import ControlShape
from sdcli.models.networks.ip_adapter import HEAD_SIZE, AdapterShape, Resampler
from sdcli.models.seeded import ARCHITECTURES, seeded_tensor
from sdcli.models.weights import Weights

DEMO_CONTROL_NET = DEMO.with_name("demo-controlnet")
Addon = ControlNet | IpAdapter | VisionEncoder
_Addon = TypeVar("_Addon", ControlNet, IpAdapter, VisionEncoder)
_open: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()


def open_control_net(source: str) -> ControlNet:
    return _opened(CONTROL_NET, source, _control_net, _seeded_control_nets)


def open_ip_adapter(source: str) -> IpAdapter:
    return _opened(IP_ADAPTER, source, _ip_adapter, _seeded_ip_adapters)


def open_vision_encoder(source: str) -> VisionEncoder:
    return _opened(VISION, source, _vision_encoder, _seeded_vision_encoders)


def addon_of(kind: str, checkpoint: Checkpoint) -> Addon:
    if kind not in ADDON_OPTIONS:
        raise UnsupportedModel(checkpoint.label, kind)
    build = _control_net if kind == CONTROL_NET else _ip_adapter if kind == IP_ADAPTER else _vision_encoder
    (addon := build(checkpoint)).check()
    return addon


def _opened(
    kind: str, source: str, build: Callable[[Checkpoint], _Addon], seeded: Callable[[], Mapping[str, _Addon]]
) -> _Addon:
    addon: _Addon | None = _open.get((kind, source))
    if addon and all(os.path.exists(file.path) and stamp(file.path) == file.stamp for file in addon.files):
        return addon
    if source.startswith("seeded:"):
        if (addon := (choices := seeded()).get(source)) is None:
            raise ModelError(f"{source} is not {kind}: choose from {', '.join(choices)}")
    else:
        is_demo = (kind, source) == (CONTROL_NET, "demo")
        checkpoint = open_checkpoint(str(DEMO_CONTROL_NET) if is_demo else source, ())
        checkpoint = replace(checkpoint, label=source, name=source if is_demo else checkpoint.name)
        if (found := addon_kind(checkpoint.listed)) != kind:
            if found and found not in ADDON_OPTIONS:
                raise UnsupportedModel(source, found)
            advice = f", but {found}: give it to {ADDON_OPTIONS[found]}" if found else ""
            raise ModelError(f"{source} is not {kind}{advice}")
        addon = build(checkpoint)
    addon.check()
    _open[kind, source] = addon
    return addon


def _weights(tensors: Mapping[str, Stored], network: str, label: str) -> Weights:
    return Weights({name: Weight(tensor) for name, tensor in tensors.items()}, None, {network: label})


def _name(checkpoint: Checkpoint) -> str:
    """The files of a diffusers folder are all called the same, so they go by their folder or repository."""
    if not re.fullmatch(r"(?:diffusion_pytorch_|pytorch_)?model(?:[._]\w+)?", checkpoint.name):
        return checkpoint.name
    folder = checkpoint.files[0].path.absolute().parent
    place = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    return place + "_promax" * ("promax" in checkpoint.name and "promax" not in place)


def _control_net(checkpoint: Checkpoint) -> ControlNet:
    label, name, config = checkpoint.label, _name(checkpoint), checkpoint.configs.get("unet", {})
    require_unet_config(checkpoint)
    family, shape = read_control(tensors := control_tensors(checkpoint.listed), label)
    purpose: Purpose | None = None
    if config.get("global_pool_conditions") or "shuffle" in name.lower():
        purpose = "shuffle"
    elif "inpaint" in name.lower():
        purpose = "inpaint"
    bgr = config.get("controlnet_conditioning_channel_order") == "bgr"
    return ControlNet(label, name, checkpoint.files, _weights(tensors, "control", label), family, shape, purpose, bgr)


def _ip_adapter(checkpoint: Checkpoint) -> IpAdapter:
    label, tensors = checkpoint.label, adapter_tensors(checkpoint.listed)
    weights = _weights(tensors, "adapter", label)
    return IpAdapter(label, _name(checkpoint), checkpoint.files, weights, *read_adapter(tensors, label))


def _vision_encoder(checkpoint: Checkpoint) -> VisionEncoder:
    label, tensors = checkpoint.label, vision_tensors(checkpoint.listed, checkpoint.label)
    config = read_config(checkpoint.files[0].path.with_name(LONE_CONFIG))
    shape = read_vision(tensors, config if config.get("model_type") == "clip_vision_model" else {}, label)
    return VisionEncoder(label, _name(checkpoint), checkpoint.files, _weights(tensors, "vision", label), shape)


@dataclass(frozen=True, eq=False)
class SeededWeights(Weights):
    """Makes up each tensor when it is first asked for."""

    named: dict[str, Weight] = field(default_factory=dict)
    family: None = None
    origins: Mapping[str, str] = field(default_factory=dict)

    def fetch(self, name: str, shape: tuple[int, ...]) -> Weight:
        return self.named.setdefault(name, Weight(seeded_tensor(name, shape)))


def _seeded_control_nets() -> dict[str, ControlNet]:
    return {
        name: ControlNet(name, name, (), SeededWeights(), each.family, ControlShape(replace(each.unet, up=())))
        for name, each in ARCHITECTURES.items()
    }


def _seeded_ip_adapters() -> dict[str, IpAdapter]:
    adapters = {}
    for model, each in ARCHITECTURES.items():
        context, widths = each.unet.context, tuple(width for _, width in cross_attentions(each.unet))
        width = min(context, VIT_H.width)
        base = AdapterShape(VIT_H.embedding, 4, context, widths)
        plus = AdapterShape(VIT_H.width, 16, context, widths, Resampler(width, 4, width // HEAD_SIZE))
        for name, shape in {model: base, f"{model}-plus": plus}.items():
            adapters[name] = IpAdapter(name, name, (), SeededWeights(), each.family, shape)
    return adapters


def _seeded_vision_encoders() -> dict[str, VisionEncoder]:
    shapes = {"seeded:vit-h": VIT_H, "seeded:vit-bigg": BIG_G}
    return {name: VisionEncoder(name, name, (), SeededWeights(), shape) for name, shape in shapes.items()}
