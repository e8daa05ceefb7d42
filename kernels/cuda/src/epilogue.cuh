// The sums of 128 threads, with all that happens to them before and after the main loop of any matrix kernel:
//
//   out = activation(layer_norm(x) W + bias + gains addends), rounded to fp16 once, and its moments for the next norm.
//
// Warp w holds rows 16w to 16w + 15 of each patch, as both mma and wgmma leave them. Weights are packed in an order
// that gives a thread 8 neighbouring channels out of every 32, so it stores 16 bytes straight from its registers.
// Addends are the sums' starting value, read while the first operands are on their way; the other terms wait in shared
// memory. So nothing after the main loop waits for a load, except for a PReLU's slopes.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

// The channels that exist at a pixel: none outside the output.
DEVICE int room_of(const Product& p, const Pixel& pixel) {
  return (pixel.n < p.out.batch) & contains(p.out, pixel.y, pixel.x) ? p.out.channels : 0;
}

DEVICE float2* moments_of(const Moments& m, const Product& p, const Pixel& pixel) {
  return m.data + pixel.n * m.image_stride + i64(pixel.y * p.out.width + pixel.x) * m.parts;
}

// layer_norm(x) . w + bias = (x . w) / deviation - sum(w) mean / deviation + bias
template <int Rows, int Columns>
struct alignas(128) Terms {
  float bias[Columns], weight_sum[Columns];
  float2 of_row[Rows];  // the factors of x . w and of sum(w)

  // Every split scales its sums, and the first adds the rest.
  template <int Threads>
  DEVICE void gather(const Product& p, const Work& work) {
    for (int i = threadIdx.x % Threads * 4; i < Columns; i += Threads * 4) {
      const auto copy = [&](float* to, const float* from, bool wanted) {
        *reinterpret_cast<float4*>(to + i) =
            wanted ? *reinterpret_cast<const float4*>(from + work.column + i) : float4{};
      };
      copy(bias, p.bias, work.split == 0);
      copy(weight_sum, p.weight_sums, work.split == 0 && p.input_rows.data);
    }
    if (!p.input_rows.data) return;
#pragma unroll 1
    for (int row = threadIdx.x % Threads; row < Rows; row += Threads) {
      const Pixel pixel = pixel_at(p, work.patch + row / 64, row % 64);
      const float2* parts = moments_of(p.input_rows, p, pixel);
      float sum = 0, squares = 0;
#pragma unroll 1
      for (int left = room_of(p, pixel) ? p.input_rows.parts : 0; left > 0; left -= 5, parts += 5)
#pragma unroll
        for (int i = 0; i < 5; ++i) {
          const float2 m = i < left ? parts[i] : float2{0, 0};
          sum += m.x, squares += m.y;
        }
      const float share = __fdividef(1.f, p.sources[0].channels), mean = sum * share;
      const float inverse = rsqrtf(fmaxf(squares * share - mean * mean, 0.f) + p.eps);
      of_row[row] = {inverse, -mean * inverse};
    }
  }
};

template <int Patches, int Columns, bool OneCell = false>  // all patches are in one cell, so in one image
struct Sums {
  static constexpr int kGroups = Columns / 32, kRows = 2 * Patches;
  static constexpr int kScratchBytes = 4 * Patches * Columns * sizeof(float);

  float of_patch[Patches][Columns / 2];

