"""Several pictures at once, each with the very values that it has alone.

The single picture's graph is fused and its methods are chosen. Only then is it widened, so all that fixes the order of
sums stays. Row r of picture p is image r * pictures + p, which keeps repeats and slices of rows what they were.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import lru_cache
from math import prod
from typing import Any

from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.choose import HOPPER_TILES, PORTABLE_TILES, SERIAL_TILES, can_run
from sdcli.kernels.cuda.plan.estimates import attention_us, pass_us, total_us
from sdcli.kernels.cuda.plan.nodes import Node, Nodes, Normalize, Plain, Product, Round
from sdcli.kernels.cuda.plan.tiling import Choice, Problem, Tile
from sdcli.kernels.graph import Add, Attention, Graph, Input, Resample, Scale, Slice, Tensor, textbook_flop


class Widened:
    """A graph and its nodes for several pictures. What follows from inputs that they share is computed once."""

    def __init__(self, stage: Stage, nodes: Nodes) -> None:
        self._stage, self._pictures, graph = stage, stage.pictures, stage.graph
        self.tensors: dict[Tensor, Tensor] = {}  # by their counterparts
        self.nodes: Nodes = {}
        self._repeats: dict[tuple[Tensor, int], Tensor] = {}
        for tensor in (*graph.tensors, *nodes):
            if tensor not in self.tensors:
                self.tensors[tensor] = self._tensor(tensor)
        for tensor, node in nodes.items():
            self.nodes[self.tensors[tensor]] = self._node(node, self.tensors[tensor].shape.batch)
        self.graph = Graph({name: self._for_each(tensor) for name, tensor in graph.outputs.items()})

    def _for_each(self, output: Tensor) -> Tensor:
        return self._repeated(self.tensors[output], output.shape.batch * self._pictures)

    def _tensor(self, tensor: Tensor) -> Tensor:
        op, inputs = tensor.op, tuple(self.tensors[source] for source in tensor.inputs)
        rows = tensor.shape.batch
        if self._stage.is_shared(op.name, rows) if isinstance(op, Input) else rows == 1 and inputs == tensor.inputs:
            return tensor
        op = self._slice(op) if isinstance(op, Slice) else op
        return Tensor(op, inputs, tensor.shape._replace(batch=rows * self._pictures), tensor.serial)

    def _slice(self, op: Slice) -> Slice:
        assert op.step[0] == 1, "rows that are apart would not be evenly spaced"
        return replace(op, start=(op.start[0] * self._pictures, *op.start[1:]))

    def _node(self, node: Node, batch: int) -> Node:
        if isinstance(node, Plain):
            op, inputs = node.op, [self.tensors[source] for source in node.inputs]
            if isinstance(op, Slice | Resample):
                return Plain(self._slice(op) if isinstance(op, Slice) else op, tuple(inputs))
            if isinstance(op, Add | Scale) and inputs[1].shape.batch == 1:
                return Plain(op, (self._repeated(inputs[0], batch), inputs[1]))
        changes: dict[str, Any] = {
            field.name: tuple(self._repeated(self.tensors[source], batch) for source in value)
            for field in fields(node)
            if isinstance(value := getattr(node, field.name), tuple) and value and isinstance(value[0], Tensor)
        }
        return replace(node, **changes)

    def _repeated(self, source: Tensor, batch: int) -> Tensor:
        if source.shape.batch == batch:
            return source
        if (source, batch) not in self._repeats:
            self._repeats[source, batch] = repeat = Tensor(Resample(), (source,), source.shape._replace(batch=batch))
            self.nodes[repeat] = Plain(repeat.op, repeat.inputs)
        return self._repeats[source, batch]


@lru_cache(4096)
def retiled(
    card: Card, problem: Problem, alone: Choice, reads_rows: bool, emits_rows: bool, emits_channels: bool
) -> Choice:
    """The fastest choice for a widened problem that sums as `alone` does. The flags are about norms' moments.

    A batch fills the card without splitting, so one block may sum all splits in turn, and spare the join.
    """

    def order(tile: Tile) -> object:
        choice, size = replace(alone, tile=tile), alone.recast(problem).out[1:3]
        return (
            tile.kernel,
            tile.form,
            emits_rows and alone.splits == 1 and min(tile.columns, problem.columns),
            emits_channels and (choice.cells(*size), choice.moment_parts(*size)),
        )

    tiles = [tile for tile in (*HOPPER_TILES, *PORTABLE_TILES) if order(tile) == order(alone.tile)]
    tiles = [tile for tile in tiles if can_run(card, problem, tile) and tile.can_normalize >= alone.fuses_norm]
    choices = [alone, *(replace(alone, tile=tile) for tile in tiles)]
    # A join takes each split as it was scaled, and gives moments of rows for every 32 columns.
    if alone.splits > 1 and not (problem.int8 or reads_rows or emits_rows):
        serial = replace(alone, splits=1, serial_splits=alone.splits)
        choices += [replace(serial, tile=tile) for tile in tiles if tile in SERIAL_TILES]
    return min(choices, key=lambda choice: total_us(card, problem, choice))


def run_us(card: Card, nodes: Nodes, problems: Mapping[Tensor, Problem], choices: Mapping[Tensor, Choice]) -> float:
    """Roughly what a run takes, without lowering it."""
    total = 0.0
    for tensor, node in nodes.items():
        match None if tensor.step_invariant else node:
            case Plain(Attention(heads), (_, keys, *_)):
                scores = heads * tensor.shape.rows * keys.shape.pixels
                total += attention_us(card, textbook_flop(tensor), scores)
            case Normalize() | Round():
                total += pass_us(card, 4 * prod(tensor.shape))
            case Product():
                total += _product_us(card, problems[tensor], choices[tensor])
    return total


_product_us = lru_cache(4096)(total_us)
