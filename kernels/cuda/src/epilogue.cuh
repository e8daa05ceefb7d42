// The sums of 128 threads, with all that happens to them before and after the main loop of any matrix kernel:
//
//   out = activation(layer_norm(x) W + bias + addends), rounded to fp16 once, and its moments for the next norm.
//
// Warp w holds rows 16w to 16w + 15 of each patch, as both mma and wgmma leave them. Weights are packed in an order
// that gives a thread 8 neighbouring channels out of every 32, so it stores 16 bytes straight from its registers.
// Everything that must be read is read first, into the sums, while the first operands are still on their way.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

template <int Patches, int Columns>
struct Sums {
  static constexpr int kGroups = Columns / 32, kRows = 2 * Patches;
  static constexpr int kScratchBytes = 4 * Patches * Columns * sizeof(float);

  float of_patch[Patches][Columns / 2];
  float row_scale[kRows];

  DEVICE void begin(const Product& p, const Work& work) {
    each([&](float& sum, int, int, int) { sum = 0; });
    if (p.splits == 1) add_terms(p, work);
  }

  // `scratch` is shared memory, and `barrier` a barrier, of these 128 threads alone.
  DEVICE void end(const Product& p, const Work& work, u32 scratch, int barrier) {
    if (p.splits == 1) return finish(p, work, scratch, barrier);
#pragma unroll
    for (int patch = 0; patch < Patches; ++patch) {
      float4* to = partials_at(p, work, work.split, patch);
      const float* d = of_patch[patch];
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j)
        if (work.patch + patch < p.patches && work.column + 8 * j < p.columns)
          to[128 * j] = {d[4 * j], d[4 * j + 1], d[4 * j + 2], d[4 * j + 3]};
    }
  }

  static DEVICE float4* partials_at(const Product& p, const Work& work, int split, int patch) {
    const i64 index = ((split << p.phase_bits) + work.phase) * p.patches + work.patch + patch;
    return p.partials + (index * p.columns + work.column) * 16 + threadIdx.x % 128;
  }

  // Overwrites the sums.
  DEVICE void add_terms(const Product& p, const Work& work) {
    const int channel = first_channel(work);
    if (p.input_rows.data) {
      begin_layer_norm(p, work);
    } else {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float bias[8];
        load_floats(bias, p.bias + channel + 32 * group);
#pragma unroll
        for (int i = 0; i < 8 * kRows; ++i) sum_at(i / 8, group, i % 8) = bias[i % 8];
      }
    }
#pragma unroll 1
    for (int which = 0; which < 2 && p.addends[which].data; ++which) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Pixel pixel = pixel_of(p, work, row);
        const half* from = at(p.addends[which], pixel.n, pixel.y, pixel.x) + channel;
        const int room = room_of(p, pixel) - channel;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          float v[8];
          widen(v, load8_if(32 * group < room, from + 32 * group));
#pragma unroll
          for (int i = 0; i < 8; ++i) sum_at(row, group, i) += v[i];
        }
      }
    }
  }

  DEVICE void finish(const Product& p, const Work& work, u32 scratch, int barrier) {
    if (p.input_rows.data) each([&](float& sum, int row, int, int) { sum *= row_scale[row]; });
    if (p.gated) {
      if constexpr (kGroups % 2 == 0) store<2>(p, work);
      return;
    }
    if (p.activation.q0 != 0) each([&](float& sum, int, int, int) { sum = activate(sum, p.activation); });
    store<1>(p, work);
    if (p.output_rows.data) emit_row_moments(p, work);
    if (p.output_channels.data) emit_channel_moments(p, work, scratch, barrier);
  }

 private:
  DEVICE float& sum_at(int row, int group, int i) {
    return of_patch[row / 2][16 * group + 4 * (i / 2) + 2 * (row % 2) + i % 2];
  }

  template <typename Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
