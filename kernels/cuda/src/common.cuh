// The vocabulary of every kernel. No CUDA header is used, so NVRTC alone can build them.
//
// A kernel takes one plain struct. The launcher reads those structs' layouts from these files.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef u16 half;

#define DEVICE __device__ __forceinline__

// In angle brackets, so that the emulator can put its own in their place.
#include <ptx.cuh>

// NHWC, with strides in elements. Pixels start on 16 bytes, and channels past the last, up to a multiple of 8, hold
// finite values. A stride of 0 broadcasts.
struct View {
  half* data;
  i64 image_stride;
  int row_stride, pixel_stride;
  int batch, height, width, channels;
};

DEVICE i64 offset_of(const View& v, int n, int y, int x) {
  return n * v.image_stride + i64(y) * v.row_stride + i64(x) * v.pixel_stride;
}
DEVICE half* at(const View& v, int n, int y, int x) { return v.data + offset_of(v, n, y, x); }
DEVICE bool contains(const View& v, int y, int x) { return (u32(y) < u32(v.height)) & (u32(x) < u32(v.width)); }

// Division of numbers below 2^31 by multiply and shift (Granlund and Montgomery).
struct Divisor {
  u32 multiplier, shift;
  int value;
};

struct Division {
  int quotient, remainder;
};

DEVICE Division divide(int n, const Divisor& d) {
  const int quotient = (__umulhi(n, d.multiplier) + n) >> d.shift;
  return {quotient, n - quotient * d.value};
}

// Operands lie in shared memory in rows of 64 halves. The swizzle spreads a column of vectors over all banks.
constexpr int kRowBytes = 128;
DEVICE u32 swizzled(u32 tile, u32 row, u32 vector) { return tile + row * kRowBytes + (vector ^ row % 8) * 16; }

// An output channel's column among packed weights. It swaps two pairs of bits, and so undoes itself.
DEVICE int shuffled(int column) { return (column & ~30) | (column >> 2 & 6) | (column << 2 & 24); }

// Eight halves: the unit in which activations move.
DEVICE uint4 load8(const half* from) { return *reinterpret_cast<const uint4*>(from); }
DEVICE uint4 load8_if(bool wanted, const half* from) { return wanted ? load8(from) : uint4{0, 0, 0, 0}; }
DEVICE void store8(half* to, uint4 v) { *reinterpret_cast<uint4*>(to) = v; }

DEVICE void widen(float (&out)[8], uint4 v) {
  const u32 pairs[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = half_to_float(u16(pairs[i / 2] >> 16 * (i % 2)));
}

DEVICE uint4 narrow(const float (&v)[8]) {
  return {pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
}

// The second level of a two-level sum: a pair of fp16 partial sums joins the fp32 totals.
DEVICE void promote(float* totals, u32 pair) {
  totals[0] = add_half(totals[0], u16(pair)), totals[1] = add_half(totals[1], u16(pair >> 16));
}

template <int N>
DEVICE void load_floats(float (&out)[N], const float* from) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 v = *reinterpret_cast<const float4*>(from + i);
    out[i] = v.x, out[i + 1] = v.y, out[i + 2] = v.z, out[i + 3] = v.w;
  }
}

// Every smooth activation is x (1 + tanh(x q(x^2))) / 2, for some quadratic q. All zero stands for none.
struct Activation {
  float q0, q1, q2;
};

// Times twice the `factor`.
DEVICE float activate(float x, const Activation& f, float factor = 0.5f) {
  const float square = fminf(x * x, 49.f);  // GELU's q turns down later, long after tanh has saturated
  const float h = factor * x;
  return fmaf(h, fast_tanh(x * fmaf(square, fmaf(square, f.q2, f.q1), f.q0)), h);
}

// A leaky ReLU is x + leak min(x, 0), where the leak is its slope less one. All zero stands for none.
struct Leak {
  const float* of_channel;
  float of_all;
};

DEVICE bool is_set(const Leak& leak) { return leak.of_channel || leak.of_all != 0; }

DEVICE void load_leaks(float (&out)[8], const Leak& leak, int channel) {
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = leak.of_all;
  if (leak.of_channel) load_floats(out, leak.of_channel + channel);
}

DEVICE float rectify(float x, float leak) { return fmaf(fminf(x, 0.f), leak, x); }

// A group norm's last step, and SiLU, in two parts: a lone warp has other work to do while its tanh is under way.
struct NormalizedSilu {
  float halved[8] = {}, tanh[8] = {};

  // `affine` holds each channel's scale and shift in turn.
  DEVICE void start(uint4 raw, const float (&affine)[16]) {
    widen(halved, raw);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      tanh[i] = fast_tanh(halved[i] = fmaf(halved[i], 0.5f * affine[2 * i], 0.5f * affine[2 * i + 1]));
  }

  DEVICE uint4 finish() const {
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = fmaf(halved[i], tanh[i], halved[i]);
    return narrow(v);
  }
};

DEVICE uint4 normalize_silu(uint4 raw, const float (&affine)[16]) {
  NormalizedSilu silu;
  silu.start(raw, affine);
  return silu.finish();
}
