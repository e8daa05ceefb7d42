"""Time sdcli and diffusers on the same card, and print the performance page's table.

    python -m benchmarks.compare                                  # the four headline rows
    python -m benchmarks.compare sd1:512x768 vae:512x768 --peers eager
    python -m benchmarks.compare sd1+control:512x512 sdxl+control:1024x1024
    python -m benchmarks.compare sd1+batch:512x512  # 8 pictures at once
    python -m benchmarks.compare sdxl:1024x1024 sdxl+int8:1024x1024  # both against one peer, in fp16
    python -m benchmarks.compare --load times.json --chart docs/speed.svg

Everything warms up at once, since compiling is work for the CPU. Then each is timed alone, on a quiet card.
Our step is `sampling_s` of txt2img over 20 steps, sampler included; the peer's is its UNet call alone.
Our decode is `decode_s` over 8 pictures drawn in turn, and so ends with bytes on the host. `esrgan` is `bench upscale`.
The peer needs torch and diffusers.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import report
from benchmarks.common import ROOT, sdcli

STEPS, PICTURES = 20, 8
HINT = ROOT / "docs" / "pictures" / "cat.webp"
TITLES = {"sd1": "SD 1.5 step", "sdxl": "SDXL step", "vae": "VAE decode", "esrgan": "Real-ESRGAN x4plus"}
TITLES |= {f"{model}+control": f"{TITLES[model]} with a ControlNet" for model in ("sd1", "sdxl")}
TITLES |= {f"{model}+batch": f"{TITLES[model]} for each of {PICTURES} pictures" for model in ("sd1", "sdxl")}
TITLES |= {f"{model}+int8": f"{TITLES[model]} in INT8" for model in ("sd1", "sdxl")}
HEADLINE = ("sd1:512x512", "sdxl:1024x1024", "vae:512x512", "vae:1024x1024")


class Work(NamedTuple):
    network: str
    width: str
    height: str

    def __str__(self) -> str:
        return f"{TITLES[self.network]}, {self.width}x{self.height}"

    @property
    def for_peer(self) -> "Work":
        """The peer stays in fp16."""
        return self._replace(network=self.network.removesuffix("+int8"))


def parse_work(text: str) -> Work:
    if not (match := re.fullmatch(rf"({'|'.join(map(re.escape, TITLES))}):([0-9]+)x([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like {', '.join(HEADLINE)}")
    return Work(*match.groups())


def time_sdcli(work: Work, arch: str, device: str, steps: int = STEPS) -> tuple[float, str]:
    """Milliseconds, and the device's name."""
    options = ["-W", work.width, "-H", work.height, "--device", device, *([] if arch == "native" else ["--arch", arch])]
    if work.network == "esrgan":
        result = sdcli("bench", "upscale", "--conv-method", "auto", *options)
        return result["rows"][0]["ms"], result["device"]
    family, _, addon = work.network.partition("+")
    request: list[object] = ["-m", f"seeded:{family}", "--steps", steps]
    if family == "vae":  # one step for each decode
        request = ["-m", "seeded:sd1", "--steps", 1, "-b", PICTURES, "--batch-size", 1]
    elif addon == "batch":
        request += ["-b", PICTURES, "--batch-size", PICTURES]
    elif addon == "control":
        request += ["--control-net", f"seeded:{family}", "--control-image", HINT]
    elif addon == "int8":
        request += ["--precision", "int8"]
    with TemporaryDirectory() as folder:
        result = sdcli("txt2img", *request, "-p", "a lighthouse", "-s", 0, "-o", folder, *options)
    seconds = result["timings"]["decode_s" if family == "vae" else "sampling_s"]
    return 1000 * seconds / result["steps"], result["device"]


class Peer:
    """A process of peer.py."""

    def __init__(self, python: str, work: Work, mode: str, device: str) -> None:
        self.work, self.mode = work, mode
        command = [python, str(ROOT / "benchmarks" / "peer.py"), *work, mode, device]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def warms_up(self) -> bool:
        assert self.process.stdout
        return self.process.stdout.readline() == "warm\n"

    def times(self) -> dict[str, float]:
        """Empty if it fails."""
        return dict(json.loads(self.process.communicate("go\n")[0] or "{}"))


