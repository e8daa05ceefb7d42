"""Reading a 12-megapixel JPEG and writing PNGs, here and in another checkout. It needs no GPU.

python benchmarks/pictures.py OTHER_CHECKOUT PICTURE...

The JPEG is made from the first picture, enlarged, with a sensor's grain.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from timeit import repeat

import numpy as np
from PIL import Image


def measure(photograph: str, *pictures: str) -> dict[str, str]:
    """In the checkout that is the current folder."""
    sys.path.insert(0, "")
    import sdcli
    from sdcli.pictures.formats import encode

    def milliseconds(work) -> str:
        return f"{1000 * min(repeat(work, number=1, repeat=9)):.0f} ms"

    engine, request = sdcli.load("demo", device="cpu"), sdcli.Request(init_img=photograph, width=768, strength=0)
    rows = {f"a JPEG of {Path(photograph).stat().st_size / 1e6:.1f} MB": milliseconds(lambda: engine.generate(request))}
    for path in map(Path, pictures):
        image = Image.fromarray(np.asarray(Image.open(path).convert("RGB")))
        time = milliseconds(lambda image=image: encode(image, ".png", None))
        rows[f"{path.name}, {image.width}x{image.height}"] = f"{time}, {len(encode(image, '.png', None)) // 1000} kB"
    return rows


def main(other: str, *pictures: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        levels = np.asarray(Image.open(pictures[0]).convert("RGB").resize((4032, 3024)), np.float32)
        levels = levels + np.random.default_rng(0).normal(0, 4, (3024, 4032, 1))
        Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(f"{folder}/photograph.jpg", quality=92)
        paths = [Path(each).absolute() for each in (__file__, f"{folder}/photograph.jpg", *pictures)]
        command = [sys.executable, paths[0], "--measure", *paths[1:]]
        theirs, ours = (json.loads(subprocess.check_output(command, cwd=each)) for each in (other, paths[0].parents[1]))
    for name in ours:
        print(f"{name:<32}other: {theirs[name]:<20}here: {ours[name]}")


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
