// A warpgroup's share of a Winograd product on wgmma: 8 rows of 16 pixels. fragments.cuh has the algebra.
//
// Inputs are combined in registers, and weights were when they were packed. The four products need only the two sets
// of sums that the outputs have anyway. For the outer two these hold the upper and the lower row. For the middle two
// they hold half the sum and half the difference of those rows. Every other chunk starts with the middle, so the sums
// change their meaning once a chunk.
//
// Upsampling in three products is slower here than in four plain ones, so it has no such form.
#pragma once
#include "fragments.cuh"
#include "halo_hopper.cuh"
#include "hopper.cuh"

template <int Columns>
struct WinogradSums {
  static constexpr int kTiles = 12;  // of weights, in a chunk
  enum Products { kOuter, kMiddle, kShortcut };

  float (&sums)[2][Columns / 2];
  int first_pixel;  // this lane's, in input row d0

  // The place among the packed weights of the next tile to be multiplied.
  static DEVICE int packed_tile(int index, int chunks) {
    const int chunk = index / kTiles;
    return chunk < chunks && chunk % 2 ? chunk * kTiles + (index + kTiles / 2) % kTiles : index;
  }

  // Between sums by patch, as the epilogue has them, and sums by row.
  DEVICE void regroup() {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) {
      float &lower = sums[0][i / 2 * 4 + 2 + i % 2], &second = sums[1][i / 2 * 4 + i % 2];
      const float kept = lower;
      lower = second, second = kept;
    }
  }

  DEVICE void butterfly(float factor) {
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) {
      const float first = factor * sums[0][i];
      sums[0][i] = fmaf(sums[1][i], factor, first), sums[1][i] = fmaf(sums[1][i], -factor, first);
    }
  }

  // 16 channels of the input rows that both products need.
  template <Products Which>
  static DEVICE void load(u32 (&d)[4][4], u32 input, int pixel, int slice) {
#pragma unroll
    for (int row = 0; row < 4; ++row)
      if (Which == kOuter || row == 1 || row == 2)
        load_matrices(d[row], input_address(input, pixel + row * kHaloWidth, slice));
  }

  template <Products Which>
  static DEVICE void combine(u32 (&a)[2][4], const u32 (&d)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if constexpr (Which == kOuter)
        a[0][i] = fma_halves(d[2][i], -1, d[0][i]), a[1][i] = fma_halves(d[1][i], -1, d[3][i]);
      else if constexpr (Which == kMiddle)
        a[0][i] = fma_halves(d[1][i], 1, d[2][i]), a[1][i] = fma_halves(d[1][i], -1, d[2][i]);
      else
        a[0][i] = d[1][i], a[1][i] = d[2][i];
  }

  // Two products for each column of the window. A slice's inputs are read before the last slice is multiplied.
  template <Products Which, typename Ring>
  DEVICE void add(Ring& weights, u32 input, int offset) {
    constexpr int kSlices = Which == kShortcut ? 4 : 12, kOwnTiles = Which == kShortcut ? 1 : 2;
    constexpr int kHeld = Columns > 128 ? 2 : 3;  // slices in flight, as the registers allow
    u32 d[4][4], a[kHeld][2][4];
    u64 b[2];
    load<Which>(d, input, first_pixel + offset, 0);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      combine<Which>(a[i % kHeld], d);
      if (i + 1 < kSlices) load<Which>(d, input, first_pixel + offset + (i + 1) / 4, (i + 1) % 4);
#pragma unroll
      for (int j = 0; j < 2 && i % 4 == 0; ++j) b[j] = j < kOwnTiles ? descriptor(weights.take(Ring::kLoaded)) : b[0];
      begin_wgmmas();
#pragma unroll
      for (int j = 0; j < 2; ++j) wgmma(sums[j], a[i % kHeld][j], b[j] + 2 * (i % 4), true);
      commit_wgmmas();
      await_wgmmas<kHeld - 1>();
      if (i > 4 && i % 4 == 1) weights.release(), weights.release();
    }
    await_wgmmas<0>();
    for (int j = 0; j < kOwnTiles; ++j) weights.release();
    for (auto& row : sums) pin(row);
  }

  template <typename Ring>
  DEVICE void add_chunk(Ring& weights, u32 input, int chunk) {
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      const bool middle = (chunk + pass) % 2;
      if (pass) butterfly(middle ? 0.5f : 1.f);
      middle ? add<kMiddle>(weights, input, 0) : add<kOuter>(weights, input, 0);
    }
  }
};
