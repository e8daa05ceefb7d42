"""What the planner knows about a GPU."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from sdcli.kernels.cuda.plan import costs as fitted
from sdcli.kernels.errors import DeviceError

KIB, MIB, GIB = 2**10, 2**20, 2**30
EMULATED_RATE = 16  # of Turing chips without tensor cores: about 0.7 TFLOP/s on a GTX 1660


@dataclass(frozen=True)
class Card:
    name: str
    arch: int  # whose kernels and limits are used: 86 for sm_86
    multiprocessors: int
    mhz: int
    flop_per_clock: int  # of one multiprocessor's tensor cores, summing in fp32
    half_flop_per_clock: int  # summing in fp16; 0 forbids that and Winograd
    bytes_per_us: float
    l2_bytes: int
    bus_bytes_per_s: float = 24 * GIB  # from pinned host memory
    tuned: fitted.Costs | None = None

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90

    @cached_property
    def launches_early(self) -> bool:
        """It has programmatic dependent launch."""
        return self.arch >= 90

    @property
    def gains_by_half_sums(self) -> bool:
        return self.half_flop_per_clock > self.flop_per_clock

    @cached_property
    def shared_bytes(self) -> int:
        """The most that one block may have."""
        return {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}.get(self.arch, 99) * KIB

    def blocks_that_fit(self, shared_bytes: int) -> int:
        """In one multiprocessor's shared memory."""
        reserved = KIB if self.arch >= 80 else 0  # by the driver, for each block
        return (self.shared_bytes + reserved) // (shared_bytes + reserved)

    @cached_property
    def costs(self) -> fitted.Costs:
        if self.tuned or self.is_hopper:
            return self.tuned or fitted.HOPPER
        return fitted.TURING if self.arch < 80 else fitted.GEFORCE if self.flop_per_clock < 2048 else fitted.FULL_RATE

    def flop_per_us(self, half_sums: bool = False) -> float:
        return self.multiprocessors * (self.half_flop_per_clock if half_sums else self.flop_per_clock) * self.mhz

    def with_fp32_sums(self) -> Self:
        return replace(self, half_flop_per_clock=0)

    def limited_to(self, arch: str) -> Self:
        """For --arch: this card with that architecture's kernels and limits, and a GeForce's rates if it is one."""
        other = typical_card(arch)
        card = replace(self, arch=other.arch)
        if min(card.arch, 90) > self.arch or card.is_hopper > self.is_hopper or card.shared_bytes > self.shared_bytes:
            raise DeviceError(f"{self.name} is sm_{self.arch} and cannot run the kernels of {arch}: leave out --arch")
        if other.gains_by_half_sums and other.flop_per_clock < self.flop_per_clock:
            return replace(card, flop_per_clock=other.flop_per_clock, half_flop_per_clock=other.half_flop_per_clock)
        return card


def tensor_rates(name: str, arch: int) -> tuple[int, int]:
    """With sums in fp32 and in fp16. GeForce cards do the first at half the rate of their workstation twins."""
    if arch == 75 and re.search(r"GTX 16|MX ?[45]\d0|\bT\d{3,4}\b", name):
        return EMULATED_RATE, EMULATED_RATE
    rate = {80: 2048, 87: 2048, 90: 4096, 100: 4096, 103: 4096}.get(arch, 1024)
    return rate // 2 if "GeForce" in name else rate, rate


def bus_rate(arch: int) -> float:
    """Of 16 lanes of the PCIe generation that the architecture came with. 5.0 is as measured on an H200."""
    if arch in (87, 110, 121):  # these share the host's memory
        return 80 * GIB
    return (12 if arch < 80 else 24 if arch < 90 else 51) * GIB


# Name, architecture, multiprocessors, MHz, GB/s, MiB of L2 and GiB of memory. Round figures, for plans without a GPU.
_TYPICAL = [
    ("GeForce RTX 2080 Ti", 75, 68, 1545, 616, 5.5, 11),
    ("A100", 80, 108, 1410, 1555, 40, 40),
    ("GeForce RTX 3090", 86, 82, 1695, 936, 6, 24),
    ("Jetson AGX Orin", 87, 16, 1300, 205, 4, 64),
    ("GeForce RTX 4090", 89, 128, 2520, 1008, 72, 24),
    ("H100", 90, 132, 1980, 3352, 50, 80),
    ("B200", 100, 148, 1965, 7700, 126, 180),
    ("B300", 103, 148, 2030, 7700, 126, 270),
    ("Jetson Thor", 110, 20, 1575, 273, 32, 128),
    ("GeForce RTX 5090", 120, 170, 2407, 1792, 96, 32),
    ("GB10", 121, 48, 2400, 273, 24, 128),
]
TYPICAL_CARDS = {
    f"sm_{arch}": Card(
        name, arch, multiprocessors, mhz, *tensor_rates(name, arch), gb_per_s * 1e3, int(l2_mib * MIB), bus_rate(arch)
    )
    for name, arch, multiprocessors, mhz, gb_per_s, l2_mib, _ in _TYPICAL
}
TYPICAL_BYTES = {f"sm_{arch}": gib * GIB for _, arch, *_, gib in _TYPICAL}


def typical_card(arch: str) -> Card:
    if arch not in TYPICAL_CARDS:
        raise DeviceError(f"unknown architecture {arch!r}: choose from {', '.join(TYPICAL_CARDS)}")
    return TYPICAL_CARDS[arch]
