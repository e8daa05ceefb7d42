"""From fused nodes and their choices to launches over symbolic buffers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil, prod
from typing import assert_never

from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Layer
from sdcli.kernels.cuda.plan import elementwise, estimates, int8, norms
from sdcli.kernels.cuda.plan.attention import attend
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.elementwise import Leak
from sdcli.kernels.cuda.plan.fuse import unrepeated
from sdcli.kernels.cuda.plan.homes import find_homes
from sdcli.kernels.cuda.plan.launch import Address, Block, Buffer, Launch, Moments, Transfer, View, ceil_div, round_up
from sdcli.kernels.cuda.plan.layouts import Leaks, Matrix, NormVectors, WeightLayout
from sdcli.kernels.cuda.plan.nodes import Nodes, Normalize, Plain, Product, Round, RowSum
from sdcli.kernels.cuda.plan.norms import ChannelMoments, Groups
from sdcli.kernels.cuda.plan.products import JOIN_COLUMNS, multiply
from sdcli.kernels.cuda.plan.scale import scale, scale_weights
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.graph import Graph, Tensor
from sdcli.kernels.weights import Weight

LONGEST_LAUNCH_MS = 200  # a display's watchdog resets the card after 2 s
SHORT_PASSES = ("norms.cu", "join_splits.cu", "int8.cu")

_product_us = lru_cache(1024)(estimates.product_us)  # a network repeats a few products many times


class Lowering:
    def __init__(
        self,
        card: Card,
        stage: str,
        graph: Graph,
        nodes: Nodes,
        choices: Mapping[Tensor, Choice],
        streamed: Collection[WeightLayout] = (),
        pictures: int = 1,
    ) -> None:
        self.hoisted: list[Launch] = []
        self.launches: list[Launch] = []
        self.layouts: dict[WeightLayout, None] = {}  # in order of first use
        self.reread: set[Block] = set()  # once for each tile of queries: the last thing to put across the bus
        self._card, self._stage, self._nodes, self._streamed = card, stage, nodes, streamed
        self._pictures = pictures
        self._name = ""  # of the last weight met, which also names the passes that follow it
        self._views: dict[Tensor, View] = {}
        self._homes = find_homes(nodes)
        self._wholes = {whole: View.halves(whole.shape) for whole, _ in self._homes.values()}
        self._floats = {tensor: View.floats(tensor.shape) for tensor in graph.inputs.values()}
        self.inputs = {name: self._floats[tensor] for name, tensor in graph.inputs.items()}
        self._row_moments: dict[Tensor, Moments] = {}
        self._channel_moments: dict[Tensor, ChannelMoments] = {}
        self._scales: dict[Tensor, View] = {}  # of those in eight bits
        self._wants_rows, self._wants_channels = wanted_moments(nodes)
        self._find_readers(graph)

        for tensor, node in nodes.items():
            self._result: Tensor | None = tensor
            self._target = self.hoisted if tensor.step_invariant else self.launches
            match node:
                case Product() if tensor in self._in_floats:
                    wide = View.floats(tensor.shape._replace(channels=round_up(tensor.channels, 8)))
                    out = View(
                        wide.data, 2 * wide.image_stride, 2 * wide.row_stride, 2 * wide.pixel_stride, *tensor.shape
                    )
                    self._product(tensor, node, choices[tensor], out)
                    self._keep_floats(tensor, wide._replace(channels=tensor.channels))
                case Product():
                    self._views[tensor] = self._place_of(tensor)
                    self._product(tensor, node, choices[tensor], self._views[tensor])
                case Normalize(op, inputs, silu):
                    self._views[tensor] = self._normalize(op, inputs, silu)
                case Round():
                    self._round(tensor, node)
                case Plain(op, inputs):
                    self._plain(tensor, op, inputs)
                case RowSum((stacked,)):
                    source, kind = (self._floats, "float") if stacked in self._floats else (self._views, "half")
                    out = View.floats(tensor.shape)
                    self._emit("row sum", elementwise.row_sum(source[stacked], out, kind), 64 * out.shape.rows)
                    self._keep_floats(tensor, out)
                case _:
                    assert_never(node)

        self._result, self._target = None, self.launches
        self.outputs = {name: self._output(name, tensor) for name, tensor in graph.outputs.items()}

    def _output(self, name: str, tensor: Tensor) -> View:
        self._name, out = name, View.floats(tensor.shape)
        source, kind = (self._floats[tensor], "float") if tensor in self._in_floats else (self._views[tensor], "half")
        if kind == "float" and source[1:] == out[1:]:
            return source
        self._emit("convert", elementwise.convert(source, out, out.channels, (kind, "float")))
        return out

    def _keep_floats(self, tensor: Tensor, floats: View) -> None:
        self._floats[tensor] = floats
        if tensor in self._read_as_halves:
            out = self._views[tensor] = self._place_of(tensor)
            self._emit("convert", elementwise.convert(floats, out, round_up(out.channels, 8), ("float", "half")))

    def _find_readers(self, graph: Graph) -> None:
        """Which tensors are computed in fp32, as a sensitive last layer's are, and which are read as fp16."""
        self._in_floats = set[Tensor]()
        for tensor, node in self._nodes.items():
            match node:
                case Product(is_bare=True, upsamples_2x=False) if node.conv.sensitive and tensor.channels < 32:
                    if tensor not in self._wants_rows | self._wants_channels:
                        self._in_floats.add(tensor)
                case RowSum():
                    self._in_floats.add(tensor)
                case Plain(ops.Slice(), (whole,)) if whole in self._in_floats:
                    self._in_floats.add(tensor)
        self._read_as_halves = set(graph.outputs.values()) - self._in_floats
        for tensor, node in reversed(self._nodes.items()):
            inputs = node.inputs
            match node:
                case RowSum((stacked,)) if stacked in self._in_floats:
                    inputs = ()
                case Plain(ops.Sinusoid()):
                    inputs = ()
                case Plain(ops.Slice()) if tensor not in self._read_as_halves:
                    inputs = ()
                case Plain(ops.Attention()):
                    inputs = inputs[:3]
            self._read_as_halves.update(inputs)

    def _layer(
        self, method: str, us: float, nbytes: int, *, flop: int = 0, detail: str = "", scratch: int = 0,
        half_sums: bool = False,
    ) -> Layer:  # fmt: skip
        floor_us = estimates.floor_us(self._card, flop, nbytes, half_sums)
        return Layer(self._stage, self._name, method, detail, scratch, us / 1e3, floor_us / 1e3, flop, half_sums)

    def _emit(self, kind: str | Layer, launch: Launch, nbytes: int = 0, bands: int = 1) -> None:
        """A name stands for a pass that reads and writes its output's size, unless `nbytes` says otherwise."""
        if isinstance(kind, str):
            out = launch.fields.get("out")
            nbytes = nbytes or (4 * prod(out.shape) if isinstance(out, View) else 0)
            kind = self._layer(kind, estimates.pass_us(self._card, nbytes), nbytes)
        launch.layer, launch.result = kind, self._result
        if self._card.launches_early and launch.kernel.file in SHORT_PASSES:
            launch.spread(self._card.multiprocessors, self._card.shared_bytes)
        self._target += launch.in_pieces(ceil(kind.estimate_ms / bands / LONGEST_LAUNCH_MS), self._card.multiprocessors)

    def _use(self, layout: WeightLayout) -> Address:
        self.layouts[layout] = None
        self._name = layout.stored.name.removesuffix(".weight")
        return Address(layout)

    def _place_of(self, tensor: Tensor) -> View:
        if tensor not in self._homes:
            return View.halves(tensor.shape)
        whole, first_channel = self._homes[tensor]
        return self._wholes[whole].part((0, 0, 0, first_channel), tensor.shape)

    def _leak(self, op: ops.LeakyRelu) -> Leak:
        return Leak(self._use(Leaks(op.slope))) if isinstance(op.slope, Weight) else Leak(of_all=op.slope - 1)

    def _flat(self, view: View) -> View:
        if not view.is_flat:
            scattered, view = view, View.halves(view.shape)
            self._emit("copy", elementwise.pointwise([scattered], view))
        return view.flattened()

    def _channels(self, x: View, first: int, count: int) -> View:
        part = x.part((0, 0, 0, first), ops.Shape(*x[4:7], count))
        if first % 8 == 0 and (count % 8 == 0 or first + count == x.channels):
            return part
        aligned = View.halves(part.shape)
        self._emit("copy", elementwise.convert(part, aligned, aligned.pixel_stride))
        return aligned

    def _plain(self, tensor: Tensor, op: ops.Op, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(op, ops.Slice) and inputs[0] in self._floats:
            self._floats[tensor] = self._floats[inputs[0]].part(op.start, tensor.shape, op.step, itemsize=4)
        if tensor not in self._read_as_halves:
            return
        out, views = self._place_of(tensor), [self._views[t] for t in inputs if t in self._views]
        match op:
            case ops.Input(name):
                self._name = name
                self._emit(
                    "convert", elementwise.convert(self._floats[tensor], out, out.pixel_stride, ("float", "half"))
                )
            case ops.Slice(start, step):
                pixels = views[0].part((*start[:3], 0), tensor.shape, step)
                out = self._channels(pixels, start[3], tensor.channels)
            case ops.Resample(1, 0) if views[0].batch == 1:
                out = views[0]._replace(image_stride=0, batch=out.batch)
            case ops.Resample():
                self._emit("resample", elementwise.pointwise(views, out, resample=op))
            case ops.Shuffle():
                self._emit("shuffle", elementwise.shuffle(views[0], out, op))
            case ops.Concat() if tensor in self._homes:
                pass
            case ops.Concat() if views[0].channels % 8 == 0:
                self._emit("copy", elementwise.pointwise(views, out))
            case ops.Concat():
                split = views[0].channels
                self._emit("copy", elementwise.convert(views[0], out, split))
                self._emit(
                    "copy",
                    elementwise.convert(views[1], out.part((0, 0, 0, split), out.shape), out.pixel_stride - split),
                )
            case ops.Add(gain):
                other = views[1].broadcast(out.shape)
                self._emit("add", elementwise.pointwise(views[:1], out, other=other, gain=gain))
            case ops.Scale():
                self._emit("scale", scale(views[0], views[1].broadcast(out.shape), out))
            case ops.Append():
                for first, view in zip((0, views[0].width), views, strict=True):
                    self._emit("copy", elementwise.pointwise([view], out.part((0, 0, first, 0), view.shape)))
            case ops.LeakyRelu():
                self._emit("leaky relu", elementwise.pointwise(views, out, leak=self._leak(op)))
            case ops.Activation(function):
                self._emit(function, elementwise.pointwise(views, out, function=function))
            case ops.Geglu():
                value, gate = (self._channels(views[0], first, out.channels) for first in (0, out.channels))
                self._emit("geglu", elementwise.pointwise([value], out, other=gate, function="gelu", gated=True))
            case ops.LayerNorm(eps=eps):
                vectors = NormVectors(op)
                self._emit("layer norm", norms.layer_norm(views[0], out, vectors.fields(self._use(vectors)), eps))
            case ops.Sinusoid(width):
                self._emit("sinusoid", elementwise.sinusoid(self._floats[inputs[0]], out, width))
            case ops.Attention(heads):
                q, k, v = map(self._flat, views[:3])
                self.reread |= {k.data.block, v.data.block}
                key_counts = self._floats[inputs[3]] if inputs[3:] else None
                launch, *joins = attend(self._card, op, q, k, v, out.flattened(), key_counts, self._pictures)
                flop, half_sums = ops.textbook_flop(tensor), self._card.gains_by_half_sums
                us = estimates.attention_us(self._card, flop, heads * q.shape.rows * k.width)
                detail = f"{heads} heads of {q.channels // heads}, {q.width} x {k.width}"
                nbytes = 4 * (prod(q.shape) + prod(k.shape))
                self._emit(self._layer("attention", us, nbytes, flop=flop, detail=detail, half_sums=half_sums), launch)
                for join in joins:
                    self._emit("reduce", join)
            case ops.Conv() | ops.GroupNorm():
                raise AssertionError("fusing gives these nodes of their own")
            case _:
                assert_never(op)
        self._views[tensor] = out

    def _groups(self, norm: ops.GroupNorm, sources: Sequence[Tensor]) -> Groups:
        vectors, found = NormVectors(norm), []
        fields = vectors.fields(self._use(vectors))
        for source in sources:
            image = unrepeated(self._nodes, source)
            moments = self._channel_moments.get(image) if _has_even_groups(norm) else None
            if moments is None:
                launch, moments = norms.channel_moments(self._views[image])
                self._emit("moments", launch, 2 * prod(image.shape))
            found.append(moments._replace(moments=self._repeated(moments.moments, image, source)))
        return Groups(norm, fields, _joined(sources), found)

    def _repeated(self, moments: Moments, images: Tensor, repeats: Tensor) -> Moments:
        """The moments of the images, for each of their repeats."""
        if images is repeats:
            return moments
        if images.shape.batch == 1:
            return moments._replace(image_stride=0)
        shape = ops.Shape(repeats.shape.batch // images.shape.batch, 1, images.shape.batch * moments.image_stride, 2)
        out = View.floats(shape)
        source = out._replace(data=moments.data, image_stride=0)
        self._emit("copy", elementwise.convert(source, out, 2, ("float", "float")))
        return moments._replace(data=out.data)

    def _affine(self, groups: Groups) -> Address:
        """A group norm's scale and shift for each image and channel."""
        launch, affine = norms.group_affine(groups)
        self._emit("group affine", launch, sum(each.moments.data.block.nbytes for each in groups.sources))
        return affine

    def _normalize(self, norm: ops.GroupNorm, sources: Sequence[Tensor], silu: bool) -> View:
        groups, views = self._groups(norm, sources), [self._views[source] for source in sources]
        out = View.halves(groups.shape)
        if norms.takes_one_launch(self._card, groups.shape, norm.groups) and all(view.is_flat for view in views):
            launch = norms.group_norm(groups, views, out, silu)
        else:
            launch = elementwise.pointwise(views, out, affine=self._affine(groups), function="silu" if silu else None)
        self._emit("group norm", launch)
        return out

    def _round(self, tensor: Tensor, node: Round) -> None:
        out = self._views[tensor] = View.halves(tensor.shape)
        sources = [self._flat(self._views[source]) for source in node.inputs]
        if isinstance(node.norm, ops.GroupNorm):
            affine = self._affine(self._groups(node.norm, node.inputs))
            launches, self._scales[tensor] = int8.round_images(self._card, sources, affine, out)
        else:
            vectors = node.norm and NormVectors(node.norm)
            norm = vectors.fields(self._use(vectors)) | {"eps": vectors.norm.eps} if vectors else {}
            launches, self._scales[tensor] = int8.round_rows(self._card, sources[0], norm, out)
        for launch in launches:
            self._emit("round", launch, 6 * prod(tensor.shape))

    def _weights(self, matrix: Matrix) -> tuple[dict[str, object], list[Transfer]]:
        """The fields that name a product's weights, after any unpacking; and the transfer still to be waited for."""
        at, transfers = self._use(matrix), []
        if matrix in self._streamed:
            transfers = [Transfer(matrix, Buffer(matrix.nbytes))]
            at = Address(transfers[0].target)
        weights = at.plus(matrix.body_at)
        if matrix.stays_quantized:
            payloads, weights = weights, Address(Buffer(matrix.packed_bytes))
            nbytes = matrix.nbytes + matrix.packed_bytes
            layer = self._layer("unpack", estimates.pass_us(self._card, nbytes), nbytes, scratch=matrix.packed_bytes)
            for launch in matrix.packing(payloads, weights, at.plus(matrix.norm_at) if matrix.layer_norm else None):
                launch.awaits, transfers = transfers, []
                self._emit(layer, launch)
        changes = weights.block is not matrix
        fields = dict(weights=weights, weights_change=changes, bias=at)
        return fields | {"of_columns": at.plus(matrix.sums_at)}, transfers

    def _scaled_weights(self, matrix: Matrix, factor: Tensor) -> tuple[dict[str, object], list[Transfer]]:
        """The same for a copy that a hoisted launch multiplies by the factor."""
        self._target = self.hoisted
        fields, transfers = self._weights(matrix)
        launch, scaled = scale_weights(matrix, fields, self._views[factor])
        launch.awaits = transfers
        self._emit("scale", launch, 2 * matrix.packed_bytes)
        self._target = self.launches
        return scaled, []

    def _product(self, tensor: Tensor, node: Product, choice: Choice, result: View) -> None:
        card, whole = self._card, Problem.of(node, tensor)
        problem = choice.recast(whole)
        windowed, shortcuts = ([self._views[t] for t in group] for group in (node.sources, node.shortcut_sources))
        addends = [self._views[addend].broadcast(tensor.shape) for addend in node.addends]
        affine = None
        if node.group_norm and choice.fuses_norm:
            affine = self._affine(self._groups(node.group_norm, node.sources))
        elif node.group_norm:
            windowed = [self._normalize(node.group_norm, node.sources, silu=True)]
        out = result.part((0, 0, 0, 0), problem.out, (1, problem.phases // 2, 2)) if node.upsamples_2x else result
        if node.is_linear:
            windowed, shortcuts, addends = ([*map(self._flat, views)] for views in (windowed, shortcuts, addends))
            out = out.flattened()

        epilogue: dict[str, object] = (
            dict(leak=self._leak(node.activation))
            if isinstance(node.activation, ops.LeakyRelu)
            else dict(activation=elementwise.ACTIVATIONS[node.activation], gated=node.gated)
        )
        layout = node.gated, node.upsamples_2x, node.stacks_rows, choice.tile.packs_winograd, choice.depth(problem)
        matrix = Matrix.of(node.convs, node.shortcut, node.layer_norm, *layout, node.int8, node.composed)
        fields, transfers = self._scaled_weights(matrix, node.factor) if node.factor else self._weights(matrix)
        fields |= epilogue | dict(affine=affine, stores_floats=tensor in self._in_floats)
        if node.layer_norm:
            image = unrepeated(self._nodes, node.sources[0])
            rows = self._repeated(self._row_moments[image], image, node.sources[0])
            fields |= dict(input_rows=rows, eps=node.layer_norm.eps)
        if node.int8:
            scales = self._scales[unrepeated(self._nodes, node.sources[0])]
            fields["input_scales"] = scales.broadcast(scales.shape)
        if tensor in self._wants_rows:
            parts = ceil_div(problem.columns, choice.tile.columns if choice.splits == 1 else JOIN_COLUMNS)
            rows = Moments(Address(Buffer(8 * out.shape.rows * parts)), out.width * parts, parts)
            fields["output_rows"] = self._row_moments[tensor] = rows

        bands = choice.bands(problem)
        band_parts = [choice.moment_parts(count, out.width) * problem.phases for _, count in bands]
        moments, pairs = None, problem.columns // 2
        if tensor in self._wants_channels and not node.gated:
            parts = sum(band_parts)
            moments = Moments(Address(Buffer(8 * out.batch * parts * pairs)), parts * pairs, parts)
            self._channel_moments[tensor] = ChannelMoments(moments, tensor.channels, 1, pairs)

        main = self._layer(
            choice.method, _product_us(card, whole, choice), whole.moved_bytes, flop=whole.flop,
            detail=_describe(node, whole, choice), scratch=choice.scratch_bytes(problem),
            half_sums=choice.tile.math(card, problem) == "half_sums" or choice.tile.is_winograd,
        )  # fmt: skip
        if node.int8:
            flop = 2 * tensor.shape.rows * sum(prod(conv.weight.shape) for conv in node.convs)
            floor_us = estimates.floor_us(card, flop // 2, whole.moved_bytes, True)
            main = replace(main, flop=flop, floor_ms=floor_us / 1e3)
        layers, partials = [main], None
        if choice.splits > 1:
            partials = Address(Buffer(choice.partial_bytes(problem)))
            layers.append(self._layer("reduce", estimates.join_us(card, problem, choice), partials.block.nbytes))
        top, left = node.conv.padding[:2]
        if choice.band:
            shape = out.shape._replace(height=choice.band, channels=problem.unfolded_channels)
            patches, image_view = View.halves(shape), windowed[0]
            nbytes = 2 * (prod(problem.source) + out.shape.rows * shape.channels)
            unfolding = self._layer("unfold", estimates.unfold_us(card, problem, choice), nbytes)
        else:
            fields |= dict(pad_top=top, pad_left=left)

        for (first, count), parts in zip(bands, band_parts, strict=True):
            if choice.band:
                windowed = [patches.rows(0, count)]
                self._emit(
                    unfolding, elementwise.unfold(image_view, windowed[0], problem, top - first * problem.stride, left)
                )
            own = fields | dict(output_channels=moments)
            own_shortcuts = [shortcut.rows(first, count) for shortcut in shortcuts]
            own_addends = [(addend.rows(first, count), gain) for addend, gain in zip(addends, node.gains, strict=True)]
            views = windowed, own_shortcuts, own_addends, out.rows(first, count)
            launches = multiply(card, problem, choice, *views, own, partials)
            launches[0].awaits, transfers = transfers, []
            for layer, launch in zip(layers, launches, strict=False):
                self._emit(layer, launch, bands=len(bands))
            moments = moments and moments._replace(data=moments.data.plus(8 * parts * pairs))


def wanted_moments(nodes: Nodes) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors whose products must emit moments: of rows, and of channels."""
    rows, channels = set[Tensor](), set[Tensor]()
    for node in nodes.values():
        match node:
            case Product(layer_norm=ops.LayerNorm(), sources=sources):
                rows.add(unrepeated(nodes, sources[0]))
            case (
                Product(group_norm=ops.GroupNorm() as norm, sources=sources)
                | Normalize(norm, sources)
                | Round(sources, ops.GroupNorm() as norm)
            ):
                if _has_even_groups(norm):
                    channels.update(unrepeated(nodes, source) for source in sources)
    return rows, channels


def _has_even_groups(norm: ops.GroupNorm) -> bool:
    """A product's moments cover pairs of channels."""
    return norm.scale.shape[0] // norm.groups % 2 == 0


def _joined(sources: Sequence[Tensor]) -> ops.Shape:
    return sources[0].shape._replace(channels=sum(source.channels for source in sources))


def _describe(node: Product, problem: Problem, choice: Choice) -> str:
    out, tile = problem.out, choice.tile
    activation = "leaky relu" if isinstance(node.activation, ops.LeakyRelu) else str(node.activation)
    features = {
        f"{choice.splits} splits": choice.splits > 1,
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
