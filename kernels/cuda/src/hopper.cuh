// What the Hopper kernels share: operand descriptors, and a ring of buffers between warps.
#pragma once
#include "common.cuh"
#include <ptx_hopper.cuh>

constexpr int kSharedBytes = 227 * 1024;

// Rows come in groups of 8, `group_bytes` apart. The swizzle acts on absolute addresses, so any row may be the first.
// `box_bytes` separates runs of 64 columns, and counts only for an operand that is read transposed.
DEVICE u64 descriptor(u32 address, u32 group_bytes = 8 * kRowBytes, u32 box_bytes = 16) {
  return u64(1u << 30 | group_bytes >> 4) << 32 | (box_bytes << 12 | address >> 4);
}

// A slot goes round: empty, loaded, (prepared,) empty. Each thread keeps its own copy, and so its own place.
template <int Slots, int SlotBytes>
struct Ring {
  enum State { kEmpty, kLoaded, kPrepared };
  static constexpr int kBytes = Slots * SlotBytes, kBarrierBytes = 3 * 8 * Slots;

  u32 data, barriers;
  bool paired = false;  // the other block of the cluster fills it too, so a slot is empty only when it is so in both
  u32 newest = Slots - 1, oldest = 0, laps = 1;  // the first take starts lap 2

  DEVICE u32 barrier(State state, u32 slot) const { return barriers + 8 * (state * Slots + slot); }

  DEVICE bool is_unused() const { return laps == 1; }

  // By one thread of each of 8 warps.
  DEVICE void init(int warp, int reading_warps, int preparing_threads = 0) const {
#pragma unroll
    for (int first = 0; first < Slots; first += 8) {
      const int slot = first + warp;
      if (slot >= Slots) return;
      init_barrier(barrier(kEmpty, slot), reading_warps);
      init_barrier(barrier(kLoaded, slot), 1);
      if (preparing_threads) init_barrier(barrier(kPrepared, slot), preparing_threads);
    }
  }

  // Waits for the next slot to reach a state, and gives its address.
  DEVICE u32 take(State state) {
    if (++newest == Slots) newest = 0, ++laps;
    await_phase(barrier(state, newest), laps % 2 ^ (state == kEmpty));
    return data + newest * SlotBytes;
  }

  DEVICE void await_all_empty() {
#pragma unroll 1
    for (int slot = 0; slot < Slots; ++slot) take(kEmpty);
  }

  // The barrier on which loads into the slot just taken must complete.
  DEVICE u32 expect(u32 bytes) const {
    arrive_expecting(barrier(kLoaded, newest), bytes);
    return barrier(kLoaded, newest);
  }

  // For a whole warp, of which one lane calls `load(slot, barrier)`. The compiler then keeps all that leads up to it in
  // uniform registers, and a slot is refilled much sooner than by a lone thread.
  template <typename Load>
  DEVICE void fill(u32 bytes, Load load) {
    const u32 slot = take(kEmpty);
    __syncwarp();  // or the slot could go round again before a late lane has seen it empty
    if (elected()) load(slot, expect(bytes));
  }

  DEVICE void mark_prepared() const {
    publish_shared();
    arrive(barrier(kPrepared, newest));
  }

  // Gives back the oldest slot that this warp holds.
  DEVICE void release() {
    if (threadIdx.x % 32 == 0) arrive(barrier(kEmpty, oldest));
    if (paired && threadIdx.x % 32 == 0) arrive_at_peer(barrier(kEmpty, oldest));
    if (++oldest == Slots) oldest = 0;
  }
};
