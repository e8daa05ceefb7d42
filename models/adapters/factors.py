"""From the tensors that a LoRA file holds for one layer to patches of that layer's weight."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import isfinite, prod

import numpy as np

from sdcli.kernels.weights import Change, Decomposed, Factor, Hadamard, Kronecker, LowRank, Patch, Stored, Weight
from sdcli.models.networks.unet import LATENT_CHANNELS

Factors = Mapping[str, Factor]  # by LyCORIS's names: "lora_up", "hada_w1_a", "lokr_w2"

_FACTORS = {
    "lora": {"lora_up", "lora_down", "lora_mid"},
    "hada": {f"hada_{name}" for name in ("w1_a", "w1_b", "t1", "w2_a", "w2_b", "t2")},
    "lokr": {f"lokr_{name}" for name in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")},
    "diff": {"diff"},
}
_EXTRAS = {"alpha", "dora_scale", "lora_magnitude_vector"}
ROLES = _EXTRAS.union(*_FACTORS.values())

_MAX_RANK = 4096


class ShapeMismatch(Exception):
    """The tensors do not make a change of the layer's shape."""


def patches_for(weight: Weight, factors: Factors, strength: float, stated: float | None) -> tuple[Patch, ...]:
    """`stated` is the scale in PEFT's configuration, used if the tensors hold no alpha."""
    size = weight.shape[0], prod(weight.shape[1:])
    try:
        magnitudes = factors.get("dora_scale", factors.get("lora_magnitude_vector"))
        if magnitudes is None or not strength:
            change = _change(factors, size, strength, stated)
            return (change,) if strength else ()
        by_column = "dora_scale" in factors and magnitudes.ndim > 1 and len(magnitudes) == 1
        if magnitudes.size != weight.shape[by_column]:
            raise ShapeMismatch
        change = _change(factors, size, 1, stated)
        return (Decomposed(change, magnitudes.astype(np.float32).reshape(-1), by_column, strength),)
    except (LookupError, ValueError):  # a factor is missing, or NumPy cannot combine the shapes
        raise ShapeMismatch from None


def patches_for_inpainting(
    weight: Weight, factors: Factors, strength: float, stated: float | None
) -> tuple[Patch, ...]:
    """For a 9-channel model's first convolution. A LoRA of a plain model changes the latent's channels alone."""
    with suppress(ShapeMismatch):
        return patches_for(weight, factors, strength, stated)
    change = np.zeros(weight.shape, np.float32)
    plain = Weight(Stored.of(weight.stored.name, weight.values()[:, :LATENT_CHANNELS]))
    patched = replace(plain, patches=patches_for(plain, factors, strength, stated))
    change[:, :LATENT_CHANNELS] = patched.values() - plain.values()
    return patches_for(weight, {"diff": change}, 1, None)


def _change(factors: Factors, size: tuple[int, int], strength: float, stated: float | None) -> Change:
    def scale(rank: int) -> float:
        alpha = float(factors["alpha"].item()) if "alpha" in factors else 0
        if not isfinite(alpha):
            raise ShapeMismatch
        return strength * (alpha / rank if alpha and rank else stated or 1)

    def pair(name: str) -> LowRank:
        core = factors.get(name.replace("_w", "_t"))
        up = factors[f"{name}_a"]
        return _low_rank(up if core is None else up.T, core, factors[f"{name}_b"], size)

    def whole(name: str) -> tuple[Factor, int]:
        """One side of a Kronecker product, with its rank if the file splits it."""
        if name in factors:
            return _matrix(factors[name]), 0
        split = pair(name)
        return split.change(), len(split.down)

    match next((kind for kind, roles in _FACTORS.items() if factors.keys() <= roles | _EXTRAS), None):
        case "lora":
            change = _low_rank(factors["lora_up"], factors.get("lora_mid"), factors["lora_down"], size)
            _require_size(size, (len(change.up), change.down.shape[1]))
            return LowRank(change.up, change.down, scale(len(change.down)))
        case "hada":
            first, second = pair("hada_w1"), pair("hada_w2")
            _require_size(size, *((len(half.up), half.down.shape[1]) for half in (first, second)))
            return Hadamard(replace(first, scale=scale(len(first.down))), second)
        case "lokr":
            (outer, outer_rank), (inner, inner_rank) = whole("lokr_w1"), whole("lokr_w2")
            _require_size(size, (len(outer) * len(inner), outer.shape[1] * inner.shape[1]))
            return Kronecker(outer, inner, scale(inner_rank or outer_rank))
        case "diff":
            _require_size(size, _matrix(factors["diff"]).shape)
            return Kronecker(np.ones((1, 1), np.float32), _matrix(factors["diff"]), strength)
    raise ShapeMismatch


def _matrix(tensor: Factor) -> Factor:
    return tensor.reshape(tensor.shape[0], -1)


def _low_rank(up: Factor, core: Factor | None, down: Factor, at_most: tuple[int, int]) -> LowRank:
    """A Tucker core [rank, rank, height, width] gives a convolution its window. It is folded into `down`."""
    up, down = _matrix(up), _matrix(down)
    rank, window = (len(down), 1) if core is None else (core.shape[0], prod(core.shape[2:]))
    if up.shape[1] != rank or rank > _MAX_RANK or len(up) > at_most[0] or down.shape[1] * window > at_most[1]:
        raise ShapeMismatch
    if core is not None:
        down = _matrix(np.einsum("abhw,bi->aihw", core.astype(np.float32), down.astype(np.float32), optimize=True))
    return LowRank(up, down)


def _require_size(wanted: tuple[int, int], *sizes: tuple[int, ...]) -> None:
    if any(size != wanted for size in sizes):
        raise ShapeMismatch
