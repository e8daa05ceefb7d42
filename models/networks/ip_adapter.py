"""IP-Adapter's projections: from CLIP's view of a picture to a few tokens for the UNet's cross-attention."""

from dataclasses import dataclass
from functools import reduce

from sdcli.kernels.graph import Tensor, activate, append, attention
from sdcli.models.networks.layers import Scope, layer_norm, linear

HEAD_SIZE = 64


@dataclass(frozen=True)
class Resampler:
    width: int
    layers: int
    heads: int


@dataclass(frozen=True)
class AdapterShape:
    inputs: int  # width of the picture's embedding or, with a resampler, of the encoder's tokens
    tokens: int
    context: int
    attentions: tuple[int, ...]  # the width of each cross-attention: down, then up, then the middle
    resampler: Resampler | None = None  # the Plus kind has one


def project(w: Scope, shape: AdapterShape, embedding: Tensor) -> Tensor:
    width = shape.context
    joined = linear(w / "proj", embedding, shape.tokens * width)
    tokens = (joined[:, :, :, index * width : (index + 1) * width] for index in range(shape.tokens))
    return layer_norm(w / "norm", reduce(append, tokens))


def resample(w: Scope, shape: Resampler, context: int, states: Tensor, z: Tensor) -> Tensor:
    """The learned queries `z` attend to the picture's tokens and to each other."""
    width, inner = shape.width, shape.heads * HEAD_SIZE
    x = linear(w / "proj_in", states, width)
    for index in range(shape.layers):
        attn, mlp = w / f"layers.{index}.0", w / f"layers.{index}.1"
        h = layer_norm(attn / "norm2", z)
        q = linear(attn / "to_q", h, inner, bias=False)
        kv = linear(attn / "to_kv", append(layer_norm(attn / "norm1", x), h), 2 * inner, bias=False)
        mixed = attention(q, kv[:, :, :, :inner], kv[:, :, :, inner:], heads=shape.heads)
        z = linear(attn / "to_out", mixed, width, bias=False) + z
        h = activate(linear(mlp / "1", layer_norm(mlp / "0", z), 4 * width, bias=False), "gelu")
        z = linear(mlp / "3", h, width, bias=False) + z
    return layer_norm(w / "norm_out", linear(w / "proj_out", z, context))
