// The kernels' ptx_hopper.cuh, for a CPU. Copies and products complete at once, so this checks addresses, layouts and
// the pairing of barriers, but cannot show a missing wait or fence.
#pragma once

DEVICE u32 swizzle_128(u32 address) { return address ^ (address >> 3 & 0x70); }

DEVICE const u8* operand_address(u64 descriptor, bool transposed, int row, int k) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const u32 stride = (descriptor >> 32 & 0x3fff) << 4;
  const u32 offset = transposed ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                : row / 8 * stride + row % 8 * 128 + 2 * k;
  return emulator::shared + swizzle_128(start + offset);
}

DEVICE float operand_at(u64 descriptor, bool transposed, int row, int k) {
  return half_to_float(*reinterpret_cast<const u16*>(operand_address(descriptor, transposed, row, k)));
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

template <int Count>
DEVICE void wgmma(int (&d)[Count], u64 a, u64 b, int keep) {
  struct {
    int* d;
    u64 a, b;
  } own = {d, a, b};
  if (!keep) memset(d, 0, sizeof d);
  across_warp(own, [](auto lane) {
    const auto at = [](u64 descriptor, int row, int k) {
      return int8_t(operand_address(descriptor, false, row, k / 2)[k % 2]);
    };
    int a[16][32], b[2 * Count][32];
    for (int i = 0; i < 512; ++i) a[i / 32][i % 32] = at(lane(0).a, threadIdx.x / 32 % 4 * 16 + i / 32, i % 32);
    for (int i = 0; i < 64 * Count; ++i) b[i / 32][i % 32] = at(lane(0).b, i / 32, i % 32);
    for (int i = 0; i < 32; ++i)
      for (int j = 0; j < Count / 4; ++j) accumulate(lane(i).d + 4 * j, i, a, b + 8 * j);
  });
}

DEVICE void begin_wgmmas() {}
DEVICE void commit_wgmmas() {}
template <int Pending>
DEVICE void await_wgmmas() {}
template <typename T, int N>
DEVICE void pin(T (&)[N]) {}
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

DEVICE u64 cache_policy(bool) { return 0; }

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64) {
  if ((u64(from) | bytes) % 16) emulator::fail("misaligned bulk copy");
  memcpy(emulator::shared_range(to, bytes), from, bytes);
  update_barrier(barrier, 0, -bytes);
}

// Blocks run one after another here, so each plays its peer's part too. Only a GPU tests that the two agree.
DEVICE void sync_cluster() {}
DEVICE void arrive_at_peer(u32 barrier) { arrive(barrier); }
constexpr auto load_bytes_with_peer = load_bytes;

// As device.py encodes it.
struct EmulatedMap {
  const u8* data;
  i64 sizes[4], strides[3];
  int box[4], steps[4];
  int is_im2col, first_corner[2], last_corner[2];

  // One pixel's row of a box.
  void copy(u32& to, i64 first, i64 x, i64 y, i64 n) const {
    const bool inside = u64(x) < u64(sizes[1]) && u64(y) < u64(sizes[2]) && n < sizes[3];
    for (i64 c = first; c < first + box[0]; ++c, to += 2) {
      const u8* from = data + 2 * c + x * strides[0] + y * strides[1] + n * strides[2];
      shared_at<u16>(box[0] == 64 ? swizzle_128(to) : to) =
          inside && c < sizes[0] ? *reinterpret_cast<const u16*>(from) : 0;
    }
  }
};

DEVICE void load_box(u32 to, const void* map, int c0, int c1, int c2, int c3, u32 barrier) {
  const auto& m = *static_cast<const EmulatedMap*>(map);
  if (m.is_im2col) emulator::fail("a box from a map of runs");
  u32 address = to;
  for (i64 n = c3; n < c3 + m.box[3]; n += m.steps[3])
    for (i64 y = c2; y < c2 + m.box[2]; y += m.steps[2])
      for (i64 x = c1; x < c1 + m.box[1]; x += m.steps[1]) m.copy(address, c0, x, y, n);
  update_barrier(barrier, 0, to - address);
}

DEVICE void load_run(u32 to, const void* map, int channel, int x, int y, int n, int dx, int dy, u32 barrier) {
  const auto& m = *static_cast<const EmulatedMap*>(map);
  const i64 end_x = m.sizes[1] + m.last_corner[0], end_y = m.sizes[2] + m.last_corner[1];
  if (!m.is_im2col || x < m.first_corner[0] || x >= end_x || y < m.first_corner[1] || y >= end_y)
    emulator::fail("a run that starts outside its map's windows");
  u32 address = to;
  for (int i = 0; i < m.box[1]; ++i) {
    m.copy(address, channel, x + dx, y + dy, n);
    if ((x += m.steps[1]) >= end_x) x = m.first_corner[0], y += m.steps[2];
    if (y >= end_y) y = m.first_corner[1], ++n;
  }
  update_barrier(barrier, 0, to - address);
}
