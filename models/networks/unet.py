"""The UNet of every family.

The latent has batch 1 and the conditioning has a row for each half of guidance. The halves are the same until the
conditioning first enters, so tensors are repeated only where they meet one that depends on it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sdcli.kernels.graph import Tensor, attention, concat, geglu, repeat, silu, sinusoid, upsample
from sdcli.models.networks.layers import Scope, conv, conv1x1, group_norm, layer_norm, linear

LATENT_CHANNELS = 4

Depths = tuple[tuple[int, ...], ...]  # for each level, the transformer blocks that follow each of its ResBlocks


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

    def row(self, index: int) -> "Prompts":
        rows = slice(index, index + 1)
        return Prompts(self.context[rows], self.key_counts[rows], self.vector[rows] if self.vector else None)


def unet(
    w: Scope,
    shape: UnetShape,
    heads: Callable[[int], int],
    x: Tensor,
    timestep: Tensor,
    prompts: Prompts,
    guidance: Tensor | None,
) -> Tensor:
    time = silu(time_embedding(w, shape.channels[0], timestep, prompts.vector, guidance))

    def block(level: Scope, index: int, x: Tensor, channels: int, depth: int) -> Tensor:
        x = res_block(level / f"resnets.{index}", x, time, channels)
        return transformer(level / f"attentions.{index}", x, prompts, depth, heads(channels)) if depth else x

    x = conv(w / "conv_in", x, shape.channels[0])
    skips = [x]
    for number, (channels, depths) in enumerate(zip(shape.channels, shape.down, strict=True)):
        level = w / f"down_blocks.{number}"
        for index, depth in enumerate(depths):
            x = block(level, index, x, channels, depth)
            skips.append(x)
        if number < len(shape.down) - 1:
            x = conv(level / "downsamplers.0.conv", x, channels, stride=2)
            skips.append(x)

    for index, depth in enumerate(shape.middle):
        x = block(w / "mid_block", index, x, x.channels, depth)

    for number, (channels, depths) in enumerate(zip(reversed(shape.channels), shape.up, strict=True)):
        level = w / f"up_blocks.{number}"
        for index, depth in enumerate(depths):
            x = block(level, index, concat(x, repeat(skips.pop(), x.shape.batch)), channels, depth)
        if skips:
            x = conv(level / "upsamplers.0.conv", upsample(x, skips[-1].shape.height, skips[-1].shape.width), channels)

    return conv(w / "conv_out", silu(group_norm(w / "conv_norm_out", x)), LATENT_CHANNELS)


def time_embedding(w: Scope, width: int, timestep: Tensor, vector: Tensor | None, guidance: Tensor | None) -> Tensor:
    def mlp(w: Scope, x: Tensor) -> Tensor:
        return linear(w / "linear_2", silu(linear(w / "linear_1", x, 4 * width)), 4 * width)

    embedded = sinusoid(timestep, width)
    if guidance:
        embedded += linear(w / "time_embedding.cond_proj", guidance, width, bias=False)
    label = mlp(w / "add_embedding", vector) if vector else None
    time = mlp(w / "time_embedding", embedded)
    return label + time if label else time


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
    x = attend(w / "attn1", h, h, heads) + x
    x = repeat(x, prompts.context.shape.batch)
    x = attend(w / "attn2", layer_norm(w / "norm2", x), prompts.context, heads, prompts.key_counts) + x
    h = geglu(linear(w / "ff.net.0.proj", layer_norm(w / "norm3", x), 8 * x.channels))
    return linear(w / "ff.net.2", h, x.channels) + x


def attend(w: Scope, x: Tensor, source: Tensor, heads: int, key_counts: Tensor | None = None) -> Tensor:
    q = linear(w / "to_q", x, x.channels, bias=False)
    k = linear(w / "to_k", source, x.channels, bias=False)
    v = linear(w / "to_v", source, x.channels, bias=False)
    return linear(w / "to_out.0", attention(q, k, v, heads=heads, key_counts=key_counts), x.channels)
