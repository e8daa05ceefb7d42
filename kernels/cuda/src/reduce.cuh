// The one reduction behind norms and softmax. Its order is fixed, so results repeat to the bit.
#pragma once
#include "common.cuh"

struct Sum {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Over each run of `Threads` neighbours: part of a warp, or a whole block of that size. All of them get the result.
template <int Threads, typename Op, typename T>
DEVICE T reduce(T value) {
#pragma unroll
  for (int lanes = 1; lanes < Threads && lanes < 32; lanes *= 2) value = Op()(value, shuffle_xor(value, lanes));
  if constexpr (Threads > 32) {
    __shared__ T of_warp[Threads / 32];
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = reduce<Threads / 32, Op>(of_warp[threadIdx.x % (Threads / 32)]);
  }
  return value;
}
