"""Enlarging a picture's pixels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps, ImageStat

from sdcli.errors import RequestError
from sdcli.kernels.backend import Stage
from sdcli.models.upscaler import Upscaler
from sdcli.pipeline.events import ProgressEvent
from sdcli.pipeline.job import Graphs, Runner, State, Step
from sdcli.settings.speed import SpeedSettings
from sdcli.settings.upscale import MAX_UPSCALED_SIDE

WINDOW_SIDES = 1024, 2048  # in cells: for networks that see little, and for those that see far
_BLEEDS = 16, 4, 1  # pixels


class Span(NamedTuple):
    """Along one side, in cells."""

    start: int  # of the window
    first: int  # of the part that is kept
    end: int


def windows(size: int, radius: int) -> tuple[int, list[Span]]:
    """The length of equal windows, and their places. All that a kept cell depends on lies in its window.

    They do not depend on the memory, so neither do the pixels.
    """
    longest = max(min(16 * radius, WINDOW_SIDES[1]), WINDOW_SIDES[0], 4 * radius)
    if size <= longest:
        return size, [Span(0, 0, size)]
    inner = size - 2 * radius
    count = -(-inner // (longest - 2 * radius))
    length = -(-inner // count) + 2 * radius
    starts = [min(index * (length - 2 * radius), size - length) for index in range(count)]
    cuts = [0, *(start + radius for start in starts[1:]), size]
    return length, [Span(start, *kept) for start, kept in zip(starts, pairwise(cuts), strict=True)]


def checked_size(size: tuple[int, int], scale: float, subject: str) -> tuple[int, int]:
    width, height = (max(1, round(side * scale)) for side in size)
    if max(width, height) > MAX_UPSCALED_SIDE:
        raise RequestError(
            f"{subject} takes {size[0]}x{size[1]} to {width}x{height}, and the limit is {MAX_UPSCALED_SIDE} a side. "
            "Start from a smaller picture, or enlarge it less."
        )
    return width, height


@dataclass(frozen=True)
class Upscale(Step):
    """The colours go through the network, and transparency through Lanczos."""

    category = "upscale"
    name: str
    upscaler: Upscaler
    size: tuple[int, int]  # of its input
    speed: SpeedSettings
    circular: bool = False

    def __post_init__(self) -> None:
        checked_size(self.size, self.upscaler.scale, self.upscaler.name)

    @property
    def result_size(self) -> tuple[int, int]:
        return self.size[0] * self.upscaler.scale, self.size[1] * self.upscaler.scale

    @property
    def _border(self) -> int:
        """In cells. A picture that tiles is shown with its neighbours."""
        return self.upscaler.shape.radius if self.circular else 0

    @cached_property
    def _windows(self) -> list[tuple[int, list[Span]]]:
        """Down, then across."""
        shape = self.upscaler.shape
        return [windows(-(-side // shape.cell) + 2 * self._border, shape.radius) for side in reversed(self.size)]

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        graph = graphs(self.upscaler.graph, *(length * self.upscaler.shape.cell for length, _ in self._windows))
        return {self.name: Stage(graph(), self.speed.conv_method, precision=self.speed.float_precision)}

    def runs(self, stage: str) -> int:
        return len(self._windows[0][1]) * len(self._windows[1][1])

    def run(self, state: State, runner: Runner) -> State:
        source, result = state.image, Image.new("RGB", self.result_size)
        is_clear = source.mode == "RGBA"
        for corner, piece in self._pieces(_colours(source) if is_clear else source, runner):
            result.paste(piece, corner)
        if is_clear:
            result.putalpha(source.getchannel("A").resize(result.size, Image.Resampling.LANCZOS))
        result.info = dict(source.info)
        return replace(state, image=result)

    def _pieces(self, source: Image.Image, runner: Runner) -> Iterator[tuple[tuple[int, int], Image.Image]]:
        """Each with its corner in the result, which it may overhang."""
        cell, zoom, border = self.upscaler.shape.cell, self.upscaler.shape.zoom, self._border
        (height, rows), (width, columns) = self._windows
        margins = [(border * cell, border * cell + -side % cell) for side in reversed(self.size)]
        levels = np.pad(np.asarray(source), [*margins, (0, 0)], "wrap" if self.circular else "reflect")
        runner.emit(ProgressEvent(self.name, 0, self.runs(self.name)))
        for done, (down, across) in enumerate(product(rows, columns), 1):
            window = levels[None, down.start * cell :, across.start * cell :][:, : height * cell, : width * cell]
            bands = runner.programs[self.name](picture=runner.backend.upload(window / np.float32(255)))
            top, (left, right) = down.start * zoom, ((at - across.start) * zoom for at in across[1:])
            for name in list(bands):  # each is let go, so that all leave the card before the next window's come
                count = bands[name].shape[1]
                first, end = max(top, down.first * zoom), min(top + count, down.end * zoom)
                if first < end:
                    piece = runner.start_image(self.name, bands[name], (left, first - top, right, end - top), black=0)()
                    yield ((across.first - border) * zoom, first - border * zoom), piece
                top += count
                del bands[name]
            runner.emit(ProgressEvent(self.name, done, self.runs(self.name)))


def _colours(picture: Image.Image) -> Image.Image:
    """Editors leave one colour under clear pixels, which would become a fringe. Visible colours spread over it."""
    colours, shown = picture.convert("RGB"), picture.getchannel("A").point([0] + [255] * 255)
    if any(low < high for low, high in ImageStat.Stat(colours, ImageOps.invert(shown)).extrema):
        return colours  # there they are data, as in a game's textures
    solid = Image.merge("RGBA", (*colours.split(), shown))
    for radius in (*_BLEEDS, 0):
        spread = solid.convert("RGBa").filter(ImageFilter.BoxBlur(radius)).convert("RGBA")
        colours.paste(spread, mask=spread.getchannel("A").point([0] * 16 + [255] * 240))
    return colours


@dataclass(frozen=True)
class Resize(Step):
    category = "upscale"
    size: tuple[int, int]
    uncropped: tuple[int, int] | None = None  # a larger size, of which the middle is kept

    def run(self, state: State, runner: Runner) -> State:
        image = state.image.resize(self.uncropped or self.size, Image.Resampling.LANCZOS)
        if self.uncropped:
            left, top = ((whole - part) // 16 * 8 for whole, part in zip(self.uncropped, self.size, strict=True))
            image = image.crop((left, top, left + self.size[0], top + self.size[1]))
        return replace(state, image=image)
