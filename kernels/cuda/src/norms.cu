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

// Turns the moments of one or two tensors, side by side, into a group norm's scale and shift for each channel:
// [image][channel][2], with zeros up to `padded_channels`. A block takes one group of one image.
struct GroupAffine {
  Moments moments[2];
  int channels[2];
  int entry_bits[2];  // an entry covers one channel, or two
  int part_stride[2];
  const float* scale;
  const float* shift;
  float2* out;
  int group_size, padded_channels;
  double share;  // of one value in a group
  float eps;
};

template <int Threads>
__global__ void __launch_bounds__(Threads) group_affine(const __grid_constant__ GroupAffine a) {
  const int n = blockIdx.y, first = blockIdx.x * a.group_size, end = first + a.group_size;
  await_previous_kernel();
  const int own = min(first + int(threadIdx.x), end - 1);
  float scale = a.scale[own], shift = a.shift[own];  // on their way while the moments are

  double sum = 0, squares = 0;  // the difference of the two cancels when the mean is large
  for (int i = 0, start = 0; i < 2; start += a.channels[i++]) {
    const int from = max(first - start, 0) >> a.entry_bits[i];
    const int entries = (min(end - start, a.channels[i]) >> a.entry_bits[i]) - from;
    if (entries <= 0) continue;
    const int lane_bits = min(32 - __clz(entries - 1), 5), lanes = 1 << lane_bits;  // neighbours share a part
    const float2* moments = a.moments[i].data + n * a.moments[i].image_stride + from;
    for (int entry = threadIdx.x & (lanes - 1); entry < entries; entry += lanes)
#pragma unroll 8
      for (int part = threadIdx.x >> lane_bits; part < a.moments[i].parts; part += Threads >> lane_bits) {
        const float2 m = moments[i64(part) * a.part_stride[i] + entry];
        sum += m.x, squares += m.y;
      }
  }
  const double mean = reduce<Threads, Sum>(sum) * a.share;
  const float variance = reduce<Threads, Sum>(squares) * a.share - mean * mean;
  const float inverse = rsqrtf(fmaxf(variance, 0.f) + a.eps);

  const int last = end == a.channels[0] + a.channels[1] ? a.padded_channels : end;
  for (int channel = first + threadIdx.x; channel < last; channel += Threads) {
    if (channel != own) scale = channel < end ? a.scale[channel] : 0, shift = channel < end ? a.shift[channel] : 0;
    a.out[n * a.padded_channels + channel] = {scale * inverse, fmaf(-float(mean), scale * inverse, shift)};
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
