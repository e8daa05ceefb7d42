"""The work behind each tensor, once neighbouring operations have been fused.

No node is ever changed. The common kinds are not frozen only since that would slow fusing down.
"""

from dataclasses import dataclass

from sdcli.kernels.graph import Conv, Function, GroupNorm, LayerNorm, LeakyRelu, Op, Tensor


@dataclass(slots=True)
class Plain:
    """An operation as the graph has it."""

    op: Op
    inputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Normalize:
    op: GroupNorm
    inputs: tuple[Tensor, ...]  # side by side
    silu: bool = False


@dataclass(frozen=True)
class Round:
    """To eight bits, as kernels/int8.py defines. Two of those take the place of each channel of the result."""

    inputs: tuple[Tensor, ...]  # side by side
    norm: GroupNorm | LayerNorm | None  # comes first. A group norm has SiLU, and gives one scale for each image


@dataclass(slots=True)
class Product:
    """activation(factor * convs(prologue(sources)) + shortcut(shortcut_sources) + gains * addends)"""

    convs: tuple[Conv, ...]  # their outputs lie side by side
    sources: tuple[Tensor, ...]  # and so do these
    group_norm: GroupNorm | None = None  # a prologue, with SiLU
    layer_norm: LayerNorm | None = None  # another
    upsamples_2x: bool = False  # and another: nearest-neighbour upsampling
    stacks_rows: bool = False  # each row of the window gives 8 output channels of its own, for a RowSum to add
    factor: Tensor | None = None  # one step-invariant number, which goes into a hoisted copy of the weights
    shortcut: Conv | None = None
    shortcut_sources: tuple[Tensor, ...] = ()
    composed: bool = False  # the convs' result goes through the shortcut too
    addends: tuple[Tensor, ...] = ()
    gains: tuple[float, ...] = ()  # of each addend
    activation: Function | LeakyRelu | None = None
    gated: bool = False  # GEGLU
    int8: bool = False  # its source is the result of a Round

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.sources + self.shortcut_sources + self.addends + ((self.factor,) if self.factor else ())

    @property
    def conv(self) -> Conv:
        return self.convs[0]

    @property
    def is_linear(self) -> bool:
        return self.convs[0].is_linear

    @property
    def is_bare(self) -> bool:
        """Nothing follows the bias."""
        return not (self.factor or self.shortcut or self.addends or self.activation)


@dataclass(frozen=True)
class RowSum:
    """out[y, x, c] = the sum over i < 3 of input[y + i, x, 8 i + c]"""

    inputs: tuple[Tensor]


Node = Plain | Normalize | Round | Product | RowSum
Nodes = dict[Tensor, Node]  # in running order
