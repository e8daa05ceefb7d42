"""Launches of the kernels in elementwise.cu and norms.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, Launch, Moments, View, ceil_div, round_up
from sdcli.kernels.cuda.plan.tiling import Problem
from sdcli.kernels.graph import Function, GroupNorm, Resample, Shape, Shuffle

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
    """As in common.cuh."""

    of_channel: Address | int = 0
    of_all: float = 0


class ChannelMoments(NamedTuple):
    moments: Moments
    channels: int
    entry_bits: int  # an entry covers one channel, or two
    part_stride: int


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
    others: Sequence[View] = (),
    gain: float = 1.0,
    function: Function | None = None,
    gated: bool = False,
    leak: Leak | None = None,
) -> Launch:
    x, (zoom, border) = sources[0], (resample.zoom, resample.border) if resample else (1, 0)
    fields: dict[str, object] = dict(
        sources=list(sources), others=list(others), affine=affine, affine_channels=round_up(out.channels, 64),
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


def layer_norm(x: View, out: View, vectors: dict[str, object], eps: float) -> Launch:
    grid = (ceil_div(x.width, 4), x.height, x.batch)
    return Launch(Kernel.of("norms.cu", "layer_norm", "LayerNorm"), grid, 128, dict(x=x, out=out, eps=eps, **vectors))


def channel_moments(x: View) -> tuple[Launch, ChannelMoments]:
    vectors, parts = ceil_div(x.channels, 8), ceil_div(x.shape.pixels, 32)
    moments = Moments(Address(Buffer(x.batch * parts * vectors * 64)), parts * vectors * 8, parts)
    kernel = Kernel.of("norms.cu", "channel_moments", "ChannelMoments")
    launch = Launch(
        kernel, (ceil_div(parts * vectors, 128), x.batch), 128, dict(x=x, out=moments, vectors=vectors, width=x.width)
    )
    return launch, ChannelMoments(moments, x.channels, 0, 8 * vectors)


def group_affine(
    norm: GroupNorm, vectors: dict[str, object], shape: Shape, sources: Sequence[ChannelMoments]
) -> tuple[Launch, Address]:
    size, padded = shape.channels // norm.groups, round_up(shape.channels, 64)
    out = Address(Buffer(shape.batch * padded * 8))
    threads = 1024 if sources[0].moments.parts * size > 4096 else 128
    moments, channels, entry_bits, part_stride = map(list, zip(*sources, strict=True))
    fields: dict[str, object] = dict(
        moments=moments, channels=channels, entry_bits=entry_bits, part_stride=part_stride, out=out, group_size=size,
        padded_channels=padded, share=1 / (size * shape.pixels), eps=norm.eps, **vectors,
    )  # fmt: skip
    kernel = Kernel.of("norms.cu", "group_affine", "GroupAffine", threads)
    return Launch(kernel, (norm.groups, shape.batch), threads, fields), out
