"""Whole pictures from `demo` in int8 against fp32: each of its 16 subjects, at its default settings.

    python -m benchmarks.int8_pictures [--device cuda] [--sheet docs/pictures/int8.webp]

The fp32 side always runs on the CPU. There int8 takes every eligible layer, and on a card those that its planner chooses.
"""

import argparse
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import markdown, psnr
from sdcli import Report, Request, load
from sdcli.pictures.sheet import ContactSheet

SUBJECTS = "cat dog fox panda frog penguin owl fish apple banana strawberry pizza rocket car house cactus"
COLOURS = "red orange yellow green blue purple white black"
MEDIAN_DB = 37
SHOWN, SHOWN_SIDE = 8, 128


def draw(device: str, precision: str) -> tuple[dict[str, Image.Image], Report]:
    pairs, report = list(zip(SUBJECTS.split(), cycle(COLOURS.split()))), Report()
    requests = [
        Request(prompt=f"a {subject} on a {colour} background", seed=seed, precision=precision)
        for seed, (subject, colour) in enumerate(pairs)
    ]
    images = [outcome.picture(report).image for outcome in load("demo", device=device).stream_many(requests)]
    return dict(zip(SUBJECTS.split(), images, strict=True)), report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="of the int8 side")
    parser.add_argument("--sheet", type=Path, help="write the pairs that differ most, side by side")
    parser.add_argument("--shown", type=int, default=SHOWN, help="pairs on the sheet")
    given = parser.parse_args()

    (exact, _), (rounded, report) = draw("cpu", "fp32-sums"), draw(given.device, "int8")
    figures = {name: psnr(np.asarray(rounded[name], float) - np.asarray(exact[name])) for name in exact}
    ranked, median = sorted(figures, key=figures.__getitem__), np.median([*figures.values()])
    cells = [f"{figures[ranked[0]]:.1f}", f"{median:.1f}", f"{figures[ranked[-1]]:.1f}"]
    header = ["Device", "INT8 layers", "Worst, dB", "Median, dB", "Best, dB"]
    print(markdown(header, [[report.device, str(report.int8_layers), *cells]]))
    if given.sheet:
        shown = ranked[: given.shown]
        sheet = ContactSheet(2 * len(shown), [f"{name}, {figures[name]:.0f} dB" for name in shown], ["fp32", "int8"])
        for image in (side[name] for side in (exact, rounded) for name in shown):
            sheet.add(image.resize((SHOWN_SIDE, SHOWN_SIDE), Image.Resampling.LANCZOS))
        sheet.image.save(given.sheet, quality=90)
    if median < MEDIAN_DB:
        raise SystemExit(f"The bar is {MEDIAN_DB} dB at the median.")


if __name__ == "__main__":
    main()
