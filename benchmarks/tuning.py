"""`sdcli tune`'s own code, keeping nothing: how near `auto` is to the best choices, and the costs for costs.py.

python -m benchmarks.tuning [--arch sm_80]       # this card, from its built-in costs
python -m benchmarks.tuning --stand-in sm_86     # a model of a GeForce, from the H200's costs
"""

import argparse
from dataclasses import replace
from time import monotonic

from benchmarks.common import markdown
from benchmarks.stand_in import StandIn
from sdcli.bench.tuning import tune
from sdcli.commands.console import ProgressBar
from sdcli.kernels.cuda.plan.costs import FULL_RATE
from sdcli.kernels.cuda.runtime.context import open_context
from sdcli.kernels.cuda.runtime.driver import Driver
from sdcli.kernels.cuda.tune.timing import Timer

BAR = 0.02  # the most that tuned choices may take over the best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--arch")
    which.add_argument("--stand-in", choices=["sm_86", "sm_75"])
    options, start = parser.parse_args(), monotonic()
    driver = StandIn(options.stand_in) if options.stand_in else Driver(open_context(0), options.arch)
    with ProgressBar() as progress:
        card, gains = tune(replace(driver.card, tuned=FULL_RATE if options.stand_in else None), Timer(driver), progress)

    print(f"{card.name}, sm_{card.arch}, {monotonic() - start:.0f} s\n")
    rows = [
        [
            each.network,
            f"{each.best_ms:.2f}",
            *(f"{ms / each.best_ms - 1:.1%}" for ms in (each.before_ms, each.after_ms)),
        ]
        for each in gains
    ]
    print(markdown(["Products of", "Best, ms", "Excess before", "Excess after"], rows), card.costs, sep="\n\n")
    if any(each.after_ms > (1 + BAR) * each.best_ms for each in gains):
        raise SystemExit(f"The bar is {BAR:.0%}.")


if __name__ == "__main__":
    main()
