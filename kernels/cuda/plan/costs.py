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
    rate=4100, shared_row=0.815, loaded_row=1.46, step=3.67, winograd_step=310, lonely_step=1.35, gathered_row=0.048,
    halo_row=0.0827, normalized_row=2.52, first_halo_row=2, tile=863, output=0.104, residual=0.0213, gate=0.0101,
    start=411, joined_split=132, pass_byte=1.03,
)  # fmt: skip
FULL_RATE = PortableCosts(
    multiplying=2.07, shared_row=1.01, loaded_row=2.9, exposed=0.238, stage=48.5, weight_row=1.16, step=25.8,
    input_row=0.834, gathered_row=2.85, halo=1260, normalized_row=16.7, promoted=0.0743, winograd_row=8, tile=1070,
    output=0.108, residual=0.0566, gate=0.0373, start=114, joined_split=151, pass_byte=1.07,
)  # fmt: skip
# Fitted on the same card, held to a GeForce's rates and blocks by benchmarks/geforce.py.
GEFORCE = PortableCosts(
    multiplying=1.17, shared_row=0.526, loaded_row=4.86, exposed=0.537, stage=90, weight_row=0.145, step=13.3,
    input_row=0.253, gathered_row=0.405, halo=777, normalized_row=9.27, promoted=0.00121, winograd_row=2.16, tile=913,
    output=0.0384, residual=0.0689, gate=0.0269, start=111, joined_split=174, pass_byte=0.789,
)  # fmt: skip
TURING = PortableCosts(
    multiplying=1.25, shared_row=0.451, loaded_row=5.13, exposed=0.27, stage=213, weight_row=0.0439, step=4.24,
    input_row=1.42, gathered_row=0.429, halo=1970, normalized_row=14.8, promoted=0.000499, winograd_row=3.76, tile=1410,
    output=0.278, residual=0.0291, gate=0.0678, start=122, joined_split=64.2, pass_byte=1.06,
)  # fmt: skip
