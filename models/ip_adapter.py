"""A loaded IP-Adapter and its vision encoder: the graph from a picture to tokens, and their place in the UNet."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sdcli.kernels.graph import Graph, Tensor, placeholder, repeat, scale
from sdcli.kernels.weights import Floats, Weight
from sdcli.models.containers.file import WeightsFile
from sdcli.models.errors import ModelError
from sdcli.models.families import Family
from sdcli.models.identify.architecture import Architecture
from sdcli.models.networks.clip import VisionShape, vision
from sdcli.models.networks.ip_adapter import AdapterShape, project, resample
from sdcli.models.networks.layers import Fetch, Scope
from sdcli.models.networks.unet import IMAGE_KEYS, IMAGE_VALUES, UnetShape
from sdcli.models.weights import Weights

VIT_H, BIG_G = VisionShape(1280, 32, 16, 5120, 1024), VisionShape(1664, 48, 16, 8192, 1280)
_PUBLISHED = {
    VIT_H: ("ViT-H", "h94/IP-Adapter:models/image_encoder/model.safetensors"),
    BIG_G: ("ViT-bigG", "h94/IP-Adapter:sdxl_models/image_encoder/model.safetensors"),
}
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


@dataclass(frozen=True, eq=False)
class VisionEncoder:
    label: str  # as the user named it, for messages
    name: str
    files: tuple[WeightsFile, ...]
    weights: Weights
    shape: VisionShape

    @property
    def side(self) -> int:
        return self.shape.patch * self.shape.patches

    @property
    def variant(self) -> str:
        return _PUBLISHED[self.shape][0] if self.shape in _PUBLISHED else f"an encoder {self.shape.width} wide"

    def encoded(self, pictures: int, fetch: Fetch | None = None) -> tuple[Tensor, Tensor]:
        """From "patches" and "positions": the tokens, and the embedding."""
        shape, w = self.shape, Scope(fetch or self.weights.fetch, "vision")
        patches = placeholder("patches", (pictures, 1, 1 + shape.patches**2, 3 * shape.patch**2))
        positions = placeholder("positions", (1, 1, patches.shape.width, shape.width))
        return vision(w, shape, patches, repeat(positions, pictures))

    def inputs(self, picture: Floats, pictures: int) -> dict[str, Floats]:
        """For [side, side, 3] values of 0 to 1. Any further picture is zero after normalising."""
        count, size = self.shape.patches, self.shape.patch
        cut = ((picture - _MEAN) / _DEVIATION).reshape(count, size, count, size, 3).transpose(0, 2, 4, 1, 3)
        patches = np.zeros((pictures, 1, 1 + count**2, 3 * size**2), np.float32)
        patches[0, 0, 1:] = cut.reshape(count**2, -1)
        positions, first = (table.values().copy() for table in self._tables(self.weights.fetch))
        positions[0] += first
        return {"patches": patches, "positions": positions[None, None]}

    def _tables(self, fetch: Fetch) -> tuple[Weight, Weight]:
        w = Scope(fetch, "vision.embeddings")
        positions = (w / "position_embedding").weight(1 + self.shape.patches**2, self.shape.width)
        return positions, (w / "class_embedding").weight(self.shape.width)

    def check(self) -> None:
        """Raise for any tensor that is missing, misshapen or unknown."""
        with self.weights.all_of("vision.") as fetch:
            self._tables(fetch)
            self.encoded(1, fetch)


@dataclass(frozen=True, eq=False)
class IpAdapter:
    label: str
    name: str
    files: tuple[WeightsFile, ...]
    weights: Weights
    family: Family
    shape: AdapterShape

    @property
    def variant(self) -> str:
        return f"{'Plus' if self.shape.resampler else 'base'}, for {self._wanted_encoder}"

    def tokens_graph(self, encoder: VisionEncoder) -> Graph:
        """To two rows of "tokens": the picture's, and those that go with the negative prompt."""
        states, embedding = encoder.encoded(2 if self.shape.resampler else 1)
        return Graph({"tokens": self._tokens(self.weights.fetch, states, embedding)})

    def _tokens(self, fetch: Fetch, states: Tensor, embedding: Tensor) -> Tensor:
        w, shape = Scope(fetch, "adapter.image_proj"), self.shape
        if shape.resampler is None:
            return project(w, shape, scale(repeat(embedding, 2), placeholder("shown", (2, 1, 1, 1))))
        self._queries(fetch, shape.resampler.width)
        queries = placeholder("queries", (1, 1, shape.tokens, shape.resampler.width))
        return resample(w, shape.resampler, shape.context, states, repeat(queries, 2))

    def _queries(self, fetch: Fetch, width: int) -> Weight:
        return fetch("adapter.image_proj.latents", (1, self.shape.tokens, width))

    def tokens_inputs(self, encoder: VisionEncoder, picture: Floats) -> dict[str, Floats]:
        if self.shape.resampler is None:
            return encoder.inputs(picture, 1) | {"shown": np.array([1, 0], np.float32).reshape(2, 1, 1, 1)}
        queries = self._queries(self.weights.fetch, self.shape.resampler.width)
        return encoder.inputs(picture, 2) | {"queries": queries.values()[None]}

    def row_inputs(self, rows: int) -> dict[str, Tensor]:
        shape = (rows, 1, self.shape.tokens, self.shape.context)
        return {name: placeholder(name, shape, step_invariant=True) for name in (IMAGE_KEYS, IMAGE_VALUES)}

    def named(self, tokens: Floats, strength: float) -> dict[str, Floats]:
        """Values are linear in the tokens, so the strength costs the UNet nothing."""
        return {IMAGE_KEYS: tokens, IMAGE_VALUES: tokens * np.float32(strength)}

    def beside(self, unet: UnetShape, fetch: Fetch) -> Fetch:
        """The UNet's weights, with `to_k_ip` and `to_v_ip` in each cross-attention."""
        numbers = {path: 2 * index + 1 for index, (path, _) in enumerate(cross_attentions(unet))}

        def fetch_either(name: str, shape: tuple[int, ...]) -> Weight:
            path, layer, _ = name.rsplit(".", 2)
            if layer.endswith("_ip"):
                return self.weights.fetch(f"adapter.ip_adapter.{numbers[path]}.{layer}.weight", shape)
            return fetch(name, shape)

        return fetch_either

    def check(self) -> None:
        """Raise for any tensor that is missing, misshapen or unknown."""
        with self.weights.all_of("adapter.") as fetch:
            self._tokens(fetch, *(placeholder("", (rows, 1, 1, self.shape.inputs)) for rows in (2, 1)))
            for index, width in enumerate(self.shape.attentions):
                for layer in ("to_k_ip", "to_v_ip"):
                    fetch(f"adapter.ip_adapter.{2 * index + 1}.{layer}.weight", (width, self.shape.context))

    def require_fit(self, architecture: Architecture, model_name: str) -> None:
        unet, title = architecture.unet, architecture.family.title
        if self.family is not architecture.family:
            raise ModelError(
                f"{self.label} is an IP-Adapter for {self.family.title}, and {model_name} is {title}: "
                f"give an IP-Adapter for {title}, or a model of {self.family.title}"
            )
        widths = tuple(width for _, width in cross_attentions(unet))
        if (self.shape.attentions, self.shape.context) != (widths, unet.context):
            raise ModelError(
                f"{self.label} fits a UNet with {len(self.shape.attentions)} cross-attentions on text "
                f"{self.shape.context} wide, and {model_name} has {len(widths)} on {unet.context}: give a full-size model"
            )

    def takes(self, shape: VisionShape) -> bool:
        return self.shape.inputs == (shape.width if self.shape.resampler else shape.embedding)

    @property
    def _wanted_encoder(self) -> str:
        fitting = (f"{name}, such as {source}" for shape, (name, source) in _PUBLISHED.items() if self.takes(shape))
        return next(fitting, f"an encoder that gives {self.shape.inputs} numbers")

    def require_encoder(self, encoder: VisionEncoder | None) -> VisionEncoder:
        if encoder and self.takes(encoder.shape):
            return encoder
        found = f"{encoder.label} is {encoder.variant}" if encoder else "--clip-vision is missing"
        raise ModelError(f"{found}, and {self.label} takes {self._wanted_encoder}")


def cross_attentions(unet: UnetShape) -> Iterator[tuple[str, int]]:
    """Each one's path and width, in the order in which IP-Adapters number them."""
    down = [(f"down_blocks.{n}", *level) for n, level in enumerate(zip(unet.channels, unet.down, strict=True))]
    up = [(f"up_blocks.{n}", *level) for n, level in enumerate(zip(unet.channels[::-1], unet.up, strict=True))]
    for level, width, depths in [*down, *up, ("mid_block", unet.channels[-1], unet.middle)]:
        for index, depth in enumerate(depths):
            for block in range(depth):
                yield f"unet.{level}.attentions.{index}.transformer_blocks.{block}.attn2", width
