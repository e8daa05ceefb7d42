"""Launches of the kernels in norms.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, Launch, Moments, View, ceil_div, round_up
from sdcli.kernels.graph import GroupNorm, Shape

ONE_LAUNCH_ELEMENTS = 2**20  # of an image: beyond that, summing the moments in every block costs more than a launch


class ChannelMoments(NamedTuple):
    moments: Moments
    channels: int
    entry_bits: int  # an entry covers one channel, or two
    part_stride: int


class Groups(NamedTuple):
    norm: GroupNorm
    vectors: dict[str, object]
    shape: Shape
    sources: Sequence[ChannelMoments]

    @property
    def size(self) -> int:
        return self.shape.channels // self.norm.groups

    def fields(self) -> dict[str, object]:
        moments, channels, entry_bits, part_stride = map(list, zip(*self.sources, strict=True))
        return dict(
            moments=moments, channels=channels, entry_bits=entry_bits, part_stride=part_stride, size=self.size,
            share=1 / (self.size * self.shape.pixels), eps=self.norm.eps, **self.vectors,
        )  # fmt: skip


def layer_norm(x: View, out: View, vectors: dict[str, object], eps: float) -> Launch:
    grid = (ceil_div(x.width, 4), x.height, x.batch)
    fields = dict(x=x, out=out, eps=eps, **vectors)
    return Launch(Kernel.of("norms.cu", "layer_norm", "LayerNorm"), grid, 128, fields, is_short=True)


def channel_moments(x: View) -> tuple[Launch, ChannelMoments]:
    vectors, parts = ceil_div(x.channels, 8), ceil_div(x.shape.pixels, 32)
    moments = Moments(Address(Buffer(x.batch * parts * vectors * 64)), parts * vectors * 8, parts)
    kernel = Kernel.of("norms.cu", "channel_moments", "ChannelMoments")
    grid = (ceil_div(parts * vectors, 128), x.batch)
    launch = Launch(kernel, grid, 128, dict(x=x, out=moments, vectors=vectors, width=x.width), is_short=True)
    return launch, ChannelMoments(moments, x.channels, 0, 8 * vectors)


def group_affine(groups: Groups) -> tuple[Launch, Address]:
    batch, padded = groups.shape.batch, round_up(groups.shape.channels, 64)
    out = Address(Buffer(batch * padded * 8))
    threads = 1024 if groups.sources[0].moments.parts * groups.size > 4096 else 128
    kernel = Kernel.of("norms.cu", "group_affine", "GroupAffine", threads)
    fields = dict(groups=groups.fields(), out=out, padded_channels=padded)
    return Launch(kernel, (groups.norm.groups, batch), threads, fields, is_short=True), out


def takes_one_launch(card: Card, shape: Shape, groups: int) -> bool:
    """Whether a group norm is one kernel. Each block then sums the moments in fp64, which only big chips do fast."""
    fits = shape.channels % 64 == 0 and shape.channels >= 10 * groups
    has_fast_doubles = card.flop_per_clock >= 2048 and card.arch in (80, 90, 100)
    return fits and has_fast_doubles and shape.pixels * shape.channels <= ONE_LAUNCH_ELEMENTS


def group_norm(groups: Groups, sources: Sequence[View], out: View, silu: bool) -> Launch:
    flat = [view.flattened() for view in sources]
    fields = dict(groups=groups.fields(), sources=flat, out=out.flattened(), size=groups.size)
    grid = (out.channels // 64, ceil_div(out.shape.pixels, 128), out.batch)
    return Launch(Kernel.of("norms.cu", "group_norm", "GroupNorm", silu), grid, 256, fields, is_short=True)
