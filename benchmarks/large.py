"""Large decodes under a cap, beside the same decode with no cap, and the planned memory beside the driver's count.

    python -m benchmarks.large [SIDE:GIB ...]

The latent is half dark and half bright, which a decoder that normalised each part by itself would show at once.
"""

import sys
from time import perf_counter

import numpy as np
from cupy.cuda.runtime import memGetInfo

from benchmarks.common import as_bytes, markdown
from sdcli.kernels.backend import Stage
from sdcli.kernels.cuda.plan.card import GIB, MIB
from sdcli.kernels.cuda.runtime.context import open_context
from sdcli.kernels.cuda.runtime.driver import Driver
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.models.load import load_model


def decode(driver: Driver, stage: Stage, latent: np.ndarray, cap: float | None) -> tuple[np.ndarray, list[str]]:
    backend, free = CudaBackend(driver, cap and int(cap * GIB)), memGetInfo()[0]
    plan = backend.plan({"decode": stage})
    program, array = backend.load(plan).programs["decode"], backend.upload(latent)
    program(latent=array)
    backend.synchronize()
    start = perf_counter()
    picture = program(latent=array)["picture"]
    backend.synchronize()
    seconds, used = perf_counter() - start, free - memGetInfo()[0]
    values = as_bytes(backend.download(picture))
    del picture, array  # before the back end goes, so that it frees them
    sizes = (f"{nbytes / MIB:,.0f}" for nbytes in (plan.memory.peak, used, plan.memory.host))
    return values, [f"{cap or 'none'}", f"{seconds:.3f}", f"{stage.graph.flop / seconds / 1e12:.0f}", *sizes]


def main() -> None:
    driver, model, rows = Driver(open_context(0), None), load_model("seeded:sd1"), []
    for case in sys.argv[1:] or ["2048:0.5", "4096:2"]:
        side, cap = int(case.partition(":")[0]), float(case.partition(":")[2])
        latent = np.random.default_rng(0).standard_normal((1, side // 8, side // 8, 4), np.float32)
        latent += np.where(np.arange(side // 8) < side // 16, -1.5, 1.5)[:, None, None]
        stage = Stage(model.decoder_graph(side, side))
        (whole, first), (capped, second) = (decode(driver, stage, latent, limit) for limit in (None, cap))
        difference = f"{np.abs(whole - capped).max():.0f}/255"
        rows += [[f"{side}x{side}", *first, ""], [f"{side}x{side}", *second, difference]]
    titles = [
        "Decode",
        "Cap, GiB",
        "Seconds",
        "TFLOP/s",
        "Planned MiB",
        "Driver's MiB",
        "Host MiB",
        "Largest difference",
    ]
    print(f"{driver.card.name}\n\n{markdown(titles, rows)}")


if __name__ == "__main__":
    main()
