// Rotates the operands of eight-bit products and rounds them, as kernels/int8.py defines.
//
// Half a warp holds a block of 128 channels. Rotation leaves them in an order of its own, the same for both operands.
#include "reduce.cuh"

constexpr float kLargest = 127;

// Two products on the tensor cores. The first mixes bits 0, 1, 3 and 4 of a channel's index, and leaves its result
// transposed. The second can then mix bits 2, 5 and 6, while it keeps the halves of the warp apart.
struct Rotation {
  static constexpr float kShortfall = 1.41421356f;  // the results are smaller by this
  u32 first[4], second[4];

  DEVICE Rotation() {
    constexpr u32 kSigns = 0x80008000, kSixteenths = 0x2c002c00, kOnes = 0x3c003c00;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // row g + 8 (i % 2), and columns 2t + 8 (i / 2) and the next
      const u32 sylvester = (g / 2 & t & 1) ^ (i == 3) ? kSigns : 0, high = 1u << 31;
      const u32 shared = sylvester ^ g % 2 * high;
      first[i] = kSixteenths ^ shared ^ ((g / 4 & t / 2) ^ (t == 3) ? kSigns : 0) ^ i / 2 * high;
      second[i] = g / 4 == t / 2 ? kOnes ^ shared ^ t % 2 * high : 0;
    }
  }

  DEVICE uint4 operator()(uint4 v) const {
    u32 mixed[4] = {}, out[4] = {};
    mma(mixed, first, v.x, v.y), mma(mixed + 2, first, v.z, v.w);
    mma(out, second, mixed[0], mixed[2]), mma(out + 2, second, mixed[1], mixed[3]);
    return {out[0], out[1], out[2], out[3]};
  }
};

// The largest magnitude so far, as a pair of halves. Their bits compare as they do, and NaN is above all.
struct Peak {
  u32 pair = 0;

  DEVICE void add(uint4 v) {
    pair = larger_halves(larger_halves(larger_halves(larger_halves(pair, v.x), v.y), v.z), v.w);
  }

  template <int Threads>
  DEVICE int of_all() const {
    return reduce<Threads, Max>(max(int(pair & 0x7fff), int(pair >> 16 & 0x7fff)));
  }
};

// The factor is split in two, since fp16 could not hold it. The first is a power of two, so only the second rounds.
struct Rounding {
  float coarse, fine, scale;

  DEVICE Rounding(int peak_bits) {
    const float peak = half_to_float(peak_bits);
    coarse = peak < 0x1p-8f ? 0x1p15f : 1;
    fine = peak > 0 ? half_to_float(pack_halves(__fdividef(kLargest, peak * coarse), 0)) : 1;
    scale = peak <= 65504 ? __fdividef(Rotation::kShortfall, coarse * fine) : peak - peak;
  }

  // Adding 1536 leaves the nearest integer in the low byte.
  DEVICE uint2 operator()(uint4 v) const {
    const auto two = [&](u32 pair) { return fma_halves(fma_halves(pair, coarse, 0), fine, 0x66006600); };
    return {__byte_perm(two(v.x), two(v.y), 0x6420), __byte_perm(two(v.z), two(v.w), 0x6420)};
  }
};

// A scale for each pixel, after a layer norm if one is given. A warp takes a pixel, which it keeps in shared memory.
struct RoundRows {
  View x;
  u8* out;  // [image][pixel][padded]
  float* scales;
  int padded, warps;
  const float* scale;  // the norm's, both padded with zeros
  const float* shift;
  float share, eps;  // of one channel in the mean
};

template <bool Normalizes>
__global__ void __launch_bounds__(512) round_rows(const __grid_constant__ RoundRows a) {
  constexpr int kAhead = 7;  // rounds of 256 channels
  // Spare warps repeat the last pixel.
  const int warp = threadIdx.x / 32, x = min(blockIdx.x * a.warps + warp, a.x.width - 1), first = threadIdx.x % 32 * 8;
  const int channels = a.x.channels, rounds = (a.padded + 255) / 256;
  const u32 vectors = shared_base(), own = vectors + 512 * rounds * (4 * Normalizes + warp) + 2 * first;
  const half* from = at(a.x, blockIdx.y, 0, x) + first;
  const i64 row = i64(blockIdx.y) * a.x.width + x;
  const Rotation rotate;
  if constexpr (Normalizes) {
    // [round][scale, shift][half of a vector][lane]
#pragma unroll 1
    for (int i = warp; i < 4 * rounds; i += a.warps) {
      const int channel = i / 4 * 256 + first + i % 2 * 4;
      copy_async(vectors + 512 * i + 2 * first, (i & 2 ? a.shift : a.scale) + channel, channel < channels);
    }
  }
  await_previous_kernel();

  const auto held = [&](int round) -> uint4& { return shared_at<uint4>(own + 512 * round); };
  const auto fetch = [&](int round) {
    if (round < rounds) copy_async(own + 512 * round, from + 256 * round, first + 256 * round < channels);
    commit_copies();
  };
  const auto arrived = [&](int round) { return fetch(round + kAhead), await_copies<kAhead>(), held(round); };
#pragma unroll 1
  for (int i = 0; i < kAhead; ++i) fetch(i);

  float v[8], inverse, offset;
  if constexpr (Normalizes) {
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int i = 0; i < rounds; ++i) {
      widen(v, arrived(i));
#pragma unroll
      for (float value : v) sum += value, squares = fmaf(value, value, squares);
    }
    const float mean = reduce<32, Sum>(sum) * a.share;
    inverse = rsqrtf(fmaxf(reduce<32, Sum>(squares) * a.share - mean * mean, 0.f) + a.eps), offset = -mean * inverse;
    __syncthreads();  // each warp's share of the norm's vectors came with its first round
  }
  Peak peak;
