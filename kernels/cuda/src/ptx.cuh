// The PTX of the portable kernels, behind names. Shared memory is addressed by 32-bit offsets.
//
// SDCLI_ARCH names the architecture whose paths are taken, which `--arch` may set apart from the one compiled for.
#pragma once
#include <ptx_mma.cuh>

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return u32(__cvta_generic_to_shared(dynamic_shared));
}

template <typename T>
DEVICE T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(__cvta_shared_to_generic(address));
}

// One instruction, which the compiler makes three of.
DEVICE u64 wide_multiply_add(u32 a, u32 b, u64 c) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE float half_to_float(u16 h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}

// It stays where it is written, which a plain conversion does not.
DEVICE float to_float(int i) {
  float f;
  asm volatile("cvt.rn.f32.s32 %0, %1;" : "=f"(f) : "r"(i));
  return f;
}
DEVICE float to_float(float f) { return f; }

DEVICE u32 pack_halves(float low, float high) {
  u32 pair;
#if SDCLI_ARCH >= 80
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

DEVICE float add_half(float total, u16 h) {
#if __CUDA_ARCH__ >= 1000
  asm("add.rn.f32.f16 %0, %1, %0;" : "+f"(total) : "h"(h));
  return total;
#else
  return total + half_to_float(h);
#endif
}

// a * factor + b in each half of a pair, rounded once.
DEVICE u32 fma_halves(u32 a, float factor, u32 b) {
  asm("{ .reg .b16 h; .reg .b32 f; cvt.rn.f16.f32 h, %2; mov.b32 f, {h, h}; fma.rn.f16x2 %0, %1, f, %0; }"
      : "+r"(b)
      : "r"(a), "f"(factor));
  return b;
}

// The larger magnitude in each half of a pair, where `peaks` has no signs. NaN wins.
DEVICE u32 larger_halves(u32 peaks, u32 pair) {
#if SDCLI_ARCH >= 80
  asm("{ .reg .b32 m; abs.f16x2 m, %1; max.NaN.f16x2 %0, %0, m; }" : "+r"(peaks) : "r"(pair));
#else
  asm("vmax2.u32.u32.u32 %0, %0, %1, %0;" : "+r"(peaks) : "r"(pair & 0x7fff7fff));
#endif
  return peaks;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(~0u, value, lanes);
}

// From one lane of each run of `Lanes` neighbours.
template <int Lanes, typename T>
DEVICE T shuffle_from(T value, int lane) {
  return __shfl_sync(~0u, value, lane, Lanes);
}

// Keeps the compiler from running a branch in every case, to select among the results.
template <int Label>
DEVICE void keep_branch() {
  asm volatile("// %0" ::"n"(Label));
}

DEVICE u32 lanes_where(bool holds) { return __ballot_sync(~0u, holds); }

// Barrier 0 is also that of __syncthreads().
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

#ifdef LOG_TIMES
__device__ u64* time_log;  // a count, then when each kernel's turn came: see tune/timing.py
#endif

// Dependent launch: a kernel may start before the last one has ended. It must call this before it touches anything
// but weights, and every kernel must call it, or the order is lost for those that follow.
DEVICE void await_previous_kernel() {
#ifdef LOG_TIMES
  const bool logs = time_log && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0;
  const u32 entry = logs ? atomicAdd(reinterpret_cast<u32*>(time_log), 1) % LOG_TIMES : 0;
#endif
#if SDCLI_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
#ifdef LOG_TIMES
  if (logs) asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time_log[1 + entry]));
#endif
}

// The compiler would branch round a value's whole computation, and so keep it from overlapping with the next one's.
DEVICE void store_if(bool wanted, void* to, uint2 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
               "l"(to), "r"(v.x), "r"(v.y));
}

DEVICE void store_if(bool wanted, void* to, uint4 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(wanted)),
               "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

DEVICE void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Copies 16 bytes, or writes zeros without reading.
DEVICE void copy_async(u32 to, const void* from, bool wanted) {
#if SDCLI_ARCH >= 80
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
               "l"(from), "r"(int(wanted))
               : "memory");
#else
  shared_at<uint4>(to) = wanted ? *static_cast<const uint4*>(from) : uint4{0, 0, 0, 0};
#endif
}

DEVICE void commit_copies() {
#if SDCLI_ARCH >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Pending>
DEVICE void await_copies() {
#if SDCLI_ARCH >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Four 8x8 matrices; lanes 8i to 8i + 7 name the rows of matrix i.
DEVICE void load_matrices(u32 (&r)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(u32 (&r)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}
