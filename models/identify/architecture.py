"""Reading the networks' depths and widths off a checkpoint's names and shapes.

Each width is the one that most of its tensors agree on, and each count comes from the highest index in use. So one
missing or misshapen tensor does not change the architecture, and the network reports it by name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from sdcli.kernels.weights import Stored
from sdcli.models.errors import ModelError, UnsupportedModel
from sdcli.models.families import SD1, SD2, SDXL, Family
from sdcli.models.networks.clip import HEAD_SIZE, ClipShape
from sdcli.models.networks.layers import GROUPS
from sdcli.models.networks.unet import LATENT_CHANNELS, UnetShape
from sdcli.models.networks.vae import LEVELS, VaeShape

INPAINTING_INPUTS = 9
SIZE_NUMBERS, SIZE_WIDTH = 6, 256  # SDXL's vector ends in six embedded numbers

# Files may leave out the last layers, which SD2 and SDXL do not run, so the published encoders are known by width.
_CLIP_LAYERS = {768: 12, 1024: 24, 1280: 32}
_OTHER_INPUTS = {5: "a depth model", 7: "an upscaler", 8: "an InstructPix2Pix model"}
_NUMBERED = re.compile(r"\.(\d{1,2})(?=\.)")
_MAX_NESTING = 3  # a level, a transformer in it, and a block in that


@dataclass(frozen=True)
class Architecture:
    family: Family
    unet: UnetShape
    vae: VaeShape
    text: tuple[ClipShape, ...]  # one for each of the family's roles


class TensorTree:
    """Tensor names as a tree of numbered lists."""

    def __init__(self, tensors: Mapping[str, Stored], label: str) -> None:
        self.tensors, self.label = tensors, label
        self.lengths: dict[str, int] = defaultdict(int)
        for name in tensors:
            for number in islice(_NUMBERED.finditer(name), _MAX_NESTING):
                path = name[: number.start()]
                self.lengths[path] = max(self.lengths[path], int(number[1]) + 1)

    def size(self, names: Iterable[str], axis: int = 0) -> int:
        """The commonest length of that axis, or 0 if there is no such tensor."""
        shapes = (self.tensors[name].shape for name in names if name in self.tensors)
        sizes = Counter(shape[axis] for shape in shapes if len(shape) > axis)
        return sizes.most_common(1)[0][0] if sizes else 0

    def channels(self, level: str, multiple: int = GROUPS) -> int:
        names = [f"{level}.resnets.0.{layer}.bias" for layer in ("conv1", "norm2", "conv2")]
        if not (channels := self.size(names)):
            raise ModelError(f"{self.label} lacks the tensor {names[0]}")
        if channels % multiple:
            raise ModelError(f"{self.label} has {channels} channels in {level}; sdcli needs a multiple of {multiple}")
        return channels


def read_unet(tensors: Mapping[str, Stored], label: str) -> tuple[Family, UnetShape]:
    tree = TensorTree(tensors, label)
    lengths = tree.lengths

    def depths(level: str, blocks: int) -> tuple[int, ...]:
        found = [lengths[f"{level}.attentions.{index}.transformer_blocks"] for index in range(blocks)]
        return tuple(max(depth, 1) if lengths[f"{level}.attentions"] else 0 for depth in found)

    levels = range(max(lengths["unet.down_blocks"], lengths["unet.up_blocks"], 1))
    blocks = [lengths[f"unet.down_blocks.{level}.resnets"] for level in levels]
    middle = depths("unet.mid_block", 1)[0]
    shape = UnetShape(
        channels=tuple(tree.channels(f"unet.down_blocks.{level}", 64) for level in levels),
        down=tuple(depths(f"unet.down_blocks.{level}", blocks[level]) for level in levels),
        middle=(middle, 0) if middle else (0,) * lengths["unet.mid_block.resnets"],
        up=tuple(depths(f"unet.up_blocks.{level}", blocks[-1 - level] + 1) for level in levels),
        context=tree.size((name for name in tensors if name.endswith(".attn2.to_k.weight")), axis=1),
        vector=tree.size(["unet.add_embedding.linear_1.weight"], axis=1),
        guidance=tree.size(["unet.time_embedding.cond_proj.weight"], axis=1),
        inputs=tree.size(["unet.conv_in.weight"], axis=1),
    )
    if kind := _unsupported(shape):
        raise UnsupportedModel(label, kind)
    return SDXL if shape.vector or shape.context == 2048 else SD2 if shape.context == 1024 else SD1, shape


def _unsupported(shape: UnetShape) -> str | None:
    if shape.context == 1280 and shape.vector:
        return "the SDXL refiner"
    if shape.context == 1024 and shape.vector:
        return "an unCLIP model"
    if not shape.context:
        return "a UNet that takes no prompt"
    return _OTHER_INPUTS.get(shape.inputs)


def read_vae(tensors: Mapping[str, Stored], label: str) -> VaeShape:
    tree = TensorTree(tensors, label)
    if tree.size(["vae.decoder.conv_in.weight"], axis=1) == 4 * LATENT_CHANNELS:
        raise UnsupportedModel(label, "a 16-channel VAE, for SD3 or Flux")
    levels = [f"vae.decoder.up_blocks.{level}" for level in reversed(range(LEVELS))]
    blocks = max(tree.lengths[f"{level}.resnets"] for level in levels)
    return VaeShape(tuple(map(tree.channels, levels)), blocks - 1)


def read_clip(tensors: Mapping[str, Stored], name: str, label: str) -> ClipShape:
    tree = TensorTree(tensors, label)
    norms = [f"{name}.encoder.layers.0.layer_norm{index}.{kind}" for index in (1, 2) for kind in ("weight", "bias")]
    if not (width := tree.size(norms)):
        raise ModelError(f"{label} lacks the tensor {norms[0]}")
    if width % HEAD_SIZE:
        raise ModelError(f"{label} has a text encoder {width} wide; sdcli needs a multiple of {HEAD_SIZE}")
    return ClipShape(width, _CLIP_LAYERS.get(width) or tree.lengths[f"{name}.encoder.layers"])
