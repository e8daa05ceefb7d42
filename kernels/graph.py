"""Graphs of tensor operations: what networks are written in, and what back ends run.

Every tensor is [batch, height, width, channels]. A sequence is [batch, 1, tokens, channels] and a vector
[batch, 1, 1, channels], so nothing is ever reshaped. Graphs take and give float32; the precision in between is
the back end's business.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import e, gcd, log2, prod, sqrt
from operator import attrgetter
from typing import Literal, NamedTuple

from sdcli.kernels.weights import Stored, Weight


class Shape(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int

    @property
    def pixels(self) -> int:
        """Of one image."""
        return self.height * self.width

    @property
    def rows(self) -> int:
        return self.batch * self.height * self.width


class Padding(NamedTuple):
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


Function = Literal["silu", "gelu", "quick_gelu"]
MAX_EXTRA_KEYS = 16
_NO_PADDING = Padding()


@dataclass(frozen=True)
class Input:
    name: str
    step_invariant: bool  # the same over many runs, so what depends on nothing else is computed once


@dataclass(frozen=True)
class Conv:
    """Also the linear layer: a weight is [out, in, height, width], or [out, in] for a 1x1 window."""

    weight: Weight
    bias: Weight | None
    stride: int
    padding: Padding
    sensitive: bool = False  # its rounding errors reach the picture magnified, so it is worth a slower way

    def __hash__(self) -> int:
        """A weight all but names its layer, and planning hashes thousands. The norms do likewise."""
        return hash((self.weight.stored, self.weight.patches))

    @property
    def window(self) -> tuple[int, int]:
        shape = self.weight.stored.shape
        return (shape[2], shape[3]) if len(shape) == 4 else (1, 1)

    @cached_property
    def is_linear(self) -> bool:
        return self.window == (1, 1) and self.stride == 1 and not any(self.padding)


@dataclass(frozen=True)
class GroupNorm:
    scale: Weight
    shift: Weight
    groups: int
    eps: float

    def __hash__(self) -> int:
        return hash(self.scale.stored)


@dataclass(frozen=True)
class LayerNorm:
    scale: Weight
    shift: Weight
    eps: float

    def __hash__(self) -> int:
        return hash(self.scale.stored)


@dataclass(frozen=True)
class Activation:
    function: Function


@dataclass(frozen=True)
class LeakyRelu:
    slope: float | Weight  # below zero. With one for each channel, this is PReLU


@dataclass(frozen=True)
class Geglu:
    """The first half of the channels, times GELU of the second."""


@dataclass(frozen=True)
class Add:
    """The second input has the first one's shape, or is a vector: one for each image, or one for all."""

    gain: float = 1.0  # on the second


@dataclass(frozen=True)
class Scale:
    """The first input times the second, which is one number for each image, or one for all."""


@dataclass(frozen=True)
class Concat:
    """Along the channels."""


@dataclass(frozen=True)
class Append:
    """Joins two sequences, along their tokens."""


@dataclass(frozen=True)
class Slice:
    start: tuple[int, ...]
    step: tuple[int, ...]


@dataclass(frozen=True)
class Resample:
    """out[n, y, x] = in[n % batch, (y - border) // zoom % height, (x - border) // zoom % width]."""

    zoom: int = 1
    border: int = 0


@dataclass(frozen=True)
class Shuffle:
    """large[y zoom + dy, x zoom + dx, c] = small[y, x, (c zoom + dy) zoom + dx], read either way."""

    zoom: int
    enlarges: bool


@dataclass(frozen=True)
class Attention:
    """Inputs: queries, keys, values and, optionally, each batch row's number of keys. Pixels are the tokens."""

    heads: int
    causal: bool
    gain: float = 1.0  # on the scores
    extra_keys: int = 0  # so many of the last have a softmax of their own, whose result is added


@dataclass(frozen=True)
class Sinusoid:
    """Each of the input's numbers t becomes `width` channels: cos(t f_i), then sin(t f_i), then 0 if width is odd.

    f_i = 10000^(-i / (width // 2)).
    """

    width: int


Op = (
    Input | Conv | GroupNorm | LayerNorm | Activation | LeakyRelu | Geglu | Add | Scale | Concat | Append | Slice
    | Resample | Shuffle | Attention | Sinusoid
)  # fmt: skip

_serials = count()
_is_step_invariant = attrgetter("step_invariant")


