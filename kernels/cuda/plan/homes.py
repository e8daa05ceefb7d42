"""Concatenations that copy nothing: each part is written straight into its channels of the whole."""

from typing import NamedTuple

from sdcli.kernels.cuda.plan.nodes import Nodes, Plain, Product
from sdcli.kernels.graph import Concat, Tensor


class Home(NamedTuple):
    """The outermost concatenation whose buffer holds a tensor."""

    whole: Tensor
    first_channel: int


def find_homes(nodes: Nodes) -> dict[Tensor, Home]:
    """Of such concatenations and their parts. Those of a dense block nest, so all its layers share one buffer."""
    unplaced, joined = set[Tensor](), list[Tensor]()
    for tensor, node in nodes.items():
        match node:
            case Product():
                unplaced.add(tensor)
            case Plain(Concat(), (first, second)) if len({first, second} & unplaced) == 2 and first.channels % 8 == 0:
                unplaced -= {first, second}
                unplaced.add(tensor)
                joined.append(tensor)

    homes: dict[Tensor, Home] = {}
    for tensor in reversed(joined):
        whole, start = homes.setdefault(tensor, Home(tensor, 0))
        first, second = tensor.inputs
        homes[first], homes[second] = Home(whole, start), Home(whole, start + first.channels)
    return homes
