// Norms, where a product's epilogue does not do their work.
#include "product.cuh"
#include "reduce.cuh"

// Moments of each channel over runs of 32 pixels: [image][part][channel], with the channels padded to 8.
struct ChannelMoments {
  View x;
  Moments out;
  Divisor vectors, width;
};

__global__ void __launch_bounds__(128) channel_moments(const __grid_constant__ ChannelMoments a) {
  const auto [part, vector] = divide(blockIdx.x * 128 + threadIdx.x, a.vectors);
  const int n = blockIdx.y, count = min(32, a.x.height * a.x.width - 32 * part);
  await_previous_kernel();
  if (count <= 0) return;

  const auto read = [&, part = part, vector = vector](float (&v)[8], int pixel) {
    const auto [y, x] = divide(32 * part + pixel, a.width);
    widen(v, load8(at(a.x, n, y, x) + 8 * vector));
  };
  float first[8], sum[8] = {}, squares[8] = {};  // about the first pixel, so that only the last step rounds
  read(first, 0);
#pragma unroll 8
  for (int pixel = 1; pixel < count; ++pixel) {
    float v[8];
    read(v, pixel);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += v[i] - first[i], squares[i] += (v[i] - first[i]) * (v[i] - first[i]);
  }
  float2* to = a.out.data + n * a.out.image_stride + (i64(part) * a.vectors.value + vector) * 8;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float whole = fmaf(count, first[i], sum[i]);
    to[i] = {whole, fmaf(first[i], whole + sum[i], squares[i])};
  }
}

// The moments of one or two tensors side by side, and the group norm that they are for.
struct Groups {
  Moments moments[2];
  int channels[2];
  int entry_bits[2];  // an entry covers one channel, or two
  int part_stride[2];
  const float* scale;  // both padded with zeros
  const float* shift;
  int size;
  double share;  // of one value in a group
  float eps;
};

// A group's mean and the inverse of its deviation, by `Threads` neighbours.
template <int Threads>
DEVICE float2 statistics(const Groups& a, int n, int group) {
  constexpr int kInFlight = 8;
  const int first = group * a.size, end = first + a.size, thread = threadIdx.x % Threads;
  double sum = 0, squares = 0;  // the difference of the two cancels when the mean is large
#pragma unroll 1
  for (int i = 0, start = 0; i < 2; start += a.channels[i++]) {
    const int from = max(first - start, 0) >> a.entry_bits[i];
    const int entries = (min(end - start, a.channels[i]) >> a.entry_bits[i]) - from;
    if (entries <= 0) continue;
    const int lane_bits = min(32 - __clz(entries - 1), 5), lanes = 1 << lane_bits;  // neighbours share a part
    const int parts = a.moments[i].parts, onward = Threads >> lane_bits, stride = onward * a.part_stride[i];
    const float2* moments = a.moments[i].data + n * a.moments[i].image_stride + from;
#pragma unroll 1
    for (int entry = thread & (lanes - 1); entry < entries; entry += lanes)
#pragma unroll 1
      for (int part = thread >> lane_bits; part < parts; part += kInFlight * onward) {
        const float2* own = moments + i64(part) * a.part_stride[i] + entry;
        float2 m[kInFlight];
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) m[j] = part + j * onward < parts ? own[j * stride] : float2{0, 0};
#pragma unroll
        for (const float2& each : m) sum += each.x, squares += each.y;
      }
  }
  const double mean = reduce<Threads, Sum>(sum) * a.share;
  const float variance = reduce<Threads, Sum>(squares) * a.share - mean * mean;
  return {float(mean), rsqrtf(fmaxf(variance, 0.f) + a.eps)};
}

DEVICE float2 affine_of(float2 statistics, float scale, float shift) {
  return {scale * statistics.y, fmaf(-statistics.x, scale * statistics.y, shift)};
}

// A group norm's scale and shift for each channel: [image][channel][2], with zeros up to `padded_channels`. A block
// takes one group of one image.
struct GroupAffine {
  Groups groups;
  float2* out;
  int padded_channels;
};

