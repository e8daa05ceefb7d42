"""For each graph: the order of work, each convolution's method, when tensors die, and what it all costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from re import sub

from sdcli.kernels import formats, int8
from sdcli.kernels.backend import Layer, Memory, Method, Stage
from sdcli.kernels.cpu import convolution, int8_product, operations
from sdcli.kernels.errors import MemoryShortage
from sdcli.kernels.graph import (
    Activation,
    Attention,
    Conv,
    Geglu,
    Graph,
    GroupNorm,
    LayerNorm,
    LeakyRelu,
    Padding,
    Tensor,
    textbook_flop,
)
from sdcli.kernels.weights import Weight

# Round figures for two recent cores. Only their ratio decides anything: it ranks the convolution methods.
FLOP_PER_MS = 200e6
FLOATS_PER_MS = 4e6  # read or written by one NumPy pass

# BLAS's threads wait for each other by spinning, so on a busy machine each product costs a time slice of the scheduler.
# Products under about a millisecond of work are better left to one thread.
THREADED_FLOP = 150e6

# Floats that NumPy reads and writes for each one of a result, where that is not two.
_TRAFFIC = {GroupNorm: 10, LayerNorm: 10, Activation: 8, LeakyRelu: 6, Geglu: 24}
_SCORE_TRAFFIC = 4
_UNPACK_TRAFFIC = 8
_ROUNDING_TRAFFIC = 12
_PIECES_ALIVE = 6


@dataclass(frozen=True)
class Step:
    tensor: Tensor
    layers: tuple[Layer, ...]  # the last one computes the tensor; any before it unpack or unfold for it
    one_thread: bool
    dying: tuple[Tensor, ...]
    int8_weight: Weight | None


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    steps: Sequence[Step]
    kept: frozenset[Tensor]  # results of step-invariant work that each run needs
    unpacked: Mapping[Weight, bool]  # whether it is held in float32, rather than as stored
    int8_weights: frozenset[Weight]  # held rotated and rounded
    scratch_bytes: int

    @property
    def weight_bytes(self) -> int:
        plain = sum(4 * prod(w.shape) if unpacked else w.stored.nbytes for w, unpacked in self.unpacked.items())
        return plain + sum(map(int8_product.held_bytes, self.int8_weights))

    @property
    def kept_bytes(self) -> int:
        return sum(map(_bytes, self.kept))


@dataclass(frozen=True)
class CpuPlan:
    schedules: Mapping[str, Schedule]
    concessions: Sequence[str]
    stages: Mapping[str, Stage]

    @property
    def layers(self) -> list[Layer]:
        return [layer for schedule in self.schedules.values() for step in schedule.steps for layer in step.layers]

    @property
    def memory(self) -> Memory:
        schedules = self.schedules.values()
        running = max(s.weight_bytes + s.scratch_bytes - s.kept_bytes for s in schedules)
        return Memory(
            weights=max(s.weight_bytes for s in schedules),
            stages={name: s.scratch_bytes for name, s in self.schedules.items()},
            peak=running + sum(s.kept_bytes for s in schedules),
        )


def make_plan(stages: Mapping[str, Stage], budget: int) -> CpuPlan:
    """Each stage that is too large turns to its leaner graph, and then to holding its weights as stored."""
    schedules, concessions = {}, []
    for name, stage in stages.items():
        schedule = _schedule(name, stage, stage.graph, unpack=True)
        if stage.leaner and schedule.weight_bytes + schedule.scratch_bytes > budget:
            schedule = _schedule(name, stage, stage.leaner(), unpack=True)
            concessions.append(f"{name} runs in parts")
        if schedule.weight_bytes + schedule.scratch_bytes > budget:
            schedule = _schedule(name, stage, schedule.graph, unpack=False)
            concessions.append(f"{name} converts its weights at each use")
        schedules[name] = schedule
    plan = CpuPlan(schedules, concessions, dict(stages))
    if (peak := plan.memory.peak) > budget:
        raise MemoryShortage(
            f"this job needs {peak / 2**30:.2f} GiB of memory and {budget / 2**30:.2f} GiB are free: "
            "make a smaller picture, or close other programs"
        )
    return plan


def _schedule(name: str, stage: Stage, graph: Graph, *, unpack: bool) -> Schedule:
    work = [tensor for tensor in graph.tensors if tensor.inputs]
    needed = {source for tensor in work if not tensor.step_invariant for source in tensor.inputs}
    kept = frozenset(tensor for tensor in (*needed, *graph.outputs.values()) if tensor.step_invariant)
    lasting = {*kept, *graph.inputs.values(), *graph.outputs.values()}
    last_reader = {source: tensor for tensor in work for source in tensor.inputs if source not in lasting}
    rounded = {t: t.weights[0] for t in work if stage.precision == "int8" and int8.is_eligible(t)}
    plain = {tensor: tensor.weights[tensor in rounded :] for tensor in work}
    unpacked = {w: unpack and not formats.is_quantized(w.stored.format) for t in work for w in plain[t]}

    steps = []
    live = peak = sum(map(_bytes, {*kept, *graph.inputs.values()}))
    for tensor in work:
        dying = tuple({source for source in tensor.inputs if last_reader.get(source) is tensor})
        packed = [weight for weight in plain[tensor] if not unpacked[weight]]
        layers = _layers(name, tensor, stage.method, packed, is_int8=tensor in rounded)
        one_thread = 0 < _flop_of_one_product(tensor, layers[-1].method) < THREADED_FLOP
        steps.append(Step(tensor, layers, one_thread, dying, rounded.get(tensor)))
        live += 0 if tensor in kept else _bytes(tensor)
        peak = max(peak, live + sum(layer.scratch_bytes for layer in layers))
        live -= sum(map(_bytes, dying))
    return Schedule(
        graph, steps, kept, unpacked, frozenset(rounded.values()), peak + stage.pictures * stage.spare_bytes
    )


def _bytes(tensor: Tensor) -> int:
    return 4 * prod(tensor.shape)


def _flop_of_one_product(tensor: Tensor, method: str) -> int:
    match op := tensor.op:
        case Conv():
            band = convolution.band_of(op, tensor.shape, method)
            taps = 1 if method == "im2col" else prod(op.window)
            return 2 * band.images * band.rows * tensor.shape.width * prod(op.weight.shape) // taps
        case Attention():
            keys = tensor.inputs[1].shape.pixels
            return 2 * min(tensor.shape.pixels, operations.queries_at_once(keys)) * keys * tensor.channels // op.heads
    return 0


def _layers(
    stage: str, tensor: Tensor, method: Method, packed: Sequence[Weight], *, is_int8: bool
) -> tuple[Layer, ...]:
    op, weights = tensor.op, tensor.weights
    kind = op.function if isinstance(op, Activation) else sub("(?<=.)(?=[A-Z])", "_", type(op).__name__).lower()
    name = weights[0].stored.name.removesuffix(".weight") if weights else kind
    touched = sum(prod(each.shape) for each in (tensor, *tensor.inputs)) + sum(prod(w.shape) for w in weights)

    def layer(method: str, scratch: int, traffic: int, least: int, flop: int = 0, detail: str = "") -> Layer:
        """Scratch, the traffic expected and the least possible are in floats."""
        estimate = flop / FLOP_PER_MS + max(traffic, least) / FLOATS_PER_MS
        floor = max(flop / FLOP_PER_MS, least / FLOATS_PER_MS)
        return Layer(stage, name, method, detail, 4 * scratch, estimate, floor, flop)

    def convolution_layers(op: Conv, method: str) -> list[Layer]:
        band, taps = convolution.band_of(op, tensor.shape, method), prod(op.window)
        patches, sums = tensor.shape.rows * prod(op.weight.shape[1:]), taps * prod(tensor.shape)
        detail = f"{band.images * band.rows} rows at a time"
        if method == "im2col":
            unfold = layer("unfold", band.scratch_floats, 2 * patches, patches, detail=detail)
            return [unfold, layer(method, 0, touched, touched, flop, detail)]
        wasted = 0
        if method == "direct":
            wasted = flop * (op.stride - 1) + flop * (op.window[1] - op.stride) // tensor.shape.width
        traffic = {"gemm": 0, "direct": 4 * sums, "implicit": 2 * patches + 4 * sums}[method]
        traffic += int(wasted / FLOP_PER_MS * FLOATS_PER_MS)
        return [layer(method, band.scratch_floats, touched + traffic, touched, flop, detail)]

    flop = textbook_flop(tensor)
    if isinstance(op, Conv):
        pointwise = (op.window, op.stride, op.padding) == ((1, 1), 1, Padding())
        methods = ["gemm"] if pointwise else ["im2col", "direct", "implicit"] if method == "auto" else [method]
        choices = [convolution_layers(op, each) for each in methods]
        layers = min(choices, key=lambda choice: sum(layer.estimate_ms for layer in choice))
        if is_int8:
            layers[-1] = _in_int8(layers[-1], op, tensor)
    elif isinstance(op, Attention):
        keys = tensor.inputs[1].shape.pixels
        queries = min(tensor.shape.pixels, operations.queries_at_once(keys))
        scratch = queries * (keys + 3 * tensor.channels // op.heads)
        layers = [layer(kind, scratch, _SCORE_TRAFFIC * tensor.shape.rows * op.heads * keys, touched, flop)]
    else:
        scratch = _PIECES_ALIVE * min(operations.PIECE_FLOATS, prod(tensor.shape)) if type(op) in _TRAFFIC else 0
        layers = [layer(kind, scratch, _TRAFFIC.get(type(op), 2) * prod(tensor.shape), touched)]
    if floats := sum(prod(weight.shape) for weight in packed):
        layers.insert(0, layer("unpack", 2 * floats, _UNPACK_TRAFFIC * floats, floats))
    return tuple(layers)


def _in_int8(layer: Layer, op: Conv, tensor: Tensor) -> Layer:
    """Slower than float32: here it is a reference for the cards."""
    source = tensor.inputs[0].shape
    traffic = _ROUNDING_TRAFFIC * (prod(source) + prod(tensor.shape)) + 2 * prod(op.weight.shape)
    return layer._replace(
        is_int8=True,
        detail=f"int8, {layer.detail}",
        scratch_bytes=4 * int8_product.scratch_floats(op, source, tensor.shape, layer.scratch_bytes // 4),
        estimate_ms=layer.estimate_ms + traffic / FLOATS_PER_MS,
    )
