"""A `Gpu` that runs the real kernels on the CPU, built by g++ against the headers beside this file."""

import ctypes
import hashlib
import platform
import struct
import subprocess
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sdcli.kernels.cuda.plan.card import GIB, typical_card
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.kernels.cuda.runtime.structs import SOURCE_FOLDER, layout, sources

FOLDER = Path(__file__).parent
BUILD = FOLDER.parents[1] / ".pytest_cache" / "emulator"
FLAGS = ["-std=c++20", "-O1", "-march=native", "-fopenmp-simd", "-fPIC", "-shared", "-w", "-Wno-psabi", "-U_FORTIFY_SOURCE",
         "-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # fmt: skip
GUARD = 256  # bytes on both sides of an allocation

ENTRY = """
#include <fibers.h>
#include "{file}"
using Argument = decltype(emulator::argument_of({name}));
extern "C" int argument_bytes() {{ return sizeof(Argument); }}
extern "C" const char* launch(unsigned x, unsigned y, unsigned z, int threads, unsigned shared, const void* data) {{
  static Argument argument;
  memcpy(&argument, data, sizeof argument);
  return emulator::launch({{x, y, z}}, threads, shared, [](const void*) {{ {name}(argument); }}, nullptr);
}}
"""


@cache
def _fingerprint():
    own = [path.read_bytes() for path in sorted(FOLDER.glob("*.*")) if path.is_file()]
    return hashlib.sha256(b"".join([*own, *sources().values(), platform.node().encode()])).digest()


def _build(source, mode=ctypes.RTLD_LOCAL):
    path = BUILD / f"{hashlib.sha256(_fingerprint() + source.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=BUILD) as folder:
            command = ["g++", *FLAGS, f"-I{FOLDER}", f"-I{SOURCE_FOLDER}", "-xc++", "-", "-o", f"{folder}/built"]
            subprocess.run(command, input=source, text=True, check=True)
            Path(folder, "built").replace(path)
    return ctypes.CDLL(str(path), mode)


@cache
def _fibers():
    return _build('#include "fibers.cpp"', ctypes.RTLD_GLOBAL)


@cache
def _library(kernel):
    library = _build(ENTRY.format(file=kernel.file, name=kernel.name))
    library.launch.restype = ctypes.c_char_p
    assert 0 <= library.argument_bytes() - ctypes.sizeof(layout(kernel.argument)) < 64
    return library


class Emulator:
    def __init__(self, arch, multiprocessors=4):
        """Few multiprocessors make small cases take several waves, and large tiles."""
        self.card = replace(typical_card(arch), name=f"emulated {arch}", multiprocessors=multiprocessors)
        self.allocations = {}
        self.peak_bytes = 0
        self._recording = None
        _fibers()

    def enter(self):
        pass

    def free_bytes(self):
        return 8 * GIB

    def allocate(self, nbytes, on_host=False):
        memory = np.full(nbytes + 3 * GUARD, 0xFF, np.uint8)  # NaN in every format
        start = GUARD + -memory.ctypes.data % GUARD
        self.allocations[memory.ctypes.data + start] = (memory, start, nbytes, on_host)
        self.peak_bytes = max(self.peak_bytes, sum(size for *_, size, host in self.allocations.values() if not host))
        return memory.ctypes.data + start

    def free(self, address, on_host=False):
        self.synchronize()
        assert self.allocations.pop(address)[3] == on_host

    def _do(self, action):
        action() if self._recording is None else self._recording.append(action)

    def copy(self, target, source, nbytes):
        self._do(lambda: ctypes.memmove(target, source, nbytes))

    def copy_aside(self, target, source, nbytes):
        """Spoils its target at once and lands as late as it may, to expose a wrong lifetime at either end."""
        self._do(lambda: ctypes.memset(target, 0xFF, nbytes))
        return lambda: self.copy(target, source, nbytes)

    def prepare(self, kernel):
        _library(kernel)

    def encode_map(self, tensor_map, address):
        _, sizes, strides, box, steps = tensor_map
        assert all(value % 16 == 0 for value in (address, *strides)) and max(box) <= 256 and box[0] == 64
        return struct.pack("8q8i32x", address, *sizes, *strides, *box, *steps)

    def launch(self, launch, argument, early=True):
        assert launch.shared_bytes <= self.card.shared_bytes and max(launch.grid[1:], default=1) < 2**16

        def run():
            grid = (*launch.grid, 1, 1)[:3]
            failure = _library(launch.kernel).launch(*grid, launch.threads, launch.shared_bytes, argument)
            assert failure is None, f"{launch.kernel.name}: {failure.decode()}"

        self._do(run)

    def capture(self, work):
        actions = self._recording = []
        work()
        self._recording = None

        def replay():
            for action in actions:
                action()

        return replay

    def milliseconds(self, work):
        start = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - start)

    def mark(self):
        return lambda: None

    def synchronize(self):
        for memory, start, nbytes, _ in self.allocations.values():
            assert (memory[:start] == 0xFF).all() and (memory[start + nbytes :] == 0xFF).all(), "a stray write"


def emulate(arch, max_bytes=None):
    return CudaBackend(Emulator(arch), max_bytes)
