"""Small graphs whose plans, between them, launch every kernel variant that the planner can give a card."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import get_args

import numpy as np

from sdcli.bench.inputs import random_weight
from sdcli.kernels import graph as ops
from sdcli.kernels.backend import Precision
from sdcli.kernels.cuda.plan.attention import attend
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.choose import SERIAL_TILES, candidates
from sdcli.kernels.cuda.plan.launch import Kernel, View
from sdcli.kernels.cuda.plan.stage import FusedGraph, StagePlan
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.cuda.runtime.weights import packing_kernels
from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.graph import Graph, Shape, Tensor, placeholder
from sdcli.kernels.weights import Decomposed, LowRank, Stored, Weight
from sdcli.models.containers.quantize import with_format

# Channels and heads: those of the full-size networks, and of the demo.
HEADS = [(40, 8), (64, 8), (80, 8), (160, 8), (104, 8), (512, 1), (8, 8), (16, 8)]
Named = tuple[str, Graph]


@dataclass(frozen=True)
class Case:
    name: str
    precision: Precision
    choice: Choice | None  # of the products that can take it
    plan: StagePlan

    @property
    def kernels(self) -> set[Kernel]:
        launches = (*self.plan.hoisted, *self.plan.launches)
        return {launch.kernel for launch in launches} | packing_kernels(self.plan.layouts)


class Layers:
    """With seeded weights, scaled so that activations stay near one."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)

    def _weight(self, mean: float, deviation: float, *shape: int) -> Weight:
        return Weight(Stored.of("layer.weight", self.rng.normal(mean, deviation, shape).astype(np.float16)))

    def matrix(self, *shape: int) -> Weight:
        return self._weight(0, prod(shape[1:]) ** -0.5, *shape)

    def vector(self, size: int, mean: float = 0.0) -> Weight:
        return self._weight(mean, 0.2, size)

    def conv(self, x: Tensor, channels: int, size: int = 3, stride: int = 1) -> Tensor:
        weight = self.matrix(channels, x.channels, size, size)
        return ops.conv2d(x, weight, self.vector(channels), stride=stride, padding=size // 2)

    def linear(self, x: Tensor, channels: int) -> Tensor:
        return ops.linear(x, self.matrix(channels, x.channels), self.vector(channels))

    def group_norm(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.vector(x.channels, 1), self.vector(x.channels), groups=4, eps=1e-5)

    def layer_norm(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.vector(x.channels, 1), self.vector(x.channels), eps=1e-5)


def cases(card: Card) -> list[Case]:
    return [
        *cases_of(card, products(), every_choice=True),
        *cases_of(card, [*attentions(card), *passes(), *packings()]),
    ]


def cases_of(card: Card, graphs: Iterable[Named], *, every_choice: bool = False) -> Iterator[Case]:
    """In each precision, where those take different kernels."""
    for name, graph in graphs:
        seen = set()
        for precision in get_args(Precision):
            fused = FusedGraph(card, name, graph, "auto", precision, forces_int8=True)
            if precision == "int8" and not any(problem.int8 for problem in fused.problems.values()):
                continue
            plans = _plans(fused.card, fused)
            for choice, plan in plans if every_choice else [(None, fused.fastest)]:
                case = Case(name, precision, choice, plan)
                if (key := (choice, frozenset(case.kernels))) not in seen:
                    seen.add(key)
                    yield case


def _choices(card: Card, problem: Problem) -> Iterator[Choice]:
    """Each whole, and in splits if a deeper product on a larger card could be split so."""
    deeper = replace(problem, source=problem.source._replace(channels=4096))
    splittable = {
        each.tile for each in candidates(replace(card, multiprocessors=4096), deeper, "auto") if each.splits > 1
    }
    for choice in candidates(card, problem, "auto"):
        yield replace(choice, splits=1)
        if choice.tile in SERIAL_TILES and choice.steps(problem) > 6 and not (problem.is_linear or problem.int8):
            yield replace(choice, splits=1, serial_splits=3)
        if choice.tile in splittable and choice.steps(problem) > 1:
            yield replace(
                choice, splits=3 if choice.steps(choice.recast(problem)) > 6 and choice.tile.columns < 128 else 2
            )


def _plans(card: Card, fused: FusedGraph) -> Iterator[tuple[Choice | None, StagePlan]]:
    offers = {out: dict.fromkeys(_choices(card, problem)) for out, problem in fused.problems.items()}
    for choice in dict.fromkeys(choice for offered in offers.values() for choice in offered):
        choices = {out: choice if choice in offered else next(iter(offered)) for out, offered in offers.items()}
        yield choice, fused.plan(choices)


def products() -> Iterator[Named]:
    """With all that fuses into them, and with ragged rows, columns and channels."""
    layers, x = Layers(), placeholder("x", (2, 9, 17, 64))
    joined = ops.concat(x, placeholder("skip", (2, 9, 17, 24)))
    h = layers.conv(ops.silu(layers.group_norm(joined)), 168) + layers.conv(joined, 168, size=1)
    h = h + placeholder("time", (2, 1, 1, 168)) + placeholder("residual", h.shape)
    yield "residual", Graph({"out": layers.group_norm(h)})
    h = layers.conv(ops.silu(layers.group_norm(joined)), 168) + placeholder("time", (2, 1, 1, 168))
    yield "plain", Graph({"out": layers.group_norm(h + placeholder("residual", h.shape))})
    yield "upsampling", Graph({"out": layers.group_norm(layers.conv(ops.upsample(x[:1, :5], 10, 34), 40))})

    tokens = placeholder("x", (1, 1, 300, 200))
    # A 1x1 convolution stays in fp16. Two roundings to eight bits in a row would drift apart from NumPy's.
    h = layers.conv(tokens, 168, size=1) + tokens[:, :, :, 8:176]
    yield "linear", Graph({"out": ops.geglu(layers.linear(layers.layer_norm(h), 192))})

    # The other sets of features that Hopper has kernels for.
    first, second = (layers.conv(ops.silu(layers.group_norm(joined)), 168) for _ in range(2))
    yield "moments", Graph({"normalized": layers.group_norm(first), "bare": second})
    normalized = layers.layer_norm(layers.conv(tokens, 168, size=1))
    summed = layers.linear(tokens, 168) + tokens[:, :, :, 8:176]
    yield "other linear", Graph({"normalized": layers.linear(normalized, 192), "summed": summed})

    h = layers.conv(placeholder("x", (2, 9, 17, 4)), 72)
    yield "thin", Graph({"out": ops.leaky_relu(h, layers.vector(72))})
    # The size of its halo decides a kernel's pipeline. 1x3 is how a last convolution runs.
    for window, stride in [((1, 3), 1), *(((size, size), stride) for size in range(1, 6) for stride in (1, 2))]:
        out = ops.conv2d(x, layers.matrix(40, x.channels, *window), stride=stride, padding=1)
        yield f"{window[0]}x{window[1]} window, stride {stride}", Graph({"out": out})


def attentions(card: Card) -> Iterator[Named]:
    """The fewest queries that lead to each kernel."""
    counts = [int(67 * 1.15**power) for power in range(50)]
    masks = [(77, False, 0), (334, False, 0), (77, True, 0), (81, False, 4), (170, False, 16)]
    seen = set[tuple[Kernel, bool]]()
    for (head, heads), (keys, causal, extra), tied, in_base_2 in product(HEADS, masks, (False, True), (False, True)):
        gain = 1 / ops.score_scale(head) if in_base_2 else 1
        if (extra and head not in (40, 64, 80, 160)) or (in_base_2 and head != 40):  # no real network has these
            continue
        for queries in [keys] if causal else counts:
            shapes = Shape(2, 1, queries, heads * head), Shape(2, 1, keys, heads * head)
            q, k, v = map(View.halves, (*shapes, shapes[1]))
            op, values = ops.Attention(heads, causal, gain, extra), k if tied else v
            kernels = {
                (launch.kernel, causal)
                for each in (card, card.with_fp32_sums())
                for launch in attend(each, op, q, k, values, q, None)
            }
            if kernels - seen and (head == 64 or not causal):  # only CLIP is causal
                seen |= kernels
                inputs = [placeholder("q", shapes[0]), placeholder("k", shapes[1])]
                inputs.append(inputs[1] if tied else placeholder("v", shapes[1]))
                out = ops.attention(
                    inputs[0], inputs[1], inputs[2], heads=heads, causal=causal, gain=gain, extra_keys=extra
                )
                yield f"attention, {heads} heads of {head}, {queries} x {keys}", Graph({"out": out})


def passes() -> Iterator[Named]:
    layers, x = Layers(), placeholder("x", (2, 9, 17, 44))
    yield "norms", Graph({"group": layers.group_norm(x), "layer": layers.layer_norm(x)})
    wide = ops.concat(layers.conv(x, 88), layers.conv(x, 40))
    yield (
        "group norm in one launch",
        Graph({"silu": ops.silu(layers.group_norm(wide)), "plain": layers.group_norm(wide)}),
    )
    yield "large group norm", Graph({"out": layers.group_norm(placeholder("x", (1, 129, 128, 64)))})
    yield "copies", Graph({"joined": ops.concat(x, ops.silu(x)), "wrapped": ops.wrap(x, 1)})
    yield "repeated moments", Graph({"out": layers.group_norm(ops.repeat(layers.linear(x, 40), 4))})
    yield "shuffles", Graph({"out": ops.pixel_unshuffle(ops.pixel_shuffle(x, 2)[:, :, :, :8], 2)})
    scaled = ops.scale(layers.linear(x, 40), placeholder("factor", (1, 1, 1, 1), step_invariant=True))
    yield "scales", Graph({"folded": scaled, "by image": ops.scale(x, placeholder("factors", (2, 1, 1, 1)))})
    yield "composed layers", Graph({"out": layers.linear(layers.linear(ops.silu(x), 40) + x[:, :, :, :40], 40)})
    last = ops.conv2d(x, layers.matrix(4, 44, 3, 3), layers.vector(4), padding=1, sensitive=True)
    yield "fp32 output", Graph({"out": last})
    yield "sinusoid", Graph({"out": ops.sinusoid(placeholder("time", (2, 1, 1, 3)), 32)})


def packings() -> Iterator[Named]:
    """Each format as it is, and under a DoRA."""
    layers, x = Layers(), placeholder("x", (1, 1, 20, 256))
    change = LowRank(layers.matrix(32, 4).values(), layers.matrix(4, 256).values())
    patch = Decomposed(change, layers.vector(32, 1).values(), by_channel=False, strength=1.0)
    for format in BLOCKS:
        weight = random_weight(32, 256, format=format)
        patched = ops.linear(ops.silu(x), replace(weight, patches=(patch,)))
        yield f"{format} weights", Graph({"plain": ops.linear(x, weight), "patched": patched})
    for source, format in [("F32", "F16"), ("F16", "Q8_0"), ("F16", "Q4_0"), ("BF16", "Q5_1")]:
        converted = Weight(with_format(random_weight(32, 256, format=source).stored, format))
        yield f"{source} weights loaded as {format}", Graph({"out": ops.linear(x, converted)})
