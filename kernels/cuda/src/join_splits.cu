// Adds up the partial sums of a product that was split along its steps, always in the same order, and finishes it.
// A block takes one patch by 32 columns, so that even a tiny output spreads over the card.
#include "epilogue.cuh"

__global__ void __launch_bounds__(128) join_splits(const __grid_constant__ Product p) {
  const int phase = blockIdx.z;
  const Work work = {int(blockIdx.x), int(blockIdx.y) * 32, phase};
  Sums<1, 32> sums;
  await_previous_kernel();

  float total[16] = {};
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split) {
    const float4* from = sums.partials_at(p, work, split, 0);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 v = from[128 * j];
      total[4 * j] += v.x, total[4 * j + 1] += v.y, total[4 * j + 2] += v.z, total[4 * j + 3] += v.w;
    }
  }
  sums.add_terms(p, work);
#pragma unroll
  for (int i = 0; i < 16; ++i) sums.of_patch[0][i] += total[i];
  sums.finish(p, work, shared_base(), 0);
}
