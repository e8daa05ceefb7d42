"""A `Gpu` that runs the real kernels on the CPU, built by g++ against the headers beside this file."""

import ctypes
import hashlib
import platform
import struct
import subprocess
import time
import weakref
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sdcli.kernels.cuda.plan.card import GIB, typical_card
from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.kernels.cuda.runtime.structs import SOURCE_FOLDER, layout, sources
from sdcli.kernels.errors import PinningFailed

FOLDER = Path(__file__).parent
BUILD = FOLDER.parents[1] / ".pytest_cache" / "emulator"
FLAGS = ["-std=c++20", "-O1", "-march=native", "-fopenmp-simd", "-fPIC", "-shared", "-w", "-Wno-psabi", "-U_FORTIFY_SOURCE",
         "-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # fmt: skip
GUARD = 256  # bytes on both sides of an allocation

ENTRY = """
#define SDCLI_ARCH {arch}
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


def _compile(source, suffix, *options):
    path = BUILD / f"{hashlib.sha256(_fingerprint() + source.encode()).hexdigest()[:24]}{suffix}"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=BUILD) as folder:
            Path(folder, "source").write_text(source)
            command = ["g++", *FLAGS, f"-I{FOLDER}", f"-I{SOURCE_FOLDER}", *options, "source", "-o", "built"]
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "built").replace(path)
    return path


def _build(source, mode=ctypes.RTLD_LOCAL):
    precompiled = _compile("#include <cmath>", ".gch", "-c", "-xc++-header")  # or it takes a quarter of each build
    return ctypes.CDLL(str(_compile(source, ".so", "-include", precompiled.with_suffix(""), "-xc++")), mode)


@cache
def _fibers():
    return _build('#include "fibers.cpp"', ctypes.RTLD_GLOBAL)


@cache
def _library(kernel, arch):
    """Kernels that are the same for every card are built once."""
    arch = arch if kernel.file.startswith(("product", "join", "attention")) else 75
    library = _build(ENTRY.format(file=kernel.file, name=kernel.name, arch=arch))
    library.launch.restype = ctypes.c_char_p
    assert 0 <= library.argument_bytes() - ctypes.sizeof(layout(kernel.argument)) < 64
    return library


class Allocation:
    """Between guards, and NaN in every format."""

    def __init__(self, size, on_host):
        self.size, self.on_host = size, on_host
        memory = np.full(size + 3 * GUARD, 0xFF, np.uint8)
        start = GUARD + -memory.ctypes.data % GUARD
        self.ptr, self._guards = memory.ctypes.data + start, (memory[:start], memory[start + size :])

    @property
    def __array_interface__(self):
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.ptr, False)}

    def check_guards(self):
        assert all((guard == 0xFF).all() for guard in self._guards), "a stray write"


class Emulator:
    def __init__(self, arch, multiprocessors=4):
        """Few multiprocessors make small cases take several waves, and large tiles."""
        self.card = replace(typical_card(arch), name=f"emulated {arch}", multiprocessors=multiprocessors)
        self.allocations = weakref.WeakSet()
        self.peak_bytes, self.total_bytes, self.pinnable_bytes = 0, 8 * GIB, 8 * GIB
        self._recording = None
        _fibers()

    def enter(self):
        pass

    def free_bytes(self):
        return self.total_bytes - self.held_bytes()

    def held_bytes(self, on_host=False):
        return sum(allocation.size for allocation in self.allocations if allocation.on_host == on_host)

    def allocate(self, nbytes, on_host=False):
        if on_host and self.held_bytes(on_host) + nbytes > self.pinnable_bytes:
            raise PinningFailed("the host cannot pin that much")
        self.allocations.add(allocation := Allocation(nbytes, on_host))
        self.peak_bytes = max(self.peak_bytes, self.held_bytes())
        return allocation

    def pin(self, nbytes):
        return self.allocate(nbytes, on_host=True)

    def empty(self, shape):
        return np.asarray(self.allocate(4 * prod(shape))).view(np.float32).reshape(shape)

    def address_of(self, array):
        assert array.flags.c_contiguous
        return array.ctypes.data

    def free_idle_arrays(self):
        pass

    def _do(self, action):
        action() if self._recording is None else self._recording.append(action)

    def copy(self, target, source, nbytes):
        self._do(lambda: ctypes.memmove(target, source, nbytes))

    def prefetch(self, target, source, nbytes):
        """Spoils its target at once and lands as late as it may, to expose a wrong lifetime at either end."""
        self._do(lambda: ctypes.memset(target, 0xFF, nbytes))
        return lambda: self.copy(target, source, nbytes)

    def has_built(self, kernel):
        return False

    def prepare(self, kernel):
        _library(kernel, self.card.arch)

    def encode_map(self, tensor_map, address):
        _, sizes, strides, box, steps, corners = tensor_map
        assert all(value % 16 == 0 for value in (address, *strides)) and max(box) <= 256 and box[0] in (32, 64)
        assert all(-128 <= corner < 128 for corner in corners)
        return struct.pack("8q13i12x", address, *sizes, *strides, *box, *steps, bool(corners), *corners or [0] * 4)

    def launch(self, launch, argument, early=True):
        assert launch.shared_bytes <= self.card.shared_bytes and max(launch.grid[1:], default=1) < 2**16

        def run():
            grid = (*launch.grid, 1, 1)[:3]
            failure = _library(launch.kernel, self.card.arch).launch(
                *grid, launch.threads, launch.shared_bytes, argument
            )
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

    def record_event(self):
        return lambda: None

    def synchronize(self):
        for allocation in self.allocations:
            allocation.check_guards()


def emulate(arch, max_bytes=None):
    return CudaBackend(Emulator(arch), max_bytes)
