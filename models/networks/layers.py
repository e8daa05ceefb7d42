"""Layers that fetch their own weights, stating the shapes they expect."""

from collections.abc import Callable
from dataclasses import dataclass

from sdcli.kernels import graph
from sdcli.kernels.graph import Padding, Tensor
from sdcli.kernels.weights import Weight

Fetch = Callable[[str, tuple[int, ...]], Weight]  # a tensor's full name, and its shape
GROUPS = 32
SAME = Padding(1, 1, 1, 1)


@dataclass(slots=True)
class Scope:
    """A place in a model's tree of weights: `w / "norm1"` is one level down."""

    fetch: Fetch
    path: str
    circular: bool = False  # convolutions see the picture's opposite edge in place of zeros
    sensitive: bool = False  # of its 3x3 convolutions: see graph.Conv

    def __truediv__(self, name: str) -> "Scope":
        return Scope(self.fetch, f"{self.path}.{name}", self.circular, self.sensitive)

    def weight(self, *shape: int) -> Weight:
        return self.fetch(f"{self.path}.weight", shape)

    def bias(self, size: int) -> Weight:
        return self.fetch(f"{self.path}.bias", (size,))

    def scaled(self, weights: float, biases: float) -> "Scope":
        def fetch(name: str, shape: tuple[int, ...]) -> Weight:
            return self.fetch(name, shape).scaled(biases if name.endswith(".bias") else weights)

        return Scope(fetch, self.path, self.circular, self.sensitive)


def linear(w: Scope, x: Tensor, channels: int, *, bias: bool = True) -> Tensor:
    return graph.linear(x, w.weight(channels, x.channels), w.bias(channels) if bias else None)


def conv1x1(w: Scope, x: Tensor, channels: int) -> Tensor:
    return graph.conv2d(x, w.weight(channels, x.channels, 1, 1), w.bias(channels))


def conv(w: Scope, x: Tensor, channels: int, *, stride: int = 1, padding: Padding = SAME) -> Tensor:
    """A 3x3 convolution."""
    if w.circular:
        x = graph.wrap(x, 1) if padding == SAME else graph.wrap(x, 1)[:, 1 - padding.top :, 1 - padding.left :]
        padding = Padding()
    weight, bias = w.weight(channels, x.channels, 3, 3), w.bias(channels)
    return graph.conv2d(x, weight, bias, stride=stride, padding=padding, sensitive=w.sensitive)


def group_norm(w: Scope, x: Tensor, eps: float = 1e-5) -> Tensor:
    return graph.group_norm(x, w.weight(x.channels), w.bias(x.channels), groups=GROUPS, eps=eps)


def layer_norm(w: Scope, x: Tensor) -> Tensor:
    return graph.layer_norm(x, w.weight(x.channels), w.bias(x.channels), eps=1e-5)
