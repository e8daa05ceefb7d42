"""What a run took."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter

MIB = 2**20
# The manual promises these keys, even where a job has no such step. A step adds any other that it counts under.
TIMINGS = "load_s", "compile_s", "text_s", "encode_s", "sampling_s", "decode_s", "total_s"
MEMORY = "weights_mib", "text_mib", "encode_mib", "sampling_mib", "decode_mib", "peak_mib", "host_mib"


@dataclass
class Report:
    """Times are wall-clock seconds, summed over the pictures. Memory is the most that any plan needed."""

    device: str = ""
    steps: int = 0
    timings: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TIMINGS, 0.0))
    memory: dict[str, float] = field(default_factory=lambda: dict.fromkeys(MEMORY, 0.0))
    concessions: list[str] = field(default_factory=list)  # what was given up to fit the memory, or after an overflow
    int8_layers: int = 0  # of the UNet, in the pass that has the most

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.timings[f"{name}_s"] = self.timings.get(f"{name}_s", 0) + perf_counter() - start

    def share(self, pictures: int) -> "Report":
        """For one of so many that were drawn at once."""
        timings = {name: seconds / pictures for name, seconds in self.timings.items()}
        return replace(self, steps=self.steps // pictures, timings=timings)

    def add(self, other: "Report") -> None:
        self.device = other.device or self.device
        self.steps += other.steps
        self.timings |= {name: seconds + self.timings.get(name, 0) for name, seconds in other.timings.items()}
        self.memory |= {name: max(size, self.memory.get(name, 0)) for name, size in other.memory.items()}
        self.concessions = [*dict.fromkeys([*self.concessions, *other.concessions])]
        self.int8_layers = max(self.int8_layers, other.int8_layers)
