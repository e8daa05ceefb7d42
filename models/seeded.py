"""Real architectures with seeded weights, for benchmarks and tests. They draw no picture worth a look."""

from dataclasses import replace
from functools import cache
from math import prod
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels.weights import Bytes, Stored, Weight
from sdcli.models.families import SD1, SD2, SDXL
from sdcli.models.identify.architecture import Architecture
from sdcli.models.identify.checkpoint import Checkpoint
from sdcli.models.model import Model
from sdcli.models.networks.clip import ClipShape
from sdcli.models.networks.unet import UnetShape
from sdcli.models.networks.vae import VaeShape
from sdcli.models.settings import Settings
from sdcli.models.weights import Weights

_VAE = VaeShape((128, 256, 512, 512), blocks=2)
_CLIP_L = ClipShape(768, 12)
_FOUR_LEVELS = (320, 640, 1280, 1280), ((1, 1),) * 3 + ((0, 0),), (1, 0), ((0, 0, 0),) + ((1, 1, 1),) * 3
_THREE_LEVELS = (320, 640, 1280), ((0, 0), (2, 2), (10, 10)), (10, 0), ((10, 10, 10), (2, 2, 2), (0, 0, 0))
ARCHITECTURES = {
    "seeded:sd1": Architecture(SD1, UnetShape(*_FOUR_LEVELS, context=768), _VAE, (_CLIP_L,)),
    "seeded:sd2": Architecture(SD2, UnetShape(*_FOUR_LEVELS, context=1024), _VAE, (ClipShape(1024, 24),)),
    "seeded:sdxl": Architecture(
        SDXL, UnetShape(*_THREE_LEVELS, context=2048, vector=2816), _VAE, (_CLIP_L, ClipShape(1280, 32))
    ),
}

# Drawing billions of numbers takes many seconds, so each tensor repeats one pool of them, from its own offset.
# The pool's length is a prime, so no two rows of a matrix start at the same place.
_POOL = 131_071


def seeded_checkpoint(name: str, architecture: Architecture) -> Checkpoint:
    """Builds each graph once, making up every tensor that it asks for."""
    tensors: dict[str, Stored] = {}

    class SeededWeights(Weights):
        def fetch(self, name: str, shape: tuple[int, ...]) -> Weight:
            return Weight(tensors.setdefault(name, seeded_tensor(name, shape)))

    family = architecture.family
    settings = Settings("eps", False, family.size, family.latent_scale)
    model = Model(name, architecture, SeededWeights({}, family, {}), settings, {})
    model.check()
    model.encoder_graph(64, 64)
    whole_encoders = replace(family, text=tuple(replace(role, skip=1, final_norm=True) for role in family.text))
    replace(model, architecture=replace(architecture, family=whole_encoders)).text_graph(1)  # as files hold them
    return Checkpoint(name, name, "seeded weights", tensors, tensors)


def seeded_tensor(name: str, shape: tuple[int, ...]) -> Stored:
    """Scaled so that activations stay near one. No norm is the identity, and no bias is zero."""
    if len(shape) == 1:
        mean, spread = float(name.endswith("weight")), 0.1
    else:
        mean, spread = 0.0, 0.3 if ".embeddings." in name else prod(shape[1:]) ** -0.5
    if name == "vae.decoder.conv_out.weight":
        spread /= 2  # keeps most pixels inside the displayable range
    if name == "conv_last.weight":
        spread /= 200  # likewise, after RRDBNet's blocks have each added a fifth
    if name == "conv_last.bias":
        mean = 0.5

    def read() -> Bytes:
        start = crc32(name.encode()) % _POOL
        rotated = _doubled_pool(mean, spread)[start : start + _POOL]
        return np.resize(rotated[: prod(shape)], prod(shape)).view(np.uint8)

    return Stored(name, shape, "F16", cache(read) if ".embeddings." in name else read)  # read for every prompt


@cache
def _doubled_pool(mean: float, spread: float) -> NDArray[np.float16]:
    values = np.random.RandomState(0).standard_normal(_POOL)  # NumPy promises that this stream never changes
    return np.tile((mean + spread * (values - values.mean())).astype(np.float16), 2)
