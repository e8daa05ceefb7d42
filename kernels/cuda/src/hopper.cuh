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

  DEVICE void init(int reading_warps, int preparing_threads = 0) const {
    for (int slot = 0; slot < Slots; ++slot) {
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

  // Keeps the first lap to so many loads in flight, or the first operands would queue behind the rest of another ring.
  DEVICE void pace(u32 in_flight) const {
    if (laps == 2 && newest >= in_flight) await_phase(barrier(kLoaded, newest - in_flight), 0);
  }

  // The barrier on which loads into the slot just taken must complete.
  DEVICE u32 expect(u32 bytes) const {
    arrive_expecting(barrier(kLoaded, newest), bytes);
    return barrier(kLoaded, newest);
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
