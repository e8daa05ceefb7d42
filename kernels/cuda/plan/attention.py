"""Launches of the attention kernels."""

from math import e, log2

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import Kernel, Launch, TensorMap, View, ceil_div, round_up
from sdcli.kernels.graph import Attention

PROMPT_KEYS = 80  # one tile for the 77 tokens of a short prompt
WAVE_COSTS = {2: 1.0, 3: 1.22, 4: 1.65}  # by warpgroups in a block, as measured on an H200
WIDEST_HEADS = {2: 512, 3: 64, 4: 40}  # that their share of the registers holds


def attend(card: Card, op: Attention, q: View, k: View, v: View, out: View, key_counts: View | None) -> Launch:
    """All views are flattened."""
    head, is_short = q.channels // op.heads, k.width <= PROMPT_KEYS
    hopper = card.is_hopper and not op.causal and (head <= 160 or head in (256, 512))
    if hopper:
        values, warpgroups = min(head, 256), _warpgroups(card, head, q.batch * op.heads, q.width)
        keys = 32 if head > 160 else PROMPT_KEYS if is_short else 128 if head <= 80 and warpgroups < 4 else 64
        rows, kernel = 64 * warpgroups, _kernel("attention_hopper", head, values, keys, warpgroups)
    else:
        values = head if head <= 160 else next(size for size in range(128, 0, -8) if head % size == 0)
        keys = 32 if head > 160 else PROMPT_KEYS if is_short else 64
        plenty = q.batch * op.heads * q.width >= 256 * card.multiprocessors
        strips = 2 if head <= 80 and keys == 64 and plenty else 1
        rows, kernel = 64 * strips, _kernel("attention_portable", head, values, keys, strips)

    tiles = ceil_div(q.width, rows)
    items = tiles * head // values * op.heads * q.batch
    fields: dict[str, object] = dict(
        q=q, k=k, v=v, out=out, causal=op.causal, scale=log2(e) / head**0.5, items=items, query_tiles=tiles,
        value_tiles=head // values, heads=op.heads,
    )  # fmt: skip
    if key_counts:
        fields |= dict(key_counts=key_counts.data, key_count_stride=key_counts.image_stride)
    if not hopper:
        return Launch(kernel, (items,), 128, fields, keys * 2 * (round_up(head, 16) + round_up(values, 16) + 16))

    def tensor_map(x: View, tokens: int) -> TensorMap:
        axes = [(head, 1), (op.heads, head), (x.width, x.pixel_stride), (x.batch, x.image_stride)]
        return TensorMap.of(x.data, axes, (64, 1, tokens, 1))

    fields["maps"] = [tensor_map(q, rows), tensor_map(k, keys), tensor_map(v, keys)]
    return Launch(kernel, (min(items, card.multiprocessors),), 2 * rows + 128, fields, card.shared_bytes)


def _warpgroups(card: Card, head: int, heads: int, queries: int) -> int:
    """More of them overlap softmax and products better, if their registers suffice and the waves come out even."""

    def cost(warpgroups: int) -> float:
        return ceil_div(heads * ceil_div(queries, 64 * warpgroups), card.multiprocessors) * WAVE_COSTS[warpgroups]

    return min((count for count in WAVE_COSTS if head <= WIDEST_HEADS[count]), key=cost)


def _kernel(name: str, *parameters: int) -> Kernel:
    return Kernel.of(f"{name}.cu", name, "Attention", *parameters)
