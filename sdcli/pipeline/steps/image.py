"""Steps on the host, which need no network."""

from dataclasses import dataclass, replace

import numpy as np

from sdcli.pipeline import pixels
from sdcli.pipeline.job import Runner, State, Step
from sdcli.pipeline.repainting import Repainting
from sdcli.sampling import noise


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
class ClearMasked(Step):
    """Replaces the latent under the mask: by the seed's first draw from that source of noise, or else by zeros."""

    category, uses_seed = "sampling", True
    rng: str | None

    def run(self, state: State, runner: Runner) -> State:
        assert state.values is not None and state.repaint is not None
        blank = next(noise.draws(self.rng, state.seed, *state.values.shape[1:3])) if self.rng else np.float32(0)
        return replace(state, values=np.where(state.repaint > 0, blank, state.values))


@dataclass(frozen=True)
class Paste(Step):
    """Puts back the input's colour profile, and its pixels outside the mask."""

    repainting: Repainting
    is_idle: bool = False  # nothing was drawn

    def run(self, state: State, runner: Runner) -> State:
        return replace(state, image=self.repainting.pasted(None if self.is_idle else state.image))
