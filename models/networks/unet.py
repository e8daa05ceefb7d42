"""The UNet of every family.

The latent has batch 1 and the conditioning has a row for each half of guidance. The halves are the same until the
conditioning first enters, so tensors are repeated only where they meet one that depends on it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from sdcli.kernels.graph import Tensor, append, attention, concat, geglu, repeat, score_scale, silu, sinusoid, upsample
from sdcli.models.networks.layers import Scope, conv, conv1x1, group_norm, layer_norm, linear

LATENT_CHANNELS = 4

Depths = tuple[tuple[int, ...], ...]  # for each level, the transformer blocks that follow each of its ResBlocks
IMAGE_KEYS, IMAGE_VALUES = "image_keys", "image_values"  # among the prompts' extras: an IP-Adapter's tokens
EMPTY = -1  # the depth of a transformer that has its norm and projections, and no block


@dataclass(frozen=True)
class UnetShape:
    channels: tuple[int, ...]  # of each level, from the largest map down
    down: Depths
    middle: tuple[int, ...]
    up: Depths  # from the smallest map up
    context: int
    vector: int = 0  # width of SDXL's pooled text and sizes
    guidance: int = 0  # width of LCM's guidance embedding
    inputs: int = LATENT_CHANNELS


@dataclass(frozen=True)
class Prompts:
    """The conditioning, one batch row a prompt."""

    context: Tensor  # [n, 1, tokens, c]
    key_counts: Tensor  # [n, 1, 1, 1]: the tokens of each row that are not padding
    vector: Tensor | None  # [n, 1, 1, c]
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # those of ControlNets and an IP-Adapter

    def row(self, index: int) -> "Prompts":
        rows = slice(index, index + 1)
        extras = {name: extra[rows] for name, extra in self.extras.items()}
        return Prompts(self.context[rows], self.key_counts[rows], self.vector[rows] if self.vector else None, extras)


def unet(
    w: Scope,
    shape: UnetShape,
    heads: Callable[[int], int],
    x: Tensor,
    timestep: Tensor,
    prompts: Prompts,
    guidance: Tensor | None,
    control: Callable[[list[Tensor]], list[Tensor]] = list,
) -> Tensor:
    """`control` may change the skips and the middle's output."""
    blocks = Blocks(heads, silu(time_embedding(w, shape.channels[0], timestep, prompts.vector, guidance)), prompts)
    *skips, x = control([*down_path(w, shape, blocks, conv(w / "conv_in", x, shape.channels[0]))])

    for number, (channels, depths) in enumerate(zip(reversed(shape.channels), shape.up, strict=True)):
        level = w / f"up_blocks.{number}"
        for index, depth in enumerate(depths):
            x = concat(x, repeat(skips.pop(), x.shape.batch))
            x = blocks(level if skips else replace(level, sensitive=True), index, x, channels, depth)
        if skips:
            x = conv(level / "upsamplers.0.conv", upsample(x, skips[-1].shape.height, skips[-1].shape.width), channels)

    # Guidance multiplies the difference of two outputs, and with it the errors of the last block and of this layer.
    return conv(replace(w, sensitive=True) / "conv_out", silu(group_norm(w / "conv_norm_out", x)), LATENT_CHANNELS)


@dataclass(frozen=True)
class Blocks:
    """What all blocks of a network share. A block is a ResBlock and, unless its depth is 0, a transformer."""

    heads: Callable[[int], int]
    time: Tensor
    prompts: Prompts

    def __call__(self, level: Scope, index: int, x: Tensor, channels: int, depth: int) -> Tensor:
        x = res_block(level / f"resnets.{index}", x, self.time, channels)
        return transformer(level / f"attentions.{index}", x, self.prompts, depth, self.heads(channels)) if depth else x


def down_path(w: Scope, shape: UnetShape, blocks: Blocks, x: Tensor) -> Iterator[Tensor]:
    """From the first convolution's output: each skip, then the middle's output."""
    yield x
    for number, (channels, depths) in enumerate(zip(shape.channels, shape.down, strict=True)):
        level = w / f"down_blocks.{number}"
        for index, depth in enumerate(depths):
            yield (x := blocks(level, index, x, channels, depth))
        if number < len(shape.down) - 1:
            yield (x := conv(level / "downsamplers.0.conv", x, channels, stride=2))

    for index, depth in enumerate(shape.middle):
        x = blocks(w / "mid_block", index, x, x.channels, depth)
    yield x


def time_embedding(w: Scope, width: int, timestep: Tensor, vector: Tensor | None, guidance: Tensor | None) -> Tensor:
    embedded = sinusoid(timestep, width)
    if guidance:
        embedded += linear(w / "time_embedding.cond_proj", guidance, width, bias=False)
    label = embedding_mlp(w / "add_embedding", vector, 4 * width) if vector else None
    time = embedding_mlp(w / "time_embedding", embedded, 4 * width)
    return label + time if label else time


def embedding_mlp(w: Scope, x: Tensor, width: int) -> Tensor:
    return linear(w / "linear_2", silu(linear(w / "linear_1", x, width)), width)


def res_block(w: Scope, x: Tensor, time: Tensor, channels: int) -> Tensor:
    h = conv(w / "conv1", silu(group_norm(w / "norm1", x)), channels)
    if time.shape.batch > x.shape.batch:
        h, x = repeat(h, time.shape.batch), repeat(x, time.shape.batch)
    h += linear(w / "time_emb_proj", time, channels)
    h = conv(w / "conv2", silu(group_norm(w / "norm2", h)), channels)
    return h + (x if x.channels == channels else conv1x1(w / "conv_shortcut", x, channels))


def transformer(w: Scope, x: Tensor, prompts: Prompts, depth: int, heads: int) -> Tensor:
    h = linear(w / "proj_in", group_norm(w / "norm", x, eps=1e-6), x.channels)
    for index in range(depth):
        h = transformer_block(w / f"transformer_blocks.{index}", h, prompts, heads)
    x = repeat(x, h.shape.batch)
    return linear(w / "proj_out", h, x.channels) + x


def transformer_block(w: Scope, x: Tensor, prompts: Prompts, heads: int) -> Tensor:
    h = layer_norm(w / "norm1", x)
    x = attend(w / "attn1", h, heads) + x
    x = repeat(x, prompts.context.shape.batch)
    x = attend(w / "attn2", layer_norm(w / "norm2", x), heads, prompts) + x
    h = geglu(linear(w / "ff.net.0.proj", layer_norm(w / "norm3", x), 8 * x.channels))
    return linear(w / "ff.net.2", h, x.channels) + x


def attend(w: Scope, x: Tensor, heads: int, prompts: Prompts | None = None) -> Tensor:
    """To the prompts, or else to itself."""

    def project(name: str, source: Tensor) -> Tensor:
        return linear(w / name, source, x.channels, bias=False)

    source, key_counts, extras = (prompts.context, prompts.key_counts, prompts.extras) if prompts else (x, None, {})
    factor = score_scale(x.channels // heads)
    q = linear((w / "to_q").scaled(factor, factor), x, x.channels, bias=False)
    k, v = project("to_k", source), project("to_v", source)
    extra_keys = extras[IMAGE_KEYS].shape.width if IMAGE_KEYS in extras else 0
    if extra_keys:
        k, v = append(k, project("to_k_ip", extras[IMAGE_KEYS])), append(v, project("to_v_ip", extras[IMAGE_VALUES]))
    mixed = attention(q, k, v, heads=heads, gain=1 / factor, key_counts=key_counts, extra_keys=extra_keys)
    return linear(w / "to_out.0", mixed, x.channels)
