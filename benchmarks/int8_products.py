"""Eight-bit products on the trained activations of `trained.py`, in NumPy.

python -m benchmarks.int8_products
"""

import numpy as np

from benchmarks.trained import judge
from sdcli.kernels.int8 import quantized

WORST_DB, MEDIAN_DB = 29, 38


def int8(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    (rows, row_scales), (columns, column_scales) = quantized(x), quantized(weight.T)
    return np.asarray(rows.astype(float) @ columns.T * np.outer(row_scales, column_scales))


if __name__ == "__main__":
    judge("Operands", {"rotated INT8": int8}, WORST_DB, MEDIAN_DB)