def warm_up(peers: list[Peer], ours: list[tuple[Work, str]], device: str, limit_s: float) -> list[Peer]:
    """Fills our kernel cache, and returns the peers that were ready in time."""
    with ThreadPoolExecutor(len(peers) + len(ours) or 1) as pool:
        warming = {peer: pool.submit(peer.warms_up) for peer in peers}
        for work, arch in ours:
            pool.submit(time_sdcli, work, arch, device, steps=1)  # a failure shows again when it is timed
        wait(warming.values(), limit_s)
        warm = [peer for peer, future in warming.items() if future.done() and future.result()]
        for peer in peers:
            if peer not in warm:
                print(f"{peer.work}: the {peer.mode} peer failed, or was not warm in {limit_s:g} s", file=sys.stderr)
                peer.process.kill()
    return warm


def measure(options: argparse.Namespace) -> tuple[str, report.Times, bool]:
    """The device's name, the times, and whether all that were asked for are there."""
    times: dict[str, dict[str, float]] = {str(work): {} for work in options.rows}
    device, complete = options.device, True

    def record(work: Work, measured: dict[str, float]) -> None:
        """Shows and saves figures as they come, so that a run which is cut short loses none."""
        times[str(work)] |= measured
        print(f"{work}: {measured}", file=sys.stderr)
        if options.save:
            options.save.write_text(json.dumps({"device": device, "ms": times}, indent=2) + "\n")

    ours = [(work, arch) for arch in options.archs for work in options.rows]
    theirs = dict.fromkeys(work.for_peer for work in options.rows)
    peers = [Peer(options.peer_python, work, mode, options.device) for work in theirs for mode in options.peers]
    try:
        warm = warm_up(peers, ours, options.device, options.warm_up_limit)
        for peer in warm:
            measured = peer.times()
            for work in options.rows:
                if work.for_peer == peer.work:
                    record(work, measured)
        complete = all(mode in row for row in times.values() for mode in options.peers)
    finally:
        for peer in peers:
            peer.process.kill()
    for work, arch in ours:
        try:
            runs = [time_sdcli(work, arch, options.device) for _ in range(options.repeats)]
        except subprocess.CalledProcessError:  # it has said why
            complete = False
            continue
        device = runs[0][1] if arch == options.archs[0] else device
        record(work, {"sdcli" if arch == "native" else f"sdcli --arch {arch}": median(ms for ms, _ in runs)})
    return device, times, complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        type=parse_work,
        default=[*map(parse_work, HEADLINE)],
        help="sd1, sdxl, vae or esrgan, and a size",
    )
    add("--peers", nargs="*", choices=("eager", "compiled"), default=["eager", "compiled"], help="default: both")
    add("--archs", nargs="*", default=["native"], help="our kernels; default: native")
    add("--repeats", type=int, choices=range(1, 10), default=1, metavar="N", help="runs of sdcli, for a median")
    add("--warm-up-limit", type=float, default=300, metavar="S", help="drop a peer that takes longer; default: 300")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu goes with --archs native")
    add("--peer-python", default=sys.executable, metavar="PATH", help="an interpreter with torch and diffusers")
    add("--save", type=Path, metavar="JSON", help="write the times")
    add("--load", type=Path, metavar="JSON", help="report saved times, and run nothing")
    add("--chart", type=Path, metavar="SVG", help="draw the ratios")
    options = parser.parse_args()

    if options.load:
        saved = json.loads(options.load.read_text())
        device, times, complete = saved["device"], saved["ms"], True
    else:
        device, times, complete = measure(options)
    print(f"{device}\n\n{report.table(times)}")
    if options.chart:
        options.chart.write_text(report.chart(times, device))
    sys.exit(0 if complete else "Some figures are missing: see above.")


if __name__ == "__main__":
    main()
