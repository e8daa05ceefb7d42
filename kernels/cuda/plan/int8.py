"""Which products take eight bits, and the launches that round their inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from sdcli.kernels.backend import Method
from sdcli.kernels.cuda.plan.card import EMULATED_RATE, Card
from sdcli.kernels.cuda.plan.choose import options
from sdcli.kernels.cuda.plan.estimates import round_us
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, Launch, View, ceil_div, round_up
from sdcli.kernels.cuda.plan.nodes import Nodes, Product, Round
from sdcli.kernels.cuda.plan.tiling import Problem
from sdcli.kernels.graph import Concat, Graph, GroupNorm, Shape, Tensor
from sdcli.kernels.int8 import BLOCK, is_eligible, padded

WIDEST_ROW = 6144  # with a norm's vectors, it fits any card's shared memory
IMAGE_BLOCKS = 4  # for each multiprocessor


def with_int8(card: Card, graph: Graph, nodes: Nodes, method: Method, forced: bool = False) -> Nodes:
    """Each eligible product that gains by it reads a rounded input. Its norm moves into the rounding."""
    eligible = {tensor.op for tensor in graph.tensors if is_eligible(tensor)}
    changed: Nodes = {}
    rounded: dict[Round, Tensor] = {}
    for tensor, node in nodes.items():
        own = {tensor: node}
        if isinstance(node, Product) and eligible.issuperset(node.convs) and _can_round(node):
            rounding = Round(node.sources, node.group_norm or node.layer_norm)
            shape = node.sources[0].shape._replace(channels=padded(node.conv.weight.shape[1]) // 2)
            source = rounded.get(rounding) or Tensor(Concat(), node.sources, shape)
            in_int8 = {source: rounding, **_reading(tensor, node, source)}
            if forced or gains(card, own, in_int8, method):
                own, rounded[rounding] = in_int8, source
        changed |= own
    return changed


def _can_round(node: Product) -> bool:
    if node.is_linear:
        return len(node.sources) == 1 and node.sources[0].channels <= WIDEST_ROW and not node.factor
    return node.group_norm is not None and not (node.shortcut and node.addends[1:])


def _reading(tensor: Tensor, node: Product, source: Tensor) -> Nodes:
    """A shortcut stays in fp16, as a product of its own."""
    product = replace(node, sources=(source,), group_norm=None, layer_norm=None, int8=True)
    if not node.shortcut:
        return {tensor: product}
    shortcut = Tensor(node.shortcut, node.shortcut_sources, tensor.shape)
    return {
        shortcut: Product((node.shortcut,), node.shortcut_sources),
        tensor: replace(
            product, shortcut=None, shortcut_sources=(), addends=(*node.addends, shortcut), gains=(*node.gains, 1.0)
        ),
    }


def gains(card: Card, in_fp16: Nodes, in_int8: Nodes, method: Method) -> bool:
    def us(nodes: Nodes) -> float:
        return sum(
            options(card, Problem.of(node, tensor), method)[0].us
            if isinstance(node, Product)
            else round_us(card, 2 * prod(tensor.shape), isinstance(node, Round) and isinstance(node.norm, GroupNorm))
            for tensor, node in nodes.items()
        )

    return card.flop_per_clock > EMULATED_RATE and us(in_int8) < us(in_fp16)


def round_rows(card: Card, x: View, norm: Mapping[str, object], out: View) -> tuple[list[Launch], View]:
    """From a flat view, and the fields of a layer norm if there is one. Also gives the scales."""
    scales, row_bytes = View.floats(x.shape._replace(channels=1)), 2 * round_up(2 * out.channels, 256)
    fitting = card.shared_bytes // row_bytes - 4 * bool(norm)  # its vectors take the room of four rows
    warps = min(16 if card.is_hopper else 4, fitting, ceil_div(x.shape.rows, card.multiprocessors))
    fields = dict(
        x=x, out=out.data, scales=scales.data, padded=2 * out.channels, warps=warps, share=1 / x.channels, **norm
    )
    kernel, grid = Kernel.of("int8.cu", "round_rows", "RoundRows", bool(norm)), (ceil_div(x.width, warps), x.batch)
    return [Launch(kernel, grid, 32 * warps, fields, (warps + 4 * bool(norm)) * row_bytes, is_short=True)], scales


def round_images(card: Card, sources: Sequence[View], affine: Address, out: View) -> tuple[list[Launch], View]:
    """From flat views, and a group norm's scale and shift. Also gives the scales."""
    across, pixels = 2 * out.channels // BLOCK, sources[0].width
    run = round_up(ceil_div(pixels * across * out.batch, IMAGE_BLOCKS * card.multiprocessors), 64)
    grid, scales = (across, ceil_div(pixels, run), out.batch), View.floats(Shape(out.batch, 1, 1, 1))
    fields = dict(
        sources=list(sources), affine=affine, affine_channels=round_up(sum(x.channels for x in sources), 64),
        peaks=Address(Buffer(4 * prod(grid))), padded=2 * out.channels, run=run,
    )  # fmt: skip
    return [
        Launch(Kernel.of("int8.cu", "round_images", "RoundImages", False), grid, 256, fields, is_short=True),
        Launch(
            Kernel.of("int8.cu", "round_images", "RoundImages", True), grid, 256,
            fields | dict(out=out.data, scales=scales.data), is_short=True,
        ),
    ], scales  # fmt: skip
