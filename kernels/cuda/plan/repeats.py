"""A network repeats its blocks. A layer that is an earlier one at other addresses shares that one's launches."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from sdcli.kernels.cuda.plan.launch import Address, Block, Buffer, Launch


def apart(operands: Iterable[Any]) -> tuple[tuple[Hashable, ...], list[Address]]:
    """Values of a kernel's fields, as all but their addresses, and those."""
    forms, addresses = list[Hashable](), []
    for value in operands:
        if type(value) is Address:
            forms.append(Address)
            addresses.append(value)
        elif isinstance(value, tuple) and type(value[0]) is Address:
            forms.append(value[1:])
            addresses.append(value[0])
        else:
            forms.append(value)
    return tuple(forms), addresses


class Pattern(NamedTuple):
    """The launches of the first such layer."""

    launches: list[Launch]
    addresses: list[Address]  # of its operands. Any other buffer that the launches name is their scratch

    def at(self, addresses: list[Address]) -> list[Launch] | None:
        """None if operands that shared a block no longer lie as they did."""
        moved: dict[Block, tuple[Block, int]] = {}
        for (old, old_offset), (new, new_offset) in zip(self.addresses, addresses, strict=True):
            place = new, new_offset - old_offset
            if moved.setdefault(old, place) != place:
                return None
        for launch in self.launches:
            for block in launch.named_blocks:
                if block not in moved:
                    moved[block] = Buffer(block.nbytes), 0
        return [launch.repeated(moved) for launch in self.launches]
