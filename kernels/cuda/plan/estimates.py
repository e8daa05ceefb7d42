"""Estimated microseconds, from the card's description and a few costs that were fitted to measurements."""

from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.costs import FULL_RATE, HopperCosts, PortableCosts
from sdcli.kernels.cuda.plan.launch import ceil_div, round_up
from sdcli.kernels.cuda.plan.norms import takes_one_launch
from sdcli.kernels.cuda.plan.tiling import Choice, Problem

SUSTAINED = 0.85  # of the top clock, while the tensor cores are busy
THIN_PATCH, THIN_TAP = 300, 40  # instructions of a warp


def slowest(*times: float) -> float:
    """A smooth maximum (the 6-norm), for times that overlap, though never perfectly."""
    total = 0.0
    for time in times:
        total += time**6
    return float(total ** (1 / 6))


def launch_us(card: Card) -> float:
    return 1.8 if card.launches_early else 2.6


def pass_us(card: Card, nbytes: float) -> float:
    """A kernel that only moves memory."""
    rate = card.bytes_per_us * (1.2 if nbytes < card.l2_bytes / 2 else 0.85)
    return launch_us(card) + card.costs.pass_byte * nbytes / rate


def floor_us(card: Card, flop: int, nbytes: int, half_sums: bool = False) -> float:
    return max(flop / card.flop_per_us(half_sums) / SUSTAINED, nbytes / card.bytes_per_us)


