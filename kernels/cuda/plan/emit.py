"""What lowering keeps from node to node, and the passes that several kinds of node need."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from math import ceil, prod

from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Layer
from sdcli.kernels.cuda.plan import elementwise, estimates, norms
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.elementwise import Leak
from sdcli.kernels.cuda.plan.fuse import unrepeated
from sdcli.kernels.cuda.plan.launch import Address, Launch, Moments, View
from sdcli.kernels.cuda.plan.layouts import Leaks, NormVectors, WeightLayout
from sdcli.kernels.cuda.plan.nodes import Nodes, Normalize, Product, Round
from sdcli.kernels.cuda.plan.norms import ChannelMoments, Groups
from sdcli.kernels.cuda.plan.repeats import Pattern, apart
from sdcli.kernels.graph import Tensor
from sdcli.kernels.weights import Weight

LONGEST_LAUNCH_MS = 200  # a display's watchdog resets the card after 2 s


class Emitter:
    def __init__(self, card: Card, stage: str, nodes: Nodes, streamed: Collection[WeightLayout]) -> None:
        self.card, self._stage, self.nodes, self.streamed = card, stage, nodes, streamed
        self.hoisted: list[Launch] = []
        self.launches: list[Launch] = []
        self.target = self.launches  # one of those two
        self.result: Tensor | None = None  # that is being computed
        self.name = ""  # of the last weight met, which also names the passes that follow it
        self.layouts: dict[WeightLayout, None] = {}  # in order of first use
        self.views: dict[Tensor, View] = {}
        self.scales: dict[Tensor, View] = {}  # of those in eight bits
        self.row_moments: dict[Tensor, Moments] = {}
        self.channel_moments: dict[Tensor, ChannelMoments] = {}
        self.wants_rows, self.wants_channels = wanted_moments(nodes)
        self._patterns: dict[Hashable, Pattern] = {}

    def layer(
        self, method: str, us: float, nbytes: int, *, flop: int = 0, detail: str = "", scratch: int = 0,
        half_sums: bool = False,
    ) -> Layer:  # fmt: skip
        floor_us = estimates.floor_us(self.card, flop, nbytes, half_sums)
        return Layer(self._stage, self.name, method, detail, scratch, us / 1e3, floor_us / 1e3, flop, half_sums)

    def emit(self, kind: str | Layer, launch: Launch, nbytes: int = 0, bands: int = 1) -> None:
        """A name stands for a pass that reads and writes its output's size, unless `nbytes` says otherwise."""
        if isinstance(kind, str):
            out = launch.fields.get("out")
            nbytes = nbytes or (4 * prod(out.shape) if isinstance(out, View) else 0)
            kind = self.layer(kind, estimates.pass_us(self.card, nbytes), nbytes)
        launch.layer, launch.result = kind, self.result
        if launch.is_short and self.card.launches_early:
            launch.spread(self.card.multiprocessors, self.card.shared_bytes)
        self.target += launch.in_pieces(ceil(kind.estimate_ms / bands / LONGEST_LAUNCH_MS), self.card.multiprocessors)

    def emit_or_repeat(self, kind: Hashable, operands: Iterable[object], work: Callable[[], None]) -> None:
        """`work` must do nothing but emit launches, and those must follow from the kind and the operands alone."""
        forms, addresses = apart(operands)
        pattern = self._patterns.get(key := (kind, forms))
        if not (repeats := pattern and pattern.at(addresses)):
            first = len(self.target)
            work()
            self._patterns[key] = Pattern(self.target[first:], addresses)
            return
        layers = {id(each.layer): each.layer._replace(name=self.name) for each in repeats if each.layer}
        for launch in repeats:
            launch.layer, launch.result = layers[id(launch.layer)], self.result
        self.target += repeats

    def use(self, layout: WeightLayout) -> Address:
        self.layouts[layout] = None
        self.name = layout.stored.name.removesuffix(".weight")
        return Address(layout)

    def leak(self, op: ops.LeakyRelu) -> Leak:
        return Leak(self.use(Leaks(op.slope))) if isinstance(op.slope, Weight) else Leak(of_all=op.slope - 1)

    def flat(self, view: View) -> View:
        if not view.is_flat:
            scattered, view = view, View.halves(view.shape)
            self.emit("copy", elementwise.pointwise([scattered], view))
        return view.flattened()

    def groups(self, norm: ops.GroupNorm, sources: Sequence[Tensor]) -> Groups:
        vectors, found = NormVectors(norm), []
        fields = vectors.fields(self.use(vectors))
        for source in sources:
            image = unrepeated(self.nodes, source)
            moments = self.channel_moments.get(image) if _has_even_groups(norm) else None
            if moments is None:
                launch, moments = norms.channel_moments(self.views[image])
                self.emit("moments", launch, 2 * prod(image.shape))
            found.append(moments._replace(moments=self.repeated(moments.moments, image, source)))
        return Groups(norm, fields, _joined(sources), found)

    def repeated(self, moments: Moments, images: Tensor, repeats: Tensor) -> Moments:
        """The moments of the images, for each of their repeats."""
        if images is repeats:
            return moments
        if images.shape.batch == 1:
            return moments._replace(image_stride=0)
        shape = ops.Shape(repeats.shape.batch // images.shape.batch, 1, images.shape.batch * moments.image_stride, 2)
        out = View.floats(shape)
        source = out._replace(data=moments.data, image_stride=0)
        self.emit("copy", elementwise.convert(source, out, 2, ("float", "float")))
        return moments._replace(data=out.data)

    def affine(self, groups: Groups) -> Address:
        """A group norm's scale and shift for each image and channel."""
        launch, affine = norms.group_affine(groups)
        self.emit("group affine", launch, sum(each.moments.data.block.nbytes for each in groups.sources))
        return affine

    def normalize(self, norm: ops.GroupNorm, sources: Sequence[Tensor], silu: bool) -> View:
        groups, views = self.groups(norm, sources), [self.views[source] for source in sources]
        out = View.halves(groups.shape)
        if norms.takes_one_launch(self.card, groups.shape, norm.groups) and all(view.is_flat for view in views):
            launch = norms.group_norm(groups, views, out, silu)
        else:
            launch = elementwise.pointwise(views, out, affine=self.affine(groups), function="silu" if silu else None)
        self.emit("group norm", launch)
        return out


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
