// A picture of three fp32 channels becomes RGB bytes and a fourth of 255, written straight to the host's memory.
// Networks give fp16 values, whose product with the gain is exact. So the fused sum rounds as NumPy's two steps do.
#include "common.cuh"

struct ToBytes {
  const float* values;
  u32* out;
  int* failed;  // set if any value is not finite
  i64 pixels;
  float gain, offset;
};

__global__ void __launch_bounds__(256) to_bytes(const __grid_constant__ ToBytes a) {
  const i64 pixel = i64(blockIdx.x) * 256 + threadIdx.x;
  await_previous_kernel();
  if (pixel >= a.pixels) return;
  u32 packed = 255u << 24;
  bool is_finite = true;
#pragma unroll
  for (int channel = 0; channel < 3; ++channel) {
    const float value = a.values[3 * pixel + channel];
    is_finite &= (__float_as_int(value) >> 23 & 255) != 255;
    packed |= u32(fminf(fmaxf(fmaf(value, a.gain, a.offset), 0.f), 255.f)) << 8 * channel;
  }
  a.out[pixel] = packed;
  if (!is_finite) *a.failed = 1;
}
