"""The operations in float64, written from their definitions."""

import math

import numpy as np


def conv2d(x, weight, stride=1, padding=(0, 0, 0, 0)):
    top, left, bottom, right = padding
    padded = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)))
    height, width = padded.shape[1] - weight.shape[2] + 1, padded.shape[2] - weight.shape[3] + 1
    return sum(
        np.tensordot(padded[:, y : y + height : stride, x : x + width : stride], weight[:, :, y, x], (3, 1))
        for y, x in np.ndindex(weight.shape[2:])
    )


def standardize(x, axes, eps):
    """Also the mean in units of the deviation, which is what its rounding error is multiplied by."""
    mean, deviation = x.mean(axes, keepdims=True), np.sqrt(x.var(axes, keepdims=True) + eps)
    return (x - mean) / deviation, np.broadcast_to(mean / deviation, x.shape)


def standardize_groups(x, groups, eps):
    grouped = x.reshape(len(x), -1, groups, x.shape[3] // groups)
    return tuple(each.reshape(x.shape) for each in standardize(grouped, (1, 3), eps))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def quick_gelu(x):
    return x * sigmoid(1.702 * x)


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
