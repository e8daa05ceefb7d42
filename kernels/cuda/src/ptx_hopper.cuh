// The PTX of the Hopper kernels (sm_90a), behind names.
#pragma once

// wgmma(d, a, b, accumulate) for each width of d. Their operand lists are too long to write: see compiler.py.
#include <wgmma.cuh>

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a wait that it does not know concerns them.
template <int N>
DEVICE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
DEVICE void pin(int (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int Count>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Tells the compiler that a value is the same across the warp, so that it stays in uniform registers.
DEVICE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane. Under it the compiler knows that the copy engine's operands are the same across the warp.
DEVICE bool elected() {
  u32 is;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is));
  return is;
}

// The other half of sync_threads: count as having arrived, and go on.
DEVICE void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void await_phase(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

// Makes this thread's writes to shared memory visible to the tensor cores and the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

DEVICE u64 cache_policy(bool evicts_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evicts_first ? first : normal;
}

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// A cluster is a pair of blocks. Each must have set up its barriers before the other reaches them.
DEVICE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

DEVICE void arrive_at_peer(u32 barrier) {
  asm volatile(
      "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(barrier),
      "r"(~blockIdx.x & 1)
      : "memory");
}

// Both blocks call this alike. Each loads half of the bytes, and both get all.
DEVICE void load_bytes_with_peer(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  const u32 own = blockIdx.x % 2 * bytes / 2;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%0], [%1], "
      "%2, [%3], %4, %5;"
      :
      : "r"(to + own), "l"(static_cast<const u8*>(from) + own), "r"(bytes / 2), "r"(barrier), "h"(u16(3)), "l"(policy)
      : "memory");
}

// Coordinates go innermost first. What lies outside the tensor arrives as zeros.
DEVICE void load_box(u32 to, const void* map, int c0, int c1, int c2, int c3, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(barrier)
      : "memory");
}

// The im2col mode. Windows' corners go on from (x, y), row after row, and the pixel at (dx, dy) in each is read.
DEVICE void load_run(u32 to, const void* map, int channel, int x, int y, int n, int dx, int dy, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], "
      "[%6], {%7, %8};"
      :
      : "r"(to), "l"(map), "r"(channel), "r"(x), "r"(y), "r"(n), "r"(barrier), "h"(u16(dx)), "h"(u16(dy))
      : "memory");
}
