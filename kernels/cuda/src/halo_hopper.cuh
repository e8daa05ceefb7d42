// A group norm and SiLU on an input tile with its border, where it lies. One warpgroup does it, so each of its warps
// has to hide its own latencies.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

constexpr int kHaloWidth = 18;  // 16 pixels and their neighbours, in every haloed form

// A thread takes one vector of every 16th pixel.
template <int Pixels>
struct HaloShare {
  const int vector = threadIdx.x % 8, first = threadIdx.x % 128 / 8;
  u32 inside = 0;  // a bit for each of those pixels, since padding must stay zero

  // The 8 threads of a pixel share the search.
  DEVICE HaloShare(const View& source, const Pixel& corner) {
#pragma unroll
    for (int round = 0; round < Pixels; round += 128) {
      const int pixel = round + 16 * vector + first, y = corner.y + pixel / kHaloWidth;
      inside |= ((pixel < Pixels) & contains(source, y, corner.x + pixel % kHaloWidth)) << pixel / 16;
    }
    inside = reduce<8, Sum>(inside);
  }

  // A pixel is finished and stored as the next is started.
  DEVICE void normalize(u32 tile, const float (&affine)[16]) const {
    constexpr int kInFlight = 2, kOnward = 16 * kRowBytes;
    u32 address = swizzled(tile, first, vector);
    NormalizedSilu silu;
    uint4 raw[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (inside >> i & 1) raw[i] = shared_at<uint4>(address + i * kOnward);
#pragma unroll 1
    for (u32 left = inside << 1; left; left >>= kInFlight, address += kInFlight * kOnward)
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint4 last = silu.finish();
        silu.start(raw[i], affine);
        if (left >> (i + 1 + kInFlight) & 1) raw[i] = shared_at<uint4>(address + (i + kInFlight) * kOnward);
        if (left >> i & 1) shared_at<uint4>(address + (i - 1) * kOnward) = last;
      }
  }
};
