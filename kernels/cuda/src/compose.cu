// Makes one linear layer of two in a row, from weights as pack.cu leaves them: (outer inner) x + outer inner_bias.
//
// A thread takes one vector of a step of the result, in four columns.
#include "common.cuh"

struct Compose {
  const half* inner;
  const half* outer;  // square
  const float* inner_bias;
  half* out;
  float* bias;  // the inner one's share is added to it
  int columns;
};

__global__ void __launch_bounds__(64) compose(const __grid_constant__ Compose a) {
  const int step = blockIdx.y, vector = threadIdx.x % 8, first = 32 * blockIdx.x + threadIdx.x / 8 * 4;
  const auto place = [&](int step, int column, int vector) {
    return (i64(step) * a.columns + column) * 64 + (vector ^ column % 8) * 8;
  };
  await_previous_kernel();

  float sums[4][8] = {}, bias[4] = {};
#pragma unroll 1
  for (int middle = 0; middle < a.columns; middle += 8) {
    float outer[4][8], inner[8], inner_bias[8];
    load_floats(inner_bias, a.inner_bias + middle);
#pragma unroll
    for (int c = 0; c < 4; ++c) widen(outer[c], load8(a.outer + place(middle / 64, first + c, middle / 8 % 8)));
#pragma unroll
    for (int m = 0; m < 8; ++m) {
      widen(inner, load8(a.inner + place(step, shuffled(middle + m), vector)));
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        bias[c] = fmaf(outer[c][m], inner_bias[m], bias[c]);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[c][i] = fmaf(outer[c][m], inner[i], sums[c][i]);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    store8(a.out + place(step, first + c, vector), narrow(sums[c]));
    if (step == 0 && vector == 0) a.bias[shuffled(first + c)] += bias[c];
  }
}
