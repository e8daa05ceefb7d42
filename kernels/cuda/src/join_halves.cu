// Joins the results of attention over two halves of the keys, each by its share of the softmax's total.
#include "common.cuh"

struct JoinHalves {
  View halves, out;         // flat. Images 2n and 2n + 1 make image n
  const float* log_totals;  // [image][query], in base 2
  Divisor vectors;
};

__global__ void __launch_bounds__(256) join_halves(const __grid_constant__ JoinHalves a) {
  const auto [query, vector] = divide(blockIdx.x * 256 + threadIdx.x, a.vectors);
  const int n = blockIdx.y;
  await_previous_kernel();
  if (query >= a.out.width) return;
  const float* logs = a.log_totals + 2 * n * a.out.width + query;
  const float share = __fdividef(1.f, 1 + fast_exp2(fminf(logs[0] - logs[a.out.width], 100.f)));  // of the second
  float v[2][8];
#pragma unroll
  for (int i = 0; i < 2; ++i) widen(v[i], load8(at(a.halves, 2 * n + i, 0, query) + 8 * vector));
#pragma unroll
  for (int i = 0; i < 8; ++i) v[0][i] = fmaf(v[1][i] - v[0][i], share, v[0][i]);
  store8(at(a.out, n, 0, query) + 8 * vector, narrow(v[0]));
}
