"""A loaded upscaler. Only its header is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.graph import Graph, placeholder
from sdcli.kernels.weights import Weight
from sdcli.models.containers.file import WeightsFile
from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from sdcli.models.identify.upscalers import Tensors, read_upscaler
from sdcli.models.networks.layers import Fetch, Scope
from sdcli.models.networks.upscalers import COLOURS, Compact, Rrdb, UpscalerShape
from sdcli.models.seeded import seeded_tensor

SEEDED: dict[str, UpscalerShape] = {"seeded:x4plus": Rrdb(64, 32, 23, 4), "seeded:compact": Compact(64, 34, 4)}
_ROOT = "upscaler"


@dataclass(frozen=True, eq=False)
class Upscaler:
    name: str
    shape: UpscalerShape
    tensors: Tensors
    files: tuple[WeightsFile, ...] = ()

    @property
    def scale(self) -> int:
        return self.shape.zoom // self.shape.cell

    def __str__(self) -> str:
        return f"{self.scale}x {self.shape}"

    def graph(self, height: int, width: int) -> Graph:
        """From a "picture" of whole cells to the result's bands of rows, from the top down."""
        return _graph(self.shape, lambda name, shape: Weight(self.tensors[name]), height, width)


def load_upscaler(source: str) -> Upscaler:
    if source in SEEDED:
        wanted = _wanted(SEEDED[source])
        return Upscaler(source, SEEDED[source], {name: seeded_tensor(name, wanted[name]) for name in wanted})
    if source.startswith("seeded:"):
        raise ModelError(f"there is no upscaler {source}: choose from {', '.join(SEEDED)}")
    contents = open_file(path := Path(source))
    return upscaler_of(contents.tensors, source, path.stem, (contents.file,))


def upscaler_cache() -> Callable[[str], Upscaler]:
    """Gives the same object while a file is unchanged, so that its graphs and weights stay loaded."""
    load = lru_cache(3)(lambda source, contents: load_upscaler(source))
    return lambda source: load(source, None if source.startswith("seeded:") else open_file(Path(source)))


def upscaler_of(listed: Tensors, label: str, name: str, files: tuple[WeightsFile, ...] = ()) -> Upscaler:
    shape, found = read_upscaler(listed, label)
    wanted = _wanted(shape)
    for key, sizes in wanted.items():
        if (tensor := found.get(key)) is None:
            raise ModelError(f"{label} lacks the tensor {key}")
        if tensor.shape != sizes:
            raise ModelError(f"{label} has the tensor {tensor.name} as {list(tensor.shape)}, not {list(sizes)}")
        if tensor.format not in BLOCKS:
            raise ModelError(f"{label} has the tensor {tensor.name} as {tensor.format}, which sdcli does not read")
    if unused := [tensor.name for key, tensor in found.items() if key not in wanted and tensor.format in BLOCKS]:
        raise ModelError(f"{label} has layers that sdcli does not run: {len(unused)} tensors, such as {min(unused)}")
    return Upscaler(name, shape, found, files)


def _graph(shape: UpscalerShape, fetch: Fetch, height: int, width: int) -> Graph:
    w = Scope(lambda name, sizes: fetch(name.removeprefix(f"{_ROOT}."), sizes), _ROOT)
    bands = shape.bands(w, placeholder("picture", (1, height, width, COLOURS)))
    return Graph({f"band{index}": band for index, band in enumerate(bands)})


def _wanted(shape: UpscalerShape) -> dict[str, tuple[int, ...]]:
    """The tensors that the network asks for."""
    wanted = {}

    def fetch(name: str, sizes: tuple[int, ...]) -> Weight:
        wanted[name] = sizes
        return Weight(seeded_tensor(name, sizes))

    _graph(shape, fetch, shape.cell, shape.cell)
    return wanted
