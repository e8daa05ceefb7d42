"""Puts weights on the card: their stored bytes go up as they are, and are converted and packed there."""

import ctypes
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from math import prod

from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, Launch, ceil_div
from sdcli.kernels.cuda.plan.layouts import COMPOSE, FOLD_NORM, ROUND_WEIGHTS, Matrix, Part, WeightLayout
from sdcli.kernels.cuda.runtime.gpu import Action, Gpu
from sdcli.kernels.cuda.runtime.ring import Ring, RingMemory
from sdcli.kernels.cuda.runtime.structs import Argument, encode
from sdcli.kernels.formats import size_in_bytes
from sdcli.kernels.weights import Bytes, Converted, Stored

ABSOLUTE = Buffer(0)  # offsets into it are plain addresses
CONVERTS_FROM, CONVERTS_TO = ("F32", "F16", "BF16"), ("F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
GROUP, GROUPS_IN_BLOCK = 32, 128  # as in quantize.cu


def packing_kernels(layouts: Iterable[WeightLayout]) -> set[Kernel]:
    layouts = list(layouts)
    parts = _parts(layouts)
    finishing = {
        ROUND_WEIGHTS if x.int8 else COMPOSE for x in layouts if isinstance(x, Matrix) and (x.int8 or x.composed)
    }
    gains = {part.gains_kernel for part in parts if part.table.rescalings()}
    converting = map(_quantize_kernel, _converted_on_card(parts))
    return {FOLD_NORM, *finishing, *gains, *(part.kernel for part in parts), *converting}


def _parts(layouts: Iterable[WeightLayout]) -> list[Part]:
    return [part for layout in layouts if isinstance(layout, Matrix) for part in layout.parts]


def _converted_on_card(parts: Iterable[Part]) -> list[Converted]:
    return [
        stored
        for part in parts
        if isinstance(stored := part.weight.stored, Converted)
        and stored.source.format in CONVERTS_FROM
        and stored.format in CONVERTS_TO
        and prod(stored.shape) % GROUP == 0
    ]


def _quantize_kernel(stored: Converted) -> Kernel:
    return Kernel.of(
        "quantize.cu", "quantize", "Quantize", f"Format::{stored.source.format}", f"Format::{stored.format}"
    )


def load_weights(
    device: Gpu,
    addresses: Mapping[WeightLayout, int],
    staging: int,
    pinned: RingMemory,
    progress: Progress | None = None,
) -> None:
    """`staging` is the address of scratch memory on the card."""
    done, total = 0, sum(layout.nbytes for layout in addresses)
    with Ring(device, pinned.enough_for(total)) as ring:
        uploads = _Uploads(device, ring, _converted_on_card(_parts(addresses)))
        installations: dict[Hashable, _Installation] = {}
        for layout, address in addresses.items():
            ring.copy(address, [(0, layout.head().view("u1"))])
            if isinstance(layout, Matrix):
                if (installation := installations.get(form := layout.form)) is None:
                    installation = installations[form] = _Installation(device, layout, staging)
                payloads, launches = installation.at(address)
                uploads.send(payloads, layout)
                for launch in launches:
                    ring.then(launch)
            done += layout.nbytes
            if progress:
                progress("loading", done, total)
    uploads.check()


class _Installation:
    """The launches that pack a matrix. They serve all of its form, and a network has few forms."""

    def __init__(self, device: Gpu, matrix: Matrix, staging: int) -> None:
        self._device = device
        self._payloads, launches = matrix.installation(Address(matrix), Address(ABSOLUTE, staging))
        self._arguments = {launch: Argument(launch) for launch in launches}

    def at(self, address: int) -> tuple[int, list[Action]]:
        """For the matrix that lies there: where to upload the payloads, and what to run then."""

        def resolve(at: Address) -> int:
            return at.offset if at.block is ABSOLUTE else address + at.offset

        launches: list[Action] = [
            partial(self._device.launch, launch, argument.bound(resolve, self._device.encode_map), early=False)
            for launch, argument in self._arguments.items()
        ]
        return resolve(self._payloads), launches


class _Uploads:
    """Of stored tensors. A kernel converts one as it reads it from the ring, so that takes no room on the card."""

    def __init__(self, device: Gpu, ring: Ring, converted: list[Converted]) -> None:
        self._device, self._ring = device, ring
        self._failures: dict[Stored, int] = {}  # the address of each tensor's flag
        if converted:
            self._flags = device.allocate(len(converted), on_host=True)
            ctypes.memset(self._flags.ptr, 0, len(converted))
            self._failures = {stored: self._flags.ptr + index for index, stored in enumerate(converted)}

    def send(self, target: int, matrix: Matrix) -> None:
        """Its payloads, in as few copies as can be."""
        arrays: list[tuple[int, Bytes]] = []
        for part, start in zip(matrix.parts, matrix.payload_offsets, strict=False):
            if isinstance(stored := part.weight.stored, Converted) and stored in self._failures:
                self._ring.copy(target, arrays)  # a copy must not span what the kernel writes
                self._convert(target + start, stored)
                arrays = []
            else:
                arrays.append((start, stored.read()))
            arrays += part.attachments(start)
        self._ring.copy(target, arrays)

    def _convert(self, target: int, stored: Converted) -> None:
        data, group_bytes = stored.source.read(), size_in_bytes(stored.source.format, GROUP)
        for start in range(0, data.size, self._ring.piece_bytes):
            piece, out = (
                data[start : start + self._ring.piece_bytes],
                target + size_in_bytes(stored.format, start // group_bytes * GROUP),
            )
            groups = piece.size // group_bytes
            fields: dict[str, object] = dict(
                source=self._ring.stage(piece), out=out, failed=self._failures[stored], groups=groups
            )
            launch = Launch(_quantize_kernel(stored), (ceil_div(groups, GROUPS_IN_BLOCK),), GROUPS_IN_BLOCK, fields)
            argument = encode(launch, lambda at: at.offset, self._device.encode_map)
            self._ring.then(partial(self._device.launch, launch, argument, early=False))

    def check(self) -> None:
        """The host's own conversion says what is wrong with a tensor."""
        for stored, flag in self._failures.items():
            if ctypes.c_bool.from_address(flag).value:
                stored.read()
