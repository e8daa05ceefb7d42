"""Buffers that are never alive together share memory."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sdcli.kernels.cuda.plan.launch import Block, Buffer, Launch, round_up
from sdcli.kernels.cuda.plan.layouts import ALIGNMENT

Span = tuple[int, int]  # the first and last launch


def lifetimes(
    hoisted: Sequence[Launch], launches: Sequence[Launch], step_invariant: Iterable[Block], inputs: Iterable[Block],
    outputs: Iterable[Block],
) -> dict[Block, Span]:  # fmt: skip
    """A hoisted result that the other launches read lives to the end, since those run again at every step."""
    spans: dict[Block, Span] = {block: (0, 0) for block in (*step_invariant, *inputs)}
    hoisted_blocks, end = set(step_invariant), len(hoisted) + len(launches)
    for index, launch in enumerate([*hoisted, *launches]):
        for block in launch.blocks():
            if isinstance(block, Buffer):
                if index < len(hoisted):
                    hoisted_blocks.add(block)
                lasts = index >= len(hoisted) and block in hoisted_blocks
                spans[block] = (spans.get(block, (index,))[0], end if lasts else index)
    return spans | {block: (spans[block][0], end) for block in outputs}


def place(spans: Mapping[Block, Span]) -> tuple[dict[Block, int], int]:
    """Offsets, and the arena's size. The largest buffers go first or, if that leaves gaps, the large and lasting."""
    changes = np.zeros(2 + max((last for _, last in spans.values()), default=0))
    for block, (first, last) in spans.items():
        changes[first] += round_up(block.nbytes, ALIGNMENT)
        changes[last + 1] -= round_up(block.nbytes, ALIGNMENT)
    length = {block: last + 1 - first for block, (first, last) in spans.items()}
    placed = _lowest_gaps(sorted(spans, key=lambda block: (-block.nbytes, -length[block])), spans)
    if placed[1] <= 1.03 * changes.cumsum().max():
        return placed
    other = _lowest_gaps(sorted(spans, key=lambda block: -block.nbytes * length[block] ** 0.5), spans)
    return min(placed, other, key=lambda found: found[1])


def _lowest_gaps(blocks: Sequence[Block], spans: Mapping[Block, Span]) -> tuple[dict[Block, int], int]:
    """Puts each block in turn into the lowest gap that holds it."""
    first, last = np.array([spans[block] for block in blocks]).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(blocks)), np.int64)
    for i, block in enumerate(blocks):
        size, offset = round_up(block.nbytes, ALIGNMENT), 0
        coexisting = np.flatnonzero((first[:i] <= last[i]) & (last[:i] >= first[i]))
        for start, end in sorted(zip(starts[coexisting].tolist(), ends[coexisting].tolist(), strict=True)):
            if start >= offset + size:
                break
            offset = max(offset, end)
        starts[i], ends[i] = offset, offset + size
    return dict(zip(blocks, starts.tolist(), strict=True)), int(ends.max(initial=0))
