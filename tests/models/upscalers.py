"""Small upscalers under each layout's names, and what they compute in float64, from their papers' definitions."""

import re

import numpy as np

from tests.kernels.reference import conv2d

WIDTH, GROWTH = 16, 8


def _convolutions(sizes):
    rng, arrays = np.random.default_rng(0), {}
    for name, (outputs, inputs) in sizes.items():
        arrays[f"{name}.weight"] = rng.normal(0, (9 * inputs) ** -0.5, (outputs, inputs, 3, 3)).astype(np.float32)
        arrays[f"{name}.bias"] = rng.normal(0, 0.1, outputs).astype(np.float32)
    return arrays


def rrdb(doublings=2, cell=1, blocks=1, colours=3):
    sizes = {"conv_first": (WIDTH, colours * cell**2), "conv_last": (colours, WIDTH)}
    for block, dense, layer in np.ndindex(blocks, 3, 5):
        sizes[f"body.{block}.rdb{dense + 1}.conv{layer + 1}"] = (
            WIDTH if layer == 4 else GROWTH,
            WIDTH + GROWTH * layer,
        )
    sizes |= dict.fromkeys(["conv_body", "conv_hr", *(f"conv_up{j + 1}" for j in range(doublings))], (WIDTH, WIDTH))
    return _convolutions(sizes) | {"conv_last.bias": np.full(colours, 0.5, np.float32)}


def compact(scale=2, inner=2):
    sizes = [(WIDTH, 3), *[(WIDTH, WIDTH)] * inner, (3 * scale**2, WIDTH)]
    slopes = np.random.default_rng(1).uniform(-1.4, 1.7, (inner + 1, WIDTH)).astype(np.float32)
    arrays = _convolutions({f"body.{2 * index}": size for index, size in enumerate(sizes)})
    return arrays | {f"body.{2 * index + 1}.weight": row for index, row in enumerate(slopes)}


def as_bsrgan(arrays):
    names = {"body": "RRDB_trunk", "conv_body": "trunk_conv", "conv_up": "upconv", "conv_hr": "HRconv"}
    return {
        re.sub("^(body|conv_body|conv_up|conv_hr)", lambda found: names[found[0]], name).replace("rdb", "RDB"): array
        for name, array in arrays.items()
    }


def as_first_esrgan(arrays):
    blocks, ups = (sum(word in name for name in arrays) // 2 for word in ("rdb1.conv1.", "conv_up"))
    layers = {"conv_first": 0, "conv_body": f"1.sub.{blocks}", "conv_hr": 3 * ups + 2, "conv_last": 3 * ups + 4}
    layers |= {f"conv_up{j}": 3 * j for j in range(1, ups + 1)}

    def old(layer):
        return layers[layer] if layer in layers else re.sub(r"body(.*)rdb(.*)", r"1.sub\1RDB\2.0", layer)

    return {"model.{}.{}".format(old(name.rpartition(".")[0]), name.split(".")[-1]): a for name, a in arrays.items()}


def upscaled(arrays, picture):
    """From and to [height, width, 3]."""

    def conv(name, x):
        return conv2d(x[None], arrays[f"{name}.weight"].astype(float), 1, (1, 1, 1, 1))[0] + arrays[f"{name}.bias"]

    def leaky(x, slope=0.2):
        return np.where(x > 0, x, slope * x)

    def nearest(x, scale):
        return x.repeat(scale, 0).repeat(scale, 1)

    def dense(name, x):
        seen = [x]
        for number in range(1, 5):
            seen.append(leaky(conv(f"{name}.conv{number}", np.dstack(seen))))
        return x + 0.2 * conv(f"{name}.conv5", np.dstack(seen))

    if "body.1.weight" in arrays:
        x, index = conv("body.0", picture), 1
        while f"body.{index}.weight" in arrays:
            x, index = conv(f"body.{index + 1}", leaky(x, arrays[f"body.{index}.weight"])), index + 2
        out = nearest(picture, scale := round((x.shape[2] / 3) ** 0.5))
        for channel, (c, dy, dx) in enumerate(np.ndindex(3, scale, scale)):
            out[dy::scale, dx::scale, c] += x[..., channel]
        return out

    cell, (height, width, _) = round((arrays["conv_first.weight"].shape[1] / 3) ** 0.5), picture.shape
    padded = np.pad(picture, [(0, -height % cell), (0, -width % cell), (0, 0)], "reflect")
    x = first = conv("conv_first", np.dstack([padded[y::cell, x::cell, c] for c, y, x in np.ndindex(3, cell, cell)]))
    for block in range(sum(name.endswith("rdb1.conv1.bias") for name in arrays)):
        x = x + 0.2 * dense(f"body.{block}.rdb3", dense(f"body.{block}.rdb2", dense(f"body.{block}.rdb1", x)))
    x, ups = first + conv("conv_body", x), sum("conv_up" in name for name in arrays) // 2
    for number in range(1, ups + 1):
        x = leaky(conv(f"conv_up{number}", nearest(x, 2)))
    return conv("conv_last", leaky(conv("conv_hr", x)))[: (height << ups) // cell, : (width << ups) // cell]
