"""How weights lie on the card. A layout names its sources and gives their places, without reading any of them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels.cuda.plan.codebooks import codebook
from sdcli.kernels.cuda.plan.launch import Address, Kernel, Launch, ceil_div, round_up
from sdcli.kernels.cuda.plan.patches import PatchTable
from sdcli.kernels.cuda.plan.taps import UPSAMPLING, WINOGRAD
from sdcli.kernels.formats import is_quantized
from sdcli.kernels.graph import Conv, GroupNorm, LayerNorm
from sdcli.kernels.int8 import BLOCK
from sdcli.kernels.weights import Bytes, Floats, Stored, Weight

FOLD_NORM = Kernel.of("pack.cu", "fold_norm", "FoldNorm")
ROUND_WEIGHTS = Kernel.of("int8.cu", "round_weights", "RoundWeights")
COMPOSE = Kernel.of("compose.cu", "compose", "Compose")
ALIGNMENT = 256
OVERHANG = 128  # columns of weights that a ragged portable tile may read past the last
WIDEST_TILE = 256  # a ragged tile reads its bias past the last column


def padded(values: Floats, size: int) -> Floats:
    out = np.zeros(size, np.float32)
    out[: values.size] = values
    return out


@dataclass(frozen=True)
class NormVectors:
    """fp32 scale, then shift."""

    norm: GroupNorm | LayerNorm

    @property
    def stored(self) -> Stored:
        return self.norm.scale.stored

    @property
    def nbytes(self) -> int:
        return 2 * round_up(4 * self.norm.scale.shape[0], ALIGNMENT)

    def head(self) -> Floats:
        return np.concatenate([padded(v.values(), self.nbytes // 8) for v in (self.norm.scale, self.norm.shift)])

    def fields(self, at: Address) -> dict[str, object]:
        return {"scale": at, "shift": at.plus(self.nbytes // 2)}


@dataclass(frozen=True)
class Leaks:
    """A PReLU's slopes less one, in fp32."""

    slopes: Weight

    @property
    def stored(self) -> Stored:
        return self.slopes.stored

    @property
    def nbytes(self) -> int:
        return round_up(4 * (self.slopes.shape[0] + WIDEST_TILE), ALIGNMENT)

    def head(self) -> Floats:
        return padded(self.slopes.values() - 1, self.nbytes // 4)


@dataclass(frozen=True)
class Part:
    """One stored weight in a matrix, and what the packing kernel needs of it: its payload."""

    weight: Weight
    window: tuple[int, int]
    first_column: int
    padded_rows: int
    first_step: int
    steps: int

    @cached_property
    def table(self) -> PatchTable:
        return PatchTable(self.weight.patches)

    @cached_property
    def offsets(self) -> list[int]:
        """Of the stored bytes, the codebook, the patches, and the end."""
        stored = self.weight.stored
        book = round_up(stored.nbytes + 64, ALIGNMENT)  # a decoder may read past the end
        table = book + round_up(codebook(stored.format).size, ALIGNMENT)
        return [0, book, table, table + round_up(self.table.nbytes, ALIGNMENT)]

    @property
    def form(self) -> Hashable:
        """All of its weight that a launch can tell."""
        stored, table = self.weight.stored, self.table
        return stored.shape, stored.format, self.weight.scale, len(table), table.nbytes, *table.rescalings().items()

    @property
    def is_plain(self) -> bool:
        return self.window == (1, 1) and self.weight.shape[1] % 8 == 0 and not self.weight.patches

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel.of("pack.cu", "pack", "Pack", f"Format::{self.weight.stored.format}", self.is_plain)

    @property
    def gains_kernel(self) -> Kernel:
        return Kernel.of("pack.cu", "find_gains", "Pack", f"Format::{self.weight.stored.format}")

    def fields(self, payload: Address) -> dict[str, object]:
        weight = self.weight
        return dict(
            data=payload, codebook=payload.plus(self.offsets[1]), patches=payload.plus(self.offsets[2]),
            patch_count=len(self.table), scale=weight.scale, rows=weight.shape[0], channels=weight.shape[1],
            window_height=self.window[0], window_width=self.window[1],
        )  # fmt: skip

    def finding_gains(self, payload: Address) -> Iterator[Launch]:
        for index, by_channel in self.table.rescalings().items():
            blocks = ceil_div(self.weight.shape[1], 8) if by_channel else self.weight.shape[0]
            yield Launch(self.gains_kernel, (blocks,), 128, self.fields(payload) | {"patch_count": index})

    def attachments(self, start: int) -> Iterator[tuple[int, Bytes]]:
        """What follows the stored bytes, in a payload that starts there."""
        if (book := codebook(self.weight.stored.format)).size:
            yield start + self.offsets[1], book
        if self.weight.patches:
            yield from self.table.pieces(start + self.offsets[2])


@dataclass(frozen=True, eq=False)
class Matrix:
    """A product's weights: the fp32 bias, a second vector of its columns, a folded layer norm's vectors, then the body.

    The second vector holds their means under a layer norm, their scales in eight bits, or the inner bias if composed.
    The body is the packed matrix. Where a linear layer is quantized it is the parts' payloads instead, and the
    matrix is packed into scratch memory before each use.
    """

    convs: tuple[Conv, ...]
    shortcut: Conv | None
    layer_norm: LayerNorm | None
    gated: bool
    upsamples_2x: bool
    stacks_rows: bool
    winograd: bool  # its taps are combined already, as Hopper's kernel needs them
    depth: int  # channels under each tap: 64, or fewer where a thin input is packed tightly
    int8: bool  # the body is rounded to eight bits, whatever is stored
    composed: bool  # the convs' weights are multiplied by the shortcut's

    @staticmethod
    def of(*fields: Any) -> "Matrix":
        """Equal matrices are one object, so they compare quickly, and all plans share their parts."""
        return _MATRICES.get(fields) or _MATRICES.setdefault(fields, Matrix(*fields))

    def holding(self, convs: tuple[Conv, ...], shortcut: Conv | None, layer_norm: LayerNorm | None) -> "Matrix":
        """Other weights, packed the same way."""
        twin = Matrix.of(convs, shortcut, layer_norm, *_way_of_packing(self))
        if "_head" in vars(self) and twin._vectors == self._vectors:  # few LoRAs change those
            vars(twin)["_head"] = self._head
        return twin

    @property
    def form(self) -> Hashable:
        """Matrices of one form have the same `installation`."""
        return _way_of_packing(self), not self.shortcut, not self.layer_norm, *[part.form for part in self.parts]

    @property
    def _vectors(self) -> list[object]:
        return [self.layer_norm, *[conv and conv.bias for conv in (*self.convs, self.shortcut)]]

    @property
    def stored(self) -> Stored:
        return self.convs[0].weight.stored

    @cached_property
    def columns(self) -> int:
        return round_up(sum(conv.weight.shape[0] for conv in self.convs), 32)

    @property
    def mix(self) -> NDArray[np.float64] | None:
        return UPSAMPLING if self.upsamples_2x else WINOGRAD if self.winograd else None

    @property
    def phases(self) -> int:
        return 1 if self.mix is None else len(self.mix)

    @property
    def taps(self) -> int:
        return len(self.mix[0]) if self.mix is not None else 3 if self.stacks_rows else prod(self.convs[0].window)

    @cached_property
    def parts(self) -> list[Part]:
        steps = ceil_div(round_up(self.convs[0].weight.shape[1], self.depth) * self.taps, 64)
        starts = [0, *accumulate(conv.weight.shape[0] for conv in self.convs[:-1]), self.columns]
        parts = [
            Part(conv.weight, conv.window, starts[i], starts[i + 1] - starts[i], 0, steps)
            for i, conv in enumerate(self.convs)
        ]
        if self.shortcut:
            weight = self.shortcut.weight
            parts.append(Part(weight, (1, 1), 0, self.columns, steps, ceil_div(weight.shape[1], 64)))
        return parts

    @property
    def steps(self) -> int:
        return self.parts[-1].first_step + self.parts[-1].steps

    @property
    def packed_bytes(self) -> int:
        return (self.phases * self.steps * self.columns + OVERHANG) * 128

    @property
    def int8_steps(self) -> int:
        return ceil_div(self.convs[0].weight.shape[1], BLOCK) * self.taps

    @cached_property
    def stays_quantized(self) -> bool:
        is_stored_so = any(is_quantized(conv.weight.stored.format) for conv in self.convs)
        return is_stored_so and self.taps == 1 and not self.int8

    @cached_property
    def payload_offsets(self) -> list[int]:
        return [0, *accumulate(part.offsets[-1] for part in self.parts)]

    @cached_property
    def second_vector_at(self) -> int:
        """After the bias: the columns' means or scales, or the inner bias of composed layers."""
        return round_up(4 * (self.columns + WIDEST_TILE), ALIGNMENT)

    @property
    def norm_at(self) -> int:
        return 2 * self.second_vector_at

    @cached_property
    def body_at(self) -> int:
        if self.layer_norm:
            return self.norm_at + NormVectors(self.layer_norm).nbytes
        return self.norm_at if self.int8 or self.composed else self.second_vector_at

    @cached_property
    def nbytes(self) -> int:
        if self.int8:
            return self.body_at + (self.int8_steps * self.columns + OVERHANG) * 128
        return self.body_at + (self.payload_offsets[-1] if self.stays_quantized else self.packed_bytes)

    @property
    def staging_bytes(self) -> int:
        """Scratch memory for loading it."""
        if self.stays_quantized:
            return self.packed_bytes
        return self.payload_offsets[-1] + (self.int8 or self.composed) * self.packed_bytes

    def head(self) -> Floats:
        """All before the body. The layer norm's share of the bias, and the sums, are added on the card."""
        return self._head

    @cached_property
    def _head(self) -> Floats:
        head = np.zeros(self.body_at // 4, np.float32)
        for conv, part in zip((*self.convs, self.shortcut), self.parts, strict=False):
            if conv and conv.bias:
                is_inner = self.composed and not part.first_step
                head[self.second_vector_at // 4 if is_inner else part.first_column :][: conv.bias.shape[0]] += (
                    conv.bias.values()
                )
        if self.gated:
            values, gates = head[: self.columns].reshape(2, -1, 4)
            head[: self.columns] = np.stack([values / 2, gates], axis=1).reshape(-1)
        if self.layer_norm:
            head[self.norm_at // 4 :] = NormVectors(self.layer_norm).head()
        return head

    def packing(self, payloads: Address, out: Address, head: Address | None = None) -> list[Launch]:
        """Given the head, a layer norm is folded in."""
        return [self._packing(index, payloads, out, head) for index in range(len(self.parts))]

    def _packing(self, index: int, payloads: Address, out: Address, head: Address | None = None) -> Launch:
        part = self.parts[index]
        is_shortcut = part.first_step > 0
        fields = part.fields(payloads.plus(self.payload_offsets[index])) | dict(
            out=out, columns=self.columns, weight_steps=self.steps,
            first_column=part.first_column, first_step=part.first_step, padded_rows=part.padded_rows,
            gated=self.gated, stacks_rows=self.stacks_rows,
            vectors=8 * part.steps, chunk_vectors=8 if is_shortcut else self.depth // 8,
            taps=1 if is_shortcut else self.taps,
        )  # fmt: skip
        if head and self.layer_norm:
            fields |= dict(channel_scale=head.plus(self.norm_at), column_means=head.plus(self.second_vector_at))
        if self.mix is not None and not is_shortcut:
            fields |= dict(mixes=True, mix=tuple(self.mix.flat))
        blocks = ceil_div(ceil_div(part.padded_rows, 4 if part.is_plain else 1) * 8 * part.steps, 128)
        return Launch(part.kernel, (blocks, self.phases), 128, fields)

    def installation(self, at: Address, staging: Address) -> tuple[Address, list[Launch]]:
        """Where to upload the payloads, and what to run then."""
        body = at.plus(self.body_at)
        payloads, packed = (body, staging) if self.stays_quantized else (staging, body)
        placed = zip(self.parts, self.payload_offsets, strict=False)
        gains = [launch for part, offset in placed for launch in part.finding_gains(payloads.plus(offset))]
        if self.int8:
            packed = staging.plus(self.payload_offsets[-1])
            sizes = dict(columns=self.columns, steps=self.int8_steps, weight_steps=self.steps, taps=self.taps)
            fields = {"weights": packed, "out": body, "scales": at.plus(self.second_vector_at), **sizes}
            rounding = Launch(ROUND_WEIGHTS, (self.columns // 4,), 128, fields)
            return payloads, [*gains, *self.packing(payloads, packed), rounding]
        if self.composed:
            inner, steps = staging.plus(self.payload_offsets[-1]), self.parts[0].steps
            fields = dict(
                inner=inner, outer=body.plus(128 * steps * self.columns), inner_bias=at.plus(self.second_vector_at), out=body,
                bias=at, columns=self.columns,
            )  # fmt: skip
            packing = self._packing(0, payloads, inner), self._packing(1, payloads, body)
            return payloads, [*gains, *packing, Launch(COMPOSE, (self.columns // 32, steps), 64, fields)]
        if not self.layer_norm:
            return payloads, gains if self.stays_quantized else gains + self.packing(payloads, packed)
        fields = NormVectors(self.layer_norm).fields(at.plus(self.norm_at)) | dict(
            weights=packed, bias=at, means=at.plus(self.second_vector_at), columns=self.columns, weight_steps=self.steps,
            share=1 / self.layer_norm.scale.shape[0],
        )  # fmt: skip
        folding = [*gains, *self.packing(payloads, packed), Launch(FOLD_NORM, (self.columns // 4,), 128, fields)]
        return payloads, folding if self.stays_quantized else folding + self.packing(payloads, packed, at)


_MATRICES = WeakValueDictionary[tuple[object, ...], Matrix]()
_way_of_packing = attrgetter(*Matrix.__match_args__[3:])  # all fields but the weights

WeightLayout = Matrix | NormVectors | Leaks
