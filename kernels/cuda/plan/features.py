"""The set of output.cuh's features that a Hopper kernel is built for.

A launch of a few microseconds spends much of them fetching code. So each usual set has a kernel of its own, which is a
fraction of the size of one that holds them all.
"""

from collections.abc import Mapping
from typing import Any

from sdcli.kernels.cuda.plan.tiling import Choice, Problem

ANY = "kAnyFeature"
USUAL = {"kChannelMoments", "kResidual | kChannelMoments", "kPartials"}
# variant_hopper.cuh takes a kernel with any of these for a linear layer's.
LINEAR = {"kLayerNorm", "kLayerNorm | kGated", "kResidual", "kRowMoments", "kResidual | kRowMoments"}
INT8_LINEAR = {"0", "kGated", "kResidual"}


def built_for(problem: Problem, choice: Choice, fields: Mapping[str, Any]) -> str:
    names = " | ".join(name for name, is_present in _features(fields).items() if is_present) or "0"
    is_linear = problem.is_linear and choice.serial_splits == 1
    return names if names in USUAL or (is_linear and names in (INT8_LINEAR if problem.int8 else LINEAR)) else ANY


def _features(fields: Mapping[str, Any]) -> dict[str, object]:
    """As `Features` finds them in the product's struct. A kernel of partial sums looks its residual up."""
    residual, second_addend = [*fields.get("addends", ()), None, None][:2]
    if fields["splits"] > 1:
        return {"kLayerNorm": fields.get("input_rows"), "kPartials": True, "kRare": second_addend}
    is_rare = fields.get("stores_floats") or fields.get("leak") or any(fields.get("activation", ()))
    return {
        "kLayerNorm": fields.get("input_rows"),
        "kResidual": residual,
        "kGated": fields.get("gated"),
        "kRowMoments": fields.get("output_rows"),
        "kChannelMoments": fields.get("output_channels"),
        "kRare": second_addend or (is_rare and not fields.get("gated")),
    }
