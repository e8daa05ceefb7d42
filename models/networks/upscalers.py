"""RRDBNet (ESRGAN) and Compact, under Real-ESRGAN's names. Pictures go in and out as RGB from 0 to 1.

Both work on cells: the picture's pixels, or squares of them that were unshuffled into channels.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from sdcli.kernels import graph
from sdcli.kernels.graph import Tensor, concat, leaky_relu
from sdcli.kernels.weights import Stored, Weight
from sdcli.models.networks.layers import Scope, conv

COLOURS = 3
_SLOPE, _RESIDUAL = 0.2, 0.2
_TAIL_RADIUS = 2  # in cells, for any number of doublings
_BAND_PIXELS = 2**21  # of the result


@dataclass(frozen=True)
class Rrdb:
    width: int
    growth: int
    blocks: int
    zoom: int  # from a cell to the result's pixels: a power of two
    cell: int = 1  # its side, in the input's pixels

    def __str__(self) -> str:
        return f"RRDBNet, {self.blocks} blocks of {self.width} channels"

    @property
    def radius(self) -> int:
        """How many cells away an input still changes the result."""
        return 2 + 15 * self.blocks + _TAIL_RADIUS

    def bands(self, w: Scope, picture: Tensor) -> list[Tensor]:
        """The result, from the top down. Whole, the last layers would take several times the memory of all others."""
        cells = graph.pixel_unshuffle(picture, self.cell) if self.cell > 1 else picture
        x = conv(w / "conv_first", cells, self.width)
        for index in range(self.blocks):
            x = self._block(w / f"body.{index}", x)
        # Made again, since keeping it would keep the first dense block's whole buffer.
        features = conv(w / "conv_body", x, self.width) + conv(w / "conv_first", cells, self.width)

        height = features.shape.height
        count = min(height, -(-features.shape.pixels * self.zoom**2 // _BAND_PIXELS))
        bands = []
        for top, bottom in pairwise(height * index // count for index in range(count + 1)):
            above = min(top, _TAIL_RADIUS)
            band = self._tail(w, features[:, top - above : bottom + _TAIL_RADIUS])
            bands.append(band[:, above * self.zoom : (above + bottom - top) * self.zoom])
        return bands

    def _block(self, w: Scope, x: Tensor) -> Tensor:
        """x + 0.2 (three dense blocks). Both factors go into the last layer, which then makes both sums."""
        h = self._dense(w / "rdb2", self._dense(w / "rdb1", x))
        return self._dense(w / "rdb3", h, _RESIDUAL) + x

    def _dense(self, w: Scope, x: Tensor, gain: float = 1.0) -> Tensor:
        joined = x
        for number in range(1, 5):
            joined = concat(joined, leaky_relu(conv(w / f"conv{number}", joined, self.growth), _SLOPE))
        factor = gain * _RESIDUAL
        return conv(w.scaled(factor, factor) / "conv5", joined, self.width).plus(x, gain)

    def _tail(self, w: Scope, x: Tensor) -> Tensor:
        for number in range(1, self.zoom.bit_length()):
            doubled = graph.upsample(x, 2 * x.shape.height, 2 * x.shape.width)
            x = leaky_relu(conv(w / f"conv_up{number}", doubled, self.width), _SLOPE)
        return conv(w / "conv_last", leaky_relu(conv(w / "conv_hr", x, self.width), _SLOPE), COLOURS)


@dataclass(frozen=True)
class Compact:
    width: int
    layers: int
    zoom: int
    cell: int = 1

    def __str__(self) -> str:
        return f"Compact, {self.layers} layers of {self.width} channels"

    @property
    def radius(self) -> int:
        return self.layers

    def bands(self, w: Scope, picture: Tensor) -> list[Tensor]:
        x = picture
        for index in range(0, 2 * self.layers - 2, 2):
            x = leaky_relu(conv(w / f"body.{index}", x, self.width), (w / f"body.{index + 1}").weight(self.width))
        detail = conv(w / f"body.{2 * self.layers - 2}", x, COLOURS * self.zoom**2)
        return [graph.pixel_shuffle(detail + graph.conv2d(picture, _repeating(self.zoom**2)), self.zoom)]


UpscalerShape = Rrdb | Compact


@cache
def _repeating(times: int) -> Weight:
    """Before the shuffle, a nearest-neighbour enlargement is this 1x1 convolution, which joins the last layer."""
    return Weight(Stored.of("nearest.weight", np.eye(COLOURS, dtype=np.float16).repeat(times, 0)[..., None, None]))
