"""What ControlNets and an IP-Adapter make of their pictures. It is the same for every step and seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image, ImageOps

from sdcli.kernels.backend import Array, Program, Stage
from sdcli.kernels.weights import Floats
from sdcli.pictures.canny import canny
from sdcli.pictures.geometry import Size, extended, fitted
from sdcli.pictures.reading import flattened, read_input
from sdcli.pipeline.controls import Unit
from sdcli.pipeline.job import Graphs, Runner, State, Step
from sdcli.pipeline.pixels import mask_values
from sdcli.pipeline.settle import Pass, Settled
from sdcli.settings.control import Preprocess

if TYPE_CHECKING:
    from sdcli.models.ip_adapter import IpAdapter, VisionEncoder

_PREPROCESSORS: dict[Preprocess, Callable[[Image.Image], Image.Image]] = {
    "none": Image.Image.copy,
    "canny": canny,
    "invert": ImageOps.invert,
}
# Sweeps, wildcards and batches make many jobs with one reference picture.
_last_reference: WeakKeyDictionary[Program, tuple[bytes, dict[str, Floats]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class EncodeHint(Step):
    category = "control"
    name: str
    of: Pass
    unit: Unit
    hint: Image.Image  # at the pass's size
    mask: Image.Image | None

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        request, typed = self.of.request, self.unit.type_index is not None
        graph = graphs(self.unit.net.hint_graph, *self.of.canvas, typed=typed, circular=request.circular)
        return {self.name: Stage(graph(), request.conv_method, precision="fp32-sums")}

    def run(self, state: State, runner: Runner) -> State:
        unit, canvas = self.unit, self.of.canvas
        hint = mask_values(_PREPROCESSORS[unit.asked.preprocess](self.hint), canvas)
        if self.mask and unit.masked_level is not None:
            hint = np.where(mask_values(self.mask, canvas) > 0.5, np.float32(unit.masked_level), hint)
        outputs = runner.call(self.name, **unit.net.hint_inputs(hint, unit.type_index))
        return replace(state, encoded={**state.encoded, (unit, self.of.size): outputs})


@dataclass(frozen=True)
class EncodeReference(Step):
    category = "control"
    name: str
    adapter: IpAdapter
    encoder: VisionEncoder
    picture: Image.Image  # at the encoder's size

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        graph = graphs(self.adapter.tokens_graph, self.encoder)
        return {self.name: Stage(graph(), precision="fp32-sums", transient=True)}

    def run(self, state: State, runner: Runner) -> State:
        program, pixels = runner.programs[self.name], self.picture.tobytes()
        if program not in _last_reference or _last_reference[program][0] != pixels:
            inputs = self.adapter.tokens_inputs(self.encoder, np.asarray(self.picture, np.float32) / np.float32(255))
            _last_reference[program] = pixels, runner.call(self.name, **inputs)
        return replace(state, encoded={**state.encoded, self.adapter: _last_reference[program][1]})


def control_steps(settled: Settled) -> Iterator[Step]:
    """Reads the pictures, so that a bad one is refused before any weights are loaded."""
    first, second, controls = settled.first, settled.second, settled.first.controls
    mask = settled.repainting.mask if settled.repainting else None
    for unit in controls.units:
        picture, name = flattened(read_input(unit.asked.image).image), f"hint{unit.slot + 1 if unit.slot else ''}"
        if not settled.is_idle and first.uses(unit):
            yield EncodeHint(name, first, unit, _first_hint(picture, settled), mask)
        if second and second.uses(unit):
            yield EncodeHint(f"hires_{name}", second, unit, _second_hint(picture, settled, second), None)
    if controls.adapter and controls.encoder and (source := first.request.ip_adapter_image):
        picture = _middle(flattened(read_input(source).image), controls.encoder.side)
        if first.adapter:
            yield EncodeReference("reference", controls.adapter, controls.encoder, picture)


def control_inputs(of: Pass, state: State, rows: int, upload: Callable[[Floats], Array]) -> list[dict[str, Array]]:
    """The UNet's further inputs, for each of the runs that a call's prompts take at so many rows a run."""
    guided, prompts = of.guidance.has_negative, len(of.guidance.weights)
    controls = {unit: unit.control(guided=guided) for unit in of.controls.units if of.uses(unit)}
    hints = {
        name: upload(values)
        for unit, control in controls.items()
        for name, values in control.named(state.encoded[unit, of.size]).items()
    }
    runs = []
    for first in range(0, prompts, rows):
        is_negative, own = [guided and row >= prompts - 1 for row in range(first, first + rows)], dict[str, Floats]()
        for unit, control in controls.items():
            own |= control.named({"strengths": unit.strengths(is_negative)})
        if of.adapter:
            tokens = state.encoded[of.adapter]["tokens"][[*map(int, is_negative)]]
            own |= of.adapter.named(tokens, of.request.ip_adapter_strength)
        runs.append(hints | {name: upload(values) for name, values in own.items()})
    return runs


def _first_hint(picture: Image.Image, settled: Settled) -> Image.Image:
    """Beside an input picture, the hint goes the same way, so that the two stay on top of each other."""
    request, size, repainting = settled.request, settled.first.size, settled.repainting
    if repainting is None:
        return fitted(picture, size, "crop")
    if request.init_img and (margins := request.margins):  # the hint shows the input, or else the whole result
        inner = read_input(request.init_img).size
        outer = inner[0] + margins[0] + margins[2], inner[1] + margins[1] + margins[3]
        if picture.size != outer and _distortion(picture.size, inner) <= _distortion(picture.size, outer):
            picture = extended(fitted(picture, inner, "stretch"), margins)
    picture = fitted(picture, repainting.original.size, request.resize_mode)
    return fitted(picture.crop(repainting.region), size, "fill") if repainting.region else picture


def _distortion(size: Size, other: Size) -> float:
    return abs(size[0] / size[1] - other[0] / other[1])


def _second_hint(picture: Image.Image, settled: Settled, second: Pass) -> Image.Image:
    """The part that the first pass saw, stretched or cropped as its result is."""
    size, mode = settled.first.size, settled.request.resize_mode if settled.repainting else "crop"
    zoom = max(later / earlier for later, earlier in zip(second.size, size, strict=True))
    enlarged = fitted(picture, second.uncropped or (round(zoom * size[0]), round(zoom * size[1])), mode)
    return fitted(enlarged, second.size, "crop" if second.uncropped else "stretch")


def _middle(picture: Image.Image, side: int) -> Image.Image:
    """As CLIP's processor resizes the short side, and then crops."""
    resized = [length * side // min(picture.size) for length in picture.size]
    (left, top), (x, y) = ((length - side) // 2 for length in resized), np.divide(picture.size, resized)
    box = left * x, top * y, min((left + side) * x, picture.width), min((top + side) * y, picture.height)
    return picture.resize((side, side), Image.Resampling.BICUBIC, box)
