// CUDA's threads as fibers on one CPU thread. Blocks run one after another.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>

struct Index {
  unsigned x, y, z;
};
extern Index threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr unsigned kSharedBase = 1024;
extern unsigned char shared[];

[[noreturn]] void fail(const char* reason);
unsigned char* shared_range(unsigned address, unsigned bytes);

// Waits for all 32 lanes, then calls `act` once, with each lane's `own`.
void across_warp(void* own, void (*act)(void* const* lanes));
void pass_barrier(int barrier, int threads, bool wait);  // 0 threads is the whole block
void let_others_run();
void made_progress();

// An asynchronous copy lands only when it is waited for, so a missing wait shows as a wrong result.
void defer_copy(unsigned to, const void* from);
void commit_copies();
void land_copies(int pending_groups);

const char* launch(Index grid, int threads, unsigned shared_bytes, void (*body)(const void*), const void* argument);

template <typename Argument>
Argument argument_of(void (*)(Argument));

}  // namespace emulator

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;  // never part of a fused multiply-add
  return product;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void __syncwarp() {
  emulator::across_warp(nullptr, [](void* const*) {});
}
inline void __syncthreads() { emulator::pass_barrier(0, 0, true); }
