"""NVRTC needs no GPU, so the kernels are built for every target here."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest

from sdcli.bench.check import ARRAY_OPERATIONS
from sdcli.bench.variants import cases
from sdcli.kernels.cuda.plan.card import typical_card
from sdcli.kernels.cuda.plan.launch import Kernel
from sdcli.kernels.cuda.runtime.structs import sources
from sdcli.kernels.errors import DeviceError

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda12 or cuda13 extra")
from cuda.pathfinder import find_nvidia_binary_utility

from sdcli.kernels.cuda.runtime.compiler import Compiler

ARCHS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"]
SMALL = Kernel.of("join_splits.cu", "join_splits", "Product", 2)


def variants(card):
    return sorted(set(ARRAY_OPERATIONS).union(*(case.kernels for case in cases(card))))


def main_loops(image):
    """The machine code of each loop that multiplies matrices, and stores no result."""
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(image)
        code = subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), "-c", file.name], text=True)
    loops = [code[code.index(f"{jump[1]}:") : jump.end()] for jump in re.finditer(r"BRA.*`\((\.L_x_\d+)\)", code)]
    return [loop for loop in loops if re.search(r"\b[HI]G?MMA\b", loop) and "STG" not in loop]


def assert_builds(kernels, arch, checks_spills=False):
    def complaints(kernel):
        binary, log = Compiler(typical_card(arch).arch).compile(kernel)
        assert binary.image.startswith(b"\x7fELF") and binary.symbol in binary.image
        # ptxas reports serialised wgmmas and ignored register counts as mere information.
        lines = re.findall(r"\(C75\d\d\).*|warning.*", log)
        if checks_spills and re.search(r"[1-9]\d* bytes (stack frame|spill)", log):
            lines += ["a main loop spills" for loop in main_loops(binary.image) if re.search("LDL|STL", loop)]
        return [f"{kernel.name}: {line}" for line in lines]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert not [line for lines in pool.map(complaints, kernels) for line in lines]


@pytest.mark.parametrize("arch", ARCHS)
def test_each_file_builds(arch):
    assert_builds({kernel.file: kernel for kernel in variants(typical_card(arch))}.values(), arch)


@pytest.mark.skipif(not os.environ.get("CI"), reason="takes minutes, and needs nvdisasm, of the lint extra: set CI=1")
@pytest.mark.parametrize("arch", ARCHS)
def test_each_variant_builds(arch):
    """The many variants of pack.cu are the same for every target, so the targets share them out."""
    kernels = variants(typical_card(arch))
    packings = [kernel for kernel in variants(typical_card(ARCHS[0])) if kernel.file == "pack.cu"]
    share = set(packings[ARCHS.index(arch) :: len(ARCHS)])
    assert_builds(set(kernels) - set(packings) | share, arch, checks_spills=True)


@pytest.mark.skipif(not os.environ.get("CI"), reason="needs nvdisasm, of the lint extra: set CI=1")
def test_a_spill_in_a_main_loop_is_noticed():
    cramped = Kernel.of(
        "product_portable.cu", "product_portable", "Product", 128, 128, "Form::gathered", "Math::half_sums", 1, 2, 4
    )
    with pytest.raises(AssertionError, match="a main loop spills"):
        assert_builds([cramped], "sm_86", checks_spills=True)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_cache_rebuilds_itself(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("SDCLI_CACHE", str(tmp_path))
    built = Compiler(75).binary_of(SMALL)
    assert Compiler(75).has(SMALL) and not Compiler(86).has(SMALL)
    (path,) = (tmp_path / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert not Compiler(75).has(SMALL)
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
