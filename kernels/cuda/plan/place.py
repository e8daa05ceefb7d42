"""Buffers that are never alive together share memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain

from sdcli.kernels.cuda.plan.launch import Block, Buffer, Launch, round_up
from sdcli.kernels.cuda.plan.layouts import ALIGNMENT

NEGLIGIBLE_GAP = 0.01  # of the bytes that are alive at the peak

Span = tuple[int, int]  # the first and last launch
_Range = tuple[int, int]  # of bytes in the arena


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
    """Offsets, and the arena's size, from the first order of the buffers that leaves no gap, or else from the best."""
    launches = 1 + max((last for _, last in spans.values()), default=0)
    changes = [0] * (launches + 1)
    for block, (first, last) in spans.items():
        size = round_up(block.nbytes, ALIGNMENT)
        changes[first] += size
        changes[last + 1] -= size
    peak = max(alive := [*accumulate(changes)])
    peaks_before = [0, *accumulate(nbytes == peak for nbytes in alive)]
    at_peak = {block for block, (first, last) in spans.items() if peaks_before[last + 1] > peaks_before[first]}
    length = {block: last + 1 - first for block, (first, last) in spans.items()}
    orders: list[Callable[[Block], tuple[float, ...]]] = [
        lambda block: (0, -length[block]) if block in at_peak else (1, -block.nbytes),  # nearly always enough
        lambda block: (-block.nbytes, -length[block]),
        lambda block: (-block.nbytes * length[block] ** 0.5,),
    ]
    found = []
    for order in orders:
        found.append(_lowest_gaps(sorted(spans, key=order), spans, launches))
        if found[-1][1] <= (1 + NEGLIGIBLE_GAP) * peak:
            break
    return min(found, key=lambda placed: placed[1])


def _lowest_gaps(blocks: Sequence[Block], spans: Mapping[Block, Span], launches: int) -> tuple[dict[Block, int], int]:
    """Puts each block in turn into the lowest gap that holds it."""
    alive: list[list[_Range]] = [[] for _ in range(launches)]
    beginning: list[list[_Range]] = [[] for _ in range(launches)]
    offsets, top = {}, 0
    for block in blocks:
        (first, last), size, offset = spans[block], round_up(block.nbytes, ALIGNMENT), 0
        for start, end in sorted(chain(alive[first], *beginning[first + 1 : last + 1])):
            if start >= offset + size:
                break
            offset = end if end > offset else offset  # noqa: FURB136 - `max` would add a third to the time
        offsets[block], taken, top = offset, (offset, offset + size), max(top, offset + size)
        for ranges in (beginning[first], *alive[first : last + 1]):
            ranges.append(taken)
    return offsets, top