@dataclass(eq=False, slots=True)
class Tensor:
    """It is never changed. It is not frozen only since that would slow building a graph down."""

    op: Op
    inputs: tuple["Tensor", ...] = field(repr=False)
    shape: Shape
    serial: int = field(default_factory=_serials.__next__, repr=False)  # back ends run operations in written order
    step_invariant: bool = field(init=False, repr=False)  # it depends on such inputs alone, so it can be hoisted
    channels: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        sources = [self.op] if isinstance(self.op, Input) else self.inputs
        self.step_invariant, self.channels = all(map(_is_step_invariant, sources)), self.shape.channels

    @property
    def weights(self) -> tuple[Weight, ...]:
        match self.op:
            case Conv(weight, bias):
                return (weight, bias) if bias else (weight,)
            case GroupNorm(scale, shift) | LayerNorm(scale, shift):
                return scale, shift
            case LeakyRelu(Weight() as slopes):
                return (slopes,)
        return ()

    def __add__(self, other: "Tensor") -> "Tensor":
        return self.plus(other)

    def plus(self, other: "Tensor", gain: float = 1.0) -> "Tensor":
        """self + gain * other"""
        vectors = (1, 1, 1, self.channels), (self.shape.batch, 1, 1, self.channels)
        _require(other.shape in (self.shape, *vectors), "cannot add {} to {}", other.shape, self.shape)
        return Tensor(Add(gain), (self, other), self.shape)

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> "Tensor":
        """A view, as in NumPy. Steps are positive, and 1 along the channels."""
        given = slices if isinstance(slices, tuple) else (slices,)
        ranges = [range(size)[s] for size, s in zip(self.shape, given + (slice(None),) * 4, strict=False)]
        _require(all(r and r.step > 0 for r in ranges) and ranges[3].step == 1, "cannot take the view {}", slices)
        op = Slice(tuple(r.start for r in ranges), tuple(r.step for r in ranges))
        return Tensor(op, (self,), Shape(*map(len, ranges)))


@dataclass(frozen=True, eq=False)
class Graph:
    outputs: Mapping[str, Tensor]

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that the outputs depend on, each after its inputs."""
        seen, pending = set(), list(self.outputs.values())
        while pending:
            if (tensor := pending.pop()) not in seen:
                seen.add(tensor)
                pending += tensor.inputs
        return sorted(seen, key=lambda tensor: tensor.serial)

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return {tensor.op.name: tensor for tensor in self.tensors if isinstance(tensor.op, Input)}

    @cached_property
    def stored(self) -> frozenset[Stored]:
        """The files' tensors behind its weights."""
        return frozenset(weight.stored for tensor in self.tensors for weight in tensor.weights)

    @property
    def flop(self) -> int:
        return sum(map(textbook_flop, self.tensors))


def textbook_flop(tensor: Tensor) -> int:
    match tensor.op:
        case Conv(weight):
            return 2 * tensor.shape.rows * prod(weight.shape)
        case Attention():
            return 4 * prod(tensor.shape) * tensor.inputs[1].shape.pixels
    return 0


def _require(condition: bool, fault: str, *values: object) -> None:
    """The values are spelled out only for a fault, since a graph has thousands of operations."""
    if not condition:
        raise ValueError(fault.format(*values))


def placeholder(name: str, shape: tuple[int, int, int, int], *, step_invariant: bool = False) -> Tensor:
    return Tensor(Input(name, step_invariant), (), Shape(*shape))


def conv2d(
    x: Tensor,
    weight: Weight,
    bias: Weight | None = None,
    *,
    stride: int = 1,
    padding: int | Padding = 0,
    sensitive: bool = False,
) -> Tensor:
    pad = Padding(padding, padding, padding, padding) if isinstance(padding, int) else padding
    op = Conv(weight, bias, stride, pad, sensitive)
    shape, window = weight.shape, op.window
    height = (pad.top + x.shape.height + pad.bottom - window[0]) // stride + 1
    width = (pad.left + x.shape.width + pad.right - window[1]) // stride + 1
    _require(shape[1] == x.channels and height > 0 and width > 0, "{} does not fit {}", shape, x.shape)
    _require(stride in (1, 2) and max(window) <= 5, "windows go up to 5x5, and strides up to 2")
    return Tensor(op, (x,), Shape(x.shape.batch, height, width, shape[0]))