  DEVICE void begin(const Product& p, const Work& work) {
    each([](float& sum) { sum = 0; });
#pragma unroll 1
    for (int which = 0; which < 2 && work.split == 0 && p.addends[which].data; ++which) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Pixel pixel = pixel_of(p, work, row);
        const half* from = at(p.addends[which], pixel.n, pixel.y, pixel.x) + first_channel(work);
        const int room = room_of(p, pixel) - first_channel(work);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          float v[8];
          widen(v, load8_if(32 * group < room, from + 32 * group));
#pragma unroll
          for (int i = 0; i < 8; ++i) sum_at(row, group, i) = fmaf(v[i], p.gains[which], sum_at(row, group, i));
        }
      }
    }
  }

  // Adds channels 64 chunk to 64 chunk + 63 of one patch, from a tile in shared memory.
  DEVICE void add_tile(u32 tile, int patch, int chunk, float gain) {
#pragma unroll
    for (int row = 2 * patch; row < 2 * patch + 2; ++row)
#pragma unroll
      for (int group = 2 * chunk; group < 2 * chunk + 2 && group < kGroups; ++group) {
        float v[8];
        widen(v, shared_at<uint4>(swizzled(tile, in_patch(row), group % 2 * 4 + threadIdx.x % 4)));
#pragma unroll
        for (int i = 0; i < 8; ++i) sum_at(row, group, i) = fmaf(v[i], gain, sum_at(row, group, i));
      }
  }

  // `first_row` is where these patches start among the rows of the terms.
  template <int Rows>
  DEVICE void add(const Product& p, const Terms<Rows, Columns>& terms, int first_row) {
    const int channel = threadIdx.x % 4 * 8;
    if (p.input_rows.data) {
      float2 factors[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) factors[row] = terms.of_row[first_row + row / 2 * 64 + in_patch(row)];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float bias[8], weight_sum[8];
        load_floats(bias, terms.bias + channel + 32 * group);
        load_floats(weight_sum, terms.weight_sum + channel + 32 * group);
#pragma unroll
        for (int i = 0; i < 8 * kRows; ++i) {
          float& sum = sum_at(i / 8, group, i % 8);
          sum = fmaf(sum, factors[i / 8].x, fmaf(weight_sum[i % 8], factors[i / 8].y, bias[i % 8]));
        }
      }
    } else {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float bias[8];
        load_floats(bias, terms.bias + channel + 32 * group);
#pragma unroll
        for (int i = 0; i < 8 * kRows; ++i) sum_at(i / 8, group, i % 8) += bias[i % 8];
      }
    }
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

  DEVICE void finish(const Product& p, const Work& work, u32 scratch, int barrier) {
    if (p.gated) return store<true>(p, work);
    if (p.activation.q0 != 0) each([&](float& sum) { sum = activate(sum, p.activation); });
    if (is_set(p.leak)) rectify_all(p, work);
    store<false>(p, work);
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
    for (int i = 0; i < Patches * Columns / 2; ++i) visit(of_patch[i / (Columns / 2)][i % (Columns / 2)]);
  }

  static DEVICE int first_channel(const Work& work) { return work.column + threadIdx.x % 4 * 8; }

  static DEVICE int in_patch(int row) { return threadIdx.x / 32 % 4 * 16 + row % 2 * 8 + threadIdx.x % 32 / 4; }

  static DEVICE Pixel pixel_of(const Product& p, const Work& work, int row) {
    return pixel_at(p, work.patch + row / 2, in_patch(row));
  }

  DEVICE void rectify_all(const Product& p, const Work& work) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float leaks[8];
      load_leaks(leaks, p.leak, first_channel(work) + 32 * group);
#pragma unroll
      for (int i = 0; i < 8 * kRows; ++i) {
        float& sum = sum_at(i / 8, group, i % 8);
        sum = rectify(sum, leaks[i % 8]);
      }
    }
  }

  template <bool Gated>
  DEVICE void store(const Product& p, const Work& work) {
    constexpr int kWidth = Gated ? 16 : 32;  // channels out of a group
    const int channel = first_channel(work) >> Gated;
    const int phase_offset = (work.phase >> 1) * (p.out.row_stride / 2) + (work.phase & 1) * (p.out.pixel_stride / 2);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Pixel pixel = pixel_of(p, work, row);
      half* to = at(p.out, pixel.n, pixel.y, pixel.x) + phase_offset + channel;
      const int room = room_of(p, pixel) - channel;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float v[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          v[i] = sum_at(row, group, i) * (Gated && i < 4 ? activate(sum_at(row, group, i % 4 + 4), p.activation) : 1.f);
        const uint4 packed = narrow(v);
        if constexpr (Gated)
          store_if(kWidth * group < room, to + kWidth * group, uint2{packed.x, packed.y});
        else
          store_if(kWidth * group < room, to + kWidth * group, packed);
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

  // A part covers two channels of one patch, or of all if they share a cell: few enough values for plain fp32 sums to
  // survive a large mean.
  DEVICE void emit_channel_moments(const Product& p, const Work& work, u32 scratch, int barrier) {
    constexpr int kJoined = OneCell ? Patches : 1, kParts = Patches / kJoined;
    auto& of_warp = shared_at<float[4][kParts * Columns]>(scratch);
    const int thread = threadIdx.x % 128, lane = thread % 32;
    bool inside[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) inside[row] = room_of(p, pixel_of(p, work, row)) > 0;
    sync_threads(barrier, 128);  // the last tile's sums may still be in use
#pragma unroll
    for (int part = 0; part < kParts; ++part)
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float v[8] = {};
#pragma unroll
        for (int row = 2 * kJoined * part; row < 2 * kJoined * (part + 1); ++row)
          if (inside[row])
#pragma unroll
            for (int i = 0; i < 8; ++i) {
              const float x = sum_at(row, group, i);
              v[i & ~1] += x, v[i | 1] = fmaf(x, x, v[i | 1]);
            }
        of_warp[thread / 32][part * Columns + 32 * group + lane % 4 * 8 + lane / 4] = sum_and_scatter(v);
      }
    sync_threads(barrier, 128);
    for (int i = thread; i < kParts * Columns; i += 128) {
      const int patch = work.patch + i / Columns, column = work.column + i % Columns, n = pixel_at(p, patch).n;
      const int part = (patch - (n * p.cells_in_image.value << p.cell_patch_bits)) / kJoined;
      float* to = reinterpret_cast<float*>(p.output_channels.data + n * p.output_channels.image_stride);
      if (n < p.out.batch && column < p.columns)
        to[i64((part << p.phase_bits) + work.phase) * p.columns + column] =
            (of_warp[0][i] + of_warp[1][i]) + (of_warp[2][i] + of_warp[3][i]);
    }
  }
};
