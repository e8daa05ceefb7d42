"""Twins are graphs that differ in their weights' patches alone, as under another LoRA. They share their launches."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.layouts import Matrix, NormVectors, WeightLayout
from sdcli.kernels.cuda.plan.stage import StagePlan
from sdcli.kernels.graph import Conv, Graph, GroupNorm, LayerNorm, LeakyRelu, Op
from sdcli.kernels.weights import Weight


class Twin(NamedTuple):
    original: Graph  # the first of its kind
    ops: Mapping[Op, Op]  # ours, for each of the original's operations that have weights


class Twins:
    def __init__(self, capacity: int) -> None:
        self._originals = deque[Graph](maxlen=capacity)
        self._known = WeakKeyDictionary[Graph, Twin]()

    def clear(self) -> None:
        self._originals.clear()
        self._known.clear()

    def find(self, graph: Graph) -> Twin | None:
        if graph not in self._known and graph not in self._originals:
            for original in self._originals:
                if (ops := _paired_ops(original, graph)) is not None:
                    self._known[graph] = Twin(original, ops)
                    break
            else:
                self._originals.append(graph)
        return self._known.get(graph)

    def original(self, graph: Graph) -> Graph:
        return twin.original if (twin := self.find(graph)) else graph

    def repatched(self, job: JobPlan, graphs: Mapping[str, Graph]) -> JobPlan | None:
        """From the plan of these graphs' originals to their own, if the same launches serve."""
        stages = dict(job.stages)
        for name, graph in graphs.items():
            if twin := self.find(graph):
                if (plan := _repatched(stages[name], twin.ops)) is None:
                    return None
                stages[name] = plan
        return replace(job, stages=stages)


def _paired_ops(original: Graph, graph: Graph) -> dict[Op, Op] | None:
    if len(original.tensors) != len(graph.tensors):
        return None
    ours, ops = {}, dict[Op, Op]()
    for old, new in zip(original.tensors, graph.tensors, strict=True):
        ours[old] = new
        if old.shape != new.shape or tuple([ours[source] for source in old.inputs]) != new.inputs:
            return None
        if not isinstance(old.op, Conv | GroupNorm | LayerNorm | LeakyRelu):
            if old.op != new.op:
                return None
        elif _unpatched(old.op) != _unpatched(new.op) or ops.setdefault(old.op, new.op) != new.op:
            return None
    outputs = [(name, ours[tensor]) for name, tensor in original.outputs.items()]
    return ops if outputs == [*graph.outputs.items()] else None


def _unpatched(op: Op) -> list[object]:
    values = [getattr(op, name) for name in op.__match_args__]
    return [type(op), *[(x.stored, x.scale) if isinstance(x, Weight) else x for x in values]]


def _repatched(plan: StagePlan, ops: Mapping[Any, Any]) -> StagePlan | None:
    layouts: list[WeightLayout] = []
    try:
        for old in plan.layouts:
            if isinstance(old, Matrix):
                shortcut, norm = old.shortcut and ops[old.shortcut], old.layer_norm and ops[old.layer_norm]
                new = old.holding(tuple([ops[conv] for conv in old.convs]), shortcut, norm)
                if old.stays_quantized and new != old:  # its patches are applied by the launches that unpack it
                    return None
                layouts.append(new)
            elif isinstance(old, NormVectors):
                layouts.append(NormVectors(ops[old.norm]))
            else:
                layouts.append(replace(old, slopes=ops[LeakyRelu(old.slopes)].slope))
    except KeyError:  # a fusion has made a weight of its own
        return None
    return replace(plan, layouts=layouts, original=plan)
