// Single passes over activations. The grid is (across a row, rows, images), so no index nears 32 bits.
#include "common.cuh"

constexpr int kThreads = 256;
constexpr int kRows = 4;  // for each thread of the vector kernels: loads in flight, and index arithmetic shared

// out = activation(affine(x) + gain other), or x * activation(other) if gated. x is one or two tensors side by side,
// read at [n % batch, (y - border) / zoom % height, (x - border) / zoom % width].
struct Pointwise {
  View sources[2], other, out;
  const float* affine;  // [image][channel][2]
  int affine_channels;
  float gain;
  Leak leak;
  Activation activation;
  int gated, zoom_bits;
  int origin_y, origin_x;  // a whole turn, less the border
  Divisor vectors, batch, height, width;
};

__global__ void __launch_bounds__(kThreads) pointwise(const __grid_constant__ Pointwise a) {
  const auto [x, vector] = divide(blockIdx.x * kThreads + threadIdx.x, a.vectors);
  const int n = blockIdx.z, first_row = blockIdx.y * kRows, channel = 8 * vector;
  const bool second = channel >= a.sources[0].channels;
  const View& source = a.sources[second];
  const half* column =
      at(source, divide(n, a.batch).remainder, 0, divide((x + a.origin_x) >> a.zoom_bits, a.width).remainder) +
      channel - (second ? a.sources[0].channels : 0);
  await_previous_kernel();
  if (x >= a.out.width) return;

  uint4 raw[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int y = divide((first_row + row + a.origin_y) >> a.zoom_bits, a.height).remainder;
    raw[row] = load8(column + i64(y) * source.row_stride);
  }
  float affine[16];
  if (a.affine) load_floats(affine, a.affine + (n * a.affine_channels + channel) * 2);
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (first_row + row >= a.out.height) break;
    float v[8], other[8];
    widen(v, raw[row]);
    if (a.affine)
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = fmaf(v[i], affine[2 * i], affine[2 * i + 1]);
    if (a.other.data) {
      widen(other, load8(at(a.other, n, first_row + row, x) + channel));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        v[i] = a.gated ? v[i] * activate(other[i], a.activation) : fmaf(other[i], a.gain, v[i]);
    }
    if (!a.gated && a.activation.q0 != 0)
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = activate(v[i], a.activation);
    if (is_set(a.leak)) {
      load_leaks(other, a.leak, channel);
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] = rectify(v[i], other[i]);
    }
    store8(at(a.out, n, first_row + row, x) + channel, narrow(v));
  }
}

// im2col. Each output pixel gets its window as [chunk][tap][channel], the order of the packed weights.
struct Unfold {
  View x, out;
  int stride, pad_top, pad_left;
  Divisor vectors, chunk_vectors, taps, window_width;
};

__global__ void __launch_bounds__(kThreads) unfold(const __grid_constant__ Unfold a) {
  const auto [x, vector] = divide(blockIdx.x * kThreads + threadIdx.x, a.vectors);
  const auto [step, in_chunk] = divide(vector, a.chunk_vectors);
  const auto [chunk, tap] = divide(step, a.taps);
  const auto [dy, dx] = divide(tap, a.window_width);
  const int n = blockIdx.z, first_row = blockIdx.y * kRows, channel = 8 * (chunk * a.chunk_vectors.value + in_chunk);
  await_previous_kernel();
  if (x >= a.out.width) return;

  uint4 v[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int in_y = (first_row + row) * a.stride - a.pad_top + dy, in_x = x * a.stride - a.pad_left + dx;
    v[row] = load8_if(contains(a.x, in_y, in_x) && channel < a.x.channels, at(a.x, n, in_y, in_x) + channel);
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row)
    if (first_row + row < a.out.height) store8(at(a.out, n, first_row + row, x) + 8 * vector, v[row]);
}

