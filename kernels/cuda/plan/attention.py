"""Launches of the attention kernels."""

from collections.abc import Iterable
from math import isclose

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, Launch, TensorMap, View, ceil_div
from sdcli.kernels.errors import DeviceError
from sdcli.kernels.graph import Attention, score_scale

JOIN_HALVES = Kernel.of("join_halves.cu", "join_halves", "JoinHalves")
PROMPT_KEYS = 80  # one tile for the 77 tokens of a short prompt. Hopper's kernel of that size takes no second
WAVE_COSTS = {2: 1.0, 3: 1.22, 4: 1.65}  # by warpgroups in a block, as measured on an H200
WIDEST_HEADS = {2: 512, 3: 64, 4: 40}  # that their share of the registers holds
WIDEST_PORTABLE_HEAD = 1024  # a block copies a token at once


def attend(
    card: Card, op: Attention, q: View, k: View, v: View, out: View, key_counts: View | None, pictures: int = 1
) -> list[Launch]:
    """All views are flattened. The tile of keys fixes the order of sums, so it is that of one of the pictures.

    A large head with too few queries to fill the card takes its keys in two halves, and a second launch joins them.
    """
    head, is_short = q.channels // op.heads, k.width - op.extra_keys <= PROMPT_KEYS
    is_large, scale = head > 160, op.gain * score_scale(head)
    extra = op.extra_keys > 0
    tied = is_large and k == v and not extra
    hopper = card.is_hopper and not op.causal and (not is_large or (tied and head in (256, 512)))
    if hopper:
        keys_for = {  # by warpgroups
            count: 32 if is_large else PROMPT_KEYS if is_short else 128 if head <= 80 and count < 4 else 64
            for count, widest in WIDEST_HEADS.items()
            if head <= widest
        }
        keys = keys_for[_warpgroups(card, keys_for, ceil_div(q.batch, pictures) * op.heads, q.width)]
        suitable = [count for count in keys_for if keys_for[count] == keys]
        slabs, warpgroups = 2 if is_large else 1, _warpgroups(card, suitable, q.batch * op.heads, q.width)
        folded = head == 40 and isclose(scale, 1) and not (is_short or extra)
        rows, kernel = (
            64 * warpgroups // slabs,
            _kernel("attention_hopper", head, slabs, keys, warpgroups, extra, folded),
        )
    else:
        # A wide head's output leaves registers for fewer scores.
        slabs, keys = (4, 16) if is_large else (1, 32 if head > 80 else PROMPT_KEYS if is_short else 64)
        has_room = tied and head <= 512 if is_large else head <= 64 and not is_short  # in its registers
        # A second strip costs registers. Turing needs them for copies, and a GeForce's small heads for a third block.
        pays = card.arch >= 80 and (head >= 64 or not card.gains_by_half_sums)
        strips = _strips(card, q.batch * op.heads, q.width * slabs) if has_room and pays else 1
        kernel = _kernel("attention_portable", head, slabs, keys, strips, tied, card.gains_by_half_sums, extra)
        rows = 64 // slabs * strips

    tiles = ceil_div(q.width, rows)
    items = tiles * op.heads * q.batch
    fields: dict[str, object] = dict(
        q=q, k=k, v=v, out=out, causal=op.causal, scale=scale, items=items, query_tiles=tiles,
        heads=op.heads, extra_keys=op.extra_keys,
    )  # fmt: skip
    if key_counts:
        fields |= dict(key_counts=key_counts.data, key_count_stride=key_counts.image_stride)
    if not hopper:
        tile_bytes, score_bytes = 16 * (keys * (head // 8 | 1) + 1), 256 * strips * keys if slabs > 1 else 0
        slots = 2 if card.arch >= 80 and (k.width > keys or extra) else 1
        shared_bytes = slots * (2 - tied) * tile_bytes + score_bytes
        if head > WIDEST_PORTABLE_HEAD or shared_bytes > card.shared_bytes:
            raise DeviceError(f"attention with heads of {head} channels does not fit {card.name}: use --device cpu")
        return [Launch(kernel, (items,), 128, fields | {"first_item": 0}, shared_bytes)]

    def tensor_map(x: View, tokens: int) -> TensorMap:
        axes = [(head, 1), (op.heads, head), (x.width, x.pixel_stride), (x.batch, x.image_stride)]
        return TensorMap.of(x.data, axes, (64, 1, tokens, 1))

    joins = []
    is_lonely = slabs > 1 and op.heads == 1 and 2 * tiles * ceil_div(q.batch, pictures) <= card.multiprocessors
    if is_lonely and not key_counts and k.width % 2 == 0 and k.image_stride == k.width * k.pixel_stride:
        k = v = k._replace(image_stride=k.image_stride // 2, batch=2 * k.batch, width=k.width // 2)
        halves = View.halves(out.shape._replace(batch=k.batch))
        log_totals, vectors, items = Address(Buffer(4 * halves.shape.rows)), head // 8, 2 * items
        fields |= dict(k=k, v=v, out=halves, halves=1, log_totals=log_totals, items=items)
        joining = dict(halves=halves, out=out, log_totals=log_totals, vectors=vectors)
        joins = [Launch(JOIN_HALVES, (ceil_div(q.width * vectors, 256), q.batch), 256, joining)]

    fields["maps"] = [tensor_map(q, rows), tensor_map(k, keys), tensor_map(v, keys)]
    grid = (min(items, card.multiprocessors),)
    return [Launch(kernel, grid, 128 * (warpgroups + 1), fields, card.shared_bytes), *joins]


def _warpgroups(card: Card, counts: Iterable[int], heads: int, queries: int) -> int:
    """More of them overlap softmax and products better, if their registers suffice and the waves come out even."""

    def cost(warpgroups: int) -> float:
        return ceil_div(heads * ceil_div(queries, 64 * warpgroups), card.multiprocessors) * WAVE_COSTS[warpgroups]

    return min(counts, key=cost)


def _strips(card: Card, heads: int, queries: int) -> int:
    """Two for each warp read the keys half as often, if there are blocks enough and they come out even."""
    single, double = (ceil_div(heads * ceil_div(queries, rows), card.multiprocessors) for rows in (64, 128))
    return 2 if double > 1 and 2 * double < single * (1.1 if card.flop_per_clock < 2048 else 1.4) else 1


def _kernel(name: str, *parameters: int) -> Kernel:
    return Kernel.of(f"{name}.cu", name, "Attention", *parameters)
