"""Each fusion gives some tensors a node that does more; nodes that lose their readers are then dropped.

Nodes are sifted with `isinstance` before any `match`, whose class patterns take several times as long.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod

from sdcli.kernels.backend import Method, Precision
from sdcli.kernels.cuda.plan.nodes import Node, Nodes, Normalize, Plain, Product, RowSum
from sdcli.kernels.formats import is_quantized
from sdcli.kernels.graph import (
    Activation,
    Add,
    Concat,
    Conv,
    Geglu,
    Graph,
    GroupNorm,
    LayerNorm,
    LeakyRelu,
    Resample,
    Scale,
    Slice,
    Tensor,
)

# A merged weight is staged, streamed and unpacked as one piece, so its size is a floor on memory.
MERGED_ELEMENTS, MERGED_QUANTIZED_ELEMENTS = 2**25, 2**23
STACKED_ELEMENTS = 2**22  # a smaller input saves less than the added launch costs
ACTIVATIONS = Activation, LeakyRelu, Geglu

Fusion = Callable[[Nodes, Counter[Tensor]], None]  # the counter holds each tensor's number of readers


def fold_activations(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """SiLU joins a group norm; any activation, and GEGLU, joins a product."""
    for tensor, node in nodes.items():
        if not (isinstance(node, Plain) and isinstance(node.op, ACTIVATIONS) and readers[node.inputs[0]] == 1):
            continue
        match node.op, nodes[node.inputs[0]]:
            case Activation("silu"), Normalize(silu=False) as norm:
                nodes[tensor] = replace(norm, silu=True)
            case Activation(function) | (LeakyRelu() as function), Product(activation=None) as product:
                nodes[tensor] = replace(product, activation=function)
            case Geglu(), Product(is_bare=True) as product if tensor.channels % 16 == 0:
                nodes[tensor] = replace(product, activation="gelu", gated=True)


def fold_factors(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """A factor that no step changes goes into a linear layer's weights, and then costs the steps nothing."""
    for tensor, node in nodes.items():
        if not (isinstance(node, Plain) and isinstance(node.op, Scale)):
            continue
        x, factor = node.inputs
        folds = factor.shape.batch == 1 and factor.step_invariant and not x.step_invariant and readers[x] == 1
        if folds and isinstance(product := nodes[x], Product) and product.is_linear and product.is_bare:
            nodes[tensor] = replace(product, factor=factor)


