"""The fitted constants of the estimates, in clocks of one multiprocessor. `sdcli tune` fits them to another card.

A row is 128 bytes: one step of one pixel or column.
"""

from typing import NamedTuple


class HopperCosts(NamedTuple):
    rate: float  # operations a clock that the instruction can issue
    shared_row: float  # through shared memory
    loaded_row: float  # from L2
    step: float
    winograd_step: float
    lonely_step: float  # added to each step if the count of waves is odd
    gathered_row: float  # of a convolution, whose addresses change at each step
    halo_row: float
    normalized_row: float
    first_halo_row: float  # normalised before anything can be multiplied
    tile: float
    output: float  # for each element of a tile
    residual: float
    gate: float
    start: float
    joined_split: float
    pass_byte: float  # a factor on the time of passes over memory


class PortableCosts(NamedTuple):
    """`stage` to `gate` are a block's overheads besides multiplying, when it has a multiprocessor to itself."""

    multiplying: float  # a factor on the time at the card's stated rate
    shared_row: float
    loaded_row: float
    exposed: float  # the share of the overheads that other blocks do not hide
    stage: float  # of weights, with its barrier
    weight_row: float
    step: float
    input_row: float
    gathered_row: float
    halo: float
    normalized_row: float
    promoted: float  # adding an fp16 sum to its fp32 total, for each element of a tile and each step
    winograd_row: float  # of weights
    tile: float
    output: float
    residual: float
    gate: float
    start: float
    joined_split: float
    pass_byte: float


Costs = HopperCosts | PortableCosts

# Fitted on an H200 to each layer's time within SD 1.5, SDXL and the VAE, under the choices that come near to winning.
HOPPER = HopperCosts(
    rate=4100, shared_row=0.789, loaded_row=0.88, step=4.02, lonely_step=4.36, gathered_row=0.179, halo_row=1.28,
    normalized_row=1.56, first_halo_row=11.2, tile=586, output=0.0929, residual=0.0227, gate=0.0144, start=638,
    winograd_step=200, joined_split=340, pass_byte=1,
)  # fmt: skip
FULL_RATE = PortableCosts(
    multiplying=1.9, shared_row=0.973, loaded_row=2.36, exposed=0.414, stage=141, weight_row=0.865, step=29.9,
    input_row=0.567, gathered_row=1.66, halo=1070, normalized_row=14, promoted=0.0602, winograd_row=3.56, tile=1220,
    output=0.128, residual=0.054, gate=0.0461, start=102, joined_split=169, pass_byte=0.962,
)  # fmt: skip
# Fitted on the same card, held to a GeForce's rates and blocks by benchmarks/geforce.py.
GEFORCE = PortableCosts(
    multiplying=1.17, shared_row=0.526, loaded_row=4.86, exposed=0.537, stage=90, weight_row=0.145, step=13.3,
    input_row=0.253, gathered_row=0.405, halo=777, normalized_row=9.27, promoted=0.00121, winograd_row=2.16, tile=913,
    output=0.0384, residual=0.0689, gate=0.0269, start=111, joined_split=174, pass_byte=0.789,
)  # fmt: skip
TURING = GEFORCE._replace(multiplying=1.35, stage=137, halo=1950)
