"""Telling upscalers by their tensors, and reading the shape of those that we run."""

import re
from collections.abc import Mapping
from math import isqrt

from sdcli.kernels.weights import Stored
from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.networks.upscalers import COLOURS, Compact, Rrdb, UpscalerShape

Tensors = Mapping[str, Stored]

UPSCALER = "an upscaler"
_MAX_ZOOM = 16
_WRAPPERS = ("params_ema.", "params-ema.", "params.", "net.", "model.", "")  # the first that holds a network counts
_MARK = re.compile(r"(?:body|RRDB_trunk|model\.1\.sub)\.0\.(?i:rdb1)\.conv1(?:\.0)?\.weight|body\.1\.weight")
_OTHERS = {  # words in tensor names. HAT has SwinIR's too
    "an ESRGAN+ upscaler": ".conv1x1.",
    "an SPSR upscaler": "f_HR_conv1.",
    "a HAT upscaler": ".conv_block.cab.",
    "an ATD upscaler": ".residual_group.td",
    "a Swin2SR upscaler": ".residual_group.blocks.0.attn.logit_scale",
    "a SwinIR upscaler or one of its kin": ".residual_group.blocks.",
    "a DAT upscaler or one of its kin": "before_RG.",
    "a DRCT upscaler": ".swin1.",
    "a SPAN upscaler": "block_1.c1_r.",
    "an OmniSR upscaler": "residual_layer.0.residual_layer.",
    "a Real-CUGAN upscaler": "unet1.conv1_down.",
    "a PLKSR upscaler": "feats.1.lk.",
    "a SAFMN upscaler": ".safm.",
    "a SCUNet or DRUNet denoiser": "\nm_head.",
    "a GFPGAN face restorer": "stylegan_decoder.",
    "a CodeFormer face restorer": "idx_pred_layer.",
}
_BSRGAN = {"RRDB_trunk": "body", "trunk_conv": "conv_body", "upconv": "conv_up", "HRconv": "conv_hr", "RDB": "rdb"}


def upscaler_kind(listed: Tensors) -> str | None:
    """UPSCALER for the architectures that we run."""
    names = "\n" + "\n".join(listed)
    others = (kind for kind, word in _OTHERS.items() if word in names)
    return next(others, UPSCALER if _unwrapped(listed) else None)


def read_upscaler(listed: Tensors, label: str) -> tuple[UpscalerShape, Tensors]:
    """Also gives the tensors by Real-ESRGAN's names."""
    if (kind := upscaler_kind(listed)) is None:
        raise ModelError(f"{label} is not an upscaler that sdcli runs: those are RRDBNet (ESRGAN) and Compact")
    if kind != UPSCALER:
        raise UnsupportedModel(label, kind)
    tensors = _renamed(_unwrapped(listed))

    def conv(name: str) -> tuple[int, ...]:
        """Its output and input channels."""
        if (tensor := tensors.get(f"{name}.weight")) is None or len(tensor.shape) != 4 or not all(tensor.shape):
            raise ModelError(f"{label} lacks the convolution {name}")
        return tensor.shape[:2]

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in tensors)

    shape: UpscalerShape
    if "body.1.weight" in tensors:
        layers = count(r"body\.\d*[02468]\.weight")
        (width, inputs), outputs = conv("body.0"), conv(f"body.{2 * layers - 2}")[0]
        shape = Compact(width, layers, isqrt(outputs // COLOURS))
        is_rgb = (inputs, outputs) == (COLOURS, COLOURS * shape.zoom**2)
    else:
        (width, inputs), outputs = conv("conv_first"), conv("conv_last")[0]
        blocks, doublings = count(r"body\.\d+\.rdb1\.conv1\.weight"), count(r"conv_up\d+\.weight")
        shape = Rrdb(width, conv("body.0.rdb1.conv1")[0], blocks, 2**doublings, isqrt(inputs // COLOURS))
        is_rgb = (inputs, outputs) == (COLOURS * shape.cell**2, COLOURS)
    if not is_rgb:
        raise ModelError(f"{label} goes from {inputs} channels to {outputs}, and sdcli runs only upscalers for RGB")
    if shape.zoom % shape.cell or shape.zoom > _MAX_ZOOM:
        raise ModelError(f"{label} scales by {shape.zoom}/{shape.cell}, and sdcli runs whole scales to {_MAX_ZOOM}")
    return shape, tensors


def _unwrapped(listed: Tensors) -> Tensors:
    """Trainers nest the network in a dictionary, and DataParallel adds a level of its own."""
    for wrapper in _WRAPPERS:
        inside = {
            name.removeprefix(wrapper).removeprefix("module."): tensor
            for name, tensor in listed.items()
            if name.startswith(wrapper)
        }
        if any(map(_MARK.fullmatch, inside)):
            return inside
    return {}


def _renamed(tensors: Tensors) -> Tensors:
    """The first ESRGAN numbered its layers, the activations and the resizing included."""
    spellings = dict(_BSRGAN)
    if numbers := {int(found[1]) for name in tensors if (found := re.match(r"model\.(\d{1,2})\.", name))}:
        last, blocks = max(numbers), sum(name.endswith("RDB1.conv1.0.weight") for name in tensors)
        layers = {3 * j: f"conv_up{j}" for j in range(1, last // 3)}
        layers |= {0: "conv_first", last - 2: "conv_hr", last: "conv_last"}
        spellings |= {f"model.{number}.": f"{name}." for number, name in layers.items()}
        spellings |= {f"model.1.sub.{blocks}.": "conv_body.", "model.1.sub.": "body."}
        spellings |= {f"conv{number}.0.": f"conv{number}." for number in range(1, 6)}
    pattern = re.compile("|".join(map(re.escape, spellings)))
    return {pattern.sub(lambda found: spellings[found[0]], name): tensor for name, tensor in tensors.items()}
