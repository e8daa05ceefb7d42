// A warp's share of one step of the portable product. It holds its input in registers, and multiplies it by one part
// of the columns after another.
//
// With two-level sums, the 64 channels of a step are summed in fp16, and that is added to the fp32 totals.
#pragma once
#include "product.cuh"

// Tiles start on 128 bytes, so one address serves every slice of 16 channels.
DEVICE u32 in_slice(u32 address, int slice) { return address ^ 32 * slice; }

DEVICE u32 input_address(u32 tile, u32 pixel, int slice) {
  return in_slice(swizzled(tile, pixel, threadIdx.x % 32 / 16), slice);
}

// 16 columns by 16 channels, for two mma.
DEVICE void load_weights(u32 (&b)[4], u32 tile, int column, int slice) {
  const int lane = threadIdx.x % 32;
  load_matrices(b, in_slice(swizzled(tile, lane % 8 + lane / 16 * 8, lane / 8 % 2), slice) + column * kRowBytes);
}

// 16 columns, summed in fp32, in integers or in fp16.
template <typename Total>
DEVICE void mma16(Total* d, const u32 (&a)[4], const u32 (&b)[4]) {
  mma(d, a, b[0], b[1]), mma(d + 4, a, b[2], b[3]);
}
DEVICE void mma16(u32* d, const u32 (&a)[4], const u32 (&b)[4]) { mma(d, a, b[0], b[1]), mma(d + 2, a, b[2], b[3]); }

template <int Patches, Math M>
struct PlainFragments {
  static constexpr bool kHalfSums = M == Math::half_sums;
  u32 a[4][Patches][4];  // for each slice of 16 channels

  // `pixel` is this lane's row of the first patch. The second lies a multiple of 8 `onward`.
  DEVICE PlainFragments(u32 tile, int pixel, int onward) {
#pragma unroll
    for (int i = 0; i < 4 * Patches; ++i) {
      const int slice = i / Patches, patch = i % Patches;
      load_matrices(a[slice][patch], input_address(tile, pixel, slice) + patch * onward * kRowBytes);
    }
  }

  // Columns `first` to `first + Columns`. `fetch` starts the next copies behind the first products, which then need not
  // wait for its addresses.
  template <int Columns, int Width, typename Act>
  DEVICE void multiply(Total<M> (&sums)[Patches][Width], int first, int, u32 weights, Act fetch) const {
    constexpr int kRun = kHalfSums ? 16 : Columns;  // of columns that go through the slices together
#pragma unroll
    for (int run = 0; run < Columns; run += kRun) {
      if (run && run % 32 == 0) __syncwarp();  // or the compiler loads so far ahead that it spills
      u32 b[4], partial[Patches][4] = {};
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
#pragma unroll
        for (int column = run; column < run + kRun; column += 16) {
          load_weights(b, weights, column, slice);
#pragma unroll
          for (int i = 0; i < Patches; ++i)
            kHalfSums ? mma16(partial[i], a[slice][i], b) : mma16(sums[i] + (first + column) / 2, a[slice][i], b);
        }
        if (run == 0 && slice == (kHalfSums ? 3 : 0)) fetch();
      }
      if constexpr (kHalfSums)
#pragma unroll
        for (int i = 0; i < 4 * Patches; ++i)
          promote(sums[i / 4] + (first + run) / 2 + i % 4 * 2, partial[i / 4][i % 4]);
    }
  }
};

// Winograd's F(2, 3) down one column of the window. Two output rows come from input rows d0 to d3 and taps g0 to g2:
//
//   upper = (d0 - d2) g0 + (plus + minus) / 2      plus = (d1 + d2) (g0 + g2 + g1)
//   lower = (d3 - d1) g2 + (plus - minus) / 2      minus = (d2 - d1) (g0 + g2 - g1)
//
// That is four products for six. Where the rows were doubled, d1 is d2, so `minus` vanishes and three are left for
// four. The taps are combined here, in registers, so the weights keep the size and layout that every method reads.
//
// A thread's two rows of a patch lie one above the other. So an mma takes 8 such pairs from each of the two patches.
template <bool Upsamples>
struct WinogradFragments {
  enum { kUpper, kLower, kPlus, kMinus };
  u32 a[4][4][4];  // for each slice and product

  // `first` is this lane's pixel of d0.
  DEVICE WinogradFragments(u32 tile, int first, int width) {
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      u32 d[4][4];
#pragma unroll
      for (int row = 0; row < (Upsamples ? 3 : 4); ++row)
        load_matrices(d[row], input_address(tile, first + row * width, slice));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 d0 = d[0][i], d1 = d[1][i], d2 = d[Upsamples ? 1 : 2][i], d3 = d[Upsamples ? 2 : 3][i];
        a[slice][kUpper][i] = fma_halves(d2, -1, d0);
        a[slice][kLower][i] = fma_halves(d1, -1, d3);
        a[slice][kPlus][i] = Upsamples ? d1 : fma_halves(d1, 1, d2);
        a[slice][kMinus][i] = fma_halves(d1, -1, d2);
      }
    }
  }

  // The product's columns stop at `end`.
  template <int Columns, int Width, typename Act>
  DEVICE void multiply(float (&sums)[2][Width], int first, int end, u32 weights, Act fetch) const {
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      // A branch keeps the compiler from overlapping two turns, for which the widest tile has no registers.
      if (Width > 48 && column > 0 && first + column >= end) break;
      u32 m[4][4] = {};
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        u32 g[3][4], plus[4], minus[4];
#pragma unroll
        for (int tap = 0; tap < 3; ++tap) load_weights(g[tap], weights, tap * Columns + column, slice);
#pragma unroll
        for (int i = 0; i < 4; ++i) {  // with upsampling, the second tap is stored as g1 + g2
          const u32 outer = Upsamples ? g[0][i] : fma_halves(g[0][i], 1, g[2][i]);
          plus[i] = fma_halves(g[1][i], 1, outer), minus[i] = fma_halves(g[1][i], -1, outer);
        }
        mma16(m[kUpper], a[slice][kUpper], g[0]);
        mma16(m[kLower], a[slice][kLower], g[2]);
        mma16(m[kPlus], a[slice][kPlus], plus);
        if (!Upsamples) mma16(m[kMinus], a[slice][kMinus], minus);
      }
      if (column == 0) fetch();  // any sooner, and registers would spill
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4, pair = i % 4;  // pairs alternate between the patches
        const u32 shared = Upsamples ? m[kPlus][pair] : fma_halves(m[kMinus][pair], row ? -1 : 1, m[kPlus][pair]);
        promote(&sums[pair % 2][(first + column) / 2 + pair / 2 * 4 + 2 * row],
                fma_halves(shared, Upsamples ? 1 : 0.5f, m[row][pair]));
      }
    }
  }
};