def fold_sums(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """What is added to a product joins its epilogue or, if it is a 1x1 convolution, becomes more of its steps."""

    def open_product(tensor: Tensor) -> Product | None:
        node = nodes[tensor]
        return node if isinstance(node, Product) and readers[tensor] == 1 and not node.activation else None

    for tensor, node in nodes.items():
        if not (isinstance(node, Plain) and isinstance(node.op, Add)):
            continue
        gain = node.op.gain
        orders = [node.inputs, node.inputs[::-1]] if gain == 1 else [node.inputs]
        hosts = [(p, b) for a, b in orders if a.shape == tensor.shape and (p := open_product(a))]
        if not hosts:
            continue
        host, other = min(hosts, key=lambda pair: pair[0].is_linear)
        guest = open_product(other)
        if guest and gain == 1 and other.shape == tensor.shape and _is_shortcut(guest, host):
            nodes[tensor] = replace(host, shortcut=guest.conv, shortcut_sources=guest.sources)
        elif len(host.addends) < 2:
            nodes[tensor] = replace(host, addends=(*host.addends, other), gains=(*host.gains, gain))


def _is_shortcut(guest: Product, host: Product) -> bool:
    """The host's window must pass over the very pixel that the guest reads."""
    centred = host.conv.stride == 1 and host.sources[0].shape[:3] == guest.sources[0].shape[:3]
    # Going by the weight, a time embedding is not taken for a shortcut on a map of one pixel.
    convolves = guest.is_linear and len(guest.conv.weight.shape) == 4
    return centred and convolves and guest.is_bare and not (host.shortcut or host.is_linear)


def fold_concats(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """Norms and 1x1 convolutions read both halves where they lie."""
    halves: dict[tuple[Tensor, ...], tuple[Tensor, ...]] = {
        (tensor,): node.inputs
        for tensor, node in nodes.items()
        if isinstance(node, Plain) and isinstance(node.op, Concat) and node.inputs[0].channels % 64 == 0
    }
    for tensor, node in nodes.items():
        if isinstance(node, Normalize) and node.inputs in halves:
            nodes[tensor] = replace(node, inputs=halves[node.inputs])
        elif isinstance(node, Product) and node.shortcut_sources in halves:
            nodes[tensor] = replace(node, shortcut_sources=halves[node.shortcut_sources])
        elif isinstance(node, Product) and node.sources in halves and node.is_linear:
            nodes[tensor] = replace(node, sources=halves[node.sources])


def fold_group_norms(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """A convolution takes over the norm before it. Whether that needs a pass of its own depends on the method."""
    for tensor, node in nodes.items():
        if isinstance(node, Product) and not node.is_linear and readers[node.sources[0]] == 1:
            norm = nodes[node.sources[0]]
            if isinstance(norm, Normalize) and norm.silu:
                nodes[tensor] = replace(node, sources=norm.inputs, group_norm=norm.op)


def fold_upsampling(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """4/9 of the work, and no large tensor. It holds only where both sides exactly double."""
    for tensor, node in nodes.items():
        if not isinstance(node, Product) or node.is_linear:
            continue
        if node.shortcut or node.addends or node.gated or node.group_norm:
            continue
        match (node.conv.window, node.conv.stride, node.conv.padding), nodes[node.sources[0]]:
            case ((3, 3), 1, (1, 1, 1, 1)), Plain(Resample(zoom=2), (small,)):
                if tensor.shape.pixels == 4 * small.shape.pixels:
                    nodes[tensor] = replace(node, sources=(small,), upsamples_2x=True)


def stack_window_rows(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """A last convolution leaves most of a tile's 32 columns empty. Its window's rows fill them, for a third of the steps."""
    for tensor, node in list(nodes.items()):
        if not (tensor.channels <= 8 and isinstance(node, Product) and node.is_bare and not node.upsamples_2x):
            continue
        channels = node.conv.weight.shape[1]
        if (node.conv.window, node.conv.stride) == ((3, 3), 1) and channels * tensor.shape.rows >= STACKED_ELEMENTS:
            stacked = replace(tensor, shape=tensor.shape._replace(height=tensor.shape.height + 2, channels=24))
            nodes[stacked], nodes[tensor] = replace(node, stacks_rows=True), RowSum((stacked,))


def fold_layer_norms(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """Between two linear layers, the first emits the moments and the second applies them to its sums."""
    for tensor, node in nodes.items():
        if not (isinstance(node, Product) and not node.addends and len(node.sources) == 1 and node.is_linear):
            continue
        if isinstance(norm := nodes[node.sources[0]], Plain) and isinstance(norm.op, LayerNorm):
            producer = nodes[unrepeated(nodes, norm.inputs[0])]
            if isinstance(producer, Product) and producer.is_linear and not producer.gated:
                nodes[tensor] = replace(node, sources=norm.inputs, layer_norm=norm.op)


def compose_layers(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """outer(inner(x) + h) is one product over x and h, in as many operations. A transformer ends so."""

    def is_plain(node: Product) -> bool:
        has_more = node.layer_norm or node.factor or node.shortcut or node.activation or node.sources[1:]
        return node.is_linear and not has_more and not is_quantized(node.conv.weight.stored.format)

    for tensor, outer in nodes.items():
        if not (isinstance(outer, Product) and readers[middle := outer.sources[0]] == 1):
            continue
        inner = nodes[middle]
        if not (isinstance(inner, Product) and inner.gains == (1,) and is_plain(inner) and is_plain(outer)):
            continue
        if tensor.shape == inner.addends[0].shape and not inner.sources[0].step_invariant:
            joined = replace(outer, shortcut=outer.conv, shortcut_sources=inner.addends, composed=True)
            nodes[tensor] = replace(joined, convs=inner.convs, sources=inner.sources)


def merge_siblings(nodes: Nodes, readers: Counter[Tensor]) -> None:
    """Linear layers on one input become one product, and their results views of it."""
    families = defaultdict[object, list[tuple[Tensor, Product]]](list)
    normed = {unrepeated(nodes, n.sources[0]) for n in nodes.values() if isinstance(n, Product) and n.layer_norm}
    for tensor, node in nodes.items():
        sliceable = tensor.channels % 8 == 0 and tensor not in normed  # row moments cover a product's whole width
        if sliceable and isinstance(node, Product) and node.is_linear and node.is_bare:
            families[node.sources, node.layer_norm].append((tensor, node))

    for family in families.values():
        if len(family) == 1:
            continue
        convs = [node.conv for _, node in family]
        quantized = any(is_quantized(conv.weight.stored.format) for conv in convs)
        limit = MERGED_QUANTIZED_ELEMENTS if quantized else MERGED_ELEMENTS
        groups: list[list[tuple[Tensor, Product]]] = []
        room = 0
        for member, conv in zip(family, convs, strict=True):
            if (room := room - prod(conv.weight.shape)) < 0:
                groups.append([])
                room = limit - prod(conv.weight.shape)
            groups[-1].append(member)
        for group in groups:
            if len(group) > 1:
                _merge(nodes, group)


def _merge(nodes: Nodes, group: list[tuple[Tensor, Product]]) -> None:
    first, node = group[0]
    shape = first.shape._replace(channels=sum(tensor.channels for tensor, _ in group))
    whole = Tensor(first.op, first.inputs, shape, first.serial)
    nodes[whole] = replace(node, convs=tuple(member.conv for _, member in group))
    start = 0
    for tensor, _ in group:
        nodes[tensor] = Plain(Slice((0, 0, 0, start), (1, 1, 1, 1)), (whole,))
        start += tensor.channels


def unrepeated(nodes: Nodes, tensor: Tensor) -> Tensor:
    """The images that a tensor repeats, or the tensor itself."""
    node = nodes[tensor]
    repeats = isinstance(node, Plain) and isinstance(node.op, Resample) and node.op == Resample()
    return node.inputs[0] if repeats else tensor


def fusions_for(method: Method, precision: Precision = "fp16") -> list[Fusion]:
    fusions: list[Fusion] = [
        fold_factors,
        fold_sums,
        fold_activations,
        fold_concats,
        fold_group_norms,
        fold_layer_norms,
        merge_siblings,
    ]
    if precision != "int8":  # the two inputs would need scales of their own
        fusions.insert(-1, compose_layers)
    # One unfolding cannot serve four phases, nor take whole windows if their rows are stacked.
    return fusions if method == "im2col" else [*fusions, fold_upsampling, stack_window_rows]


def fuse(graph: Graph, fusions: Sequence[Fusion]) -> Nodes:
    nodes = {tensor: _unfused(tensor) for tensor in graph.tensors}
    readers = Counter([*graph.outputs.values(), *(source for tensor in graph.tensors for source in tensor.inputs)])
    for apply in fusions:
        if apply is merge_siblings:  # the others look only at a node's inputs, so unread nodes do them no harm
            nodes = _needed(nodes, graph.outputs.values())
        apply(nodes, readers)
    nodes = _needed(nodes, graph.outputs.values())
    # A merged or stacked tensor has the serial of its first reader, and more channels.
    return dict(sorted(nodes.items(), key=lambda item: (item[0].serial, -item[0].channels)))


def _needed(nodes: Nodes, outputs: Iterable[Tensor]) -> Nodes:
    needed, pending = set(), list(outputs)
    while pending:
        if (tensor := pending.pop()) not in needed:
            needed.add(tensor)
            pending += nodes[tensor].inputs
    return nodes if len(needed) == len(nodes) else {tensor: node for tensor, node in nodes.items() if tensor in needed}


def _unfused(tensor: Tensor) -> Node:
    if isinstance(op := tensor.op, Conv):
        return Product((op,), tensor.inputs)
    return Normalize(op, tensor.inputs) if isinstance(op, GroupNorm) else Plain(op, tensor.inputs)
