"""The text of `bench`'s results, from the rows of its JSON."""

from collections.abc import Sequence
from typing import Any

from sdcli.commands.console import table, wrapped

Row = dict[str, Any]

_METHODS = {
    "auto": "the planner picks one of the three methods for each layer",
    "im2col": "copies all patches into a matrix, then multiplies it",
    "direct": "reads each tile of the picture once, for all taps of the window",
    "implicit": "a matrix product that gathers its patches as it goes",
}
_FLOOR = "floor is the least time that the device's peak rates allow, and estimate is the planner's."


def rate(value: float | None) -> str:
    return "" if not value else f"{value:.3f}" if value < 10 else f"{value:.0f}"


def comparison(rows: Sequence[Row]) -> str:
    winner = min(rows, key=lambda row: row["ms"])

    def verdict(row: Row) -> str:
        if row is winner:
            return "fastest" if rows[1:] else ""
        return "a tie" if row["ms"] - winner["ms"] <= (row["spread_ms"] or 0) + (winner["spread_ms"] or 0) else ""

    cells = [
        [
            row["conv_method"],
            f"{row['ms']:,.2f}",
            "one run" if row["spread_ms"] is None else f"±{row['spread_ms'] / row['ms']:.1%}",
            f"{row['relative']:.2f}x",
            rate(row["tflops"]),
            f"{row['scratch_mib']:,.0f}",
            verdict(row),
        ]
        for row in rows
    ]
    lines = [table(["method", "ms", "spread", "relative", "TFLOP/s", "scratch MiB", ""], cells), ""]
    for row in rows:
        lines.append(f"{row['conv_method']:<10}{_METHODS[row['conv_method']]}")
        lines += [f"{'':<10}given up: {phrase}" for phrase in row["concessions"]]
    return "\n".join(lines)


def profile_tables(layers: Sequence[Row]) -> str:
    """The sum for each method, and then each layer."""

    def total(group: Sequence[Row], key: str = "ms") -> float:
        return float(sum(layer[key] for layer in group))

    def figures(group: Sequence[Row]) -> list[str]:
        ms = total(group)
        times = [f"{total(group, key):.4f}" for key in ("ms", "floor_ms", "estimate_ms")]
        return [f"{ms / total(layers):.1%}", *times, rate(total(group, "flop") / ms / 1e9 if ms else None)]

    by_method: dict[str, list[Row]] = {}
    for layer in layers:
        by_method.setdefault(layer["method"], []).append(layer)
    groups = [*sorted(by_method.items(), key=lambda item: -total(item[1])), ("all", list(layers))]
    header = ["share", "ms", "floor", "estimate", "TFLOP/s"]
    sums = table(["method", "layers", *header], [[name, str(len(group)), *figures(group)] for name, group in groups])
    costliest = sorted(layers, key=lambda layer: -layer["ms"])
    each = table(["method", *header], [[layer["method"], *figures([layer])] for layer in costliest]).splitlines()
    # Names and details are long, so they go under each layer's figures.
    listing = [
        f"{line}\n  {x['name']}: {x['detail']}".rstrip(": ") for line, x in zip(each[1:], costliest, strict=True)
    ]
    return "\n".join([sums, "", wrapped(_FLOOR), "", each[0], *listing])
