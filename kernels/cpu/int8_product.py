"""Eight-bit products with exact sums. BLAS has no integers, so it takes slabs of channels whose sums fit a float32."""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels import int8
from sdcli.kernels.cpu.convolution import Lap, convolve
from sdcli.kernels.graph import Conv, Shape
from sdcli.kernels.weights import Floats, Weight

_EXACT_TERMS = 2**24 // int8.LARGEST**2


@dataclass(frozen=True)
class Int8Weight:
    levels: NDArray[np.int8]  # [out, window height, window width, padded in]
    scales: Floats

    @classmethod
    def of(cls, values: Floats) -> Self:
        levels, scales = int8.quantized(values)
        return cls(levels.astype(np.int8), scales)

    @property
    def nbytes(self) -> int:
        return self.levels.nbytes + self.scales.nbytes


def held_bytes(weight: Weight) -> int:
    outputs, inputs, *window = weight.shape
    return outputs * (int8.padded(inputs) * prod(window) + 4)


def scratch_floats(op: Conv, source: Shape, shape: Shape, method_floats: int) -> int:
    """The input's levels, with either their unrotated copy or all that one slab needs."""
    levels = source.rows * int8.padded(source.channels)
    slab = shape.channels * min(_EXACT_TERMS, prod(op.window) * int8.padded(source.channels))
    return levels + max(levels - prod(shape), prod(shape) + slab + method_floats)


def multiply(
    op: Conv, shape: Shape, method: str, x: Floats, weight: Int8Weight, bias: Floats | None, lap: Lap
) -> Floats:
    """A pixel's own scale cannot leave a sum over a window, so there each image has one."""
    levels, scales = int8.quantized(x.reshape(-1, x.shape[3]) if op.is_linear else x)
    levels = levels.reshape(*x.shape[:3], -1)
    lap(method)
    sums, width = np.zeros(shape, np.int32), _EXACT_TERMS // prod(op.window)
    for first in range(0, levels.shape[3], width):
        slab = np.s_[..., first : first + width]
        part = convolve(op, shape, method, levels[slab], weight.levels[slab].astype(np.float32), None, lap)
        np.add(sums, part, out=sums, casting="unsafe")  # in float64
        del part
    out: Floats = sums.astype(np.float32)
    out *= scales.reshape(shape.batch, -1, shape.width if op.is_linear else 1, 1)
    out *= weight.scales
    if bias is not None:
        out += bias
    return out
