"""A method and a tile for each product: the fastest whose scratch keeps the stage under a given memory peak."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from sdcli.kernels.backend import Method
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.estimates import least_us, total_us
from sdcli.kernels.cuda.plan.fuse import unrepeated
from sdcli.kernels.cuda.plan.launch import ceil_div, round_up
from sdcli.kernels.cuda.plan.nodes import Nodes, Plain
from sdcli.kernels.cuda.plan.tiling import Choice, Form, Problem, Tile
from sdcli.kernels.graph import Slice, Tensor

PLAIN_FORMS: tuple[Form, ...] = ("gathered", "haloed")
PORTABLE_TILES = [
    *(Tile("portable", form, 128, columns) for form in PLAIN_FORMS for columns in (32, 64, 128, 160)),
    *(Tile("portable", "gathered", 64, columns) for columns in (64, 128, 160)),
    Tile("portable", "haloed", 64, 64),  # for large windows with strides
    *(Tile("portable", "winograd", 128, columns) for columns in (64, 96, 128)),
    *(Tile("portable", "upsampling", 128, columns) for columns in (96, 128)),
]
HOPPER_TILES = [
    *(Tile("hopper", "gathered", 128, columns) for columns in (32, 64, 96, 128, 160, 256)),
    *(Tile("hopper", "gathered", 256, columns) for columns in (128, 160)),
    *(Tile("hopper", "haloed", 128, columns) for columns in (64, 128, 160)),
    *(Tile("hopper", "haloed", 256, columns) for columns in (32, 64, 128, 160)),
    *(Tile("hopper", "winograd", 256, columns) for columns in (128, 160)),
]
SERIAL_TILES = [
    Tile("hopper", "gathered", 128, 96),
    Tile("hopper", "gathered", 128, 160),
    Tile("hopper", "haloed", 128, 160),
]
THIN_TILE = Tile("thin", "gathered", 64, 64)
NEGLIGIBLE = 0.01  # of a stage's time: a smaller gain is not worth a higher peak


class Option(NamedTuple):
    us: float
    scratch: int
    choice: Choice


def candidates(card: Card, problem: Problem, method: Method) -> Iterator[Choice]:
    for name, band in _ways(card, problem, method):
        yield from _tilings(card, problem, name, band)


def _ways(card: Card, problem: Problem, method: Method) -> Iterator[tuple[str, int]]:
    """Each method, with each of its bands."""
    for name in ["gemm"] if problem.is_linear else ["direct", "implicit", "im2col"] if method == "auto" else [method]:
        if name != "im2col":
            yield name, 0
        elif problem.phases == 1:
            yield from ((name, band) for band in _bands(card, problem, forced=method == "im2col"))


def _tilings(card: Card, problem: Problem, method: str, band: int) -> Iterator[Choice]:
    haloed = method == "direct"
    if haloed and problem.source.channels <= 8 and problem.phases == 1 and not problem.shortcut_channels:
        yield Choice(method, THIN_TILE)
        return
    on_hopper = card.is_hopper and not (haloed and (problem.stride > 1 or max(problem.window) > 3))
    for tile in HOPPER_TILES if on_hopper else PORTABLE_TILES:
        if tile.haloed == haloed and can_run(card, problem, tile):
            for splits in _splits(card, problem, whole := Choice(method, tile, 1, False, band)):
                yield whole if splits == 1 else Choice(method, tile, splits, False, band)
                if tile.can_normalize and problem.normalizes:
                    yield Choice(method, tile, splits, True)


def can_run(card: Card, problem: Problem, tile: Tile) -> bool:
    if tile.packs_winograd and problem.source.channels * problem.columns >= 1280 * 1280:
        return False  # such layers hold much of a UNet's weights, and these would grow by a third
    if tile.is_winograd:
        suits = problem.phases == 4 if tile.form == "upsampling" else (problem.window, problem.stride) == ((3, 3), 1)
        return suits and card.half_flop_per_clock > 0 and not (problem.int8 or problem.sensitive)
    spills = not 80 <= card.arch < 100 and tile.rows * tile.columns > 128 * 128
    wastes = tile.columns == 32 and problem.columns > 256 and problem.out.rows > 4096  # more than its estimate shows
    return tile.kernel == "hopper" or (tile.pipeline(card, problem).blocks > 0 and not (spills or wastes))


def _bands(card: Card, problem: Problem, forced: bool) -> set[int]:
    """Output rows to unfold at a time: what stays in L2 or, if im2col is forced, up to all, as in other tools."""
    out = problem.out
    row_bytes = 2 * out.batch * out.width * problem.unfolded_channels
    sizes = [2**bits for bits in range(20, 34, 2)] if forced else [card.l2_bytes // 2]
    return {ceil_div(out.height, ceil_div(out.height, max(1, size // row_bytes))) for size in sizes}


def _splits(card: Card, problem: Problem, choice: Choice) -> set[int]:
    """The split-K counts that nearly fill the card, and leave no split empty."""
    if choice.tile.packs_winograd:
        return {1}
    problem = choice.recast(problem)
    tiles, steps = choice.tiles(problem), choice.steps(problem)
    fills = (0.5, 1, 2) if card.is_hopper else (1, 2, 3, 4)  # several portable blocks share a multiprocessor
    if 2 * tiles > fills[-1] * card.multiprocessors:
        return {1}
    counts = {min(int(fill * card.multiprocessors) // tiles, steps // 4, 32) for fill in fills}
    return {1} | {ceil_div(steps, ceil_div(steps, count)) for count in counts if count > 1}


@lru_cache(4096)
def options(card: Card, problem: Problem, method: Method) -> list[Option]:
    """From the fastest to the leanest: each needs less scratch memory than the one before."""
    rated: list[Option] = []
    for name, band in _ways(card, problem, method):
        if rated:  # most methods lose even at the card's peak rate, whatever their tile
            ideal = Choice(name, THIN_TILE, band=band)
            us, scratch = least_us(card, problem, ideal), ideal.scratch_bytes(problem)
            if any(option.us < us and option.scratch <= scratch for option in rated):
                continue
        rated += [
            Option(total_us(card, problem, choice), choice.scratch_bytes(choice.recast(problem)), choice)
            for choice in _tilings(card, problem, name, band)
        ]
    useful: list[Option] = []
    for option in sorted(rated, key=lambda option: option[:2]):
        if not useful or option.scratch < useful[-1].scratch:
            useful.append(option)
    return useful


def live_bytes(nodes: Nodes) -> dict[Tensor, int]:
    """The bytes of the tensors that are alive while each node runs, without its own scratch."""
    owners: dict[Tensor, Tensor] = {}
    first, last = {}, {}
    for index, (tensor, node) in enumerate(nodes.items()):
        is_view = isinstance(node, Plain) and (isinstance(node.op, Slice) or unrepeated(nodes, tensor) is not tensor)
        owners[tensor] = owners[node.inputs[0]] if is_view else tensor
        first[tensor] = index
        for used in (tensor, *node.inputs):
            last[owners[used]] = index
    changes = [0] * (len(nodes) + 1)
    for tensor, end in last.items():
        nbytes = 2 * tensor.shape.rows * round_up(tensor.channels, 8)
        changes[0 if tensor.step_invariant else first[tensor]] += nbytes
        changes[-1 if tensor.step_invariant else end + 1] -= nbytes
    return dict(zip(nodes, accumulate(changes), strict=False))


class Chooser:
    """Given a memory peak, each product takes its fastest option whose scratch fits beside the live tensors."""

    def __init__(
        self, card: Card, problems: Mapping[Tensor, Problem], live: Mapping[Tensor, int], method: Method
    ) -> None:
        self._products = {out: (live[out], options(card, problem, method)) for out, problem in problems.items()}
        lowest = max([*live.values(), *(alive + found[-1].scratch for alive, found in self._products.values())])
        peaks = {alive + option.scratch for alive, found in self._products.values() for option in found}
        # The peaks at which some choice changes, up to the first that is within NEGLIGIBLE of the best time.
        self.peaks = sorted({lowest} | {peak for peak in peaks if peak > lowest})
        good_enough = (1 + NEGLIGIBLE) * self._us(self.peaks[-1])
        while len(self.peaks) > 1 and self._us(self.peaks[-2]) <= good_enough:
            self.peaks.pop()

    def _options(self, peak: int) -> Iterator[Option]:
        for alive, found in self._products.values():
            yield next(option for option in found if alive + option.scratch <= peak)

    def _us(self, peak: int) -> float:
        return sum(option.us for option in self._options(peak))

    def choices(self, peak: int) -> dict[Tensor, Choice]:
        return {tensor: option.choice for tensor, option in zip(self._products, self._options(peak), strict=True)}
