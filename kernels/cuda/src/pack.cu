// Turns a weight, in any stored format, into the fp16 layout that products read: [phase][step][column][64].
//
// A step is 64 channels under one tap, so a tile of a step is one contiguous run of bytes. Within a column, vector v
// lies at v ^ column % 8: Hopper's swizzle, done once. Within 32 columns, the order is the one output.cuh wants.
// Patches and scales are applied in fp32, and the result is rounded once.
#include "formats.cuh"
#include "reduce.cuh"

// The arrays follow the table of these. What they mean is in weights.py.
struct Patch {
  int kind, in_halves;
  float scale;
  int sizes[2];
  int offsets[4];  // bytes from the start of the table
};

enum PatchKind { kLowRank, kHadamard, kKronecker, kRescale };

struct Pack {
  const u8* data;  // [row][channel][y][x]
  const u8* codebook;
  Patch* patches;
  int patch_count;
  const float* channel_scale;  // a layer norm's
  const float* column_means;   // under it. Without its mean, a column is blind to the mean of its input
  float scale;
  int rows, channels, window_height, window_width;

  half* out;
  int columns, weight_steps;
  int first_column, first_step;
  int padded_rows;  // the last weight of a product also clears the spare columns
  int gated;
  int mixes;        // each packed tap is a weighted sum of the 3x3 stored ones
  float mix[144];   // [phase][packed tap][stored tap]
  int stacks_rows;  // row y of the window goes to columns 8y to 8y + 7
  Divisor vectors, chunk_vectors, taps;
};

// The same 8 channels of one row and one tap, in the weight seen as a matrix.
struct Run {
  int row, first, stride, count, width;
};

struct Factor {
  const u8* data;
  bool in_halves;

  DEVICE float operator[](i64 i) const {
    return in_halves ? half_to_float(reinterpret_cast<const half*>(data)[i]) : reinterpret_cast<const float*>(data)[i];
  }

  DEVICE void read(float (&v)[8], int row, const Run& run) const {
    const i64 first = i64(row) * run.width + run.first;
    if (run.stride > 1 || run.width % 8) {
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = (*this)[first + min(i, run.count - 1) * run.stride];
    } else if (in_halves) {
      widen(v, load8(reinterpret_cast<const half*>(data) + first));
    } else {
      load_floats(v, reinterpret_cast<const float*>(data) + first);
    }
  }
};

DEVICE void low_rank(float (&out)[8], const Factor& up, const Factor& down, int rank, const Run& run) {
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = 0;
#pragma unroll 2
  for (int r = 0; r < rank; ++r) {
    float v[8];
    down.read(v, r, run);
    const float weight = up[run.row * rank + r];
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = fmaf(weight, v[i], out[i]);
  }
}

// `before` is what v was before the last patch.
DEVICE void apply(float (&v)[8], const float (&before)[8], const Patch& patch, const u8* table, const Run& run) {
  const auto factor = [&](int i) { return Factor{table + patch.offsets[i], bool(patch.in_halves)}; };
  if (patch.kind == kLowRank || patch.kind == kHadamard) {
    float change[8], second[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    low_rank(change, factor(0), factor(1), patch.sizes[0], run);
    if (patch.kind == kHadamard) low_rank(second, factor(2), factor(3), patch.sizes[1], run);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = fmaf(patch.scale * change[i], second[i], v[i]);
    return;
  }
  const int height = patch.sizes[0], width = patch.sizes[1];  // of a Kronecker product's inner factor
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int column = run.first + min(i, run.count - 1) * run.stride;
    if (patch.kind == kRescale)
      v[i] = before[i] + patch.scale * (v[i] * factor(0)[patch.sizes[0] ? column / run.stride : run.row] - before[i]);
    else
      v[i] += patch.scale * factor(0)[run.row / height * (run.width / width) + column / width] *
              factor(1)[i64(run.row % height) * width + column % width];
  }
}

// Adds the patched values of a run.
template <Format F>
DEVICE void gather(float (&sum)[8], const Pack& a, const Run& run, float share = 1) {
  float v[8] = {};
  const i64 first = i64(run.row) * run.width + run.first;
  if (run.stride == 1 && run.width % 8 == 0) {
    decode8<F>(v, a.data, first, a.codebook);
  } else {
#pragma unroll 1
    for (int i = 0; i < run.count; ++i) {
      const i64 index = first + i * run.stride;
      float neighbours[8], value = 0;
      decode8<F>(neighbours, a.data, index & ~7, a.codebook);
#pragma unroll
      for (int j = 0; j < 8; ++j) value = j == (index & 7) ? neighbours[j] : value;
#pragma unroll
      for (int j = 0; j < 8; ++j) v[j] = j == i ? value : v[j];
    }
  }
  float before[8];
  for (int i = 0; i < a.patch_count; ++i) {
    if (a.patches[i].kind != kRescale) {
#pragma unroll
      for (int j = 0; j < 8; ++j) before[j] = v[j];
    }
    apply(v, before, a.patches[i], reinterpret_cast<const u8*>(a.patches), run);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] += i < run.count ? share * v[i] : 0;
}

DEVICE Run run_at(const Pack& a, int row, int channel, int tap) {
  const int taps = a.window_height * a.window_width;
  return {row, channel * taps + tap, taps, min(8, a.channels - channel), a.channels * taps};
}

