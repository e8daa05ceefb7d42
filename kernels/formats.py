"""The number formats that weights are stored in."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

# Elements and bytes in one block. The quantized formats are GGUF's.
BLOCKS = {
    "F64": (1, 8), "F32": (1, 4), "F16": (1, 2), "BF16": (1, 2), "F8_E4M3": (1, 1), "F8_E5M2": (1, 1),
    "Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34),
    "Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210),
    "IQ1_S": (256, 50), "IQ1_M": (256, 56), "IQ2_XXS": (256, 66), "IQ2_XS": (256, 74), "IQ2_S": (256, 82),
    "IQ3_XXS": (256, 98), "IQ3_S": (256, 110), "IQ4_XS": (256, 136), "IQ4_NL": (32, 18),
}  # fmt: skip


def is_quantized(format: str) -> bool:
    return BLOCKS[format][0] > 1


def size_in_bytes(format: str, elements: int) -> int:
    block_elements, block_bytes = BLOCKS[format]
    return elements // block_elements * block_bytes


@cache
def _e4m3_values() -> NDArray[np.float32]:
    code = np.arange(128)
    exponent, fraction = code >> 3, (code & 7) / 8
    magnitudes = np.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    magnitudes[127] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


def decode(format: str, data: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The flat values of whole blocks."""
    match format:
        case "F32":
            return np.require(data.view("<f4"), np.float32, "A")
        case "F64" | "F16":
            return data.view(f"<f{BLOCKS[format][1]}").astype(np.float32)
        case "BF16":
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        case "F8_E5M2":
            return (data.astype(np.uint16) << 8).view(np.float16).astype(np.float32)
        case "F8_E4M3":
            return _e4m3_values()[data]
    import gguf  # slow to import, and most models do not need it

    return gguf.dequantize(data.reshape(-1, BLOCKS[format][1]), gguf.GGMLQuantizationType[format]).reshape(-1)
