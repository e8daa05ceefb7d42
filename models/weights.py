"""A model's weights by canonical name, checked against what the networks expect."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Weight
from sdcli.models.errors import ModelError
from sdcli.models.families import Family
from sdcli.models.identify.names import network_of, single_file_name
from sdcli.models.networks.layers import Fetch
from sdcli.models.tokenizer import VOCABULARY


@dataclass(frozen=True, eq=False)
class Weights:
    named: Mapping[str, Weight]
    family: Family | None  # of a model, whose tensors have other names in single files
    origins: Mapping[str, str]  # where each network came from, for messages

    def fetch(self, name: str, shape: tuple[int, ...]) -> Weight:
        if (weight := self.named.get(name)) is None:
            raise self._fault(name, "lacks the tensor {}")
        if weight.shape != shape and not _is_compatible(weight.shape, shape):
            raise self._fault(name, f"has the tensor {{}} in the shape {list(weight.shape)}, not {list(shape)}")
        if weight.stored.format not in BLOCKS:
            raise self._fault(name, f"has the tensor {{}} as {weight.stored.format}, a type that sdcli does not read")
        return weight

    @contextmanager
    def all_of(self, prefix: str) -> Iterator[Fetch]:
        """For building a whole network: a tensor left over means layers that we would wrongly leave out."""
        unused = {name for name in self.named if name.startswith(prefix)}

        def fetch(name: str, shape: tuple[int, ...]) -> Weight:
            unused.discard(name)
            return self.fetch(name, shape)

        yield fetch
        if unused:
            raise self._fault(min(unused), f"has layers that sdcli does not run: {len(unused)} tensors, such as {{}}")

    def _fault(self, name: str, template: str) -> ModelError:
        spelled = name.partition(".")[2]
        if self.family:
            spelled = f"{name} (in single files, {single_file_name(name, self.family, self.named)})"
        return ModelError(f"{self.origins[network_of(name)]} {template.replace('{}', spelled, 1)}")


def _is_compatible(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Linear layers and 1x1 convolutions are stored either way, and trainers append words to the vocabulary."""
    if wanted[0] == VOCABULARY:
        return found[1:] == wanted[1:] and found[0] > VOCABULARY
    return len(found) in (2, 4) and len(wanted) in (2, 4) and (*found, 1, 1)[:4] == (*wanted, 1, 1)[:4]