def attention_us(card: Card, flop: int, scores: int) -> float:
    exponentials_us = scores / (16 * card.multiprocessors * card.mhz)
    products_us = floor_us(card, flop // 2, 0) + floor_us(card, flop // 2, 0, card.gains_by_half_sums)
    return 6 + products_us * (1 if card.flop_per_clock < 4096 or card.is_hopper else 2) + exponentials_us


def product_us(card: Card, problem: Problem, choice: Choice) -> float:
    """The matrix kernel alone, over all bands."""
    moving_us, problem = problem.moved_bytes / card.bytes_per_us, choice.recast(problem)
    tile, bands, costs = choice.tile, choice.band_count(problem), card.costs
    blocks = ceil_div(choice.tiles(problem) * choice.splits, card.multiprocessors)  # of the busiest multiprocessor
    if tile.kernel == "thin":
        patch = THIN_PATCH + problem.taps * (THIN_TAP + 1024 * tile.columns / card.flop_per_clock)
        return launch_us(card) + 1 + slowest(blocks * (patch + 3 * tile.columns) / card.mhz, moving_us)
    if isinstance(costs, PortableCosts):
        clocks = _portable_clocks(card, costs, problem, choice, blocks)
    elif tile.kernel == "hopper":
        clocks = _hopper_clocks(card, costs, problem, choice, blocks)
    else:
        clocks = _portable_clocks(card, FULL_RATE, problem, choice, blocks)
    return bands * launch_us(card) + slowest(bands * clocks / (card.mhz * SUSTAINED), 1.15 * moving_us)


def _epilogue(costs: HopperCosts | PortableCosts, problem: Problem, area: int) -> float:
    return costs.tile + area * (costs.output + costs.residual * problem.has_residual + costs.gate * problem.gated)


def _hopper_clocks(card: Card, costs: HopperCosts, problem: Problem, choice: Choice, waves: int) -> float:
    tile, all_steps, shortcut_steps = choice.tile, choice.steps(problem), ceil_div(problem.shortcut_channels, 64)
    steps = ceil_div(all_steps, choice.splits)
    input_rows, extra, first, area = float(tile.rows), 0.0, costs.start, tile.rows * tile.columns
    if tile.haloed:
        halo, chunks = tile.halo_pixels(problem), ceil_div(problem.source.channels, 64)
        input_rows = halo * (chunks + shortcut_steps) / all_steps
        extra = costs.halo_row * input_rows + choice.fuses_norm * costs.normalized_row * halo / problem.taps
        first += choice.fuses_norm * costs.first_halo_row * halo
    elif choice.method == "implicit":
        extra = costs.gathered_row * tile.rows

    # A Winograd step is worth two plain ones, and reads four tiles of weights.
    products, tiles = 1.0, 1.0
    if tile.is_winograd:
        winograd = 1 - shortcut_steps / all_steps
        products, tiles = 1 + winograd, 1 + 3 * winograd
        extra += products * costs.winograd_step
    loaded, read = input_rows + tiles * tile.columns, products * tile.rows / 64 * (64 + tile.columns)
    multiplying = 128 * area * products / min(card.flop_per_clock, costs.rate)
    step = slowest(multiplying, costs.shared_row * (read + loaded), costs.loaded_row * loaded) + costs.step + extra
    return first + waves * (steps * step + _epilogue(costs, problem, area)) + waves % 2 * steps * costs.lonely_step


def _portable_clocks(card: Card, costs: PortableCosts, problem: Problem, choice: Choice, blocks: int) -> float:
    """Blocks that share a multiprocessor are bound by its tensor cores or memory, and a lone one by its latencies."""
    tile, pipeline, math = choice.tile, choice.tile.pipeline(card, problem), choice.tile.math(card, problem)
    half_sums = math == "half_sums"
    # A ragged tile skips its empty parts, which counts once a multiprocessor has tiles of both kinds.
    used = round_up(problem.columns, tile.columns // pipeline.parts) / ceil_div(problem.columns, tile.columns)
    columns = used if problem.columns < tile.columns else used + (tile.columns - used) / blocks

    steps = ceil_div(choice.steps(problem), choice.splits)
    shortcuts = steps * ceil_div(problem.shortcut_channels, 64) / choice.steps(problem)
    chunks = (steps - shortcuts) / problem.taps
    winograd_steps = (steps - shortcuts) * tile.is_winograd
    products = steps + winograd_steps * (1 if tile.form == "winograd" else 0.5)
    weight_rows = columns * (steps + 2 * winograd_steps)
    halos, halo = (chunks + shortcuts) * tile.haloed, tile.halo_pixels(problem)
    input_rows = halos * halo if tile.haloed else steps * tile.rows

    rate = card.flop_per_clock if math == "float_sums" else card.half_flop_per_clock  # a pair of int8 takes as long
    multiplying = costs.multiplying * 128 * tile.rows * columns * products / rate
    shared = costs.shared_row * (5 * weight_rows + input_rows + tile.rows * products)
    loaded = costs.loaded_row * (weight_rows + input_rows)
    overhead = (
        steps * (costs.step + costs.stage * pipeline.parts + half_sums * costs.promoted * tile.rows * columns)
        + costs.weight_row * weight_rows
        + costs.winograd_row * 3 * columns * winograd_steps
        + input_rows * (costs.input_row + costs.gathered_row * (choice.method == "implicit"))
        + costs.halo * halos
        + costs.normalized_row * choice.fuses_norm * chunks * halo
        + _epilogue(costs, problem, tile.rows * tile.columns)
    )

    def together(count: int) -> float:
        busy = count * (multiplying + costs.exposed * overhead)
        return count and slowest(busy, count * shared, count * loaded, multiplying + overhead)

    rounds, rest = divmod(blocks, pipeline.blocks)
    return costs.start + rounds * together(pipeline.blocks) + together(rest)


def join_us(card: Card, problem: Problem, choice: Choice) -> float:
    problem = choice.recast(problem)
    splits_us = card.costs.joined_split * choice.splits / (card.mhz * SUSTAINED)
    return choice.band_count(problem) * (splits_us + pass_us(card, 1.1 * choice.partial_bytes(problem)))


def unfold_us(card: Card, problem: Problem, choice: Choice) -> float:
    band_bytes = 2 * problem.out.batch * choice.band * problem.out.width * problem.unfolded_channels
    return ceil_div(problem.out.height, choice.band) * pass_us(card, 1.2 * band_bytes)


def round_us(card: Card, elements: int, by_image: bool) -> float:
    """An image is read twice, after a launch for its norm's scale and shift."""
    return pass_us(card, 3 * elements) + by_image * (pass_us(card, 2 * elements) + launch_us(card))


def total_us(card: Card, problem: Problem, choice: Choice) -> float:
    return _with_passes(product_us(card, problem, choice), card, problem, choice)


def least_us(card: Card, problem: Problem, choice: Choice) -> float:
    """Were its matrix kernel to run at the card's peak rate, without Winograd."""
    peak_us = floor_us(card, problem.flop, problem.moved_bytes, card.gains_by_half_sums)
    return _with_passes(choice.band_count(problem) * launch_us(card) + peak_us, card, problem, choice)


def _with_passes(total: float, card: Card, problem: Problem, choice: Choice) -> float:
    if choice.splits > 1:
        total += join_us(card, problem, choice)
    if choice.band:
        total += unfold_us(card, problem, choice)
    if problem.normalizes and not choice.fuses_norm:
        total += pass_us(card, 4 * problem.source.rows * problem.source.channels)
    if problem.normalizes and (choice.fuses_norm or not takes_one_launch(card, problem.source, 32)):
        total += launch_us(card) + 0.3  # for the scale and shift
    return total
