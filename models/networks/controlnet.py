"""ControlNet: a copy of the UNet's down path that also sees a hint, and adds to the UNet's skips."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sdcli.kernels.graph import Tensor, activate, mean, repeat, scale, silu, sinusoid
from sdcli.models.networks.layers import Scope, conv, conv1x1, layer_norm, linear
from sdcli.models.networks.unet import Blocks, Prompts, UnetShape, down_path, embedding_mlp, time_embedding

TYPE_WIDTH = 256  # of the sinusoid for each of a Union's flags


@dataclass(frozen=True)
class ControlShape:
    unet: UnetShape  # with no way up
    hint: tuple[int, ...] = (16, 32, 96, 256)  # the hint's channels, from the largest map down
    types: int = 0  # of hint, that a Union takes

    @property
    def residuals(self) -> int:
        return 1 + sum(len(depths) + 1 for depths in self.unet.down)


def hint_features(w: Scope, shape: ControlShape, hint: Tensor) -> Tensor:
    w = w / "controlnet_cond_embedding"
    x = silu(conv(w / "conv_in", hint, shape.hint[0]))
    for level, channels in enumerate(shape.hint[1:]):
        x = silu(conv(w / f"blocks.{2 * level}", x, x.channels))
        x = silu(conv(w / f"blocks.{2 * level + 1}", x, channels, stride=2))
    return conv(w / "conv_out", x, shape.unet.channels[0])


def union_features(w: Scope, features: Tensor, task: Tensor) -> Tensor:
    """The original attends across the batch, whose rows are equal. So its attention gives its values back."""
    layer, width = w / "transformer_layes.0", features.channels
    u = mean(features) + task
    values = linear(layer / "attn.in_proj", layer_norm(layer / "ln_1", u), 3 * width)[:, :, :, 2 * width :]
    u = linear(layer / "attn.out_proj", values, width) + u
    h = activate(linear(layer / "mlp.c_fc", layer_norm(layer / "ln_2", u), 4 * width), "quick_gelu")
    return features + linear(w / "spatial_ch_projs", linear(layer / "mlp.c_proj", h, width) + u, width)


def union_label(w: Scope, shape: ControlShape, flags: Tensor) -> Tensor:
    return embedding_mlp(w / "control_add_embedding", sinusoid(flags, TYPE_WIDTH), 4 * shape.unet.channels[0])


@dataclass(frozen=True)
class Hint:
    features: Tensor
    label: Tensor | None  # a Union's, for the time embedding
    strengths: Tensor  # [1 or a row for each prompt, 1, residuals, 1]
    pooled: bool = False  # each residual is averaged over the picture


def residuals(
    w: Scope,
    shape: ControlShape,
    heads: Callable[[int], int],
    latent: Tensor,
    timestep: Tensor,
    prompts: Prompts,
    hint: Hint,
) -> Iterator[Tensor]:
    """For each of the UNet's skips, then for its middle. Each comes as soon as it can, so that few are held."""
    width = shape.unet.channels[0]
    time = time_embedding(w, width, timestep, prompts.vector, None)
    # With a view of its own, the text's projections are not merged with the UNet's, whose packed weights are then
    # the same with and without control.
    text = replace(prompts, context=prompts.context[:], extras={})
    blocks = Blocks(heads, silu(time + hint.label if hint.label else time), text)
    features = repeat(hint.features, latent.shape.batch)
    own = down_path(w, shape.unet, blocks, conv(w / "conv_in", latent, width) + features)

    for index, x in enumerate(own):
        name = f"controlnet_down_blocks.{index}" if index < shape.residuals - 1 else "controlnet_mid_block"
        strength = hint.strengths[:, :, index : index + 1]
        residual = conv1x1(w / name, mean(x) if hint.pooled else x, x.channels)
        yield scale(repeat(residual, max(x.shape.batch, strength.shape.batch)), strength)
