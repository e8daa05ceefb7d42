"""Launches of the kernels in scale.cu."""

from collections.abc import Mapping

from sdcli.kernels.cuda.plan.elementwise import THREADS
from sdcli.kernels.cuda.plan.launch import Address, Buffer, Kernel, Launch, View, ceil_div
from sdcli.kernels.cuda.plan.layouts import Matrix

SCALE = Kernel.of("scale.cu", "scale", "Scale")
SCALE_WEIGHTS = Kernel.of("scale.cu", "scale_weights", "ScaleWeights")


def scale(x: View, factors: View, out: View) -> Launch:
    vectors = ceil_div(out.channels, 8)
    grid = (ceil_div(out.width * vectors, THREADS), out.height, out.batch)
    return Launch(SCALE, grid, THREADS, dict(x=x, factors=factors, out=out, vectors=vectors))


def scale_weights(matrix: Matrix, named: Mapping[str, object], factor: View) -> tuple[Launch, dict[str, object]]:
    """From the fields that name a product's weights: the launch, and the fields that name its scaled copy."""
    head, body = Address(Buffer(matrix.body_at)), Address(Buffer(matrix.packed_bytes))
    head_floats, vectors = matrix.body_at // 4, matrix.packed_bytes // 16
    fields = dict(
        factor=factor.data, head=named["bias"], matrix=named["weights"], out_head=head, out=body,
        head_floats=head_floats, vectors=vectors,
    )  # fmt: skip
    launch = Launch(SCALE_WEIGHTS, (ceil_div(max(head_floats, vectors), THREADS),), THREADS, fields)
    return launch, dict(weights=body, weights_change=False, bias=head)