def linear(x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    op, shape, (batch, height, width, channels) = Conv(weight, bias, 1, _NO_PADDING), weight.shape, x.shape
    _require(shape[1] == channels and op.is_linear, "{} does not fit {}", shape, x.shape)
    return Tensor(op, (x,), Shape(batch, height, width, shape[0]))


def group_norm(x: Tensor, scale: Weight, shift: Weight, *, groups: int, eps: float) -> Tensor:
    _require(x.channels % groups == 0, "{} channels do not make {} groups", x.channels, groups)
    return Tensor(GroupNorm(scale, shift, groups, eps), (x,), x.shape)


def layer_norm(x: Tensor, scale: Weight, shift: Weight, *, eps: float) -> Tensor:
    return Tensor(LayerNorm(scale, shift, eps), (x,), x.shape)


def activate(x: Tensor, function: Function) -> Tensor:
    return Tensor(Activation(function), (x,), x.shape)


def silu(x: Tensor) -> Tensor:
    return activate(x, "silu")


def leaky_relu(x: Tensor, slope: float | Weight) -> Tensor:
    _require(not isinstance(slope, Weight) or slope.shape == (x.channels,), "the slopes do not fit {}", x.shape)
    return Tensor(LeakyRelu(slope), (x,), x.shape)


def geglu(x: Tensor) -> Tensor:
    _require(x.channels % 2 == 0, "GEGLU needs an even number of channels")
    return Tensor(Geglu(), (x,), x.shape._replace(channels=x.channels // 2))


def scale(x: Tensor, factor: Tensor) -> Tensor:
    _require(factor.shape in ((1, 1, 1, 1), (x.shape.batch, 1, 1, 1)), "cannot scale {} by {}", x.shape, factor.shape)
    return Tensor(Scale(), (x, factor), x.shape)


def append(first: Tensor, second: Tensor) -> Tensor:
    width = first.shape.width + second.shape.width
    _require(
        second.shape._replace(width=first.shape.width) == first.shape,
        "cannot join {} and {}",
        first.shape,
        second.shape,
    )
    return Tensor(Append(), (first, second), first.shape._replace(width=width))


def concat(first: Tensor, second: Tensor) -> Tensor:
    _require(first.shape[:3] == second.shape[:3], "cannot join {} and {}", first.shape, second.shape)
    return Tensor(Concat(), (first, second), first.shape._replace(channels=first.channels + second.channels))


def upsample(x: Tensor, height: int, width: int) -> Tensor:
    """Nearest neighbour, to twice each side or one less."""
    _require(((height + 1) // 2, (width + 1) // 2) == x.shape[1:3], "{}x{} does not double {}", height, width, x.shape)
    return Tensor(Resample(zoom=2), (x,), x.shape._replace(height=height, width=width))


def pixel_shuffle(x: Tensor, zoom: int) -> Tensor:
    batch, height, width, channels = x.shape
    _require(channels % zoom**2 == 0, "cannot spread {} by {}", x.shape, zoom)
    return Tensor(Shuffle(zoom, True), (x,), Shape(batch, height * zoom, width * zoom, channels // zoom**2))


def pixel_unshuffle(x: Tensor, zoom: int) -> Tensor:
    batch, height, width, channels = x.shape
    _require(height % zoom == width % zoom == 0, "cannot gather {} by {}", x.shape, zoom)
    return Tensor(Shuffle(zoom, False), (x,), Shape(batch, height // zoom, width // zoom, channels * zoom**2))


def wrap(x: Tensor, border: int) -> Tensor:
    """Circular padding."""
    shape = x.shape._replace(height=x.shape.height + 2 * border, width=x.shape.width + 2 * border)
    return Tensor(Resample(border=border), (x,), shape)


def repeat(x: Tensor, batch: int) -> Tensor:
    """Copies of the images, up to a larger batch."""
    return x if batch == x.shape.batch else Tensor(Resample(), (x,), x.shape._replace(batch=batch))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    heads: int,
    causal: bool = False,
    gain: float = 1.0,
    key_counts: Tensor | None = None,
    extra_keys: int = 0,
) -> Tensor:
    """softmax(gain q k^T / sqrt(head size)) v. `key_counts` is a [batch, 1, 1, 1] placeholder, or a view of one."""
    fits = k.shape == v.shape and (k.shape.batch, k.channels) == (q.shape.batch, q.channels)
    _require(fits and q.channels % (8 * heads) == 0, "cannot attend from {} to {} in {} heads", q.shape, k.shape, heads)
    _require(q.channels <= 160 * heads or q.channels % (32 * heads) == 0, "a head above 160 is a multiple of 32")
    if extra_keys:
        is_plain = q.channels <= 160 * heads and not causal
        _require(
            is_plain and extra_keys <= min(MAX_EXTRA_KEYS, k.shape.pixels - 1), "cannot set {} keys apart", extra_keys
        )
    op = Attention(heads, causal, gain, extra_keys)
    return Tensor(op, (q, k, v) if key_counts is None else (q, k, v, key_counts), q.shape)


def score_scale(head: int) -> float:
    """Takes q k^T to powers of 2. Queries that hold this factor already, with a gain that undoes it, save some work."""
    return log2(e) / sqrt(head)


def mean(x: Tensor) -> Tensor:
    """Over each image's pixels: attention that weighs them all alike. A gain of 0 would undo the kernels' masks."""
    return attention(x[:, :1, :1], x, x, heads=x.channels // gcd(x.channels, 64), gain=2**-60)


def sinusoid(t: Tensor, width: int) -> Tensor:
    """`t` is a [batch, 1, 1, numbers] placeholder, or a view of one: it keeps its full precision."""
    return Tensor(Sinusoid(width), (t,), t.shape._replace(channels=t.channels * width))
