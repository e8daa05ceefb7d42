"""CLIP's text encoder, from the embedded tokens on."""

from dataclasses import dataclass

from sdcli.kernels.graph import Function, Tensor, activate, attention
from sdcli.models.families import TextRole
from sdcli.models.networks.layers import Scope, layer_norm, linear

HEAD_SIZE = 64


@dataclass(frozen=True)
class ClipShape:
    width: int
    layers: int


def clip(w: Scope, shape: ClipShape, role: TextRole, x: Tensor, skip: int) -> dict[str, Tensor]:
    """The state after the `skip`th layer from the end, under the role's name; and "pooled" for every row, if used."""
    kept = shape.layers + 1 - skip
    states = [x]
    for index in range(shape.layers if role.pooled else kept):
        states.append(layer(w / f"encoder.layers.{index}", states[-1], role.activation))
    outputs = {role.name: layer_norm(w / "final_layer_norm", states[kept]) if role.final_norm else states[kept]}
    if role.pooled:
        last = layer_norm(w / "final_layer_norm", states[-1])
        outputs["pooled"] = linear(w / "text_projection", last, shape.width, bias=False)
    return outputs


def layer(w: Scope, x: Tensor, activation: Function) -> Tensor:
    width = x.channels
    h = layer_norm(w / "layer_norm1", x)
    q, k, v = (linear(w / f"self_attn.{name}_proj", h, width) for name in "qkv")
    x = linear(w / "self_attn.out_proj", attention(q, k, v, heads=width // HEAD_SIZE, causal=True), width) + x
    h = activate(linear(w / "mlp.fc1", layer_norm(w / "layer_norm2", x), 4 * width), activation)
    return linear(w / "mlp.fc2", h, width) + x
