"""The tables that the IQ formats index, laid out for formats.cuh."""

from functools import cache

import numpy as np

from sdcli.kernels.weights import Bytes

_ZERO = 128


@cache
def codebook(format: str) -> Bytes:
    """Entry after entry, a byte for each value. Empty for a format that has none."""
    if not format.startswith("IQ"):
        return np.empty(0, np.uint8)
    from gguf import quants  # slow to import, and most models do not need it

    if format.startswith("IQ4"):
        values = np.array(quants.IQ4_NL.kvalues)
    else:
        codec = getattr(quants, format)
        codec.init_grid()
        values = codec.grid
    return np.array(values.reshape(-1) + _ZERO, np.uint8)
