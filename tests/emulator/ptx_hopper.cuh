// The kernels' ptx_hopper.cuh, for a CPU. Copies and products complete at once, so this checks addresses, layouts and
// the pairing of barriers, but cannot show a missing wait or fence.
#pragma once

DEVICE u32 swizzle_128(u32 address) { return address ^ (address >> 3 & 0x70); }

DEVICE float operand_at(u64 descriptor, bool transposed, int row, int k) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const u32 stride = (descriptor >> 32 & 0x3fff) << 4;
  const u32 offset = transposed ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                : row / 8 * stride + row % 8 * 128 + 2 * k;
  return half_to_float(*reinterpret_cast<u16*>(emulator::shared + swizzle_128(start + offset)));
}

template <bool Transposed = false, int Count>
DEVICE void warp_share_of_wgmma(float (&d)[Count], u64 a, const u32* a_registers, u64 b, bool keep) {
  struct {
    float* d;
    u64 a, b;
    const u32* a_registers;
  } own = {d, a, b, a_registers};
  if (!keep) memset(d, 0, sizeof d);
  across_warp(own, [](auto lane) {
    float a[16][16], b[2 * Count][16];
    const auto first = lane(0);
    if (first.b >> 62 != 1) emulator::fail("only the 128-byte swizzle is emulated");
    for (int i = 0; i < 32 && first.a_registers; ++i) unpack_left(a, i, lane(i).a_registers);
    for (int i = 0; i < 256 && !first.a_registers; ++i)
      a[i / 16][i % 16] = operand_at(first.a, false, threadIdx.x / 32 % 4 * 16 + i / 16, i % 16);
    for (int i = 0; i < 32 * Count; ++i) b[i / 16][i % 16] = operand_at(first.b, Transposed, i / 16, i % 16);
    for (int i = 0; i < 32; ++i)
      for (int j = 0; j < Count / 4; ++j) accumulate(lane(i).d + 4 * j, i, a, b + 8 * j);
  });
}

template <int Count>
DEVICE void wgmma(float (&d)[Count], u64 a, u64 b, int accumulate) {
  warp_share_of_wgmma(d, a, nullptr, b, accumulate);
}

template <int Count>
DEVICE void wgmma(float (&d)[Count], const u32 (&a)[4], u64 b, int accumulate) {
  warp_share_of_wgmma(d, 0, a, b, accumulate);
}

template <int Count>
DEVICE void wgmma_transposed(float (&d)[Count], const u32 (&a)[4], u64 b, int accumulate) {
  warp_share_of_wgmma<true>(d, 0, a, b, accumulate);
}

DEVICE void begin_wgmmas() {}
DEVICE void commit_wgmmas() {}
template <int Pending>
DEVICE void await_wgmmas() {}
template <int N>
DEVICE void pin(float (&)[N]) {}
template <int Count>
DEVICE void shrink_registers() {}
template <int Count>
DEVICE void grow_registers() {}
DEVICE int warp_uniform(int value) { return value; }
DEVICE bool elected() { return threadIdx.x % 32 == 0; }
DEVICE void publish_shared() {}
DEVICE void prefetch_map(const void*) {}
DEVICE void signal_threads(int barrier, int threads) { emulator::pass_barrier(barrier, threads, false); }

struct PhaseBarrier {
  int bytes;
  u32 arrivals : 15, missing : 15, parity : 1;
};

DEVICE void init_barrier(u32 barrier, int arrivals) {
  shared_at<PhaseBarrier>(barrier) = {0, u32(arrivals), u32(arrivals), 0};
}

DEVICE void update_barrier(u32 address, int arrivals, int bytes) {
  PhaseBarrier& barrier = shared_at<PhaseBarrier>(address);
  barrier.bytes += bytes, barrier.missing -= arrivals;
  if (!barrier.bytes && !barrier.missing) barrier.missing = barrier.arrivals, barrier.parity ^= 1;
  emulator::made_progress();
}

DEVICE void arrive(u32 barrier) { update_barrier(barrier, 1, 0); }
DEVICE void arrive_expecting(u32 barrier, u32 bytes) { update_barrier(barrier, 1, bytes); }

DEVICE void await_phase(u32 barrier, u32 parity) {
  while (shared_at<PhaseBarrier>(barrier).parity == parity) emulator::let_others_run();
}

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  if ((u64(from) | bytes) % 16) emulator::fail("misaligned bulk copy");
  memcpy(emulator::shared_range(to, bytes), from, bytes);
  update_barrier(barrier, 0, -bytes);
}

// As device.py encodes it.
struct EmulatedMap {
  const u8* data;
  i64 sizes[4], strides[3];
  int box[4], steps[4];
};

DEVICE void load_box(u32 to, const void* map, int c0, int c1, int c2, int c3, u32 barrier) {
  const auto& [data, sizes, strides, box, steps] = *static_cast<const EmulatedMap*>(map);
  u32 address = to;
  for (i64 n = c3; n < c3 + box[3]; n += steps[3])
    for (i64 y = c2; y < c2 + box[2]; y += steps[2])
      for (i64 x = c1; x < c1 + box[1]; x += steps[1])
        for (i64 c = c0; c < c0 + box[0]; ++c, address += 2) {
          const bool inside =
              u64(c) < u64(sizes[0]) && u64(x) < u64(sizes[1]) && u64(y) < u64(sizes[2]) && n < sizes[3];
          const u8* from = data + 2 * c + x * strides[0] + y * strides[1] + n * strides[2];
          shared_at<u16>(swizzle_128(address)) = inside ? *reinterpret_cast<const u16*>(from) : 0;
        }
  update_barrier(barrier, 0, to - address);
}