#pragma unroll
      for (int i = 0; i < 8 * kGroups; ++i) visit(sum_at(row, i / 8, i % 8), row, i / 8, i % 8);
  }

  static DEVICE int first_channel(const Work& work) { return work.column + threadIdx.x % 4 * 8; }

  static DEVICE Pixel pixel_of(const Product& p, const Work& work, int row) {
    return pixel_at(p, work.patch + row / 2, threadIdx.x / 32 % 4 * 16 + row % 2 * 8 + threadIdx.x % 32 / 4);
  }

  // The channels that exist at a pixel: none outside the output.
  static DEVICE int room_of(const Product& p, const Pixel& pixel) {
    return pixel.n < p.out.batch && contains(p.out, pixel.y, pixel.x) ? p.out.channels : 0;
  }

  static DEVICE float2* moments_of(const Moments& m, const Product& p, const Pixel& pixel) {
    return m.data + pixel.n * m.image_stride + i64(pixel.y * p.out.width + pixel.x) * m.parts;
  }

  // (x - mean) / deviation . w + bias = (x . w + bias deviation - mean sum(w)) / deviation
  DEVICE void begin_layer_norm(const Product& p, const Work& work) {
    float mean[kRows], deviation[kRows];
    const float share = 1.f / p.sources[0].channels;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Pixel pixel = pixel_of(p, work, row);
      const float2* parts = moments_of(p.input_rows, p, pixel);
      const int count = room_of(p, pixel) ? p.input_rows.parts : 0;
      float sum = 0, squares = 0;
      for (int first = threadIdx.x % 4; first < count; first += 16)
#pragma unroll
        for (int part = first; part < first + 16; part += 4) {
          const float2 m = part < count ? parts[part] : float2{0, 0};
          sum += m.x, squares += m.y;
        }
      mean[row] = reduce<4, Sum>(sum) * share;
      const float variance = fmaxf(reduce<4, Sum>(squares) * share - mean[row] * mean[row], 0.f) + p.eps;
      row_scale[row] = rsqrtf(variance);
      deviation[row] = variance * row_scale[row];
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float bias[8], weight_sum[8];
      load_floats(bias, p.bias + first_channel(work) + 32 * group);
      load_floats(weight_sum, p.weight_sums + first_channel(work) + 32 * group);
#pragma unroll
      for (int i = 0; i < 8 * kRows; ++i)
        sum_at(i / 8, group, i % 8) = bias[i % 8] * deviation[i / 8] - mean[i / 8] * weight_sum[i % 8];
    }
  }

  template <int Span>  // groups of columns that make one group of channels
  DEVICE void store(const Product& p, const Work& work) {
    const int channel = work.column / Span + threadIdx.x % 4 * 8;
    const int phase_offset = (work.phase >> 1) * (p.out.row_stride / 2) + (work.phase & 1) * (p.out.pixel_stride / 2);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Pixel pixel = pixel_of(p, work, row);
      half* to = at(p.out, pixel.n, pixel.y, pixel.x) + phase_offset + channel;
      const int room = room_of(p, pixel) - channel;
#pragma unroll
      for (int group = 0; group < kGroups / Span; ++group) {
        float v[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          v[i] = sum_at(row, Span * group, i);
          if constexpr (Span == 2) v[i] *= activate(sum_at(row, 2 * group + 1, i), p.activation);
        }
        if (32 * group < room) store8(to + 32 * group, narrow(v));
      }
    }
  }

  DEVICE void emit_row_moments(const Product& p, const Work& work) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float sum = 0, squares = 0;
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        if (work.column + 32 * group < p.columns)
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const float v = sum_at(row, group, i);
            sum += v, squares = fmaf(v, v, squares);
          }
      const float2 moments = {reduce<4, Sum>(sum), reduce<4, Sum>(squares)};
      const Pixel pixel = pixel_of(p, work, row);
      if (threadIdx.x % 4 == 0 && room_of(p, pixel))
        moments_of(p.output_rows, p, pixel)[work.column / Columns] = moments;
    }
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

  // A part covers one patch and two channels: few enough values for plain fp32 sums to survive a large mean.
  DEVICE void emit_channel_moments(const Product& p, const Work& work, u32 scratch, int barrier) {
    auto& of_warp = shared_at<float[4][Patches * Columns]>(scratch);
    const int thread = threadIdx.x % 128, lane = thread % 32;
    sync_threads(barrier, 128);  // the last tile's sums may still be in use
#pragma unroll
    for (int patch = 0; patch < Patches; ++patch) {
      const bool inside[2] = {room_of(p, pixel_of(p, work, 2 * patch)) > 0,
                              room_of(p, pixel_of(p, work, 2 * patch + 1)) > 0};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float v[8] = {};
#pragma unroll
        for (int row = 0; row < 2; ++row)
          if (inside[row])
#pragma unroll
            for (int i = 0; i < 8; ++i) {
              const float x = sum_at(2 * patch + row, group, i);
              v[i & ~1] += x, v[i | 1] = fmaf(x, x, v[i | 1]);
            }
        of_warp[thread / 32][patch * Columns + 32 * group + lane % 4 * 8 + lane / 4] = sum_and_scatter(v);
      }
    }
    sync_threads(barrier, 128);
    for (int i = thread; i < Patches * Columns; i += 128) {
      const int patch = work.patch + i / Columns, column = work.column + i % Columns;
      const int n = pixel_at(p, patch).n, in_image = patch - (n * p.cells_in_image.value << p.cell_patch_bits);
      float* to = reinterpret_cast<float*>(p.output_channels.data + n * p.output_channels.image_stride);
      if (n < p.out.batch && column < p.columns)
        to[i64((in_image << p.phase_bits) + work.phase) * p.columns + column] =
            (of_warp[0][i] + of_warp[1][i]) + (of_warp[2][i] + of_warp[3][i]);
    }
  }
};
