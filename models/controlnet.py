"""A loaded ControlNet: the graph for its hint, its part of the UNet's graph, and the arrays that they take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from sdcli.kernels.graph import Graph, Tensor, placeholder, repeat
from sdcli.kernels.weights import Floats
from sdcli.models.containers.file import WeightsFile
from sdcli.models.errors import ModelError
from sdcli.models.families import Family
from sdcli.models.identify.architecture import Architecture
from sdcli.models.networks.controlnet import ControlShape, Hint, hint_features, residuals, union_features, union_label
from sdcli.models.networks.layers import Scope
from sdcli.models.networks.unet import LATENT_CHANNELS, Prompts
from sdcli.models.weights import Weights

NETWORK = "control"  # the prefix of its tensors' canonical names
Purpose = Literal["inpaint", "shuffle"]  # those that run differently, though their tensors look like any others


@dataclass(frozen=True, eq=False)
class ControlNet:
    label: str  # as the user named it, for messages
    name: str
    files: tuple[WeightsFile, ...]
    weights: Weights
    family: Family
    shape: ControlShape
    purpose: Purpose | None = None
    takes_bgr: bool = False

    @property
    def variant(self) -> str:
        if self.shape.types:
            return f"Union, with {self.shape.types} types"
        depth = max(self.shape.unet.middle, default=0)
        size = "small" if depth < 1 else "mid" if depth == 1 and self.shape.unet.vector else "full"
        return f"{size}, for {self.purpose}" if self.purpose else size

    def hint_graph(self, height: int, width: int, *, typed: bool = False, circular: bool = False) -> Graph:
        """From a "hint" of 0 to 1 to its "features". A Union also gives a "label", and is told the hint's type."""
        return self._hint_graph(Scope(self.weights.fetch, NETWORK, circular), height, width, typed)

    def _hint_graph(self, w: Scope, height: int, width: int, typed: bool) -> Graph:
        features = hint_features(w, self.shape, placeholder("hint", (1, height, width, 3)))
        if not self.shape.types:
            return Graph({"features": features})
        if typed:
            (w / "task_embedding").weight(self.shape.types, features.channels)
            features = union_features(w, features, placeholder("task", (1, 1, 1, features.channels)))
        flags = placeholder("flags", (1, 1, 1, self.shape.types))
        return Graph({"features": features, "label": union_label(w, self.shape, flags)})

    def hint_inputs(self, hint: Floats, type_index: int | None) -> dict[str, Floats]:
        inputs = {"hint": hint[..., ::-1] if self.takes_bgr else hint}
        if self.shape.types:
            inputs["flags"] = np.zeros((1, 1, 1, self.shape.types), np.float32)
        if type_index is not None:
            inputs["flags"][..., type_index] = 1
            tasks = self.weights.named[f"{NETWORK}.task_embedding.weight"].values()
            inputs["task"] = tasks[type_index].reshape(1, 1, 1, -1)
        return inputs

    def check(self) -> None:
        """Raise for any tensor that is missing, misshapen or unknown."""
        unet, side = self.shape.unet, 8
        with self.weights.all_of(f"{NETWORK}.") as fetch:
            w = Scope(fetch, NETWORK)
            outputs = self._hint_graph(w, 8 * side, 8 * side, typed=True).outputs
            hint = Hint(outputs["features"], outputs.get("label"), placeholder("", (1, 1, self.shape.residuals, 1)))
            number, latent = placeholder("", (1, 1, 1, 1)), placeholder("", (1, side, side, LATENT_CHANNELS))
            vector = placeholder("", (1, 1, 1, unet.vector)) if unet.vector else None
            prompts = Prompts(placeholder("", (1, 1, 1, unet.context or 1)), number, vector)
            list(residuals(w, self.shape, self.family.heads, latent, number, prompts, hint))

    def require_fit(self, architecture: Architecture, model_name: str) -> None:
        own, unet, title = self.shape.unet, architecture.unet, architecture.family.title
        if self.family is not architecture.family:
            raise ModelError(
                f"{self.label} is a ControlNet for {self.family.title}, and {model_name} is {title}: "
                f"give a ControlNet for {title}, or a model of {self.family.title}"
            )
        wanted, found = (f"{[*each.channels]} channels in {[*map(len, each.down)]} blocks" for each in (own, unet))
        if wanted == found and own.context not in (0, unet.context):
            wanted, found = f"text {own.context} wide", f"text {unet.context} wide"
        if wanted == found and own.vector != unet.vector:
            wanted, found = f"a vector of {own.vector}", f"one of {unet.vector}"
        if wanted != found:
            pair = " (the demo ControlNet goes with -m demo alone)" if "demo" in (self.label, model_name) else ""
            raise ModelError(f"{self.label} fits a UNet with {wanted}, and {model_name} has {found}{pair}")


class Control(NamedTuple):
    """A ControlNet's place in the UNet's graph. Its inputs there are step-invariant, and named after its slot."""

    net: ControlNet
    slot: int
    by_row: bool = False  # the prompts' strengths differ, so they cannot go into the weights
    pooled: bool = False

    def named(self, inputs: Mapping[str, Floats]) -> dict[str, Floats]:
        """For "strengths", and the outputs of the hint's graph."""
        return {self._name(name): values for name, values in inputs.items()}

    def _name(self, name: str) -> str:
        return f"{NETWORK}{self.slot}_{name}"

    def _input(self, name: str, shape: tuple[int, int, int, int]) -> Tensor:
        return placeholder(self._name(name), shape, step_invariant=True)

    def row_inputs(self, rows: int) -> dict[str, Tensor]:
        shape = (rows, 1, self.net.shape.residuals, 1)
        return {self._name("strengths"): self._input("strengths", shape)} if self.by_row else {}

    def bound(
        self, latent: Tensor, timestep: Tensor, circular: bool
    ) -> Callable[[list[Tensor], Prompts], list[Tensor]]:
        """A function that adds its residuals to the UNet's skips, for any rows of the prompts."""
        net, width = self.net, self.net.shape.unet.channels[0]
        features = self._input("features", (1, latent.shape.height, latent.shape.width, width))
        label = self._input("label", (1, 1, 1, 4 * width)) if net.shape.types else None
        for_all = self._input("strengths", (1, 1, net.shape.residuals, 1))

        def add_to(skips: list[Tensor], prompts: Prompts) -> list[Tensor]:
            hint = Hint(features, label, prompts.extras.get(self._name("strengths"), for_all), self.pooled)
            w = Scope(net.weights.fetch, NETWORK, circular)
            own = residuals(w, net.shape, net.family.heads, latent, timestep, prompts, hint)
            return [_sum(skip, residual) for skip, residual in zip(skips, own, strict=True)]

        return add_to


def _sum(skip: Tensor, residual: Tensor) -> Tensor:
    batch = max(skip.shape.batch, residual.shape.batch)
    return repeat(skip, batch) + repeat(residual, batch)
