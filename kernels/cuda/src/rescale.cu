// Guidance rescaling in fp32: out = values * (1 + amount * (std(like) / std(values) - 1)). A block takes one picture,
// so its sums have one order whatever else is in the batch.
#include "reduce.cuh"

constexpr int kRescaleThreads = 1024;

struct Rescale {
  const float* values;
  const float* like;
  float* out;
  float amount;
  int size;  // of a picture
};

// The variance times the size.
DEVICE double spread(const float* picture, int size) {
  double sum = 0, squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kRescaleThreads) {
    const double value = picture[i];
    sum += value;
    squares += value * value;
  }
  sum = reduce<kRescaleThreads, Sum>(sum);
  return reduce<kRescaleThreads, Sum>(squares) - sum * sum / size;
}

__global__ void __launch_bounds__(kRescaleThreads) rescale(const __grid_constant__ Rescale a) {
  const i64 first = i64(blockIdx.x) * a.size;
  await_previous_kernel();
  const double own = spread(a.values + first, a.size), wanted = spread(a.like + first, a.size);
  const float factor = own > 0 ? 1 + a.amount * (sqrtf(fmaxf(float(wanted / own), 0.f)) - 1) : 1.f;
#pragma unroll 4
  for (int i = threadIdx.x; i < a.size; i += kRescaleThreads) a.out[first + i] = factor * a.values[first + i];
}
