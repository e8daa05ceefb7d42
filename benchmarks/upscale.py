"""A large picture through `sdcli upscale` under a cap, beside the same with no cap.

    python -m benchmarks.upscale [SIDE [GIB [MODEL [OPTION ...]]]]

The default is 2048 1 seeded:x4plus.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageChops

from benchmarks.common import markdown, sdcli


def main(side: str = "2048", cap: str = "1", model: str = "seeded:x4plus", *options: str) -> None:
    Image.MAX_IMAGE_PIXELS = None
    noise = np.random.default_rng(0).integers(0, 256, (int(side) // 4, int(side) // 4, 3), np.uint8)
    rows, pictures = [], []
    with TemporaryDirectory() as folder:
        Image.fromarray(noise).resize((int(side), int(side))).save(source := Path(folder, "in.png"))
        for limit in ("0", cap):
            run = sdcli("upscale", "-i", source, "-o", folder, "--upscale-model", model, "--max-vram", limit, *options)
            pictures.append(Image.open(run["images"][0]["path"]).convert("RGB"))
            seconds = (f"{run['timings'][name]:.2f}" for name in ("upscale_s", "total_s"))
            sizes = (f"{run['memory'][name]:,.0f}" for name in ("peak_mib", "host_mib"))
            rows.append(["none" if limit == "0" else limit, *seconds, *sizes])
    print(f"{run['device']}: {model} from {side}x{side}\n")
    print(markdown(["Cap, GiB", "Upscale, s", "Command, s", "Card MiB", "Pinned MiB"], rows))
    levels, largest = pictures[0].convert("L").histogram(), np.asarray(ImageChops.difference(*pictures)).max()
    print(f"\nLargest difference: {largest}/255. Black or white: {(levels[0] + levels[255]) / sum(levels):.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
