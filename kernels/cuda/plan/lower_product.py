"""From a product and its choice to its launches, with the passes before and after it."""

from functools import partial
from math import prod
from typing import NamedTuple, cast

from sdcli.kernels import graph as ops
from sdcli.kernels.cuda.plan import elementwise, estimates
from sdcli.kernels.cuda.plan.emit import Emitter
from sdcli.kernels.cuda.plan.fuse import unrepeated
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Moments, Transfer, View, ceil_div
from sdcli.kernels.cuda.plan.layouts import Matrix
from sdcli.kernels.cuda.plan.nodes import Product
from sdcli.kernels.cuda.plan.norms import ChannelMoments
from sdcli.kernels.cuda.plan.products import JOIN_COLUMNS, multiply
from sdcli.kernels.cuda.plan.scale import scale_weights
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.graph import Tensor


class _Views(NamedTuple):
    windowed: list[View]
    shortcuts: list[View]
    addends: list[View]
    out: View


def lower_product(
    to: Emitter,
    tensor: Tensor,
    node: Product,
    whole: Problem,
    choice: Choice,
    result: View,
    stores_floats: bool = False,
) -> None:
    problem = choice.recast(whole)
    windowed, shortcuts = ([to.views[t] for t in group] for group in (node.sources, node.shortcut_sources))
    addends = [to.views[addend].broadcast(tensor.shape) for addend in node.addends]
    affine = None
    if node.group_norm and choice.fuses_norm:
        affine = to.affine(to.groups(node.group_norm, node.sources))
    elif node.group_norm:
        windowed = [to.normalize(node.group_norm, node.sources, silu=True)]
    out = result.part((0, 0, 0, 0), problem.out, (1, problem.phases // 2, 2)) if node.upsamples_2x else result
    if node.is_linear:
        windowed, shortcuts, addends = ([*map(to.flat, views)] for views in (windowed, shortcuts, addends))
        out = out.flattened()

    epilogue: dict[str, object] = (
        dict(leak=to.leak(node.activation))
        if isinstance(node.activation, ops.LeakyRelu)
        else dict(activation=elementwise.ACTIVATIONS[node.activation], gated=node.gated)
    )
    layout = node.gated, node.upsamples_2x, node.stacks_rows, choice.tile.packs_winograd, choice.depth(problem)
    matrix = Matrix.of(node.convs, node.shortcut, node.layer_norm, *layout, node.int8, node.composed)
    fields, transfers = _scaled_weights(to, matrix, node.factor) if node.factor else _weights(to, matrix)
    fields |= epilogue | dict(affine=affine, stores_floats=stores_floats)
    if node.layer_norm:
        image = unrepeated(to.nodes, node.sources[0])
        rows = to.repeated(to.row_moments[image], image, node.sources[0])
        fields |= dict(input_rows=rows, eps=node.layer_norm.eps)
    if node.int8:
        scales = to.scales[unrepeated(to.nodes, node.sources[0])]
        fields["input_scales"] = scales.broadcast(scales.shape)
    if tensor in to.wants_rows:
        parts = ceil_div(problem.columns, choice.tile.columns if choice.splits == 1 else JOIN_COLUMNS)
        rows = Moments(Address(Buffer(8 * out.shape.rows * parts)), out.width * parts, parts)
        fields["output_rows"] = to.row_moments[tensor] = rows
    if tensor in to.wants_channels and not node.gated:
        parts = sum(choice.moment_parts(count, out.width) * problem.phases for _, count in choice.bands(problem))
        pairs = problem.columns // 2
        moments = Moments(Address(Buffer(8 * out.batch * parts * pairs)), parts * pairs, parts)
        fields["output_channels"], to.channel_moments[tensor] = (
            moments,
            ChannelMoments(moments, tensor.channels, 1, pairs),
        )

    conv, views = node.conv, _Views(windowed, shortcuts, addends, out)
    kind = (
        whole,
        choice,
        conv.weight.shape,
        conv.padding,
        node.gains,
        node.composed,
        not node.factor,
        *fields,
        *transfers,
    )
    operands = *windowed, *shortcuts, *addends, out, *fields.values()
    to.emit_or_repeat(kind, operands, partial(_emit_product, to, node, whole, choice, views, fields, transfers))


def _emit_product(
    to: Emitter, node: Product, whole: Problem, choice: Choice, views: _Views, fields: dict[str, object],
    transfers: list[Transfer],
) -> None:  # fmt: skip
    card, problem, (windowed, shortcuts, addends, out) = to.card, choice.recast(whole), views
    main = to.layer(
        choice.method, estimates.product_us(card, whole, choice), whole.moved_bytes, flop=whole.flop,
        detail=_describe(node, whole, choice), scratch=choice.scratch_bytes(problem),
        half_sums=choice.tile.math(card, problem) == "half_sums" or choice.tile.is_winograd,
    )  # fmt: skip
    if node.int8:
        flop = 2 * whole.out.rows * sum(prod(conv.weight.shape) for conv in node.convs)
        floor_us = estimates.floor_us(card, flop // 2, whole.moved_bytes, True)
        main = main._replace(flop=flop, floor_ms=floor_us / 1e3, is_int8=True)
    layers, partials = [main], None
    if choice.splits > 1:
        partials = Address(Buffer(choice.partial_bytes(problem)))
        layers.append(to.layer("reduce", estimates.join_us(card, problem, choice), partials.block.nbytes))
    top, left = node.conv.padding[:2]
    if choice.band:
        shape = out.shape._replace(height=choice.band, channels=problem.unfolded_channels)
        patches, image_view = View.halves(shape), windowed[0]
        nbytes = 2 * (prod(problem.source) + out.shape.rows * shape.channels)
        unfolding = to.layer("unfold", estimates.unfold_us(card, problem, choice), nbytes)
    else:
        fields |= dict(pad_top=top, pad_left=left)

    bands, moments = choice.bands(problem), cast(Moments | None, fields.get("output_channels"))
    for first, count in bands:
        if choice.band:
            windowed = [patches.rows(0, count)]
            to.emit(unfolding, elementwise.unfold(image_view, windowed[0], problem, top - first * problem.stride, left))
        own = fields | dict(output_channels=moments)
        own_shortcuts = [shortcut.rows(first, count) for shortcut in shortcuts]
        own_addends = [(addend.rows(first, count), gain) for addend, gain in zip(addends, node.gains, strict=True)]
        band = windowed, own_shortcuts, own_addends, out.rows(first, count)
        launches = multiply(card, problem, choice, *band, own, partials)
        launches[0].awaits, transfers = transfers, []
        for layer, launch in zip(layers, launches, strict=False):
            to.emit(layer, launch, bands=len(bands))
        if moments:
            parts = choice.moment_parts(count, out.width) * problem.phases
            moments = moments._replace(data=moments.data.plus(4 * parts * problem.columns))


def _weights(to: Emitter, matrix: Matrix) -> tuple[dict[str, object], list[Transfer]]:
    """The fields that name a product's weights, after any unpacking; and the transfer still to be waited for."""
    at, transfers = to.use(matrix), []
    if matrix in to.streamed:
        transfers = [Transfer(matrix, Buffer(matrix.nbytes))]
        at = Address(transfers[0].target)
    weights = at.plus(matrix.body_at)
    if matrix.stays_quantized:
        payloads, weights = weights, Address(Buffer(matrix.packed_bytes))
        nbytes = matrix.nbytes + matrix.packed_bytes
        layer = to.layer("unpack", estimates.pass_us(to.card, nbytes), nbytes, scratch=matrix.packed_bytes)
        for launch in matrix.packing(payloads, weights, at):
            launch.awaits, transfers = transfers, []
            to.emit(layer, launch)
    changes = weights.block is not matrix
    fields = dict(weights=weights, weights_change=changes, bias=at)
    return fields | {"column_scales": at.plus(matrix.second_vector_at) if matrix.int8 else None}, transfers


def _scaled_weights(to: Emitter, matrix: Matrix, factor: Tensor) -> tuple[dict[str, object], list[Transfer]]:
    """The same for a copy that a hoisted launch multiplies by the factor."""
    to.target = to.hoisted
    fields, transfers = _weights(to, matrix)
    launch, scaled = scale_weights(matrix, fields, to.views[factor])
    launch.awaits = transfers
    to.emit("scale", launch, 2 * matrix.packed_bytes)
    to.target = to.launches
    return scaled, []


def _describe(node: Product, problem: Problem, choice: Choice) -> str:
    out, tile = problem.out, choice.tile
    activation = "leaky relu" if isinstance(node.activation, ops.LeakyRelu) else str(node.activation)
    features = {
        f"{choice.splits} splits": choice.splits > 1,
        f"{choice.serial_splits} splits in turn": choice.serial_splits > 1,
        f"bands of {choice.band}": 0 < choice.band < out.height,
        "int8": node.int8,
        "winograd": tile.is_winograd,
        "group norm": choice.fuses_norm,
        "layer norm": node.layer_norm,
        "upsampling": node.upsamples_2x,
        "stacked rows": node.stacks_rows,
        "factor": node.factor,
        "composed" if node.composed else "shortcut": node.shortcut,
        "sum": node.addends,
        "geglu" if node.gated else activation: node.activation,
    }
    size = f"{out.batch}x{out.height}x{out.width} {node.conv.weight.shape[1]}>{out.channels}"
    return ", ".join([size, f"tile {tile.rows}x{tile.columns}", *(name for name, used in features.items() if used)])
