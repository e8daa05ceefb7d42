// The kernels' ptx.cuh, for a CPU. Register layouts follow the PTX manual.
#pragma once
#include "fibers.h"

DEVICE u32 shared_base() { return emulator::kSharedBase; }

template <typename T>
DEVICE T& shared_at(u32 address) {
  return *reinterpret_cast<T*>(emulator::shared_range(address, sizeof(T)));
}

DEVICE u64 wide_multiply_add(u32 a, u32 b, u64 c) { return u64(a) * b + c; }
DEVICE float half_to_float(u16 h) { return __builtin_bit_cast(_Float16, h); }
DEVICE float to_float(float f) { return f; }
DEVICE u32 pack_halves(float low, float high) {
  return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
}
DEVICE float add_half(float total, u16 h) { return total + half_to_float(h); }
DEVICE u32 fma_halves(u32 a, float factor, u32 b) {
  const auto one = [&](int shift) { return half_to_float(a >> shift) * factor + half_to_float(b >> shift); };
  return pack_halves(one(0), one(16));
}
DEVICE u32 larger_halves(u32 peaks, u32 pair) {
  return max(peaks & 0x7fff, pair & 0x7fff) | max(peaks & 0x7fff0000, pair & 0x7fff0000);
}
DEVICE float fast_tanh(float x) { return tanhf(x); }
DEVICE float fast_exp2(float x) { return exp2f(x); }

// `act` gets a function from a lane's number to its `own`.
template <typename T, typename Act>
DEVICE void across_warp(T& own, Act) {
  emulator::across_warp(&own,
                        [](void* const* lanes) { Act()([=](int i) -> T& { return *static_cast<T*>(lanes[i]); }); });
}

template <typename T>
DEVICE T shuffle_xor(T value, int lanes) {
  struct {
    T given, taken;
    int lanes;
  } own = {value, value, lanes};
  across_warp(own, [](auto lane) {
    for (int i = 0; i < 32; ++i) lane(i).taken = lane(i ^ lane(i).lanes).given;
  });
  return own.taken;
}

template <int Lanes, typename T>
DEVICE T shuffle_from(T value, int lane) {
  return shuffle_xor(value, threadIdx.x % Lanes ^ lane);
}

template <int Label>
DEVICE void keep_branch() {}
DEVICE void sync_threads(int barrier, int threads) { emulator::pass_barrier(barrier, threads, true); }
DEVICE void await_previous_kernel() {}
template <typename T>
DEVICE void store_if(bool wanted, void* to, T v) {
  if (wanted) *static_cast<T*>(to) = v;
}

DEVICE void prefetch_to_l2(const void*) {}
DEVICE void copy_async(u32 to, const void* from, bool wanted) { emulator::defer_copy(to, wanted ? from : nullptr); }
DEVICE void commit_copies() { emulator::commit_copies(); }

template <int Pending>
DEVICE void await_copies() {
  emulator::land_copies(Pending);
}

template <bool Transposed>
DEVICE void load_four_matrices(u32 (&r)[4], u32 row) {
  struct {
    const u16* row;
    u32* r;
  } own = {shared_at<u16[8]>(row), r};
  across_warp(own, [](auto lane) {
    for (int i = 0; i < 32; ++i)
      for (int m = 0; m < 4; ++m) {
        const auto at = [&](int j) { return Transposed ? lane(8 * m + j).row[i / 4] : lane(8 * m + i / 4).row[j]; };
        lane(i).r[m] = at(i % 4 * 2) | u32(at(i % 4 * 2 + 1)) << 16;
      }
  });
}

DEVICE void load_matrices(u32 (&r)[4], u32 row) { load_four_matrices<false>(r, row); }
DEVICE void load_matrices_transposed(u32 (&r)[4], u32 row) { load_four_matrices<true>(r, row); }

DEVICE void unpack(float* to, u32 pair) { to[0] = half_to_float(pair), to[1] = half_to_float(pair >> 16); }

DEVICE void unpack_left(float (&a)[16][16], int lane, const u32* registers) {
  for (int r = 0; r < 4; ++r) unpack(&a[lane / 4 + r % 2 * 8][lane % 4 * 2 + r / 2 * 8], registers[r]);
}

// Adds one lane's four elements of a 16x8 product. `b` is [column][k].
template <typename T, int Depth>
DEVICE void accumulate(T* d, int lane, const T (&a)[16][Depth], const T (*b)[Depth]) {
  for (int i = 0; i < 4; ++i) {
    T sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int k = 0; k < Depth; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
    d[i] += sum;
  }
}

DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  struct {
    float* d;
    const u32* a;
    u32 b[2];
  } own = {d, a, {b0, b1}};
  across_warp(own, [](auto lane) {
    float a[16][16], b[8][16];
    for (int i = 0; i < 32; ++i) {
      unpack_left(a, i, lane(i).a);
      for (int r = 0; r < 2; ++r) unpack(&b[i / 4][i % 4 * 2 + 8 * r], lane(i).b[r]);
    }
    for (int i = 0; i < 32; ++i) accumulate(lane(i).d, i, a, b);
  });
}

DEVICE void mma(float* d, u32 a0, u32 a1, u32 b) { mma(d, {a0, a1, 0, 0}, b, 0); }

DEVICE void mma(u32* d, const u32 (&a)[4], u32 b0, u32 b1) {
  float sums[4];
  unpack(sums, d[0]), unpack(sums + 2, d[1]);
  mma(sums, a, b0, b1);
  d[0] = pack_halves(sums[0], sums[1]), d[1] = pack_halves(sums[2], sums[3]);
}

// Bytes keep the order that they have in memory.
DEVICE void unpack_left(int (&a)[16][32], int lane, const u32* registers) {
  for (int i = 0; i < 16; ++i)
    a[lane / 4 + i / 4 % 2 * 8][lane % 4 * 4 + i / 8 * 16 + i % 4] = int8_t(registers[i / 4] >> 8 * (i % 4));
}

DEVICE void mma(int* d, const u32 (&a)[4], u32 b0, u32 b1) {
  struct {
    int* d;
    const u32* a;
    u32 b[2];
  } own = {d, a, {b0, b1}};
  across_warp(own, [](auto lane) {
    int a[16][32], b[8][32];
    for (int i = 0; i < 32; ++i) {
      unpack_left(a, i, lane(i).a);
      for (int k = 0; k < 8; ++k) b[i / 4][i % 4 * 4 + k / 4 * 16 + k % 4] = int8_t(lane(i).b[k / 4] >> 8 * (k % 4));
    }
    for (int i = 0; i < 32; ++i) accumulate(lane(i).d, i, a, b);
  });
}

DEVICE u32 lanes_where(bool holds) {
  u32 own = holds;
  across_warp(own, [](auto lane) {
    u32 bits = 0;
    for (int i = 0; i < 32; ++i) bits |= lane(i) << i;
    for (int i = 0; i < 32; ++i) lane(i) = bits;
  });
  return own;
}

DEVICE int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

DEVICE u32 __byte_perm(u32 low, u32 high, u32 picks) {
  u32 out = 0;
  for (int i = 0; i < 4; ++i) out |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return out;
}
