"""Between pictures and latents."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from sdcli.kernels.backend import Stage
from sdcli.kernels.weights import Floats
from sdcli.pipeline import pixels
from sdcli.pipeline.job import Graphs, QueuedStep, Runner, State, Step
from sdcli.pipeline.settle import Pass


@dataclass(frozen=True)
class Encode(Step):
    """The picture becomes the latent to start from, with the part of it that may change."""

    category = "encode"
    name: str
    of: Pass
    mask: Image.Image | None = None

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        return {self.name: _stage(graphs, "encoder", self.of)}

    def run(self, state: State, runner: Runner) -> State:
        latent = self._latent(runner, pixels.picture_values(state.image, self.of.canvas))
        repaint = None if self.mask is None else pixels.latent_mask(pixels.mask_values(self.mask, self.of.canvas))
        return replace(state, values=latent, repaint=repaint)

    def _latent(self, runner: Runner, picture: Floats) -> Floats:
        return self.of.model.latent_from(runner.call(self.name, picture=picture)["moments"])


class EncodeUnmasked(Encode):
    """An inpainting UNet is shown the mask, and the picture around it. With no mask, all of it is hidden."""

    def run(self, state: State, runner: Runner) -> State:
        canvas = self.of.canvas
        mask, picture = np.ones((1, *canvas, 1), np.float32), np.zeros((1, *canvas, 3), np.float32)
        if self.mask is not None:
            mask = pixels.mask_values(self.mask, canvas)
            picture = np.where(mask > 0, picture, pixels.picture_values(state.image, canvas))
        shown = np.concatenate([pixels.latent_mask(mask), self._latent(runner, picture)], axis=3)
        return replace(state, unet_inputs={**state.unet_inputs, "inpaint": shown})


@dataclass(frozen=True)
class Decode(QueuedStep):
    category = "decode"
    name: str
    of: Pass

    def stages(self, graphs: Graphs) -> dict[str, Stage]:
        return {self.name: _stage(graphs, "decoder", self.of)}

    def start(self, state: State, runner: Runner) -> Callable[[], State]:
        assert state.values is not None
        picture = runner.start(self.name, latent=state.values)["picture"]
        image = runner.start_image(self.name, picture, (0, 0, *self.of.size))
        return lambda: replace(state, image=image(), values=None)


def _stage(graphs: Graphs, network: str, of: Pass) -> Stage:
    graph = graphs(of.model.networks[network], *of.canvas, circular=of.request.circular)
    return Stage(graph(), of.request.vae_conv_method or of.request.conv_method, precision=of.request.float_precision)
