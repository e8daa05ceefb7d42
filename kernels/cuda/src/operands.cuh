// How the portable product's operands get from global to shared memory, by the 128 threads of a block.
//
// Turing cannot copy asynchronously. There, what is fetched waits in registers until its place is free.
#pragma once
#include "product.cuh"

// A thread's share of gathered patches: four pixels in a row of each. They are among those that its own warp
// multiplies, so the warp need not wait for the others to read them.
template <int Patches, bool Async>
struct Lines {
  Pixel corner;  // eight neighbours share their pixels, so each finds one
  const half* from[Patches];
  int onward;
  int left;    // channels
  u32 inside;  // a bit for each pixel
  uint4 held[Async ? 1 : 4 * Patches];

  static DEVICE int first_row() { return threadIdx.x / 8 * 4; }
  static DEVICE u32 place_of(u32 tile, int i) {
    return swizzled(tile, first_row() + i % 4, threadIdx.x % 8) + i / 4 * 64 * kRowBytes;
  }

  DEVICE void find(const Product& p, const Work& work) {
    const Pixel own = pixel_at(p, work.patch + threadIdx.x / 4 % Patches, first_row() + threadIdx.x % 4);
    corner = window_corner(p, own, work.phase);
  }

  DEVICE void aim(const Product& p, const Step& step) {
    const View& source = p.sources[step.source];
    const int y = corner.y + step.dy, x = corner.x + step.dx, channel = step.channel + threadIdx.x % 8 * 8;
    const i64 own = offset_of(source, corner.n, y, x);
#pragma unroll
    for (int patch = 0; patch < Patches; ++patch) from[patch] = source.data + shuffle_from<8>(own, 4 * patch) + channel;
    onward = p.stride * source.pixel_stride, left = source.channels - channel;
    inside = lanes_where((corner.n < source.batch) & contains(source, y, x)) >> (threadIdx.x & 24);
  }

  // Also moves on to the next chunk, which is all that a linear layer needs.
  DEVICE void fetch(u32 tile, bool wanted) {
    const u32 read = wanted & (left > 0) ? inside : 0;
#pragma unroll
    for (int i = 0; i < 4 * Patches; ++i)
      if constexpr (Async)
        copy_async(place_of(tile, i), from[i / 4] + i % 4 * onward, read >> i & 1);
      else
        held[i] = load8_if(read >> i & 1, from[i / 4] + i % 4 * onward);
#pragma unroll
    for (auto& first : from) first += 64;
    left -= 64;
  }

  DEVICE void store(u32 tile) const {
#pragma unroll
    for (int i = 0; i < 4 * Patches * !Async; ++i) shared_at<uint4>(place_of(tile, i)) = held[i];
  }
};

// A cell's input with its border.
struct Halo {
  Pixel corner;
  int width, pixels;
  u32 reciprocal;  // of the width, times 2^16: exact for the few hundred pixels of a tile

  // Reads this thread's vectors of the tile, four at a time, and passes them on with where they lie in the tile and
  // whether they exist in the source.
  template <typename Read, typename Write>
  DEVICE void each(u32 tile, const View& source, int first_channel, Read read, Write write) const {
    const auto [corner, width, pixels, reciprocal] = *this;
    const int channel = first_channel + threadIdx.x % 8 * 8;
    const half* origin = at(source, corner.n, corner.y, corner.x) + channel;
    u32 address = swizzled(tile, threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll 1
    for (int done = 0; done < pixels; done += 64, address += 64 * kRowBytes) {
      const int first = done + threadIdx.x / 8;
      decltype(read(address, origin, true)) values[4];
      bool inside[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pixel = first + 16 * i, y = pixel * reciprocal >> 16, x = pixel - y * width;
        inside[i] = (pixel < pixels) & contains(source, corner.y + y, corner.x + x) & (channel < source.channels);
        const half* from = origin + (y * source.row_stride + x * source.pixel_stride);
        values[i] = read(address + 16 * i * kRowBytes, from, inside[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + 16 * i < pixels) write(address + 16 * i * kRowBytes, values[i], inside[i]);
    }
  }

  template <bool Async>
  DEVICE void copy(u32 tile, const Product& p, const Step& step) const {
    const auto walk = [&](auto read, auto write) { each(tile, p.sources[step.source], step.channel, read, write); };
    if constexpr (Async)
      walk([](u32, const half* from, bool) { return from; }, copy_async);
    else
      walk([](u32, const half* from, bool inside) { return load8_if(inside, from); },
           [](u32 to, uint4 v, bool) { shared_at<uint4>(to) = v; });
  }

  // Each thread takes what it copied itself, so no barrier comes between. Padding stays zero.
  DEVICE void normalize(u32 tile, const Product& p, const Step& step, const float (&affine)[16]) const {
    each(
        tile, p.sources[step.source], step.channel,
        [&](u32 from, const half*, bool inside) {
          return normalize_silu(inside ? shared_at<uint4>(from) : uint4{}, affine);
        },
        [](u32 to, uint4 v, bool inside) {
          if (inside) shared_at<uint4>(to) = v;
        });
  }
};

// A ring of stages of weights, each `Taps` runs of `Columns`, swizzled already. Turing's has one slot.
template <int Columns, int Taps, int Slots>
struct WeightRing {
  static constexpr int kRuns = Columns / 16, kTapBytes = Columns * kRowBytes, kSlotBytes = Taps * kTapBytes;
  static constexpr int kBytes = Slots * kSlotBytes, kAhead = Slots > 1 ? Slots - 1 : 1;

  u32 base;
  int filled = 0, used = 0;  // offsets of the next slots
  uint4 held[Slots == 1 ? Taps * kRuns : 1];

  static DEVICE int advance(int& offset) {
    const int old = offset;
    offset = old == kBytes - kSlotBytes ? 0 : old + kSlotBytes;
    return old;
  }

  // A warp copies a quarter of each tap in one run, so that few addresses serve.
  static DEVICE int own_bytes() { return threadIdx.x / 32 * (kTapBytes / 4) + threadIdx.x % 32 * 16; }
  static DEVICE int place_of(int i) { return i / kRuns * kTapBytes + i % kRuns * 512; }

  // `from` is this thread's first vector, and later taps are `onward`. A ragged tile reads past its last column.
  DEVICE void fetch(const half* from, const int (&onward)[Taps], int wanted_taps) {
    const u32 to = base + (Slots > 1 ? advance(filled) : 0) + own_bytes();
#pragma unroll
    for (int i = 0; i < Taps * kRuns; ++i) {
      const half* vector = from + onward[i / kRuns] + i % kRuns * 256;
      if constexpr (Slots == 1)
        held[i] = load8_if(i / kRuns < wanted_taps, vector);
      else
        copy_async(to + place_of(i), vector, i / kRuns < wanted_taps);
    }
  }

  // This thread's copies of the oldest stage, and of any input that went with it.
  static DEVICE void await() { await_copies<kAhead - 1>(); }

  // The oldest stage, once it is whole.
  DEVICE u32 take() {
    if constexpr (Slots > 1) {
      await();
    } else {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < Taps * kRuns; ++i) shared_at<uint4>(base + own_bytes() + place_of(i)) = held[i];
    }
    __syncthreads();
    return base + (Slots > 1 ? advance(used) : 0);
  }
};
