"""Fitting the planner's costs to a card, on SD 1.5, SDXL and the VAE."""

from collections import Counter
from dataclasses import dataclass, replace
from time import monotonic

from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.plan.tiling import Choice, Problem
from sdcli.kernels.cuda.tune.fitting import best_card, best_us, chosen_us, fit
from sdcli.kernels.cuda.tune.timing import FEWEST_ROUNDS, REPLAYS, WARM_UPS, Timer
from sdcli.kernels.graph import Graph
from sdcli.models.load import assemble, load_model
from sdcli.models.seeded import seeded_checkpoint

# Seconds. Compiling and loading take about 30 more on four cores.
EXPLORING_S, REFINING_S, FITTING_S = 30, 10, 8
LAST_REFINEMENT_S = 75  # none starts later than this
MOST_ROUNDS = 16


@dataclass(frozen=True)
class Network:
    name: str
    timed: Graph  # the one that is run
    counted: Graph  # the full network, which says how often each kind of layer occurs


@dataclass(frozen=True)
class Gain:
    """A network's products in milliseconds: as chosen before and after, and under each one's best measured choice."""

    network: str
    before_ms: float
    after_ms: float
    best_ms: float

    @property
    def gain(self) -> float:
        return self.before_ms / self.after_ms - 1


def networks(shrink: int = 1) -> list[Network]:
    sd1, sdxl = load_model("seeded:sd1"), load_model("seeded:sdxl")
    # With one layer in each transformer, SDXL fits a card of 4 GB.
    unet = replace(sdxl.architecture.unet, down=((0, 0), (1, 1), (1, 1)), middle=(1, 0))
    unet = replace(unet, up=((1, 1, 1), (1, 1, 1), (0, 0, 0)))
    shallow = assemble(seeded_checkpoint("shallow", replace(sdxl.architecture, unet=unet)), {}, prediction="eps")
    side, large = 512 // shrink, 1024 // shrink
    step, decode = sd1.unet_graph(side, side, 77), sd1.decoder_graph(side, side)
    return [
        Network(f"SD 1.5 step, {side}x{side}", step, step),
        Network(f"SDXL step, {large}x{large}", *(model.unet_graph(large, large, 77) for model in (shallow, sdxl))),
        Network(f"VAE decode, {side}x{side}", decode, decode),
    ]


def schedule(card: Card) -> tuple[list[Network], int]:
    """The networks, and how many rounds of choices there is time to try. A very slow card gets smaller pictures."""
    for shrink in (1, 2, 4):
        chosen = networks(shrink)
        ms = sum(layer.estimate_ms for each in chosen for layer in _fused(card, each.timed).fastest.layers)
        round_s = (WARM_UPS + REPLAYS) * ms / 1e3
        if FEWEST_ROUNDS * round_s <= REFINING_S:
            break
    return chosen, max(FEWEST_ROUNDS, min(int(EXPLORING_S / round_s), MOST_ROUNDS))


def tune(card: Card, timer: Timer, progress: Progress) -> tuple[Card, list[Gain]]:
    """Fitted costs may prefer choices that nobody has measured, so each fit is followed by a trial of its own."""
    start, (chosen, rounds) = monotonic(), schedule(card)
    graphs = [network.timed for network in chosen]
    layers = [Counter(_fused(card, network.counted).problems.values()) for network in chosen]
    times: dict[Problem, dict[Choice, float]] = {}

    def measure(ranking: Card, rounds: int, seconds: float) -> None:
        for problem, found in timer.measure(graphs, rounds, progress, ranking, seconds).items():
            times[problem] = {**found, **times.get(problem, {})}  # earlier times win: the card may have warmed

    measure(card, rounds, EXPLORING_S)
    trials = [card]
    for rounds in (FEWEST_ROUNDS, 1):
        trials.append(fit(trials[-1], layers, times, progress, FITTING_S))
        measure(trials[-1], rounds, REFINING_S)
        if monotonic() - start > LAST_REFINEMENT_S:
            break

    tuned, gains = best_card(trials, layers, times), []
    for network, its in zip(chosen, layers, strict=True):
        before, after = (chosen_us(each, its, times) / 1e3 for each in (card, tuned))
        gains.append(Gain(network.name, before, after, best_us(its, times) / 1e3))
    return tuned, gains


def _fused(card: Card, graph: Graph) -> FusedGraph:
    return FusedGraph(card, "tuning", graph, "auto", "fp16")
