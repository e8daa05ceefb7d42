"""Tuning on made-up times: those that a card with other costs would give."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

import sdcli
from sdcli.bench import variants
from sdcli.commands.app import main
from sdcli.kernels import devices
from sdcli.kernels.cuda.plan.card import tensor_rates, typical_card
from sdcli.kernels.cuda.plan.costs import FULL_RATE
from sdcli.kernels.cuda.plan.estimates import total_us
from sdcli.kernels.cuda.plan.fit import JobPlan
from sdcli.kernels.cuda.plan.stage import FusedGraph
from sdcli.kernels.cuda.tune import fitting, store
from sdcli.models.load import load_model

timing = pytest.importorskip("sdcli.kernels.cuda.tune.timing", reason="needs the cuda12 or cuda13 extra")
from sdcli.bench import tuning
from sdcli.kernels.cuda.runtime.compiler import Compiler

CARD = typical_card("sm_86")
OTHER = replace(CARD, tuned=CARD.costs._make(x * (6, 1, 0.15)[i % 3] for i, x in enumerate(CARD.costs)))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDCLI_CACHE", str(tmp_path))


@pytest.fixture(scope="module")
def step():
    return load_model("demo").unet_graph(512, 512, 77)


def layers_of(graph):
    return Counter(FusedGraph(CARD, "test", graph, "auto", "fp16").problems.values())


class Modelled:
    def __init__(self, truth):
        self.truth = truth

    def measure(self, graphs, rounds, progress, card, seconds):
        problems = dict.fromkeys(problem for graph in graphs for problem in layers_of(graph))
        return {p: {c: total_us(self.truth, p, c) for c in fitting.ranked(card, p)[:rounds]} for p in problems}


def test_the_command_fits_keeps_and_forgets(step, monkeypatch, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(["tune", *arguments])
        return capsys.readouterr().out

    monkeypatch.setattr(devices, "_start_driver", lambda *_: SimpleNamespace(card=CARD))
    monkeypatch.setattr(tuning, "networks", lambda shrink: [tuning.Network("demo", step, step)])
    monkeypatch.setattr(timing, "Timer", lambda driver: Modelled(OTHER))
    [row] = json.loads(run("--json"))["rows"]

    def real_ms(card):
        """Of what the planner picks from all candidates, measured or not."""
        return sum(n * total_us(OTHER, p, fitting.ranked(card, p)[0]) for p, n in layers_of(step).items()) / 1e3

    tuned = devices.open_driver(0, None).card
    assert (row["before_ms"], row["after_ms"]) == pytest.approx((real_ms(CARD), real_ms(tuned)))
    assert real_ms(CARD) > 1.04 * real_ms(OTHER) and real_ms(tuned) < 1.02 * real_ms(OTHER)
    assert "now follow the built-in costs" in run("--forget") and devices.open_driver(0, None).card == CARD


@pytest.mark.parametrize(("seconds", "rounds"), [(1e6, 5), (-1, timing.FEWEST_ROUNDS)])
def test_rounds_go_down_the_ranking_until_time_is_up(emulator, monkeypatch, seconds, rounds):
    device, graph = emulator("sm_86"), dict(variants.products())["residual"]
    device.compiler = Compiler(86)
    monkeypatch.setattr(Compiler, "binary_of", lambda *_: None)
    monkeypatch.setattr(timing.Timer, "launch_us", lambda _, plan: [float(x.layer.flop > 0) for x in plan.launches])
    [(problem, times)] = timing.Timer(device).measure([graph], 5, lambda *_: None, CARD, seconds).items()
    assert list(times) == fitting.ranked(CARD, problem)[:rounds]
    assert min(times.values()) == 1


def test_a_fit_that_is_out_of_time_stops_and_is_never_worse(step):
    layers, times, steps = layers_of(step), Modelled(CARD).measure([step], 4, None, CARD, 0), []
    fitted = fitting.fit(CARD, [layers], times, lambda task, done, total: steps.append(done), seconds=-1)
    assert steps == [1] and fitting.chosen_us(fitted, layers, times) == fitting.best_us(layers, times)


def test_costs_are_kept_for_one_card_and_one_version_of_the_kernels(monkeypatch):
    store.keep_costs(OTHER)
    assert store.with_kept_costs(CARD) == OTHER
    assert not any(
        store.with_kept_costs(x).tuned for x in (replace(CARD, multiprocessors=28), CARD.limited_to("sm_75"))
    )
    with monkeypatch.context() as patch:
        patch.setattr(store, "sources", lambda: {"product.cuh": b"newer"})
        assert store.with_kept_costs(CARD) == CARD
    monkeypatch.setattr("sdcli.kernels.cuda.plan.costs.GEFORCE", FULL_RATE)
    assert store.with_kept_costs(CARD) == CARD


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-2] + b"7]"])
def test_damaged_costs_are_ignored(damage, tmp_path):
    store.keep_costs(replace(CARD, tuned=CARD.costs._make([1.0] * len(CARD.costs))))
    [path] = (tmp_path / store.KIND).iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert store.with_kept_costs(CARD) == CARD


def test_the_schedule_suits_small_and_slow_cards():
    rates = dict(zip(("flop_per_clock", "half_flop_per_clock"), tensor_rates("GTX 1650", 75), strict=True))
    for card, side in [(replace(CARD, multiprocessors=28), 512), (replace(CARD, multiprocessors=14, **rates), 128)]:
        networks, rounds = tuning.schedule(card)
        plans = [FusedGraph(card, "test", each.timed, "auto", "fp16").fastest for each in networks]
        assert networks[0].name.endswith(f"x{side}") and rounds >= timing.FEWEST_ROUNDS
        assert rounds * 5 * sum(layer.estimate_ms for plan in plans for layer in plan.layers) < 45_000
        assert max(JobPlan({"test": plan}, {"test": 0}).memory.peak for plan in plans) < 2 * 2**30


@pytest.mark.parametrize(("name", "count"), [("NVIDIA GeForce GTX 1660 SUPER", 1), ("NVIDIA GeForce RTX 2060", 0)])
def test_a_card_without_tensor_cores_gets_one_notice(emulator, monkeypatch, name, count):
    device, notices, (rate, half_rate) = emulator("sm_75"), [], tensor_rates(name, 75)
    device.card = replace(device.card, name=name, flop_per_clock=rate, half_flop_per_clock=half_rate)
    monkeypatch.setattr(devices, "_start_driver", lambda *_: device)
    engine = sdcli.load("demo", notify=notices.append)
    for side in (64, 128):
        engine.plan(sdcli.Request(width=side, height=side))
    assert sum("no tensor cores" in text for text in notices) == count
