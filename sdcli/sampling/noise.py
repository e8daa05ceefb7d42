"""The noise of a seed, as other tools draw it. Each source yields one [1, height, width, 4] draw after another."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from sdcli.kernels.weights import Floats

Words = NDArray[np.uint64]  # 32 bits each, with room for their products
_LOW = 0xFFFFFFFF
_MASK, _SHIFT = np.uint64(_LOW), np.uint64(32)
_NEARLY_ONE = 0.9995


def philox(counter: tuple[Words, Words, Words, Words], key: int | Words) -> tuple[Words, Words, Words, Words]:
    """Philox4x32-10 (Salmon and others, 2011), in place. The odd words keep their products' high halves to the end."""
    k0, k1 = np.uint64(key) & _MASK, np.uint64(key) >> _SHIFT
    c0, c1, c2, c3, high = (words.copy() for words in np.broadcast_arrays(*counter, k0))
    for _ in range(10):
        for factor, product, mixed, k in (0xD2511F53, c0, c3, k1), (0xCD9E8D57, c2, c1, k0):
            product *= np.uint64(factor)
            mixed ^= np.right_shift(product, _SHIFT, out=high)
            mixed ^= k
            mixed &= _MASK
        c0, c1, c2, c3 = c1, c2, c3, c0
        k0, k1 = k0 + np.uint64(0x9E3779B9), k1 + np.uint64(0xBB67AE85)
    return c0, c1 & _MASK, c2, c3 & _MASK


def _cuda_draws(seeds: Sequence[int], size: int) -> Iterator[Floats]:
    index, zero, keys = np.arange(size, dtype=np.uint64), np.zeros(1, np.uint64), np.array(seeds, np.uint64)[:, None]
    for draw in count():
        first, second = (words.view(np.int64) for words in philox((zero + draw, zero, index, zero), keys)[:2])
        radius = np.sqrt(-2 * np.log((first + 0.5) / 2**32)).astype(np.float32)
        yield radius * np.sin(((second + 0.5) * (2 * np.pi / 2**32)).astype(np.float32))


def _cpu_draws(seed: int, size: int) -> Iterator[Floats]:
    twister = np.random.RandomState(seed & _LOW)

    def normals(words: int) -> Floats:
        uniform = (twister.randint(0, 2**32, words, dtype=np.uint32) & 0xFFFFFF) / 2**24
        blocks = uniform[: words // 16 * 16].reshape(-1, 2, 8)
        radius, angle = np.sqrt(-2 * np.log1p(-blocks[:, 0])), 2 * np.pi * blocks[:, 1]
        return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype(np.float32).reshape(-1)

    while True:
        whole_blocks = normals(size)
        # PyTorch fills a ragged end by drawing the last 16 values again.
        yield np.concatenate([whole_blocks[: size - 16], normals(16)]) if size % 16 else whole_blocks


def draws(rng: str, seed: int, height: int, width: int) -> Iterator[Floats]:
    return joint_draws(rng, [seed], (height, width))


def joint_draws(rng: str, seeds: Sequence[int], cells: tuple[int, int]) -> Iterator[Floats]:
    """The draws of several seeds along the first axis, each as when alone."""
    size = 4 * cells[0] * cells[1]
    on_cpu = map(np.stack, zip(*(_cpu_draws(seed, size) for seed in seeds), strict=True))
    for flat in _cuda_draws(seeds, size) if rng == "cuda" else on_cpu:
        yield np.ascontiguousarray(flat.reshape(-1, 4, *cells).transpose(0, 2, 3, 1))


def varied(noise: Floats, other: Floats, strength: float) -> Floats:
    """webui's variation: each column of each channel turns toward the other noise's, by that share of their angle."""
    lengths = np.linalg.norm(noise, axis=1, keepdims=True) * np.linalg.norm(other, axis=1, keepdims=True)
    cosine = (noise * other).sum(axis=1, keepdims=True) / lengths
    angle = np.arccos(np.clip(cosine, -_NEARLY_ONE, _NEARLY_ONE))
    turned = (np.sin((1 - strength) * angle) * noise + np.sin(strength * angle) * other) / np.sin(angle)
    is_same = cosine.mean(axis=(1, 2, 3), keepdims=True) > _NEARLY_ONE
    return np.where(is_same, noise, turned)
