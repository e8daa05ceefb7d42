"""Builds kernels with NVRTC, and keeps the binaries on disk."""

import hashlib
from functools import cache
from typing import Any, NamedTuple

from cuda.bindings import nvrtc
from sdcli.kernels.cache import cached
from sdcli.kernels.cuda.plan.launch import Kernel
from sdcli.kernels.cuda.runtime.structs import sources
from sdcli.kernels.errors import DeviceError

FLAGS = ("-std=c++17", "-default-device", "--ptxas-options=-v")


class Binary(NamedTuple):
    symbol: bytes
    image: bytes  # machine code, or PTX for the driver to finish


def target_of(arch: int, native: bool = True) -> str:
    return "sm_90a" if arch == 90 else f"sm_{arch}" if native else f"compute_{arch}"


def wgmma_header() -> str:
    """wgmma(d, a, b, accumulate). With `a` in registers, `b` is read transposed: that form serves attention's values."""
    lines = ["#pragma once"]
    for count in range(4, 129, 4):
        sums = ", ".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        b, flag, *a = (f"%{count + i}" for i in range(6))
        for parameter, operand, inputs, transposes in (
            ("u64 a", a[0], '"l"(a)', "0, 0"),
            ("const u32 (&a)[4]", "{" + ", ".join(a) + "}", ", ".join(f'"r"(a[{i}])' for i in range(4)), "1"),
        ):
            lines.append(
                f"DEVICE void wgmma(float (&d)[{count}], {parameter}, u64 b, int accumulate) {{ asm volatile("
                f'"{{ .reg .pred p; setp.ne.b32 p, {flag}, 0; wgmma.mma_async.sync.aligned.m64n{2 * count}k16'
                f'.f32.f16.f16 {{{sums}}}, {operand}, {b}, p, 1, 1, {transposes}; }}"'
                f' : {outputs} : "l"(b), "r"(accumulate), {inputs}); }}'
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


def compile_kernel(kernel: Kernel, target: str, *flags: str) -> tuple[Binary, str]:
    """Also gives the log, with the registers and spills."""
    files = _files()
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
        options = [flag.encode() for flag in (f"-arch={target}", *FLAGS, *flags)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise DeviceError(f"{kernel.name} does not build for {target}: {log.strip()}")
        symbol = _checked(nvrtc.nvrtcGetLoweredName(program, expression))
        return Binary(symbol, read("PTX" if target.startswith("compute") else "CUBIN")), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def binary_of(kernel: Kernel, target: str, *flags: str) -> Binary:
    key = (_fingerprint(), kernel.name, target, FLAGS, flags)
    stored = cached("kernels", key, lambda: b"\0".join(compile_kernel(kernel, target, *flags)[0]))
    return Binary(*stored.split(b"\0", 1))
