"""Estimated microseconds, from the card's description and a few costs that were fitted to measurements."""

from typing import NamedTuple

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.launch import ceil_div
from sdcli.kernels.cuda.plan.tiling import Choice, Problem

SUSTAINED = 0.85  # of the top clock, while the tensor cores are busy


class Costs(NamedTuple):
    """In clocks of one multiprocessor. A row is 128 bytes: one step of one pixel or column."""

    fastest_rate: float  # operations a clock that this kind of instruction can issue
    shared_row: float  # through shared memory
    loaded_row: float  # from L2
    step: float
    lonely_step: float  # more, for a block with no other to hide its waits
    gathered_row: float  # of a convolution, whose addresses change at each step
    halo_row: float
    normalized_row: float
    first_halo_row: float  # normalised before anything can be multiplied
    tile: float
    output: float  # for each element of a tile
    residual: float
    gate: float
    start: float


# Fitted on an H200 to each layer's time within SD1.5, SDXL and the VAE, under the choices that come near to winning.
HOPPER = Costs(4100, 0.789, 0.88, 4.02, 4.36, 0.179, 1.28, 1.56, 11.2, 586, 0.0929, 0.0227, 0.0144, 638)
PORTABLE = Costs(2580, 0.766, 1.92, 138, 399, 1.13, 3.23, 6.89, 1.73, 0, 0.111, 0.0437, 0.0298, 0)
JOIN_SPLIT_US = 0.2
THIN_PATCH, THIN_TAP = 300, 40  # instructions of a warp


def slowest(*times: float) -> float:
    """Of things that overlap, though never perfectly."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def launch_us(card: Card) -> float:
    return 1.8 if card.launches_early else 2.6


def pass_us(card: Card, nbytes: float) -> float:
    """A kernel that only moves memory."""
    rate = card.bytes_per_us * (1.2 if nbytes < card.l2_bytes / 2 else 0.85)
    return launch_us(card) + nbytes / rate


def floor_us(card: Card, flop: int, nbytes: int) -> float:
    return max(flop / card.flop_per_us / SUSTAINED, nbytes / card.bytes_per_us)


def attention_us(card: Card, flop: int, scores: int) -> float:
    exponentials_us = scores / (16 * card.multiprocessors * card.mhz)
    return 6 + floor_us(card, flop, 0) * (1 if card.flop_per_clock < 4096 or card.is_hopper else 2) + exponentials_us


def moved_bytes(problem: Problem) -> int:
    weights = problem.phases * problem.columns * (problem.source.channels * problem.taps + problem.shortcut_channels)
    out = (
        problem.phases * problem.out.rows * problem.out.channels * (0.5 if problem.gated else 1 + problem.has_residual)
    )
    return int(2 * (weights + out + problem.source.rows * (problem.source.channels + problem.shortcut_channels)))


def product_us(card: Card, problem: Problem, choice: Choice) -> float:
    """The matrix kernel alone, over all bands."""
    tile, bands = choice.tile, ceil_div(problem.out.height, choice.band or problem.out.height)
    items = choice.tiles(problem) * choice.splits
    steps = ceil_div(choice.steps(problem), choice.splits)
    waves = ceil_div(items, card.multiprocessors)

    moving_us = moved_bytes(problem) / card.bytes_per_us
    if tile.kernel == "thin":
        patch = THIN_PATCH + problem.taps * (THIN_TAP + 1024 * tile.columns / card.flop_per_clock)
        return launch_us(card) + 1 + slowest(waves * (patch + 3 * tile.columns) / card.mhz, moving_us)

    costs, area = HOPPER if tile.kernel == "hopper" else PORTABLE, tile.rows * tile.columns
    input_rows, extra, first = float(tile.rows), 0.0, costs.start
    if tile.haloed:
        halo, chunks = tile.halo_pixels(problem), ceil_div(problem.source.channels, 64)
        input_rows = halo * (chunks + ceil_div(problem.shortcut_channels, 64)) / choice.steps(problem)
        extra = costs.halo_row * input_rows + choice.fuses_norm * costs.normalized_row * halo / problem.taps
        first += choice.fuses_norm * costs.first_halo_row * halo
    elif choice.method == "implicit":
        extra = costs.gathered_row * tile.rows

    loaded = input_rows + tile.columns
    read = tile.rows / 64 * (64 + tile.columns) if tile.kernel == "hopper" else tile.rows + 4 * tile.columns
    multiplying = 128 * area / min(card.flop_per_clock, costs.fastest_rate)
    step = slowest(multiplying, costs.shared_row * (read + loaded), costs.loaded_row * loaded) + costs.step + extra
    epilogue = costs.tile + area * (costs.output + costs.residual * problem.has_residual + costs.gate * problem.gated)
    clocks = first + waves * (steps * step + epilogue) + waves % 2 * steps * costs.lonely_step
    busy_us = bands * clocks / (card.mhz * SUSTAINED)
    return bands * launch_us(card) + slowest(busy_us, 1.15 * moving_us)


def join_us(card: Card, problem: Problem, choice: Choice) -> float:
    each = JOIN_SPLIT_US * choice.splits + pass_us(card, 1.1 * choice.partial_bytes(problem))
    return len(choice.bands(problem)) * each


def unfold_us(card: Card, problem: Problem, choice: Choice) -> float:
    band_bytes = 2 * problem.out.batch * choice.band * problem.out.width * problem.unfolded_channels
    return ceil_div(problem.out.height, choice.band) * pass_us(card, 1.2 * band_bytes)


def total_us(card: Card, problem: Problem, choice: Choice) -> float:
    total = product_us(card, problem, choice)
    if choice.splits > 1:
        total += join_us(card, problem, choice)
    if choice.band:
        total += unfold_us(card, problem, choice)
    if problem.normalizes and not choice.fuses_norm:
        total += pass_us(card, 4 * problem.source.rows * problem.source.channels)
    return total
