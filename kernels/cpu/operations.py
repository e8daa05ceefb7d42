"""Every operation but convolution. Each returns a new contiguous array, and makes its temporaries in small pieces."""

from collections.abc import Callable, Iterator

import numpy as np

from sdcli.kernels.graph import Attention, Function, GroupNorm, Resample, Shape, Shuffle, Slice
from sdcli.kernels.weights import Floats

PIECE_FLOATS = 1 << 16  # a few temporaries of this size stay in the L2 cache
SCORE_FLOATS = 1 << 18

# erfc(z) = exp(-z^2) * sum of a_i t^i, with t = 1 / (1 + p z), to 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_P = 0.3275911
_ERFC_A = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _pieces(matrix: Floats) -> Iterator[slice]:
    step = max(1, PIECE_FLOATS // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _by_rows(function: Callable[[Floats], Floats], x: Floats, channels: int) -> Floats:
    rows = x.reshape(-1, x.shape[3])
    out = np.empty((len(rows), channels), np.float32)
    for piece in _pieces(rows):
        out[piece] = function(rows[piece])
    return out.reshape(*x.shape[:3], channels)


def _gated(x: Floats, steepness: float) -> Floats:
    """x * sigmoid(steepness * x)."""
    denominator: Floats = np.exp(x * np.float32(-steepness))
    denominator += 1
    return x / denominator


def _gelu(x: Floats) -> Floats:
    """max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, which does not cancel in either tail."""
    size = np.abs(x)
    t = 1 / (1 + size * np.float32(_ERFC_P / 2**0.5))
    tail = np.zeros_like(x)
    for coefficient in reversed(_ERFC_A):
        tail += coefficient / 2
        tail *= t
    tail *= np.exp(x * x * np.float32(-0.5))
    tail *= size
    return np.maximum(x, 0) - tail


_FUNCTIONS: dict[Function, Callable[[Floats], Floats]] = {
    "silu": lambda x: _gated(x, 1),
    "quick_gelu": lambda x: _gated(x, 1.702),
    "gelu": _gelu,
}


def activate(function: Function, x: Floats) -> Floats:
    return _by_rows(_FUNCTIONS[function], x, x.shape[3])


def leaky_relu(x: Floats, slope: float | Floats) -> Floats:
    slopes = np.asarray(slope, np.float32)
    return _by_rows(lambda rows: np.maximum(rows, 0) + np.minimum(rows, 0) * slopes, x, x.shape[3])


def add(gain: float, x: Floats, other: Floats) -> Floats:
    if gain == 1:
        return x + other
    out: Floats = np.broadcast_to(other, x.shape) * np.float32(gain)
    out += x
    return out


def geglu(x: Floats) -> Floats:
    half = x.shape[3] // 2
    return _by_rows(lambda rows: rows[:, :half] * _gelu(rows[:, half:].copy()), x, half)


def layer_norm(eps: float, x: Floats, scale: Floats, shift: Floats) -> Floats:
    def normalize(rows: Floats) -> Floats:
        centred: Floats = rows - rows.mean(1, keepdims=True)
        centred /= np.sqrt(np.square(centred).mean(1, keepdims=True) + eps)
        return centred * scale + shift

    return _by_rows(normalize, x, x.shape[3])


def group_norm(op: GroupNorm, x: Floats, scale: Floats, shift: Floats) -> Floats:
    """The variance is that of the centred values, so a large mean costs it nothing."""
    batch, height, width, channels = x.shape
    size = channels // op.groups

    def group_means(channel_sums: np.ndarray) -> Floats:
        means = channel_sums.reshape(op.groups, size).mean(1) / (height * width)
        return np.repeat(means, size).astype(np.float32)

    out = np.empty((batch, height * width, channels), np.float32)
    for image, result in zip(x.reshape(out.shape), out, strict=True):
        np.subtract(image, group_means(image.sum(0, np.float64)), out=result)
        squares = np.zeros(channels, np.float64)
        for piece in _pieces(result):
            squares += np.square(result[piece]).sum(0, np.float64)
        result *= scale / np.sqrt(group_means(squares) + op.eps)
        result += shift
    return out.reshape(x.shape)


def queries_at_once(keys: int) -> int:
    return max(128, SCORE_FLOATS // keys)  # with fewer, BLAS spends its time packing the keys


def attention(op: Attention, q: Floats, k: Floats, v: Floats, key_counts: Floats | None = None) -> Floats:
    shape, size = q.shape, q.shape[3] // op.heads
    q, k, v = (x.reshape(len(x), -1, op.heads, size) for x in (q, k, v))
    out = np.empty_like(q)
    step, split = queries_at_once(k.shape[1]), k.shape[1] - op.extra_keys
    for image, head in np.ndindex(len(q), op.heads):
        count = split if key_counts is None else int(key_counts[image].item())
        keys, values = k[image, :count, head], v[image, :count, head]
        for first in range(0, q.shape[1], step):
            rows = (image, slice(first, first + step), head)
            queries = q[rows] * np.float32(op.gain / size**0.5)
            out[rows] = _attend(queries, keys, values, first if op.causal else None)
            if op.extra_keys:
                out[rows] += _attend(queries, k[image, split:, head], v[image, split:, head], None)
    return out.reshape(shape)


def _attend(queries: Floats, keys: Floats, values: Floats, causal_from: int | None) -> Floats:
    scores = queries @ keys.T
    if causal_from is not None:
        scores[~np.tri(len(queries), len(keys), causal_from, dtype=bool)] = -np.inf
    scores -= scores.max(1, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Floats = scores @ values / scores.sum(1, keepdims=True)
    return mixed


def view(op: Slice, shape: Shape, x: Floats) -> Floats:
    """A copy, since a view would keep all of `x` alive."""
    ranges = zip(op.start, op.step, shape, strict=True)
    return x[tuple(slice(start, start + step * count, step) for start, step, count in ranges)].copy()


def resample(op: Resample, shape: Shape, x: Floats) -> Floats:
    images = np.arange(shape.batch) % len(x)
    rows, columns = ((np.arange(shape[axis]) - op.border) // op.zoom % x.shape[axis] for axis in (1, 2))
    picked: Floats = x[np.ix_(images, rows, columns)]
    return picked


def shuffle(op: Shuffle, shape: Shape, x: Floats) -> Floats:
    if op.enlarges:
        return x.reshape(*x.shape[:3], -1, op.zoom, op.zoom).transpose(0, 1, 4, 2, 5, 3).copy().reshape(shape)
    blocks = x.reshape(shape.batch, shape.height, op.zoom, shape.width, op.zoom, -1)
    return blocks.transpose(0, 1, 3, 5, 2, 4).copy().reshape(shape)


def sinusoid(width: int, t: Floats) -> Floats:
    half = width // 2
    angles = t[..., None] * 10000.0 ** (-np.arange(half) / max(half, 1))
    out = np.zeros((*t.shape, width), np.float32)
    out[..., :half], out[..., half : 2 * half] = np.cos(angles), np.sin(angles)
    return out.reshape(*t.shape[:3], -1)
