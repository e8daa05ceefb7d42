"""Our best convolution method beside cuDNN, on the ten CONV_2D shapes of ggml's test-backend-ops.

    python -m benchmarks.convolutions

cuDNN runs in fp16 through torch, with its own search for an algorithm, in the faster of the two layouts. A CUDA graph
of repeated launches keeps Python out of its time.
"""

import argparse
from statistics import geometric_mean

import torch

from benchmarks.common import markdown, sdcli
from benchmarks.peer import as_cuda_graph, median_ms, noise
from sdcli.bench.cases import CONV_2D, METHODS, Convolution

LAUNCHES = 20


def torch_us(shape: Convolution, layout: torch.memory_format, device: str) -> float:
    x = noise(device, shape.batch, shape.inputs, shape.side, shape.side).contiguous(memory_format=layout)
    weight = noise(device, shape.outputs, shape.inputs, shape.window, shape.window).contiguous(memory_format=layout)

    def call() -> torch.Tensor:
        return torch.nn.functional.conv2d(x, weight)

    call()  # the search for an algorithm cannot be captured
    if device == "cuda":
        return 1000 * median_ms(as_cuda_graph(call, LAUNCHES), device) / LAUNCHES
    return 1000 * median_ms(call, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", metavar="sm_XX", help="our kernels; default: the card's own")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True

    arch = ["--arch", options.arch] if options.arch else []
    result = sdcli("bench", "kernels", "--only", "conv2d", "--device", options.device, *arch)
    measured = {row["case"]: row["us"] for row in result["rows"]}
    rows, ratios = [], []
    for shape in CONV_2D:
        ours = [measured[f"{shape.name}, {method}"] for method in METHODS]
        peer = min(torch_us(shape, layout, options.device) for layout in (torch.channels_last, torch.contiguous_format))
        ratios.append(peer / min(ours))
        cells = [f"**{us:.1f}**" if us == min(ours) else f"{us:.1f}" for us in ours]
        rows.append([shape.name, *cells, f"{peer:.1f}", f"{ratios[-1]:.2f}x"])
    library = "cuDNN" if options.device == "cuda" else "torch"
    print(f"{result['device']}\n")
    print(markdown(["Images, window, channels; in microseconds", *METHODS, library, "Speed of our best"], rows))
    print(f"\nGeometric mean: {geometric_mean(ratios):.2f}x the speed of {library}.")


if __name__ == "__main__":
    main()
