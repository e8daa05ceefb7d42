"""Estimated microseconds, from the card's description. The constants were fitted on an H100."""

from sdcli.kernels.planner.card import Card
from sdcli.kernels.planner.launch import ceil_div
from sdcli.kernels.planner.tiling import Choice, Problem

SHARED_BYTES_PER_CLOCK = 128
L2_BYTES_PER_CLOCK = 48  # into one multiprocessor
SUSTAINED = 0.85  # of the top clock, while the tensor cores are busy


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
    return 2 * launch_us(card) + floor_us(card, flop, 0) * (1 if card.is_hopper else 1.5) + 0.7 * exponentials_us


def moved_bytes(problem: Problem) -> int:
    weights = problem.phases * problem.columns * (problem.source.channels * problem.taps + problem.shortcut_channels)
    out = (
        problem.phases * problem.out.rows * problem.out.channels * (0.5 if problem.gated else 1 + problem.has_residual)
    )
    return int(2 * (weights + out + problem.source.rows * (problem.source.channels + problem.shortcut_channels)))


def product_us(card: Card, problem: Problem, choice: Choice) -> float:
    """The matrix kernel alone, over all bands."""
    tile, bands = choice.tile, ceil_div(problem.out.height, choice.band or problem.out.height)
    patches = problem.out.batch * choice.cells(choice.band or problem.out.height, problem.out.width).patches
    items = ceil_div(64 * patches, tile.rows) * ceil_div(problem.columns, tile.columns) * problem.phases * choice.splits
    steps = ceil_div(choice.steps(problem), choice.splits)
    waves = ceil_div(items, card.multiprocessors)

    area = tile.rows * tile.columns
    input_rows = 1.35 * tile.rows * problem.stride**2 / problem.taps if tile.haloed else tile.rows
    loaded = 128 * (input_rows + tile.columns)
    multiplying = 128 * area / card.flop_per_clock
    if tile.hopper:
        reading = (tile.rows / 64 * (64 + tile.columns) * 128 + loaded) / SHARED_BYTES_PER_CLOCK
        step = max(multiplying, reading, loaded / L2_BYTES_PER_CLOCK) + 30
        if choice.fuses_norm:
            step = max(1.08 * step, 14 * tile.rows / problem.taps)
        clocks = waves * (steps * step + 800 + area / 16) + (3000 if choice.fuses_norm else 0)
    else:
        reading = ((tile.rows + 4 * tile.columns) * 128 + loaded) / SHARED_BYTES_PER_CLOCK
        step = max(multiplying * (1.6 if card.flop_per_clock > 2048 else 1.05), reading, loaded / 32) + 100
        if tile.haloed:
            step += (1200 if choice.fuses_norm else 300) / problem.taps
        alone = 1.25 if waves == 1 else 1  # a second block on the multiprocessor hides the first one's waits
        clocks = waves * (steps * step * alone + 1500 + area / 16)
    busy_us = bands * clocks / (card.mhz * SUSTAINED)
    return bands * launch_us(card) + max(busy_us, 1 + moved_bytes(problem) / card.bytes_per_us / 0.9)


def join_us(card: Card, problem: Problem, choice: Choice) -> float:
    return len(choice.bands(problem)) * (0.7 + pass_us(card, 2 * choice.partial_bytes(problem)))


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
