"""Converting and quantizing tensors, each when it is read."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np

from sdcli.kernels import formats
from sdcli.kernels.weights import Bytes, Converted, Floats, Stored
from sdcli.models.errors import ModelError

_CHUNK = 1 << 18  # elements: whole blocks of any type, and few enough to stay in cache
_CONDITIONING = ("time_embed", "add_embedding", ".embeddings.", "text_projection")


def is_worth_quantizing(tensor: Stored) -> bool:
    """Linear layers, except the small ones that every block depends on. The VAE's are few and sensitive."""
    linear = len(tensor.shape) == 2 and not tensor.name.startswith("vae.")
    return linear and not any(word in tensor.name for word in _CONDITIONING)


def format_for(tensor: Stored, wanted: str) -> str:
    """What is not quantized, or has rows that do not fill the blocks, is F16."""
    if not formats.is_quantized(wanted):
        return wanted
    return wanted if is_worth_quantizing(tensor) and tensor.shape[-1] % formats.BLOCKS[wanted][0] == 0 else "F16"


def with_format(tensor: Stored, format: str) -> Stored:
    if format == tensor.format or tensor.format not in formats.BLOCKS:
        return tensor

    def read() -> Bytes:
        if prod(tensor.shape) <= _CHUNK:
            return _encode(tensor.name, format, tensor.read(), tensor.format)
        source, target = tensor.read(), np.empty(formats.size_in_bytes(format, prod(tensor.shape)), np.uint8)

        def convert(start: int) -> None:
            def piece(data: Bytes, format: str) -> Bytes:
                return data[formats.size_in_bytes(format, start) : formats.size_in_bytes(format, start + _CHUNK)]

            piece(target, format)[:] = _encode(tensor.name, format, piece(source, tensor.format), tensor.format)

        with ThreadPoolExecutor() as pool:
            list(pool.map(convert, range(0, prod(tensor.shape), _CHUNK)))
        return target

    return Converted(tensor.name, tensor.shape, format, read, tensor)


def _encode(name: str, format: str, data: Bytes, source_format: str) -> Bytes:
    values = formats.decode(source_format, data)
    limit = np.finfo(np.float32 if format in ("F32", "BF16") else np.float16).max
    if not max(values.max(), -values.min()) <= limit:
        raise ModelError(f"the tensor {name} holds NaN, or a value too large for {format}")
    if format == "Q8_0":
        return _q8_0(values)
    if format in ("Q4_1", "Q5_1"):  # whether the minimum of 0 and -0 has a sign depends on the processor
        values = values + 0
    import gguf  # slow to import, and most models do not need it

    return gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)


def _q8_0(values: Floats) -> Bytes:
    """The same bytes as `gguf.quantize`, in 0.6 of its time. A block is a scale in fp16, then 32 signed bytes."""
    work = np.abs(values)
    scales = np.maximum.reduceat(work.view(np.int32), np.arange(0, len(values), 32)).view(np.float32)[:, None] / 127
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales >= np.finfo(np.float32).tiny)
    rows = work.reshape(-1, 32)
    rows *= inverses
    work += np.nextafter(np.float32(0.5), np.float32(0))  # then truncating rounds halves away from zero, exactly
    blocks = np.empty((len(rows), 34), np.int8)
    blocks[:, :2] = scales.astype(np.float16).view(np.int8)
    blocks[:, 2:] = np.copysign(work, values, out=work).astype(np.int8).reshape(-1, 32)
    return blocks.reshape(-1).view(np.uint8)
