// Multiplication by a number that is known only at run time, such as a ControlNet's strength.
#include "common.cuh"

constexpr int kThreads = 256;

DEVICE uint4 times(uint4 raw, float factor) {
  float v[8];
  widen(v, raw);
#pragma unroll
  for (int i = 0; i < 8; ++i) v[i] *= factor;
  return narrow(v);
}

// Activations, by a factor for each image. The grid is (across a row, rows, images).
struct Scale {
  View x, factors, out;
  Divisor vectors;
};

__global__ void __launch_bounds__(kThreads) scale(const __grid_constant__ Scale a) {
  const auto [x, vector] = divide(blockIdx.x * kThreads + threadIdx.x, a.vectors);
  const int n = blockIdx.z, y = blockIdx.y;
  await_previous_kernel();
  if (x >= a.out.width) return;
  const float factor = half_to_float(*at(a.factors, n, 0, 0));
  store8(at(a.out, n, y, x) + 8 * vector, times(load8(at(a.x, n, y, x) + 8 * vector), factor));
}

// A product's weights: the fp32 vectors at their head, and the packed matrix.
struct ScaleWeights {
  const half* factor;
  const float* head;
  const half* matrix;
  float* out_head;
  half* out;
  int head_floats, vectors;
};

__global__ void __launch_bounds__(kThreads) scale_weights(const __grid_constant__ ScaleWeights a) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  await_previous_kernel();
  const float factor = half_to_float(*a.factor);
  if (index < a.head_floats) a.out_head[index] = factor * a.head[index];
  if (index < a.vectors) store8(a.out + 8 * index, times(load8(a.matrix + 8 * index), factor));
}
