// What 128 threads do with a product's finished values: the activation, one rounding to fp16, and the moments for the
// next norm. They take a group of 32 columns at a time.
//
// Warp w holds rows 16w to 16w + 15 of each patch, as both mma and wgmma leave them. Weights are packed in an order
// that gives a thread 8 neighbouring channels of each group, so it stores 16 bytes straight from its registers.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

DEVICE bool is_inside(const Product& p, const Pixel& pixel) {
  return (pixel.n < p.out.batch) & contains(p.out, pixel.y, pixel.x);
}

DEVICE float2* moments_of(const Moments& m, const Product& p, const Pixel& pixel) {
  return m.data + pixel.n * m.image_stride + i64(pixel.y * p.out.width + pixel.x) * m.parts;
}

// What happens to a product's sums, as bits.
enum Feature {
  kLayerNorm = 1,
  kResidual = 2,
  kPartials = 4,  // they are stored for a join, which does all that follows
  kGated = 8,
  kRowMoments = 16,
  kChannelMoments = 32,
  kRare = 64,  // an activation, a second addend, or fp32 output
  kAnyFeature = 127,
};

// A kernel is built for one set of them, or for `kAnyFeature`, and then looks them up. One for partial sums looks up
// only whether there is a residual.
template <typename P>
constexpr int kBuiltFor = P::kFeatures;
template <>
constexpr int kBuiltFor<Product> = kAnyFeature;

template <typename P>
struct Features {
  static constexpr int kCertain = kBuiltFor<P> == kAnyFeature ? 0 : kBuiltFor<P>;
  static constexpr int kPossible = kBuiltFor<P> | (kBuiltFor<P> & kPartials ? kResidual : 0);
  int bits;

  // Only the first split adds the addends.
  DEVICE Features(const P& p, const Work& work, bool joins = false) {
    bits = kLayerNorm * bool(p.input_rows.data);
    if (work.split == 0) bits |= kResidual * bool(p.addends[0].data) | kRare * bool(p.addends[1].data);
    if (kCertain & kPartials || (p.splits > 1 && !joins))
      bits |= kPartials;
    else
      bits |= (p.gated ? kGated : kRare * (p.activation.q0 != 0 || is_set(p.leak) || p.stores_floats)) |
              kRowMoments * bool(p.output_rows.data) | kChannelMoments * bool(p.output_channels.data);
  }

  DEVICE bool has(Feature feature) const { return feature & (kCertain | (kPossible & bits)); }
};

// A thread has two rows of each patch.
DEVICE int in_patch(int row) { return threadIdx.x / 32 % 4 * 16 + row % 2 * 8 + threadIdx.x % 32 / 4; }

// Four neighbours share their rows, so each finds one.
template <int Count>
DEVICE Pixel own_pixel(const auto& p, const Work& work) {
  const int row = threadIdx.x % Count;
  return pixel_at(p, work.patch + row / 2, in_patch(row));
}

// Where a thread's rows lie in a tensor of the output's size. To spare registers, they count vectors.
template <int Count>
struct Places {
  static constexpr u32 kOutside = ~0u;
  u32 offsets[Count];

  DEVICE void find(const auto& p, const Work& work, const View& view, int offset = 0) {
    const Pixel pixel = own_pixel<Count>(p, work);
    const u32 own = is_inside(p, pixel) ? (offset_of(view, pixel.n, pixel.y, pixel.x) + offset) >> 3 : kOutside;
#pragma unroll
    for (int row = 0; row < Count; ++row) offsets[row] = shuffle_from<4>(own, row);
  }

  DEVICE bool exists(int row) const { return offsets[row] != kOutside; }
  DEVICE half* in(const View& view, int row, int channel) const {
    return reinterpret_cast<half*>(wide_multiply_add(offsets[row], 16, u64(view.data + channel)));
  }
};

DEVICE float4* partials_at(const auto& p, const Work& work, int split, int patch) {
  const i64 index = ((split << p.phase_bits) + work.phase) * p.patches + work.patch + patch;
  return p.partials + (index * p.columns + work.column) * 16 + threadIdx.x % 128;
}

template <int Patches, int Columns,
          bool OneCell = false,  // all patches are in one cell, so in one image
          typename P = Product>
struct Output {
  // Moments of channels cover one patch, or all if they share a cell: few enough values for plain fp32 sums to survive
  // a large mean.
  static constexpr int kRows = 2 * Patches, kJoined = OneCell ? Patches : 1, kParts = Patches / kJoined;
  static constexpr int kScratchBytes = 4 * kParts * Columns * sizeof(float);
  using Values = float[kRows][8];

  const P& p;
  const Work& work;
  const Features<P> features;
  float (&of_warp)[4][kParts][Columns];
  const int barrier;
  const u32 own_moments;
  Places<kRows> rows;
  bool is_ragged = false;
  float2 row_moments[kRows] = {};

  // `scratch` is shared memory, and `own_barrier` a barrier, of these 128 threads alone.
  DEVICE Output(const P& product, const Work& tile, u32 scratch, int own_barrier, bool joins = false)
      : p(product),
        work(tile),
        features(p, work, joins),
        of_warp(shared_at<float[4][kParts][Columns]>(scratch)),
        barrier(own_barrier),
        own_moments(scratch + 4 * (threadIdx.x / 32 % 4 * kParts * Columns + threadIdx.x % 32 / 4)) {
    rows.find(p, work, p.out, (work.phase >> 1) * (p.out.row_stride / 2) + (work.phase & 1) * (p.out.pixel_stride / 2));
#pragma unroll
    for (int row = 0; row < kRows; ++row) is_ragged |= !rows.exists(row);
    is_ragged = lanes_where(is_ragged);
    if (features.has(kChannelMoments)) sync_threads(barrier, 128);  // the last tile's moments may still be in use
  }

