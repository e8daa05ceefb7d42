"""Builds kernels with NVRTC, and keeps the binaries on disk."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from sdcli.kernels.cache import cached, recall
from sdcli.kernels.cuda.plan.launch import Kernel
from sdcli.kernels.cuda.runtime.structs import sources
from sdcli.kernels.errors import DeviceError

FLAGS = ("-std=c++20", "-default-device", "--ptxas-options=-v")


class Binary(NamedTuple):
    symbol: bytes
    image: bytes  # a cubin


def wgmma_header() -> str:
    """wgmma(d, a, b, accumulate), with `a` in shared memory or in registers; and wgmma_transposed, which reads `b` so."""
    lines = ["#pragma once"]
    for count in range(4, 129, 4):
        sums = ", ".join(f"%{i}" for i in range(count))
        b, flag, *a = (f"%{count + i}" for i in range(6))
        in_shared = "u64 a", a[0], '"l"(a)'
        in_registers = "const u32 (&a)[4]", "{" + ", ".join(a) + "}", ", ".join(f'"r"(a[{i}])' for i in range(4))
        halves, integers = ("float", "f", "k16.f32.f16.f16"), ("int", "r", "k32.s32.s8.s8")
        for name, (total, constraint, types), (parameter, operand, inputs), options in (
            ("wgmma", halves, in_shared, ", 1, 1, 0, 0"),
            ("wgmma", halves, in_registers, ", 1, 1, 0"),
            ("wgmma_transposed", halves, in_registers, ", 1, 1, 1"),
            *[("wgmma", integers, in_shared, "")] * (count % 16 == 0),
        ):
            outputs = ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
            lines.append(
                f"DEVICE void {name}({total} (&d)[{count}], {parameter}, u64 b, int accumulate) {{ asm volatile("
                f'"{{ .reg .pred p; setp.ne.b32 p, {flag}, 0; wgmma.mma_async.sync.aligned.m64n{2 * count}{types}'
                f' {{{sums}}}, {operand}, {b}, p{options}; }}" : {outputs} : "l"(b), "r"(accumulate), {inputs}); }}'
            )
    return "\n".join(lines)


def compiler_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:  # the library is missing
        raise DeviceError("NVRTC is missing: install sdcli with its cuda12 or cuda13 extra") from error
    return major, minor


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"the kernel compiler failed with {result[0].name}")
    return result[-1]


@cache
def _files() -> dict[str, bytes]:
    return sources() | {"wgmma.cuh": wgmma_header().encode()}


@cache
def _fingerprint() -> bytes:
    """Of the compiler and all sources."""
    return hashlib.sha256(repr(compiler_version()).encode() + b"".join(_files().values())).digest()


@dataclass(frozen=True)
class Compiler:
    """It always gives machine code: a driver cannot finish the PTX of an NVRTC newer than itself."""

    arch: int  # whose paths the sources take, by the macro SDCLI_ARCH
    machine: int = 0  # the card that runs them, if that is another
    flags: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)  # by file name, in place of ours or besides them

    @property
    def options(self) -> list[str]:
        target = "sm_90a" if self.arch == 90 else f"sm_{self.machine or self.arch}"
        return [f"-arch={target}", f"-DSDCLI_ARCH={self.arch}", *FLAGS, *self.flags]

    def _key(self, kernel: Kernel) -> object:
        return _fingerprint(), kernel.name, self.options, self.headers

    def has(self, kernel: Kernel) -> bool:
        return recall("kernels", self._key(kernel)) is not None

    def binary_of(self, kernel: Kernel) -> Binary:
        return Binary(
            *cached("kernels", self._key(kernel), lambda: b"\0".join(self.compile(kernel)[0])).split(b"\0", 1)
        )

    def compile(self, kernel: Kernel) -> tuple[Binary, str]:
        """Also gives the log, with the registers and spills."""
        files = _files() | {name: text.encode() for name, text in self.headers.items()}
        headers = {name.encode(): text for name, text in files.items() if name.endswith(".cuh")}
        created = nvrtc.nvrtcCreateProgram(
            files[kernel.file], kernel.file.encode(), len(headers), [*headers.values()], [*headers]
        )
        program, expression = _checked(created), kernel.name.encode()

        def read(what: str) -> bytes:
            data = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
            _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
            return bytes(data)

        try:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression))
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(self.options), [*map(str.encode, self.options)])
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise DeviceError(f"{kernel.name} does not build for sm_{self.arch}: {log.strip()}")
            return Binary(_checked(nvrtc.nvrtcGetLoweredName(program, expression)), read("CUBIN")), log
        finally:
            nvrtc.nvrtcDestroyProgram(program)
