"""The autoencoder between pictures and latents.

SDXL's VAE overflows fp16, and its file looks like any other. So every activation that a norm has not just produced
is kept at 1/64 of its true value, by scaling weights, biases and eps. The result is the same.
"""

from dataclasses import dataclass

from sdcli.kernels import graph
from sdcli.kernels.graph import Padding, Tensor, attention, silu, upsample
from sdcli.models.networks.layers import Scope, conv, conv1x1, group_norm
from sdcli.models.networks.unet import LATENT_CHANNELS

LEVELS = 4
DOWNSCALE = 2 ** (LEVELS - 1)  # pixels along one side of a latent cell
ACTIVATION_SCALE = 1 / 64


@dataclass(frozen=True)
class VaeShape:
    channels: tuple[int, ...]  # of each level, from the largest map down
    blocks: int  # ResBlocks in a level of the encoder; the decoder has one more


def decoder(w: Scope, shape: VaeShape, latent: Tensor, latent_scale: float) -> Tensor:
    x = conv1x1((w / "post_quant_conv").scaled(1 / latent_scale, 1), latent, LATENT_CHANNELS)
    w /= "decoder"
    x = middle(w / "mid_block", conv(scale_down(w / "conv_in"), x, shape.channels[-1]))
    for number, channels in enumerate(reversed(shape.channels)):
        level = w / f"up_blocks.{number}"
        for index in range(shape.blocks + 1):
            x = res_block(level / f"resnets.{index}", x, channels)
        if number < LEVELS - 1:
            x = upsample(x, 2 * x.shape.height, 2 * x.shape.width)
            x = conv(stay_scaled(level / "upsamplers.0.conv"), x, channels)
    return conv(w / "conv_out", silu(norm(w / "conv_norm_out", x)), 3)


def encoder(root: Scope, shape: VaeShape, picture: Tensor) -> Tensor:
    """The mean of the unscaled latent, then the logarithm of its variance."""
    w = root / "encoder"
    x = conv(scale_down(w / "conv_in"), picture, shape.channels[0])
    for number, channels in enumerate(shape.channels):
        level = w / f"down_blocks.{number}"
        for index in range(shape.blocks):
            x = res_block(level / f"resnets.{index}", x, channels)
        if number < LEVELS - 1:
            x = conv(
                stay_scaled(level / "downsamplers.0.conv"), x, channels, stride=2, padding=Padding(bottom=1, right=1)
            )
    x = middle(w / "mid_block", x)
    x = conv(w / "conv_out", silu(norm(w / "conv_norm_out", x)), 2 * LATENT_CHANNELS)
    return conv1x1(root / "quant_conv", x, x.channels)


def middle(w: Scope, x: Tensor) -> Tensor:
    x = res_block(w / "resnets.0", x, x.channels)
    x = attention_block(w / "attentions.0", x)
    return res_block(w / "resnets.1", x, x.channels)


def res_block(w: Scope, x: Tensor, channels: int) -> Tensor:
    h = conv(scale_down(w / "conv1"), silu(norm(w / "norm1", x)), channels)
    h = conv(scale_down(w / "conv2"), silu(norm(w / "norm2", h)), channels)
    return h + (x if x.channels == channels else conv1x1(stay_scaled(w / "conv_shortcut"), x, channels))


def attention_block(w: Scope, x: Tensor) -> Tensor:
    """With one head, the keys' layer moves into the queries', and the values' into the output's.

    Keys and values are then one tensor, which halves what attention reads. The keys' bias shifts all of a query's
    scores alike, so it has no effect. The merged queries are large, and are scaled down too.
    """
    h, size = norm(w / "group_norm", x), x.channels
    layers = (w / "to_q", w / "to_k", w / "to_v", scale_down(w / "to_out.0"))
    (q, q_bias), (k, _), (v, v_bias), (out, out_bias) = ((each.weight(size, size), each.bias(size)) for each in layers)
    k = k.scaled(ACTIVATION_SCALE)
    queries = graph.linear(h, k.times(q, transposed=True), k.times(q_bias, transposed=True))
    h = attention(queries, h, h, heads=1, gain=1 / ACTIVATION_SCALE)
    return graph.linear(h, out.times(v), out.times(v_bias, plus=out_bias)) + x


def norm(w: Scope, x: Tensor) -> Tensor:
    return group_norm(w, x, eps=1e-6 * ACTIVATION_SCALE**2)


def scale_down(w: Scope) -> Scope:
    """For a layer that takes true activations and gives scaled ones."""
    return w.scaled(ACTIVATION_SCALE, ACTIVATION_SCALE)


def stay_scaled(w: Scope) -> Scope:
    """For a layer that takes and gives scaled activations."""
    return w.scaled(1, ACTIVATION_SCALE)
