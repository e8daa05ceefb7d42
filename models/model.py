"""A loaded model: the graphs of its networks, and the arrays that they take."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sdcli.kernels import formats
from sdcli.kernels.graph import Graph, Tensor, concat, placeholder
from sdcli.kernels.weights import Floats, Weight
from sdcli.models.containers.contents import Contents
from sdcli.models.containers.file import WeightsFile
from sdcli.models.errors import ModelError
from sdcli.models.families import Family
from sdcli.models.identify.architecture import INPAINTING_INPUTS, SIZE_NUMBERS, SIZE_WIDTH, Architecture
from sdcli.models.networks import vae
from sdcli.models.networks.clip import clip
from sdcli.models.networks.layers import Scope
from sdcli.models.networks.unet import LATENT_CHANNELS, Prompts, unet
from sdcli.models.settings import Settings
from sdcli.models.tokenizer import END, POSITIONS, START, VOCABULARY
from sdcli.models.weights import Weights

if TYPE_CHECKING:
    from sdcli.models.controlnet import Control
    from sdcli.models.ip_adapter import IpAdapter

Network = Callable[..., Graph]  # builds a graph for the sizes that it is given
Token = int | Mapping[str, Floats]  # an id, or a learned vector for each text encoder


@dataclass(frozen=True, eq=False)
class Conditioning:
    context: Floats  # [tokens, channels]
    pooled: Floats | None = None  # [channels], for SDXL


@dataclass(frozen=True, eq=False)
class Model:
    """Heights and widths are in pixels, and multiples of 8. Building a graph reads no tensor data."""

    name: str
    architecture: Architecture
    weights: Weights
    settings: Settings
    files: Mapping[str, tuple[WeightsFile, ...]]  # by the option that named them: "model", "vae", "diffusion_model"
    vae_name: str | None = None
    loras: tuple[Contents, ...] = ()  # the files that patch its weights, which may bundle embeddings too

    @property
    def networks(self) -> Mapping[str, Network]:
        return {
            "text": self.text_graph,
            "unet": self.unet_graph,
            "encoder": self.encoder_graph,
            "decoder": self.decoder_graph,
        }

    @property
    def family(self) -> Family:
        return self.architecture.family

    @property
    def inpaints(self) -> bool:
        return self.architecture.unet.inputs == INPAINTING_INPUTS

    @property
    def embeds_guidance(self) -> bool:
        return self.architecture.unet.guidance > 0

    @property
    def encoder_names(self) -> tuple[str, ...]:
        return tuple(role.name for role in self.family.text)

    def text_graph(self, chunks: int, clip_skip: int | None = None) -> Graph:
        """An input and an output for each encoder, [chunks, 1, 77, width]. SDXL also gives every row's "pooled"."""
        outputs: dict[str, Tensor] = {}
        for role, shape in zip(self.family.text, self.architecture.text, strict=True):
            skip = max(role.skip, clip_skip or 1)
            if skip > shape.layers:
                raise ModelError(f"clip skip {skip} is past the {shape.layers} layers of {self.name}'s text encoder")
            self._embedding_tables(role.name, shape.width)
            tokens = placeholder(role.name, (chunks, 1, POSITIONS, shape.width))
            outputs |= clip(Scope(self.weights.fetch, role.name), shape, role, tokens, skip)
        return Graph(outputs)

    def text_inputs(self, chunks: Sequence[Sequence[Token]]) -> dict[str, Floats]:
        """Chunks of up to 75 tokens, with start, end and padding, embedded."""
        inputs = {}
        for role, shape in zip(self.family.text, self.architecture.text, strict=True):
            words, positions = self._embedding_tables(role.name, shape.width)
            padded = ([START, *chunk, END] + [role.pad_id] * (POSITIONS - 2 - len(chunk)) for chunk in chunks)
            tokens: list[Token] = [token for chunk in padded for token in chunk]
            rows = _rows(words, [token if isinstance(token, int) else 0 for token in tokens])
            for index, token in enumerate(tokens):
                if not isinstance(token, int):
                    rows[index] = token[role.name]
            inputs[role.name] = rows.reshape(len(chunks), 1, POSITIONS, shape.width) + positions.values()
        return inputs

    def _embedding_tables(self, name: str, width: int) -> tuple[Weight, Weight]:
        w = Scope(self.weights.fetch, name) / "embeddings"
        return (w / "token_embedding").weight(VOCABULARY, width), (w / "position_embedding").weight(POSITIONS, width)

    def unet_graph(
        self,
        height: int,
        width: int,
        tokens: int,
        *,
        guided: bool = True,
        circular: bool = False,
        sequential_cfg: bool = False,
        controls: tuple[Control, ...] = (),
        adapter: IpAdapter | None = None,
    ) -> Graph:
        """From "latent", "timestep" and the step-invariant inputs to "positive" and, if guided, "negative".

        An inpainting model also takes "inpaint": the mask, then the masked picture's latent.
        `sequential_cfg` runs the halves of guidance one after the other, in less memory.
        """
        shape, names = self.architecture.unet, ("positive", "negative") if guided else ("positive",)
        cells = (1, height // vae.DOWNSCALE, width // vae.DOWNSCALE)
        x = latent = placeholder("latent", (*cells, LATENT_CHANNELS))
        if self.inpaints:
            x = concat(x, placeholder("inpaint", (*cells, 1 + LATENT_CHANNELS), step_invariant=True))
        timestep = placeholder("timestep", (1, 1, 1, 1))
        guidance = placeholder("guidance", (1, 1, 1, shape.guidance), step_invariant=True) if shape.guidance else None
        vector_width = self.architecture.text[-1].width + SIZE_NUMBERS * SIZE_WIDTH
        addons: list[Control | IpAdapter] = [*controls, adapter] if adapter else [*controls]
        prompts = Prompts(
            placeholder("context", (len(names), 1, tokens, shape.context), step_invariant=True),
            placeholder("key_counts", (len(names), 1, 1, 1), step_invariant=True),
            placeholder("vector", (len(names), 1, 1, vector_width), step_invariant=True)
            if self.family.text[-1].pooled
            else None,
            {name: extra for addon in addons for name, extra in addon.row_inputs(len(names)).items()},
        )
        residuals = [control.bound(latent, timestep, circular) for control in controls]
        with self.weights.all_of("unet.") as fetch:

            def run(prompts: Prompts) -> Tensor:
                def control(skips: list[Tensor]) -> list[Tensor]:
                    for add_to in residuals:
                        skips = add_to(skips, prompts)
                    return skips

                w = Scope(adapter.beside(shape, fetch) if adapter else fetch, "unet", circular)
                return unet(w, shape, self.family.heads, x, timestep, prompts, guidance, control)

            if not guided:
                return Graph({"positive": run(prompts)})
            if sequential_cfg:
                return Graph({name: run(prompts.row(row)) for row, name in enumerate(names)})
            both = run(prompts)
            return Graph({name: both[row : row + 1] for row, name in enumerate(names)})

    def step_invariant_inputs(
        self, prompts: Sequence[Conditioning], height: int, width: int, guidance: float
    ) -> dict[str, Floats]:
        """The UNet's inputs that last for a whole picture, given the prompt and, if guided, the negative one."""
        counts = [len(prompt.context) for prompt in prompts]
        context = np.zeros((len(prompts), 1, max(counts), self.architecture.unet.context), np.float32)
        for row, prompt in zip(context, prompts, strict=True):
            row[0, : len(prompt.context)] = prompt.context
        inputs = {"context": context, "key_counts": _vectors(counts)}
        if self.family.text[-1].pooled:
            half = SIZE_WIDTH // 2  # the numbers are the original size, the crop's corner and the target size
            angles = np.outer([height, width, 0, 0, height, width], 10000 ** (-np.arange(half) / half))
            sizes = np.hstack([np.cos(angles), np.sin(angles)])
            inputs["vector"] = _vectors([np.append(np.asarray(prompt.pooled), sizes) for prompt in prompts])
        if half := self.architecture.unet.guidance // 2:
            angles = 1000 * (guidance - 1) * 10000 ** -np.linspace(0, 1, half)
            inputs["guidance"] = _vectors([np.append(np.sin(angles), np.cos(angles))])
        return inputs

    def decoder_graph(self, height: int, width: int, *, circular: bool = False) -> Graph:
        """From the sampler's "latent" to a "picture" of about -1 to 1."""
        latent = placeholder("latent", (1, height // vae.DOWNSCALE, width // vae.DOWNSCALE, LATENT_CHANNELS))
        with self.weights.all_of("vae.decoder.") as fetch:
            w = Scope(fetch, "vae", circular)
            return Graph({"picture": vae.decoder(w, self.architecture.vae, latent, self.settings.latent_scale)})

    def encoder_graph(self, height: int, width: int, *, circular: bool = False) -> Graph:
        """From a "picture" of -1 to 1 to the "moments" that `latent_from` takes."""
        picture = placeholder("picture", (1, height, width, 3))
        with self.weights.all_of("vae.encoder.") as fetch:
            return Graph({"moments": vae.encoder(Scope(fetch, "vae", circular), self.architecture.vae, picture)})

    def latent_from(self, moments: Floats) -> Floats:
        """The sampler's latent, from the mean of the VAE's distribution."""
        return moments[..., :LATENT_CHANNELS] * np.float32(self.settings.latent_scale)

    def check(self) -> None:
        """Raise for any tensor that is missing, misshapen or unknown. Only img2img needs the VAE's encoder."""
        self.text_graph(1)
        self.unet_graph(64, 64, POSITIONS)
        self.decoder_graph(64, 64)
        if any(name.startswith("vae.encoder.") for name in self.weights.named):
            self.encoder_graph(64, 64)


def _vectors(rows: Sequence[object]) -> Floats:
    return np.array(rows, np.float32).reshape(len(rows), 1, 1, -1)


def _rows(table: Weight, indices: list[int]) -> Floats:
    """Some rows of a matrix, decoding no others where that is possible."""
    stored = table.stored
    if table != Weight(stored) or stored.shape[1] % formats.BLOCKS[stored.format][0]:
        return table.values()[indices]
    picked = stored.read().reshape(stored.shape[0], -1)[indices]
    return formats.decode(stored.format, picked.reshape(-1)).reshape(len(indices), -1)