// Turns the learned lengths of the patch after the last into gains, once. A block takes a row, or 8 channels.
template <Format F>
__global__ void __launch_bounds__(128) find_gains(const __grid_constant__ Pack a) {
  await_previous_kernel();
  const Patch& patch = a.patches[a.patch_count];
  const int by_channel = patch.sizes[0], taps = a.window_height * a.window_width;
  float squares[8] = {};
  for (int i = threadIdx.x; i < (by_channel ? a.rows : (a.channels + 7) / 8) * taps; i += 128) {
    float v[8] = {};
    gather<F>(v, a, run_at(a, by_channel ? i / taps : blockIdx.x, 8 * (by_channel ? blockIdx.x : i / taps), i % taps));
#pragma unroll
    for (int j = 0; j < 8; ++j) squares[j] = fmaf(v[j], v[j], squares[j]);
  }
  float own = 0;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float total = reduce<128, Sum>(squares[j]);
    own += !by_channel || j == threadIdx.x ? total : 0;
  }
  float* gains = reinterpret_cast<float*>(reinterpret_cast<u8*>(a.patches) + patch.offsets[0]);
  const int count = by_channel ? 8 : 1, index = count * blockIdx.x + threadIdx.x;
  if (threadIdx.x < count && index < (by_channel ? a.channels : a.rows)) gains[index] /= fmaxf(sqrtf(own), 1e-12f);
}

// Plain means a 1x1 window, whole vectors and no patches. That form runs before each quantized product, so a thread
// takes its vector of several rows, to have more loads in flight.
template <Format F, bool Plain>
__global__ void __launch_bounds__(128) pack(const __grid_constant__ Pack a) {
  constexpr int kRows = Plain ? 4 : 1;
  const auto [row_group, vector] = divide(blockIdx.x * 128 + threadIdx.x, a.vectors);
  const auto [step, in_chunk] = divide(vector, a.chunk_vectors);
  const auto [chunk, tap] = divide(step, a.taps);
  const int channel = 8 * (chunk * a.chunk_vectors.value + in_chunk), phase = blockIdx.y;
  await_previous_kernel();

  float v[kRows][8] = {}, scale[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  if (channel < a.channels) {
    if (a.channel_scale) load_floats(scale, a.channel_scale + channel);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int row = min(kRows * row_group + r, a.rows - 1);
      if constexpr (Plain) {
        decode8<F>(v[r], a.data, i64(row) * a.channels + channel, a.codebook);
      } else if (a.stacks_rows) {
        if (row_group < 24 && row_group % 8 < a.rows)
          gather<F>(v[r], a, run_at(a, row_group % 8, channel, row_group / 8 * 3 + tap));
      } else {
#pragma unroll 1
        for (int t = a.mixes ? 0 : tap; t < (a.mixes ? 9 : tap + 1); ++t)
          if (const float share = a.mixes ? a.mix[9 * (phase * a.taps.value + tap) + t] : 1; share != 0)
            gather<F>(v[r], a, run_at(a, row, channel, t), share);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    int row = kRows * row_group + r;
    if (row >= a.padded_rows) return;
    const int count = row < a.rows || a.stacks_rows ? a.channels - channel : 0;
    float factor = a.scale;
    if (a.gated) {
      const bool gate = row >= a.rows / 2;
      row -= gate * a.rows / 2;
      row = row / 4 * 8 + gate * 4 + row % 4;
      if (!gate) factor *= 0.5f;
    }
    const float mean = a.column_means ? a.column_means[a.first_column + row] : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) v[r][i] = i < count ? fmaf(v[r][i] * scale[i], factor, -mean) : 0;
    const int column = shuffled(a.first_column + row);
    const i64 tile = i64(phase * a.weight_steps + a.first_step + vector / 8) * a.columns;
    store8(a.out + (tile + column) * 64 + (vector % 8 ^ column % 8) * 8, narrow(v[r]));
  }
}

// From weights that were packed without their layer norm: W shift joins the bias, and the means of W scale are kept
// for packing them again. A warp takes one column.
struct FoldNorm {
  const half* weights;
  const float* scale;  // both padded with zeros
  const float* shift;
  float* bias;
  float* means;
  int columns, weight_steps;
  float share;  // of one channel
};

__global__ void __launch_bounds__(128) fold_norm(const __grid_constant__ FoldNorm a) {
  const int column = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  await_previous_kernel();
  float scaled = 0, shifted = 0;
  for (int step = lane / 8; step < a.weight_steps; step += 4) {
    float v[8], scale[8], shift[8];
    widen(v, load8(a.weights + (i64(step) * a.columns + column) * 64 + (lane % 8 ^ column % 8) * 8));
    load_floats(scale, a.scale + 64 * step + lane % 8 * 8);
    load_floats(shift, a.shift + 64 * step + lane % 8 * 8);
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled = fmaf(v[i], scale[i], scaled), shifted = fmaf(v[i], shift[i], shifted);
  }
  scaled = reduce<32, Sum>(scaled), shifted = reduce<32, Sum>(shifted);
  if (lane == 0) a.bias[shuffled(column)] += shifted, a.means[shuffled(column)] = scaled * a.share;
}
