"""What a run took."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdcli.kernels.backend import Memory

MIB = 2**20
_TIMED = ("load", "compile", "text", "encode", "sampling", "decode", "total")
_STAGES = {
    "text": ["text"],
    "encode": ["encode", "hires_encode"],
    "sampling": ["sampling", "hires"],
    "decode": ["decode"],
}
_SIZED = ("weights", *_STAGES, "peak", "host")


def memory_in_mib(memory: "Memory") -> dict[str, float]:
    """A second pass counts with the first."""
    stages = [max(memory.stages.get(name, 0) for name in names) for names in _STAGES.values()]
    sizes = memory.weights, *stages, memory.peak, memory.host
    return {f"{name}_mib": round(size / MIB, 2) for name, size in zip(_SIZED, sizes, strict=True)}


@dataclass
class Report:
    """Times are wall-clock seconds, summed over the pictures. Memory is the most that any plan needed."""

    device: str = ""
    steps: int = 0
    timings: dict[str, float] = field(default_factory=lambda: {f"{name}_s": 0.0 for name in _TIMED})
    memory: dict[str, float] = field(default_factory=lambda: {f"{name}_mib": 0.0 for name in _SIZED})
    concessions: list[str] = field(default_factory=list)  # what was given up to fit the device's memory

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.timings[f"{name}_s"] += perf_counter() - start

    def add(self, other: "Report") -> None:
        self.device = other.device or self.device
        self.steps += other.steps
        for name, seconds in other.timings.items():
            self.timings[name] += seconds
        self.memory = {name: max(size, self.memory[name]) for name, size in other.memory.items()}
        self.concessions = [*dict.fromkeys([*self.concessions, *other.concessions])]
