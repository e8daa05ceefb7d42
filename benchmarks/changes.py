"""Seconds that a change costs a loaded model, as JSON. `everyday` runs this in each checkout, so it keeps to 0.1.0's API.

python benchmarks/changes.py MODEL [LORA_FOLDER]
"""

import json
import sys
from time import perf_counter

import sdcli

SHORT, LONG = "a lighthouse", "a lighthouse, " * 30


def main(model: str, loras: str | None = None) -> None:
    engine = sdcli.load(model, lora_model_dir=loras or ".")
    side = engine.settle(sdcli.Request(prompt=SHORT)).width or 0

    def more(prompt: str, width: int = side, height: int = side) -> float:
        """Than the same request takes when it is repeated."""
        request, marks = sdcli.Request(prompt=prompt, width=width, height=height, steps=1, seed=0), [perf_counter()]
        for _ in range(2):
            engine.generate(request)
            marks.append(perf_counter())
        return 2 * marks[1] - marks[0] - marks[2]

    more(SHORT)
    times = {
        "A new size": [
            more(SHORT, side * across // 8, side * down // 8) for across, down in ((6, 10), (9, 7), (10, 10))
        ],
        "A new prompt length": [more(LONG * repeats) for repeats in (1, 2, 3)],
    }
    if loras:
        more(SHORT)
        times["A LoRA after none"] = [more(f"{SHORT} <lora:style:1>")]
        times["Another strength"] = [more(f"{SHORT} <lora:style:{strength}>") for strength in (0.3, 0.6, 0.9)]
        times["Going back to none"] = [more(SHORT)]
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
