"""Two-level sums on the trained activations of `trained.py`, in NumPy.

python -m benchmarks.two_level
"""

from functools import partial

import numpy as np

from benchmarks.trained import judge

STEP = 64  # channels that are summed in fp16
INSTRUCTIONS = {"sm_80 and later": 16, "sm_75": 8}  # channels that one `mma` sums before it rounds
WORST_DB, MEDIAN_DB = 58, 65


def two_level(x: np.ndarray, weight: np.ndarray, channels: int) -> np.ndarray:
    total = np.zeros((len(x), weight.shape[1]), np.float32)
    for step in range(0, len(weight), STEP):
        partial = np.zeros_like(total, np.float16)
        for first in range(step, step + STEP, channels):
            partial = (x[:, first : first + channels] @ weight[first : first + channels] + partial).astype(np.float16)
        total += partial
    return total


if __name__ == "__main__":
    ways = {cards: partial(two_level, channels=channels) for cards, channels in INSTRUCTIONS.items()}
    judge("Cards", ways, WORST_DB, MEDIAN_DB)
