"""Launches of the kernels in elementwise.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from sdcli.kernels.cuda.plan.launch import Address, Kernel, Launch, View, ceil_div, round_up
from sdcli.kernels.cuda.plan.tiling import Problem
from sdcli.kernels.graph import Function, Resample, Shuffle

THREADS, ROWS = 256, 4

# The quadratics of common.cuh. The first two are exact; GELU's is a minimax fit within 2.6e-5 of the erf form.
ACTIVATIONS: dict[Function | None, tuple[float, ...]] = {
    None: (0,),
    "silu": (0.5,),
    "quick_gelu": (0.851,),
    "gelu": (0.79750788, 0.037005646, -0.00035151680),
}

WEIGHTED_SUM = Kernel.of("elementwise.cu", "weighted_sum", "WeightedSum")


class Leak(NamedTuple):
    """A leaky ReLU's slope less one, for each channel or for all, as in common.cuh."""

    of_channel: Address | int = 0
    of_all: float = 0


def _over_vectors(name: str, out: View, fields: dict[str, object]) -> Launch:
    vectors = ceil_div(out.channels, 8)
    grid = (ceil_div(out.width * vectors, THREADS), ceil_div(out.height, ROWS), out.batch)
    return Launch(
        Kernel.of("elementwise.cu", name, name.title()), grid, THREADS, fields | {"out": out, "vectors": vectors}
    )


def pointwise(
    sources: Sequence[View],
    out: View,
    *,
    resample: Resample | None = None,
    affine: Address | None = None,
    other: View | None = None,
    gain: float = 1.0,
    function: Function | None = None,
    gated: bool = False,
    leak: Leak | None = None,
) -> Launch:
    x, (zoom, border) = sources[0], (resample.zoom, resample.border) if resample else (1, 0)
    fields: dict[str, object] = dict(
        sources=list(sources), other=other, affine=affine, affine_channels=round_up(out.channels, 64),
        activation=ACTIVATIONS[function], gated=gated, gain=gain, leak=leak, zoom_bits=zoom - 1,
        origin_y=-border % (zoom * x.height), origin_x=-border % (zoom * x.width),
        batch=x.batch, height=x.height, width=x.width,
    )  # fmt: skip
    return _over_vectors("pointwise", out, fields)


def unfold(x: View, out: View, problem: Problem, pad_top: int, pad_left: int) -> Launch:
    fields: dict[str, object] = dict(
        x=x, stride=problem.stride, pad_top=pad_top, pad_left=pad_left, chunk_vectors=problem.unfolded_depth // 8,
        taps=problem.taps, window_width=problem.window[1],
    )  # fmt: skip
    return _over_vectors("unfold", out, fields)


def convert(x: View, out: View, channels: int, types: tuple[str, str] = ("half", "half")) -> Launch:
    """Writes `channels` of each pixel, padding included."""
    grid = (ceil_div(out.width * channels, THREADS), out.height, out.batch)
    return Launch(
        Kernel.of("elementwise.cu", "convert", "Convert", *types), grid, THREADS, dict(x=x, out=out, channels=channels)
    )


def shuffle(x: View, out: View, op: Shuffle) -> Launch:
    grid = (ceil_div(out.width * out.pixel_stride, THREADS), out.height, out.batch)
    fields = dict(x=x, out=out, pitch=out.pixel_stride, zoom=op.zoom, enlarges=op.enlarges)
    return Launch(Kernel.of("elementwise.cu", "shuffle", "Shuffle"), grid, THREADS, fields)


def sinusoid(t: View, out: View, width: int) -> Launch:
    grid = (ceil_div(out.pixel_stride, THREADS), 1, out.batch)
    return Launch(Kernel.of("elementwise.cu", "sinusoid", "Sinusoid"), grid, THREADS, dict(t=t, out=out, width=width))


def row_sum(stacked: View, out: View, kind: str) -> Launch:
    """A RowSum, to floats."""
    launch = convert(stacked._replace(channels=out.channels), out, out.channels, (kind, "float"))
    launch.fields |= dict(terms=3, onward=stacked.row_stride + 8)
    return launch
