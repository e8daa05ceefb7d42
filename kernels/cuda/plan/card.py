"""What the planner knows about a GPU."""

from dataclasses import dataclass, replace
from typing import Self

from sdcli.kernels.errors import DeviceError

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Card:
    name: str
    arch: int  # whose kernels and limits are used: 86 for sm_86
    multiprocessors: int
    mhz: int
    flop_per_clock: int  # of one multiprocessor's tensor cores, summing in fp32
    bytes_per_us: float
    l2_bytes: int

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90

    @property
    def launches_early(self) -> bool:
        return self.arch >= 90

    @property
    def shared_bytes(self) -> int:
        """The most that one block may have."""
        return {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.arch, 99) * KIB

    @property
    def flop_per_us(self) -> float:
        return self.multiprocessors * self.flop_per_clock * self.mhz

    def limited_to(self, arch: str) -> Self:
        card = replace(self, arch=typical_card(arch).arch)
        if card.arch > self.arch or card.is_hopper > self.is_hopper or card.shared_bytes > self.shared_bytes:
            raise DeviceError(f"{self.name} is sm_{self.arch} and cannot run the kernels of {arch}: leave out --arch")
        return card


def tensor_rate(name: str, arch: int) -> int:
    """GeForce cards sum in fp32 at half the rate of their workstation twins."""
    return {80: 2048, 90: 4096, 100: 4096, 103: 4096}.get(arch, 512 if "GeForce" in name else 1024)


TYPICAL_CARDS = {
    f"sm_{arch}": Card(name, arch, multiprocessors, mhz, tensor_rate(name, arch), gb_per_s * 1e3, int(l2_mib * MIB))
    for name, arch, multiprocessors, mhz, gb_per_s, l2_mib in [
        ("GeForce RTX 2080 Ti", 75, 68, 1545, 616, 5.5),
        ("A100", 80, 108, 1410, 1555, 40),
        ("GeForce RTX 3090", 86, 82, 1695, 936, 6),
        ("GeForce RTX 4090", 89, 128, 2520, 1008, 72),
        ("H100", 90, 132, 1980, 3352, 50),
        ("GeForce RTX 5090", 120, 170, 2407, 1792, 96),
    ]
}


def typical_card(arch: str) -> Card:
    if arch not in TYPICAL_CARDS:
        raise DeviceError(f"unknown architecture {arch!r}: choose from {', '.join(TYPICAL_CARDS)}")
    return TYPICAL_CARDS[arch]
