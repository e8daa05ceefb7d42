"""A Hopper card held to a GeForce's matrix rates, and to the blocks that fit one of its multiprocessors.

Each matrix instruction is followed by idle ones, which multiply by zero, and each launch's shared memory is padded.
Memory, L2, the issue of other instructions and the number of multiprocessors stay the Hopper card's.
"""

import struct
from dataclasses import replace
from statistics import median

import numpy as np

from sdcli.kernels.cuda.plan.card import KIB
from sdcli.kernels.cuda.plan.launch import Kernel, Launch
from sdcli.kernels.cuda.runtime.context import open_context
from sdcli.kernels.cuda.runtime.driver import Driver
from sdcli.kernels.cuda.runtime.structs import sources

CLOCKS = {"float": 32, "u32": 16, "int": 16}  # of one scheduler: m16n8k16 with fp32 and fp16 sums, and int8's m16n8k32
HOPPER_SHARED_BYTES = 228 * KIB
LOOPS, CHAINS = 4000, 8

BRAKES = """
DEVICE void idle8(u32* d, u32 a0, u32 a1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1]) : "r"(a0), "r"(a1), "r"(0));
}
DEVICE void idle16(u32* d, const u32 (&a)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %6}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(0));
}
DEVICE void idle8(float* d, u32 a0, u32 a1) { free_mma(d, a0, a1, 0); }
DEVICE void idle16(float* d, const u32 (&a)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %8}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(0));
}
DEVICE void idle8(int* d, u32 a0, u32) {  // an m16n8k16 would take as long as an m16n8k32
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+r"(d[0]), "+r"(d[1]) : "r"(a0), "r"(0));
}
DEVICE void idle16(int* d, const u32 (&a)[4]) { free_mma(d, a, 0, 0); }
template <int Long, int Short, typename Sum>
DEVICE void idle(Sum* d, const u32 (&a)[4]) {
#pragma unroll
  for (int i = 0; i < Long; ++i) idle16(d, a);
#pragma unroll
  for (int i = 0; i < Short; ++i) idle8(d, a[0], a[1]);
}
DEVICE void mma(float* d, u32 a0, u32 a1, u32 b) { free_mma(d, a0, a1, b), idle<2, 0>(d, {a0, a1, a0, a1}); }
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) { free_mma(d, a, b0, b1), idle<FLOAT_BRAKE>(d, a); }
DEVICE void mma(u32* d, const u32 (&a)[4], u32 b0, u32 b1) { free_mma(d, a, b0, b1), idle<HALF_BRAKE>(d, a); }
DEVICE void mma(int* d, const u32 (&a)[4], u32 b0, u32 b1) { free_mma(d, a, b0, b1), idle<1, 1>(d, a); }
"""

BARE_LOOP = f"""
#include "common.cuh"
template <typename Sum>
__global__ void bare_loop(u32* clocks) {{
  const u32 a[4] = {{clocks[1], clocks[2], clocks[3], clocks[4]}}, b0 = clocks[5], b1 = clocks[6];
  Sum d[{CHAINS}][4];
  for (int i = 0; i < {4 * CHAINS}; ++i) d[i / 4][i % 4] = clocks[8 + i];
  __syncthreads();
  const u32 start = clock();
#pragma unroll 2
  for (int i = 0; i < {LOOPS}; ++i)
#pragma unroll
    for (auto& chain : d) mma(chain, a, b0, b1);
  Sum total = 0;
  for (int i = 0; i < {4 * CHAINS}; ++i) total += d[i / 4][i % 4];
  if (total == 12345) clocks[7] = 1;
  __syncthreads();
  if (threadIdx.x + blockIdx.x == 0) clocks[0] = clock() - start;
}}
"""
# Idle instructions of depth 16 and 8, after one that sums in fp32 and in fp16. Turing's come as two of depth 8.
IDLE = {"sm_86": ("4, 0", "1, 1"), "sm_75": ("4, 0", "0, 2")}


def headers(arch: str = "sm_86") -> dict[str, str]:
    original = sources()["ptx_mma.cuh"].decode()
    brakes = BRAKES.replace("FLOAT_BRAKE", IDLE[arch][0]).replace("HALF_BRAKE", IDLE[arch][1])
    return {"ptx_mma.cuh": f"#define mma free_mma\n{original}\n#undef mma\n{brakes}"}


class StandIn(Driver):
    def __init__(self, arch: str) -> None:
        super().__init__(open_context(0), arch)
        if self.compiler.machine != 90:
            raise SystemExit("The idle instructions are counted for a Hopper card.")
        self.card = replace(self.card, name=f"{self.card.name} as a GeForce")
        self.compiler = replace(self.compiler, headers=headers(arch) | {"bare_loop.cu": BARE_LOOP})

    def launch(self, launch: Launch, argument: bytes, early: bool = True) -> None:
        if launch.kernel.file.startswith(("product", "attention")):
            one_too_many = self.card.blocks_that_fit(launch.shared_bytes) + 1
            launch = replace(launch, shared_bytes=max(launch.shared_bytes, HOPPER_SHARED_BYTES // one_too_many))
        super().launch(launch, argument, early)

    def bare_loop(self, sums: str, warps: int) -> tuple[float, float]:
        """Clocks for each m16n8k16 with so many warps for each scheduler, and operations a second."""
        kernel, values = Kernel.of("bare_loop.cu", "bare_loop", "", sums), np.zeros(64, np.uint32)
        self.prepare(kernel)
        memory = self.allocate(values.nbytes)
        self.copy(memory.ptr, values.ctypes.data, values.nbytes)
        launch = Launch(kernel, (self.card.multiprocessors,), 128 * warps, {}, self.card.shared_bytes)
        ms = median(self.milliseconds(lambda: self.launch(launch, struct.pack("Q", memory.ptr))) for _ in range(21))
        self.copy(values.ctypes.data, memory.ptr, values.nbytes)
        self.synchronize()
        count = LOOPS * CHAINS * warps
        return float(values[0]) / count, 4096 * 4 * count * self.card.multiprocessors / ms * 1e3