DEVICE float as_float(float v) { return v; }
DEVICE float as_float(half v) { return half_to_float(v); }
DEVICE void assign(float& to, float v) { to = v; }
DEVICE void assign(half& to, float v) { to = half(pack_halves(v, 0)); }

// Copies one element at a time, so these views need no alignment. Channels that x lacks become zero.
struct Convert {
  View x, out;
  Divisor channels;
  int terms, onward;  // up to 3 elements of x, this far apart, are added up
};

template <typename From, typename To>
__global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ Convert a) {
  const auto [x, channel] = divide(blockIdx.x * kThreads + threadIdx.x, a.channels);
  await_previous_kernel();
  if (x >= a.out.width) return;
  const From* from = reinterpret_cast<const From*>(a.x.data) + offset_of(a.x, blockIdx.z, blockIdx.y, x);
  To* to = reinterpret_cast<To*>(a.out.data) + offset_of(a.out, blockIdx.z, blockIdx.y, x);
  float sum = channel < a.x.channels ? as_float(from[channel]) : 0.f;
#pragma unroll
  for (int i = 1; i < 3; ++i)
    if (i < a.terms && channel < a.x.channels) sum += as_float(from[channel + i * a.onward]);
  assign(to[channel], sum);
}

// Pixel shuffle, or its inverse: large[y zoom + dy, x zoom + dx, c] = small[y, x, (c zoom + dy) zoom + dx].
struct Shuffle {
  View x, out;
  Divisor pitch, zoom;
  int enlarges;
};

__global__ void __launch_bounds__(kThreads) shuffle(const __grid_constant__ Shuffle a) {
  const auto [x, channel] = divide(blockIdx.x * kThreads + threadIdx.x, a.pitch);
  const int n = blockIdx.z, y = blockIdx.y, zoom = a.zoom.value;
  const half* from;
  if (a.enlarges) {
    const auto [down, dy] = divide(y, a.zoom);
    const auto [across, dx] = divide(x, a.zoom);
    from = at(a.x, n, down, across) + (channel * zoom + dy) * zoom + dx;
  } else {
    const auto [rest, dx] = divide(channel, a.zoom);
    const auto [c, dy] = divide(rest, a.zoom);
    from = at(a.x, n, y * zoom + dy, x * zoom + dx) + c;
  }
  await_previous_kernel();
  if (x < a.out.width) at(a.out, n, y, x)[channel] = channel < a.out.channels ? *from : 0;
}

// The timestep embedding: each fp32 number becomes cosines, then sines, then a zero if the width is odd.
struct Sinusoid {
  View t, out;
  Divisor width;
};

__global__ void __launch_bounds__(kThreads) sinusoid(const __grid_constant__ Sinusoid a) {
  const int channel = blockIdx.x * kThreads + threadIdx.x, n = blockIdx.z, count = a.width.value / 2;
  const auto [number, i] = divide(channel, a.width);
  await_previous_kernel();
  if (channel >= a.out.pixel_stride) return;
  float value = 0;
  if (number < a.t.channels && i < 2 * count) {
    const float t = reinterpret_cast<const float*>(a.t.data)[n * a.t.image_stride + number];
    const float angle = t * float(pow(10000.0, -double(i < count ? i : i - count) / count));
    value = i < count ? cosf(angle) : sinf(angle);
  }
  assign(at(a.out, n, 0, 0)[channel], value);
}

// The samplers' one operation, in fp32. A term's weight is a number, or an array where `masks` has one.
struct WeightedSum {
  const float* terms[6];
  const float* masks[6];
  float weights[6];
  float* out;
  int count, size;
};

__global__ void __launch_bounds__(kThreads) weighted_sum(const __grid_constant__ WeightedSum a) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  await_previous_kernel();
  if (index >= a.size) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 6; ++i)
    if (i < a.count) sum = fmaf(a.masks[i] ? a.masks[i][index] : a.weights[i], a.terms[i][index], sum);
  a.out[index] = sum;
}
