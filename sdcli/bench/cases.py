"""The standard shapes of each kernel, as graphs of one operation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from sdcli.bench.inputs import random_weight
from sdcli.kernels import formats, graph
from sdcli.kernels.backend import Method
from sdcli.kernels.graph import Tensor, placeholder


@dataclass(frozen=True)
class Case:
    name: str
    result: Tensor
    method: Method = "auto"
    traffic: int = 0  # elements read and written, for kernels that are rated by bandwidth
    only: str | None = None  # time only the layers of this method


class Convolution(NamedTuple):
    side: int
    window: int
    inputs: int
    outputs: int
    batch: int

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.side}x{self.side}, {self.window}x{self.window}, {self.inputs} to {self.outputs}"

    def tensor(self, padding: int = 0) -> Tensor:
        x = placeholder("x", (self.batch, self.side, self.side, self.inputs))
        return graph.conv2d(x, random_weight(self.outputs, self.inputs, self.window, self.window), padding=padding)


# The performance shapes of ggml's test-backend-ops. im2col is timed as part of a convolution with 8 outputs.
IM2COL = [
    Convolution(side, window, channels, 8, 1)
    for window in (3, 5)
    for channels, side in ((256, 32), (256, 64), (256, 256), (2560, 32), (2560, 64))
]
CONV_2D = [
    Convolution(19, 4, 256, 4096, 16),
    Convolution(19, 4, 8, 128, 16),
    Convolution(19, 4, 8, 130, 16),
    Convolution(19, 2, 4, 4, 16),
    Convolution(224, 3, 3, 8, 1),
    Convolution(224, 2, 1, 8, 1),
    Convolution(224, 2, 1, 8, 8),
    Convolution(58, 3, 32, 64, 1),
    Convolution(58, 3, 32, 64, 8),
    Convolution(16, 3, 128, 512, 8),
]
METHODS: tuple[Method, ...] = ("im2col", "direct", "implicit")

# From SD 1.5 at 512x512 and SDXL at 1024x1024.
LINEAR = [  # rows, inputs, outputs
    (8192, 320, 320),
    (8192, 320, 2560),
    (2048, 1280, 1280),
    (2048, 1280, 3840),
    (2048, 1280, 10240),
    (2048, 5120, 1280),
]
ATTENTION = [  # batch, heads, head size, queries, keys
    (2, 8, 40, 4096, 4096),
    (2, 8, 40, 4096, 77),
    (2, 8, 80, 1024, 1024),
    (2, 8, 160, 256, 256),
    (2, 10, 64, 4096, 4096),
    (2, 20, 64, 1024, 1024),
    (2, 20, 64, 1024, 77),
    (1, 1, 512, 4096, 4096),
    (1, 1, 512, 16384, 16384),
]
GROUP_NORM = [(2, 64, 64, 320), (2, 16, 16, 1280), (2, 128, 128, 320), (1, 512, 512, 128)]
LAYER_NORM = [(2, 1, 4096, 320), (2, 1, 4096, 640), (2, 1, 1024, 1280)]


def _im2col() -> Iterator[Case]:
    for shape in IM2COL:
        result = shape.tensor(padding=1)
        traffic = shape.inputs * (shape.side**2 + result.shape.rows * shape.window**2)
        name = f"{shape.side}x{shape.side}x{shape.inputs}, {shape.window}x{shape.window}"
        yield Case(name, result, "im2col", traffic, only="unfold")


def _conv2d() -> Iterator[Case]:
    for shape, method in product(CONV_2D, METHODS):
        yield Case(f"{shape.name}, {method}", shape.tensor(), method)


def _product(rows: int, inputs: int, outputs: int, format: str) -> Case:
    result = graph.linear(placeholder("x", (1, 1, rows, inputs)), random_weight(outputs, inputs, format=format))
    return Case(f"{rows} rows, {inputs} to {outputs}, {format}", result)


def _linear() -> Iterator[Case]:
    return (_product(*shape, "F16") for shape in LINEAR)


def _quantized() -> Iterator[Case]:
    return (_product(512, 14336, 4096, format) for format in ("F16", *filter(formats.is_quantized, formats.BLOCKS)))


def _attention() -> Iterator[Case]:
    for batch, heads, size, queries, keys in ATTENTION:
        lengths = {"q": queries, "k": keys, "v": keys}
        q, k, v = (placeholder(name, (batch, 1, tokens, heads * size)) for name, tokens in lengths.items())
        yield Case(f"{batch}x{heads} heads of {size}, {queries} to {keys}", graph.attention(q, k, v, heads=heads))


def _bandwidth_case(result: Tensor, source: Tensor) -> Case:
    return Case("x".join(map(str, result.shape)), result, traffic=prod(source.shape) + prod(result.shape))


def _group_norm() -> Iterator[Case]:
    for shape in GROUP_NORM:
        x, affine = placeholder("x", shape), random_weight(shape[3])
        yield _bandwidth_case(graph.silu(graph.group_norm(x, affine, affine, groups=32, eps=1e-5)), x)


def _layer_norm() -> Iterator[Case]:
    for shape in LAYER_NORM:
        x, affine = placeholder("x", shape), random_weight(shape[3])
        yield _bandwidth_case(graph.layer_norm(x, affine, affine, eps=1e-5), x)


def _timestep_embedding() -> Iterator[Case]:
    for numbers, width in ((1, 320), (6, 256)):
        t = placeholder("t", (2, 1, 1, numbers))
        yield _bandwidth_case(graph.sinusoid(t, width), t)


KERNELS: dict[str, Callable[[], Iterator[Case]]] = {
    "im2col": _im2col,
    "conv2d": _conv2d,
    "linear": _linear,
    "quantized": _quantized,
    "attention": _attention,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "timestep_embedding": _timestep_embedding,
}
