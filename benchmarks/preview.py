"""What `--preview` adds to the sampling time. Runs with and without it take turns.

python -m benchmarks.preview [MODEL [SIDE]]
"""

import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import sdcli
from sdcli.pipeline.preview import PreviewFile

ROUNDS = 15


class CountedPreviews(PreviewFile):
    frames = 0

    def _write(self, estimate):
        self.frames += 1
        super()._write(estimate)


def main(model: str = "seeded:sd1", side: str = "512") -> None:
    engine = sdcli.load(model)
    request = sdcli.Request(prompt="a lighthouse", width=int(side), height=int(side), steps=20, seed=0)
    engine.generate(request).pictures[0].record()
    plain, previewed, frames = [], [], []
    with TemporaryDirectory() as folder:
        for _ in range(ROUNDS):
            plain.append(engine.generate(request).report.timings["sampling_s"])
            with CountedPreviews(Path(folder, "preview.png"), engine.model.family.name, print) as preview:
                previewed.append(engine.generate(request, listen=preview).report.timings["sampling_s"])
            frames.append(preview.frames)
    without, with_it = 1000 * median(plain), 1000 * median(previewed)
    print(f"{engine.device.backend.name}, {side}x{side}: 20 steps take {without:.1f} ms, and {with_it:.1f} ms with")
    print(f"--preview ({with_it / without:.3f}x), which writes {median(frames)} frames. Medians of {ROUNDS} runs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
