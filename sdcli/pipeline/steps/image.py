"""Steps on the host, which need no network."""

from dataclasses import dataclass, replace

from PIL import Image

from sdcli.pipeline import pixels
from sdcli.pipeline.job import Runner, State, Step


@dataclass(frozen=True)
class EnlargeLatent(Step):
    category = "sampling"
    cells: tuple[int, int]
    uncropped: tuple[int, int] | None = None  # a larger width and height in pixels, of which the middle is kept

    def run(self, state: State, runner: Runner) -> State:
        assert state.values is not None
        height, width = self.cells
        rows, columns = (self.uncropped[1] // 8, self.uncropped[0] // 8) if self.uncropped else self.cells
        top, left = (rows - height) // 2, (columns - width) // 2
        enlarged = pixels.enlarge(state.values, rows, columns)
        return replace(state, values=enlarged[:, top : top + height, left : left + width])


@dataclass(frozen=True)
class ToImage(Step):
    """Rounds a network's picture to bytes, and crops it."""

    size: tuple[int, int]

    def run(self, state: State, runner: Runner) -> State:
        assert state.values is not None
        return replace(state, image=pixels.to_image(state.values, self.size), values=None)


@dataclass(frozen=True)
class Paste(Step):
    """Puts back the input's colour profile, and its pixels outside the mask."""

    original: Image.Image
    mask: Image.Image | None

    def run(self, state: State, runner: Runner) -> State:
        image = state.image.copy() if self.mask is None else Image.composite(state.image, self.original, self.mask)
        image.info = dict(self.original.info)
        return replace(state, image=image)