#pragma unroll 1
  for (int i = 0; i < rounds; ++i) {
    uint4 halves = Normalizes ? held(i) : arrived(i);
    if constexpr (Normalizes) {
      float terms[4][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) load_floats(terms[j], &shared_at<float>(vectors + 512 * (4 * i + j) + 2 * first));
      widen(v, halves);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        v[j] = fmaf(fmaf(v[j], inverse, offset), terms[j / 4][j % 4], terms[2 + j / 4][j % 4]);
      halves = narrow(v);
    }
    peak.add(held(i) = rotate(halves));
  }
  const Rounding round(peak.of_all<32>());
  if (first == 0) a.scales[row] = round.scale;
  u8* to = a.out + row * a.padded + first;
#pragma unroll 1
  for (int i = 0; i < rounds; ++i) store_if(first + 256 * i < a.padded, to + 256 * i, round(held(i)));
}

// A scale for each image, after a group norm and SiLU. A first launch finds the peaks of its blocks, and a second
// rounds. A block takes 128 channels of a run of pixels.
struct RoundImages {
  View sources[2];  // flat, and side by side
  const float* affine;
  int affine_channels;
  int* peaks;  // [image][block]
  u8* out;
  float* scales;
  int padded, run;
};

template <bool Rounds>
__global__ void __launch_bounds__(256) round_images(const __grid_constant__ RoundImages a) {
  constexpr int kInFlight = 4;
  const int n = blockIdx.z, channel = 128 * blockIdx.x + threadIdx.x % 16 * 8, blocks = gridDim.x * gridDim.y;
  const bool second = channel >= a.sources[0].channels;
  const View& source = a.sources[second];
  const int own_channel = channel - second * a.sources[0].channels;
  const int pixels = a.sources[0].width, end = min(pixels, (blockIdx.y + 1) * a.run);
  const bool exists = own_channel < source.channels;
  const Rotation rotate;
  await_previous_kernel();

  float affine[16] = {};
  int found = 0;
  if (exists) load_floats(affine, a.affine + 2 * (n * a.affine_channels + channel));
  if constexpr (Rounds) {
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < blocks; i += 32) found = max(found, a.peaks[n * blocks + i]);
    found = reduce<32, Max>(found);
  }
  const Rounding round(found);
  Peak peak;
#pragma unroll 1
  for (int first = blockIdx.y * a.run; first < end; first += 16 * kInFlight) {
    const auto pixel = [&](int i) { return min(first + 16 * i + threadIdx.x / 16, end - 1); };  // a repeat does no harm
    uint4 raw[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) raw[i] = load8_if(exists, at(source, n, 0, pixel(i)) + own_channel);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint4 v = rotate(normalize_silu(raw[i], affine));
      if constexpr (Rounds)
        *reinterpret_cast<uint2*>(a.out + (i64(n) * pixels + pixel(i)) * a.padded + channel) = round(v);
      else
        peak.add(v);
    }
  }
  if constexpr (!Rounds) found = peak.of_all<256>();
  if (threadIdx.x > 0) return;
  if (!Rounds) a.peaks[n * blocks + blockIdx.y * gridDim.x + blockIdx.x] = found;
  if (Rounds && blockIdx.x + blockIdx.y == 0) a.scales[n] = round.scale;
}

// From the layout of pack.cu to the same in eight bits, with a scale for each column. A warp takes a column.
struct RoundWeights {
  const half* weights;
  u8* out;
  float* scales;  // in the order of the bias
  int columns, steps, weight_steps;
  Divisor taps;
};

__global__ void __launch_bounds__(128) round_weights(const __grid_constant__ RoundWeights a) {
  const int column = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 16, own = threadIdx.x % 32 / 16;
  const Rotation rotate;
  const auto read = [&](int step) {
    const auto [block, tap] = divide(step, a.taps);
    const int from = (2 * block + lane / 8) * a.taps.value + tap;
    const half* row = a.weights + (i64(from) * a.columns + column) * 64;
    return rotate(load8_if(from < a.weight_steps, row + (lane % 8 ^ column % 8) * 8));
  };
  await_previous_kernel();

  Peak peak;
  for (int step = 0; step < a.steps; step += 2) peak.add(read(step + own));
  const Rounding round(peak.of_all<32>());
  if (threadIdx.x % 32 == 0) a.scales[shuffled(column)] = round.scale;
  for (int step = 0; step < a.steps; step += 2) {
    u8* row = a.out + (i64(step + own) * a.columns + column) * kRowBytes;
    store_if(step + own < a.steps, row + (lane / 2 ^ column % 8) * 16 + lane % 2 * 8, round(read(step + own)));
  }
}
