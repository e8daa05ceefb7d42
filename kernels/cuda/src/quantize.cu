// Converts weights as they are loaded, to the very bytes that models/containers/quantize.py gives on the host.
//
// Both ends may be in the host's memory, so they are read and written in whole, consecutive vectors.
#include "formats.cuh"

struct Quantize {
  const u8* source;
  u8* out;     // padded to 16 bytes
  u8* failed;  // set if a value is NaN, or too large for fp16
  int groups;  // of 32 values: GGUF's blocks
};

constexpr int kThreads = 128;  // each encodes one group

template <Format F>
constexpr int kBits = F == Format::Q4_0 || F == Format::Q4_1 ? 4 : 5;
template <Format F>
constexpr bool kHasMinimum = F == Format::Q4_1 || F == Format::Q5_1;
template <Format F>
constexpr int kGroupBytes = F == Format::F16    ? 64
                            : F == Format::Q8_0 ? 34
                                                : 2 + 2 * kHasMinimum<F> + 4 * kBits<F>;

DEVICE void put_half(u8* out, float value) { *reinterpret_cast<u16*>(out) = u16(pack_halves(value, 0)); }

DEVICE float inverse(float scale) { return fabsf(scale) < 0x1p-126f ? 0 : 1 / scale; }

// The first value of the largest magnitude.
DEVICE float extreme(const float* v) {
  float found = v[0];
  for (int i = 1; i < 32; ++i) found = fabsf(v[i]) > fabsf(found) ? v[i] : found;
  return found;
}

// Products are rounded before anything is added to them, as on the host.
DEVICE void encode_q8_0(u8* out, const float* v) {
  const float scale = fabsf(extreme(v)) / 127, gain = inverse(scale);
  put_half(out, scale);
  for (int i = 0; i < 32; ++i) {
    const int code = int(__fmul_rn(fabsf(v[i]), gain) + 0x1.fffffep-2f);  // halves go away from zero
    out[2 + i] = u8(v[i] < 0 ? -code : code);
  }
}

template <int Bits, bool HasMinimum>
DEVICE void encode_q4_q5(u8* out, const float* v) {
  constexpr int kTop = (1 << Bits) - 1, kZero = HasMinimum ? 0 : 1 << (Bits - 1), kHead = HasMinimum ? 4 : 2;
  float lowest = 0, scale;
  if constexpr (HasMinimum) {
    float highest = lowest = v[0];
    for (int i = 1; i < 32; ++i) lowest = fminf(lowest, v[i]), highest = fmaxf(highest, v[i]);
    lowest += 0.f, highest += 0.f;  // a zero has no sign
    scale = (highest - lowest) / kTop;
    put_half(out + 2, lowest);
  } else {
    scale = extreme(v) / -kZero;
  }
  put_half(out, scale);
  const float gain = inverse(scale);
  const auto code = [&](int i) { return u32(min(int(__fmul_rn(v[i] - lowest, gain) + (kZero + 0.5f)), kTop)); };
  u32 fifth_bits = 0;
  for (int i = 0; i < 16; ++i) {
    const u32 low = code(i), high = code(i + 16);
    out[kHead + 4 * (Bits - 4) + i] = u8((low & 15) | high << 4);
    fifth_bits |= low >> 4 << i | high >> 4 << (i + 16);
  }
  for (int i = 0; i < 4 * (Bits - 4); ++i) out[kHead + i] = u8(fifth_bits >> 8 * i);
}

template <Format From, Format To>
__global__ void __launch_bounds__(kThreads) quantize(const __grid_constant__ Quantize a) {
  constexpr int kVectors = kThreads * kGroupBytes<To> / 16;
  __shared__ float values[kThreads][33];  // an odd pitch spreads the threads over all banks
  __shared__ uint4 encoded[kVectors];
  const int first = blockIdx.x * kThreads, groups = min(kThreads, a.groups - first);
  await_previous_kernel();

  float runs[4][8] = {};
#pragma unroll
  for (int r = 0; r < 4; ++r)
    if (const int run = r * kThreads + threadIdx.x; run < 4 * groups)
      decode8<From>(runs[r], a.source, 32 * first + 8 * run, nullptr);
  bool fits = true;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int run = i / 8 * kThreads + threadIdx.x;
    values[run / 4][run % 4 * 8 + i % 8] = runs[i / 8][i % 8];
    fits &= fabsf(runs[i / 8][i % 8]) <= 65504.f;
  }
  if (!fits) *a.failed = 1;
  __syncthreads();

  const float* v = values[threadIdx.x];
  u8* out = reinterpret_cast<u8*>(encoded) + threadIdx.x * kGroupBytes<To>;
  if constexpr (To == Format::F16) {
    for (int i = 0; i < 32; ++i) put_half(out + 2 * i, v[i]);
  } else if constexpr (To == Format::Q8_0) {
    encode_q8_0(out, v);
  } else {
    encode_q4_q5<kBits<To>, kHasMinimum<To>>(out, v);
  }
  __syncthreads();

  for (int i = threadIdx.x; 16 * i < groups * kGroupBytes<To>; i += kThreads)
    reinterpret_cast<uint4*>(a.out)[blockIdx.x * kVectors + i] = encoded[i];
}
