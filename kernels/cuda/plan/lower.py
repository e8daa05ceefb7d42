"""From fused nodes and their choices to launches over symbolic buffers."""

from collections.abc import Collection, Mapping
from functools import partial
from math import prod
from typing import assert_never

from sdcli.kernels import graph as ops
from sdcli.kernels.cuda.plan import elementwise, estimates, int8, norms
from sdcli.kernels.cuda.plan.attention import attend
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.emit import Emitter
from sdcli.kernels.cuda.plan.homes import find_homes
from sdcli.kernels.cuda.plan.launch import Block, View, round_up
from sdcli.kernels.cuda.plan.layouts import NormVectors, WeightLayout
from sdcli.kernels.cuda.plan.lower_product import lower_product
from sdcli.kernels.cuda.plan.nodes import Nodes, Normalize, Plain, Product, Round, RowSum
from sdcli.kernels.cuda.plan.scale import scale
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.graph import Graph, Tensor


class Lowering(Emitter):
    def __init__(
        self,
        card: Card,
        stage: str,
        graph: Graph,
        nodes: Nodes,
        problems: Mapping[Tensor, Problem],
        choices: Mapping[Tensor, Choice],
        streamed: Collection[WeightLayout] = (),
        pictures: int = 1,
    ) -> None:
        super().__init__(card, stage, nodes, streamed)
        self.reread: set[Block] = set()  # once for each tile of queries: the last thing to put across the bus
        self._pictures = pictures
        self._homes = find_homes(nodes)
        self._wholes = {whole: View.halves(whole.shape) for whole, _ in self._homes.values()}
        self._floats = {tensor: View.floats(tensor.shape) for tensor in graph.inputs.values()}
        self.inputs = {name: self._floats[tensor] for name, tensor in graph.inputs.items()}
        self._find_readers(graph)

        for tensor, node in nodes.items():
            self.result = tensor
            self.target = self.hoisted if tensor.step_invariant else self.launches
            match node:
                case Product() if tensor in self._in_floats:
                    wide = View.floats(tensor.shape._replace(channels=round_up(tensor.channels, 8)))
                    out = View(
                        wide.data, 2 * wide.image_stride, 2 * wide.row_stride, 2 * wide.pixel_stride, *tensor.shape
                    )
                    lower_product(self, tensor, node, problems[tensor], choices[tensor], out, stores_floats=True)
                    self._keep_floats(tensor, wide._replace(channels=tensor.channels))
                case Product():
                    self.views[tensor] = self._place_of(tensor)
                    lower_product(self, tensor, node, problems[tensor], choices[tensor], self.views[tensor])
                case Normalize(op, inputs, silu):
                    self.views[tensor] = self.normalize(op, inputs, silu)
                case Round():
                    self._round(tensor, node)
                case Plain(op, inputs):
                    self._plain(tensor, op, inputs)
                case RowSum((stacked,)):
                    source, kind = (self._floats, "float") if stacked in self._floats else (self.views, "half")
                    out = View.floats(tensor.shape)
                    self.emit("row sum", elementwise.row_sum(source[stacked], out, kind), 64 * out.shape.rows)
                    self._keep_floats(tensor, out)
                case _:
                    assert_never(node)

        self.result, self.target = None, self.launches
        self.outputs = {name: self._output(name, tensor) for name, tensor in graph.outputs.items()}

    def _output(self, name: str, tensor: Tensor) -> View:
        self.name, out = name, View.floats(tensor.shape)
        source, kind = (self._floats[tensor], "float") if tensor in self._in_floats else (self.views[tensor], "half")
        if kind == "float" and source[1:] == out[1:]:
            return source
        self.emit("convert", elementwise.convert(source, out, out.channels, (kind, "float")))
        return out

    def _keep_floats(self, tensor: Tensor, floats: View) -> None:
        self._floats[tensor] = floats
        if tensor in self._read_as_halves:
            out = self.views[tensor] = self._place_of(tensor)
            self.emit("convert", elementwise.convert(floats, out, round_up(out.channels, 8), ("float", "half")))

    def _find_readers(self, graph: Graph) -> None:
        """Which tensors are computed in fp32, as a sensitive last layer's are, and which are read as fp16."""
        self._in_floats = set[Tensor]()
        for tensor, node in self.nodes.items():
            match node:
                case Product(is_bare=True, upsamples_2x=False) if node.conv.sensitive and tensor.channels < 32:
                    if tensor not in self.wants_rows | self.wants_channels:
                        self._in_floats.add(tensor)
                case RowSum():
                    self._in_floats.add(tensor)
                case Plain(ops.Slice(), (whole,)) if whole in self._in_floats:
                    self._in_floats.add(tensor)
        self._read_as_halves = set(graph.outputs.values()) - self._in_floats
        for tensor, node in reversed(self.nodes.items()):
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

    def _place_of(self, tensor: Tensor) -> View:
        if tensor not in self._homes:
            return View.halves(tensor.shape)
        whole, first_channel = self._homes[tensor]
        return self._wholes[whole].part((0, 0, 0, first_channel), tensor.shape)

    def _channels(self, x: View, first: int, count: int) -> View:
        part = x.part((0, 0, 0, first), ops.Shape(*x[4:7], count))
        if first % 8 == 0 and (count % 8 == 0 or first + count == x.channels):
            return part
        aligned = View.halves(part.shape)
        self.emit("copy", elementwise.convert(part, aligned, aligned.pixel_stride))
        return aligned

    def _plain(self, tensor: Tensor, op: ops.Op, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(op, ops.Slice) and inputs[0] in self._floats:
            self._floats[tensor] = self._floats[inputs[0]].part(op.start, tensor.shape, op.step, itemsize=4)
        if tensor not in self._read_as_halves:
            return
        out, views = self._place_of(tensor), [self.views[t] for t in inputs if t in self.views]
        match op:
            case ops.Input(name):
                self.name = name
                self.emit(
                    "convert", elementwise.convert(self._floats[tensor], out, out.pixel_stride, ("float", "half"))
                )
            case ops.Slice(start, step):
                pixels = views[0].part((*start[:3], 0), tensor.shape, step)
                out = self._channels(pixels, start[3], tensor.channels)
            case ops.Resample(1, 0) if views[0].batch == 1:
                out = views[0]._replace(image_stride=0, batch=out.batch)
            case ops.Resample():
                self.emit("resample", elementwise.pointwise(views, out, resample=op))
            case ops.Shuffle():
                self.emit("shuffle", elementwise.shuffle(views[0], out, op))
            case ops.Concat() if tensor in self._homes:
                pass
            case ops.Concat() if views[0].channels % 8 == 0:
                self.emit("copy", elementwise.pointwise(views, out))
            case ops.Concat():
                split = views[0].channels
                self.emit("copy", elementwise.convert(views[0], out, split))
                self.emit(
                    "copy",
                    elementwise.convert(views[1], out.part((0, 0, 0, split), out.shape), out.pixel_stride - split),
                )
            case ops.Add(gain):
                other = views[1].broadcast(out.shape)
                self.emit("add", elementwise.pointwise(views[:1], out, other=other, gain=gain))
            case ops.Scale():
                self.emit("scale", scale(views[0], views[1].broadcast(out.shape), out))
            case ops.Append():
                for first, view in zip((0, views[0].width), views, strict=True):
                    self.emit("copy", elementwise.pointwise([view], out.part((0, 0, first, 0), view.shape)))
            case ops.LeakyRelu():
                self.emit("leaky relu", elementwise.pointwise(views, out, leak=self.leak(op)))
            case ops.Activation(function):
                self.emit(function, elementwise.pointwise(views, out, function=function))
            case ops.Geglu():
                value, gate = (self._channels(views[0], first, out.channels) for first in (0, out.channels))
                self.emit("geglu", elementwise.pointwise([value], out, other=gate, function="gelu", gated=True))
            case ops.LayerNorm(eps=eps):
                vectors = NormVectors(op)
                self.emit("layer norm", norms.layer_norm(views[0], out, vectors.fields(self.use(vectors)), eps))
            case ops.Sinusoid(width):
                self.emit("sinusoid", elementwise.sinusoid(self._floats[inputs[0]], out, width))
            case ops.Attention():
                q, k, v = map(self.flat, views[:3])
                self.reread |= {k.data.block, v.data.block}
                key_counts = self._floats[inputs[3]] if inputs[3:] else None
                operands = q, k, v, out.flattened(), key_counts
                self.emit_or_repeat((op, k == v), operands, partial(self._attend, op, *operands))
            case ops.Conv() | ops.GroupNorm():
                raise AssertionError("fusing gives these nodes of their own")
            case _:
                assert_never(op)
        self.views[tensor] = out

    def _attend(self, op: ops.Attention, q: View, k: View, v: View, out: View, key_counts: View | None) -> None:
        launch, *joins = attend(self.card, op, q, k, v, out, key_counts, self._pictures)
        flop, half_sums = 4 * prod(out.shape) * k.width, self.card.gains_by_half_sums
        us = estimates.attention_us(self.card, flop, op.heads * q.shape.rows * k.width)
        detail = f"{op.heads} heads of {q.channels // op.heads}, {q.width} x {k.width}"
        nbytes = 4 * (prod(q.shape) + prod(k.shape))
        self.emit(self.layer("attention", us, nbytes, flop=flop, detail=detail, half_sums=half_sums), launch)
        for join in joins:
            self.emit("reduce", join)

    def _round(self, tensor: Tensor, node: Round) -> None:
        out = self.views[tensor] = View.halves(tensor.shape)
        sources = [self.flat(self.views[source]) for source in node.inputs]
        if isinstance(node.norm, ops.GroupNorm):
            affine = self.affine(self.groups(node.norm, node.inputs))
            launches, self.scales[tensor] = int8.round_images(self.card, sources, affine, out)
        else:
            vectors = node.norm and NormVectors(node.norm)
            norm = vectors.fields(self.use(vectors)) | {"eps": vectors.norm.eps} if vectors else {}
            launches, self.scales[tensor] = int8.round_rows(self.card, sources[0], norm, out)
        for launch in launches:
            self.emit("round", launch, 6 * prod(tensor.shape))
