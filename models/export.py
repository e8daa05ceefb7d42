"""A model as one self-contained file, in the layout of the original checkpoints, which other tools read too."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.weights import Floats, Stored
from sdcli.models.containers import gguf, quantize, safetensors
from sdcli.models.containers.file import release_pages
from sdcli.models.identify.detect import record_of
from sdcli.models.identify.names import single_file_name
from sdcli.models.model import Model


def export(model: Model, format: str, *, as_gguf: bool) -> tuple[int, Iterator[bytes | memoryview]]:
    """The tensors' size in bytes, and the file in pieces of at most one tensor."""
    model.check()
    tensors = single_file_tensors(model, format)
    markers = {"v_pred": model.settings.prediction == "v", "ztsnr": model.settings.zero_snr}
    tensors += [Stored.of(name, np.empty(0, np.float32)) for name, present in markers.items() if present]

    def pieces() -> Iterator[bytes | memoryview]:
        for piece in (gguf if as_gguf else safetensors).write(tensors, record_of(model.settings)):
            yield piece
            release_pages()
        for file in chain(*model.files.values()):
            file.check()  # it may have been overwritten while the last tensor was read

    return sum(tensor.nbytes for tensor in tensors), pieces()


def misfits(model: Model, format: str) -> list[Stored]:
    """Tensors that would be quantized if their rows filled whole blocks."""
    tensors = (weight.stored for weight in model.weights.named.values())
    return [t for t in tensors if quantize.is_worth_quantizing(t) and quantize.format_for(t, format) != format]


def single_file_tensors(model: Model, format: str) -> list[Stored]:
    named = model.weights.named
    groups, unused = defaultdict(list), _unused_layers(model)
    for name, weight in named.items():
        if weight.stored.format not in BLOCKS or not weight.shape:  # counters and scalars, which no network uses
            continue
        tensor = weight.stored
        if name.startswith(unused):
            tensor = _computed(tensor, lambda values: np.nan_to_num(values, posinf=0, neginf=0), tensor.shape)
        tensor = _in_ldm_shape(tensor, model)
        tensor = quantize.with_format(tensor, quantize.format_for(tensor, format))
        groups[single_file_name(name, model.family, named)].append(tensor)
    return [_stacked(name, parts) for name, parts in sorted(groups.items())]


def _unused_layers(model: Model) -> tuple[str, ...]:
    """The text layers that the family never runs. Other tools want them, and some fine-tunes have NaN in them."""
    return tuple(
        f"{role.name}.encoder.layers.{index}."
        for role, shape in zip(model.family.text, model.architecture.text, strict=True)
        for index in range(shape.layers + 1 - role.skip, shape.layers)
        if not role.pooled
    )


def _computed(tensor: Stored, function: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Stored:
    """The function of its values, worked out when it is read."""
    return Stored(tensor.name, shape, "F32", lambda: function(tensor.values()).ravel().view(np.uint8))


def _in_ldm_shape(tensor: Stored, model: Model) -> Stored:
    """Other tools insist on which layers are linear and which are 1x1 convolutions."""
    if tensor.name.endswith(".text_projection.weight"):
        return _computed(tensor, np.transpose, tensor.shape[::-1])
    if len(tensor.shape) == 2 or tensor.shape[2:] == (1, 1):
        projection = tensor.name.endswith((".proj_in.weight", ".proj_out.weight"))
        if tensor.name.startswith("vae.") or projection:
            convolution = not projection or model.family.head_size is None
            return replace(tensor, shape=tensor.shape[:2] + (1, 1) * convolution)
    return tensor


def _stacked(name: str, parts: list[Stored]) -> Stored:
    """One tensor, or OpenCLIP's q, k and v, row after row."""
    if len(parts) == 1:
        return replace(parts[0], name=name)
    parts = sorted(parts, key=lambda part: (".q_proj." not in part.name, part.name))
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Stored(name, shape, parts[0].format, lambda: np.concatenate([part.read() for part in parts]))