  // `own` is this thread's first column in the tile.
  DEVICE void put(Values& v, int own) {
    if (!OneCell && features.has(kGated)) return store_gated(v, own);
    if (features.has(kRare)) {
      if (p.activation.q0 != 0) apply_activation(v);
      if (is_set(p.leak)) apply_leak(v, own);
      if (p.stores_floats) return store_floats(v, own);
    }
    store(v, own);
    if (!OneCell && features.has(kRowMoments)) sum_rows(v, own);
    if (!features.has(kChannelMoments)) return;
    if (is_ragged) clear_outside(v);
    sum_channels(v, own);
  }

  DEVICE void close() {
    if (!OneCell && features.has(kRowMoments)) emit_row_moments();
    if (features.has(kChannelMoments)) emit_channel_moments();
  }

 private:
  DEVICE bool is_stored(int row, int channel) const { return rows.exists(row) & (channel < p.out.channels); }

  DEVICE void apply_activation(Values& v) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) v[i / 8][i % 8] = activate(v[i / 8][i % 8], p.activation);
  }

  DEVICE void apply_leak(Values& v, int own) {
    float leaks[8];
    load_leaks(leaks, p.leak, work.column + own);
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) v[i / 8][i % 8] = rectify(v[i / 8][i % 8], leaks[i % 8]);
  }

  DEVICE void store(Values& v, int own) {
    const int channel = work.column + own;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      store_if(is_stored(row, channel), rows.in(p.out, row, channel), narrow(v[row]));
  }

  // Such an output has only one group.
  DEVICE void store_floats(Values& v, int own) {
    const int channel = work.column + own;
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const float* x = v[i / 2] + i % 2 * 4;
      if (is_stored(i / 2, channel))
        reinterpret_cast<float4*>(rows.in(p.out, i / 2, 2 * channel))[i % 2] = {x[0], x[1], x[2], x[3]};
    }
  }

  DEVICE void store_gated(Values& v, int own) {
    const int channel = (work.column + own) >> 1;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = activate(v[row][i + 4], p.activation, v[row][i]);
      store_if(is_stored(row, channel), rows.in(p.out, row, channel),
               uint2{pack_halves(x[0], x[1]), pack_halves(x[2], x[3])});
    }
  }

  DEVICE void sum_rows(Values& v, int own) {
    if (work.column + own >= p.columns) return;
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) {
      const float x = v[i % kRows][i / kRows];
      row_moments[i % kRows].x += x, row_moments[i % kRows].y = fmaf(x, x, row_moments[i % kRows].y);
    }
  }

  DEVICE void emit_row_moments() {
    float2 own;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float2 total = {reduce<4, Sum>(row_moments[row].x), reduce<4, Sum>(row_moments[row].y)};
      if (row == 0 || row == threadIdx.x % 4) own = total;
    }
    const Pixel pixel = own_pixel<kRows>(p, work);
    if (threadIdx.x % 4 < kRows && is_inside(p, pixel))
      moments_of(p.output_rows, p, pixel)[work.column / Columns] = own;
  }

  // Sums v over the 8 lanes that hold the same channels; lane 4g + t gets the total of v[g]. Each round trades away
  // half of what is left, so this takes 7 shuffles instead of 24.
  static DEVICE float sum_and_scatter(float (&v)[8]) {
#pragma unroll
    for (int left = 4; left > 0; left /= 2) {
      const bool upper = threadIdx.x & 4 * left;
#pragma unroll
      for (int i = 0; i < left; ++i)
        v[i] = (upper ? v[i + left] : v[i]) + shuffle_xor(upper ? v[i] : v[i + left], 4 * left);
    }
    return v[0];
  }

  DEVICE void clear_outside(Values& v) {
#pragma unroll
    for (int i = 0; i < 8 * kRows; ++i) v[i / 8][i % 8] = rows.exists(i / 8) ? v[i / 8][i % 8] : 0;
  }

  // Each pair of channels gets a sum and a sum of squares.
  DEVICE void sum_channels(Values& v, int own) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float sums[8];
#pragma unroll
      for (int j = 0; j < 16 * kJoined; ++j) {
        const int i = j % 8;
        const float x = v[2 * kJoined * part + j / 8][i];
        const bool opens = j < 8 && i % 2 == 0;
        sums[i & ~1] = opens ? x : sums[i & ~1] + x, sums[i | 1] = opens ? __fmul_rn(x, x) : fmaf(x, x, sums[i | 1]);
      }
      shared_at<float>(own_moments + 4 * (part * Columns + own)) = sum_and_scatter(sums);
    }
  }

  // Each part has its warps, and each thread four columns.
  DEVICE void emit_channel_moments() {
    static_assert(Columns <= 512 / kParts);
    const int own = threadIdx.x % 128 / (128 / kParts), column = threadIdx.x % (128 / kParts) * 4;
    const int patch = work.patch + own, n = pixel_at(p, patch).n;
    const int part = (patch - (n * p.cells_in_image.value << p.cell_patch_bits)) / kJoined;
    float* to = reinterpret_cast<float*>(p.output_channels.data + n * p.output_channels.image_stride);
    to += i64((part << p.phase_bits) + work.phase) * p.columns + work.column + column;
    sync_threads(barrier, 128);
    if (n >= p.out.batch || column >= min(Columns, p.columns - work.column)) return;
    float v[4][4];
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) load_floats(v[warp], &of_warp[warp][own][column]);
    const auto total = [&](int i) { return (v[0][i] + v[1][i]) + (v[2][i] + v[3][i]); };
    *reinterpret_cast<float4*>(to) = {total(0), total(1), total(2), total(3)};
  }
};
