"""Eight-bit products: which layers may take them, and how their operands are rotated and rounded.

Both operands take one orthogonal rotation along the input channels, which leaves their product as it was. It spreads
an outlier over its block, so that one scale suits all channels and nothing needs calibrating.
"""

from functools import cache

import numpy as np

from sdcli.kernels.graph import Activation, Conv, GroupNorm, Tensor
from sdcli.kernels.weights import Floats

BLOCK = 128  # channels that are rotated together
LARGEST = 127
FEWEST_CHANNELS = 32


def is_eligible(tensor: Tensor) -> bool:
    """The transformers' linear layers and the ResBlocks' 3x3 convolutions. The rest are small, or sensitive."""
    if not isinstance(op := tensor.op, Conv):
        return False
    [x] = tensor.inputs
    if min(x.channels, tensor.channels) < FEWEST_CHANNELS or x.channels % 8:
        return False
    if len(op.weight.shape) == 2:
        return op.is_linear and x.shape.pixels > 1 and not x.step_invariant
    return (
        op.window == (3, 3) and op.stride == 1 and x.op == Activation("silu") and isinstance(x.inputs[0].op, GroupNorm)
    )


def padded(channels: int) -> int:
    return channels + -channels % BLOCK


@cache
def _rotation() -> Floats:
    """Signs, then Sylvester's Hadamard matrix. Without the signs, the channels' mean would land in one coefficient."""
    bits = np.arange(BLOCK)[:, None] >> np.arange(BLOCK.bit_length() - 1) & 1
    signs = bits[:, 0] * bits[:, 1] + bits[:, 3] * bits[:, 4] + bits[:, 5] * bits[:, 6]
    matrix: Floats = ((-1.0) ** (signs[:, None] + bits @ bits.T) / BLOCK**0.5).astype(np.float32)
    return matrix


def rotated(x: Floats) -> Floats:
    """Along the last axis, which is padded with zeros to whole blocks."""
    blocks = np.zeros((*x.shape[:-1], padded(x.shape[-1])), np.float32)
    blocks[..., : x.shape[-1]] = x
    return (blocks.reshape(-1, BLOCK) @ _rotation()).reshape(blocks.shape)


def quantized(x: Floats) -> tuple[Floats, Floats]:
    """Rotated and rounded to whole numbers, with a scale for each index of the first axis.

    A row that is not finite gets zeros and a scale of NaN, so that an overflow still reaches the picture.
    """
    with np.errstate(all="ignore"):
        rows = rotated(x)
        largest = np.abs(rows).max(tuple(range(1, x.ndim)), keepdims=True)
        scales = np.where(np.isfinite(largest), largest / np.float32(LARGEST), np.float32(np.nan))
        rows /= scales
    rows[~(scales.reshape(-1) >= np.finfo(np.float32).tiny)] = 0
    return np.rint(rows, out=rows), scales.reshape(-1)
