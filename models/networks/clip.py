"""CLIP's text and vision encoders, which are the same transformer."""

from dataclasses import dataclass

from sdcli.kernels.graph import Function, Tensor, activate, attention
from sdcli.models.families import TextRole
from sdcli.models.networks.layers import Scope, layer_norm, linear

HEAD_SIZE = 64


@dataclass(frozen=True)
class ClipShape:
    width: int
    layers: int


@dataclass(frozen=True)
class VisionShape:
    width: int
    layers: int
    heads: int
    hidden: int  # width inside the MLPs
    embedding: int
    patch: int = 14  # pixels a side
    patches: int = 16  # a side
    activation: Function = "gelu"


def clip(w: Scope, shape: ClipShape, role: TextRole, x: Tensor, skip: int) -> dict[str, Tensor]:
    """The state after the `skip`th layer from the end, under the role's name; and "pooled" for every row, if used."""
    kept, width = shape.layers + 1 - skip, shape.width
    layers = shape.layers if role.pooled else kept
    states = transformer(w, x, layers, width // HEAD_SIZE, 4 * width, role.activation, causal=True)
    outputs = {role.name: layer_norm(w / "final_layer_norm", states[kept]) if role.final_norm else states[kept]}
    if role.pooled:
        last = layer_norm(w / "final_layer_norm", states[-1])
        outputs["pooled"] = linear(w / "text_projection", last, width, bias=False)
    return outputs


def vision(w: Scope, shape: VisionShape, patches: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The state after the last layer but one, and the embedding. The class token is a position with an empty patch."""
    x = linear(w / "embeddings.patch_embedding", patches, shape.width, bias=False) + positions
    x = layer_norm(w / "pre_layrnorm", x)
    states = transformer(w, x, shape.layers, shape.heads, shape.hidden, shape.activation, causal=False)
    first = layer_norm(w / "post_layernorm", states[-1][:, :, :1])
    return states[-2], linear(w / "visual_projection", first, shape.embedding, bias=False)


def transformer(
    w: Scope, x: Tensor, layers: int, heads: int, hidden: int, activation: Function, *, causal: bool
) -> list[Tensor]:
    """The input, and the state after each layer."""
    states, width = [x], x.channels
    for index in range(layers):
        layer = w / f"encoder.layers.{index}"
        h = layer_norm(layer / "layer_norm1", x)
        q, k, v = (linear(layer / f"self_attn.{name}_proj", h, width) for name in "qkv")
        x = linear(layer / "self_attn.out_proj", attention(q, k, v, heads=heads, causal=causal), width) + x
        h = activate(linear(layer / "mlp.fc1", layer_norm(layer / "layer_norm2", x), hidden), activation)
        states.append(x := linear(layer / "mlp.fc2", h, width) + x)
    return states
