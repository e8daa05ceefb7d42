"""Telling SD 2's two kinds apart by running the UNet once, as webui and stable-diffusion.cpp do.

At the last timestep the input is nearly all noise. A model that predicts the noise gives its input back; one that
predicts v gives the negated picture, which is far from the constant input.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sdcli.kernels.backend import Backend, Stage
from sdcli.kernels.cache import cached
from sdcli.models.containers.file import WeightsFile
from sdcli.models.errors import ModelError
from sdcli.models.model import Conditioning, Model
from sdcli.models.settings import Prediction

_SIDE, _LEVEL = 64, 0.5


def probe_prediction(model: Model, files: Sequence[WeightsFile], open_backend: Callable[[], Backend]) -> Prediction:
    """The answer is kept for as long as the UNet's files stay the same."""
    answer = cached("predictions", [file.stamp for file in files], lambda: _run(model, open_backend()).encode())
    return "v" if answer == b"v" else "eps"


def _run(model: Model, backend: Backend) -> Prediction:
    graph = model.unet_graph(_SIDE, _SIDE, tokens=2, guided=False)
    prompt = Conditioning(np.full((2, model.architecture.unet.context), _LEVEL, np.float32))
    inputs = model.step_invariant_inputs([prompt], _SIDE, _SIDE, guidance=1)
    inputs["latent"] = np.full(graph.inputs["latent"].shape, _LEVEL, np.float32)
    inputs["timestep"] = np.full((1, 1, 1, 1), 999, np.float32)
    program = backend.load(backend.plan({"probe": Stage(graph, precision="fp32-sums")})).programs["probe"]
    output = program(**{name: backend.upload(values) for name, values in inputs.items()})["positive"]
    shift = backend.download(output).mean() - _LEVEL
    if not np.isfinite(shift):
        raise ModelError(f"the UNet of {model.name} gave NaN in a trial run: its weights may be damaged")
    return "v" if shift < -1 else "eps"
