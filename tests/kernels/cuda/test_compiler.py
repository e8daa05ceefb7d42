"""NVRTC needs no GPU, so every kernel is built for every target here."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from sdcli.kernels import graph as ops
from sdcli.kernels.cuda.plan import choose
from sdcli.kernels.cuda.plan.attention import attend
from sdcli.kernels.cuda.plan.card import typical_card
from sdcli.kernels.cuda.plan.launch import Kernel, View
from sdcli.kernels.cuda.plan.products import multiply
from sdcli.kernels.cuda.plan.tiling import Problem
from sdcli.kernels.cuda.runtime.structs import sources
from sdcli.kernels.errors import DeviceError
from sdcli.kernels.formats import BLOCKS
from sdcli.kernels.graph import Shape

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda12 or cuda13 extra")
from sdcli.kernels.cuda.runtime.compiler import Compiler

ARCHS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"]
# Channels, window, stride and phases.
WINDOWS = [(4, 3, 1, 1), (512, 1, 1, 1), (512, 3, 1, 1), (512, 3, 2, 1), (512, 5, 1, 1), (512, 5, 2, 1), (512, 2, 1, 4)]
SMALL = Kernel.of("join_splits.cu", "join_splits", "Product")


def variants(card):
    """All that the planner can choose, for the head sizes of real networks and the smallest."""
    kernels = {Kernel.of("pack.cu", "pack", "", f"Format::{name}", plain) for name in BLOCKS for plain in (False, True)}
    kernels |= {Kernel.of("elementwise.cu", "convert", "", *pair) for pair in [("half", "float"), ("float", "half")]}
    kernels |= {Kernel.of("pack.cu", "find_gains", "", f"Format::{name}") for name in ("F16", "Q8_0")}
    kernels |= {Kernel.of("norms.cu", "group_affine", "", threads) for threads in (128, 1024)}
    for each in (card, card.with_fp32_sums()):
        for channels, window, stride, phases in WINDOWS:
            x, out = Shape(1, 16 * stride, 16 * stride, channels), Shape(1, 16, 16, 320)
            problem = Problem(x, out, (window, window), stride, phases, 0, window == 1, False, False, False)
            for choice in choose.candidates(each, problem, "auto"):
                views = [View.halves(x)], [], View.halves(out)
                kernels |= {
                    launch.kernel for launch in multiply(each, choice.recast(problem), choice, *views, {}, None)
                }
        for head, heads in [(8, 8), (40, 8), (64, 8), (80, 8), (160, 8), (512, 1)]:
            for queries, keys, causal in [
                (77, 77, head == 64),
                *((n, k, False) for n in (64, 1500, 9000) for k in (77, n)),
            ]:
                q, k = (View.halves(Shape(2, 1, tokens, heads * head)) for tokens in (queries, keys))
                kernels.add(attend(each, ops.Attention(heads, causal), q, k, k, q, None).kernel)
    return sorted(kernels)


def assert_builds(kernels, arch):
    def complaints(kernel):
        binary, log = Compiler(typical_card(arch).arch).compile(kernel)
        assert binary.image.startswith(b"\x7fELF") and binary.symbol in binary.image
        # ptxas reports serialised wgmmas and ignored register counts as mere information.
        return [f"{kernel.name}: {line}" for line in re.findall(r"\(C75\d\d\).*|warning.*", log)]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert not [line for lines in pool.map(complaints, kernels) for line in lines]


@pytest.mark.parametrize("arch", ARCHS)
def test_each_file_builds(arch):
    assert_builds({kernel.file: kernel for kernel in variants(typical_card(arch))}.values(), arch)


@pytest.mark.skipif(not os.environ.get("CI"), reason="takes minutes: set CI=1")
@pytest.mark.parametrize("arch", ARCHS)
def test_each_variant_builds(arch):
    assert_builds(variants(typical_card(arch)), arch)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_cache_rebuilds_itself(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("SDCLI_CACHE", str(tmp_path))
    built = Compiler(75).binary_of(SMALL)
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert Compiler(75).binary_of(SMALL) == built

    monkeypatch.setattr(Compiler, "compile", None)
    assert Compiler(75).binary_of(SMALL) == built


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SDCLI_CACHE", str(tmp_path / "file"))
    assert Compiler(75).binary_of(SMALL).image.startswith(b"\x7fELF")


def test_another_cards_paths_are_built_as_machine_code_for_this_one():
    check = "static_assert(SDCLI_ARCH == 75 && __CUDA_ARCH__ == 900);\n"
    header = check + sources()["ptx.cuh"].decode()
    assert Compiler(75, 90, headers={"ptx.cuh": header}).binary_of(SMALL).image.startswith(b"\x7fELF")
    with pytest.raises(DeviceError, match="static assertion"):
        Compiler(86, 90, headers={"ptx.cuh": header}).binary_of(SMALL)