// Told nothing of how many blocks must fit, the compiler saves registers by waiting for each load in turn.
template <int Threads>
__global__ void __launch_bounds__(Threads, 1) group_affine(const __grid_constant__ GroupAffine a) {
  const Groups& g = a.groups;
  const int n = blockIdx.y, first = blockIdx.x * g.size, end = first + g.size;
  const int own = min(first + int(threadIdx.x), end - 1);
  float scale = g.scale[own], shift = g.shift[own];
  await_previous_kernel();
  const float2 found = statistics<Threads>(g, n, blockIdx.x);

  const int last = end == g.channels[0] + g.channels[1] ? a.padded_channels : end;
#pragma unroll 1
  for (int channel = first + threadIdx.x; channel < last; channel += Threads) {
    if (channel != own) scale = channel < end ? g.scale[channel] : 0, shift = channel < end ? g.shift[channel] : 0;
    a.out[n * a.padded_channels + channel] = affine_of(found, scale, shift);
  }
}

// The whole norm in one launch, for small maps. A block takes 64 channels of 128 pixels, and each of its warps works
// out one of the groups among them. Needs flat views, and groups of at least 10 channels.
struct GroupNorm {
  Groups groups;
  View sources[2], out;
  Divisor size;
};

template <bool Silu>
__global__ void __launch_bounds__(256, 3) group_norm(const __grid_constant__ GroupNorm a) {
  __shared__ float2 of_group[8];
  const int n = blockIdx.z, channel = 64 * blockIdx.x + threadIdx.x % 8 * 8, first = 128 * blockIdx.y + threadIdx.x / 8;
  const int first_group = divide(64 * blockIdx.x, a.size).quotient, group = first_group + threadIdx.x / 32;
  const bool second = channel >= a.sources[0].channels;
  const int pixels = channel < a.out.channels ? a.out.width : 0;
  float scale[8], shift[8];
  load_floats(scale, a.groups.scale + channel);
  load_floats(shift, a.groups.shift + channel);
  await_previous_kernel();

  uint4 raw[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const half* from = at(a.sources[second], n, 0, first + 32 * i) + channel - (second ? a.sources[0].channels : 0);
    raw[i] = load8_if(first + 32 * i < pixels, from);
  }
  if (group * a.size.value < 64 * blockIdx.x + 64) {
    const float2 found = statistics<32>(a.groups, n, group);
    if (threadIdx.x % 32 == 0) of_group[threadIdx.x / 32] = found;
  }
  __syncthreads();

  float affine[16];
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float2 own = affine_of(of_group[divide(channel + j, a.size).quotient - first_group], scale[j], shift[j]);
    affine[2 * j] = own.x, affine[2 * j + 1] = own.y;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float v[8];
    widen(v, raw[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j) v[j] = fmaf(v[j], affine[2 * j], affine[2 * j + 1]);
    store_if(first + 32 * i < pixels, at(a.out, n, 0, first + 32 * i) + channel,
             Silu ? normalize_silu(raw[i], affine) : narrow(v));
  }
}

// A warp takes one pixel, and reads it three times: the last two from L1.
struct LayerNorm {
  View x, out;
  const float* scale;  // both padded with zeros
  const float* shift;
  float eps;
};

__global__ void __launch_bounds__(128) layer_norm(const __grid_constant__ LayerNorm a) {
  const int x = blockIdx.x * 4 + threadIdx.x / 32, channels = a.x.channels;
  await_previous_kernel();
  if (x >= a.x.width) return;
  const auto each_vector = [&](auto visit) {
    for (int channel = threadIdx.x % 32 * 8; channel < channels; channel += 256) {
      float v[8];
      widen(v, load8(at(a.x, blockIdx.z, blockIdx.y, x) + channel));
      visit(v, channel);
    }
  };
  const auto average = [&](auto term) {
    float sum = 0;
    each_vector([&](float (&v)[8], int channel) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += channel + i < channels ? term(v[i]) : 0;
    });
    return reduce<32, Sum>(sum) / channels;
  };
  const float mean = average([](float v) { return v; });
  const float inverse = rsqrtf(average([&](float v) { return (v - mean) * (v - mean); }) + a.eps);
  each_vector([&](float (&v)[8], int channel) {
    float scale[8], shift[8];
    load_floats(scale, a.scale + channel);
    load_floats(shift, a.shift + channel);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = fmaf((v[i] - mean) * inverse, scale[i], shift[i]);
    store8(at(a.out, blockIdx.z, blockIdx.y, x) + channel, narrow(v));
  });
}
