// Adds up the partial sums of a product that was split along its steps, always in the same order, and finishes it.
// A block takes one patch by 32 columns, so that even a tiny output spreads over the card.
#include "epilogue.cuh"

__global__ void __launch_bounds__(128) join_splits(const __grid_constant__ Product p) {
  constexpr int kInFlight = 7;  // splits
  const Work work = {int(blockIdx.x), int(blockIdx.y) * 32, int(blockIdx.z)};
  Sums<1, 32> sums = {};
  float* total = sums.of_patch[0];
  await_previous_kernel();

#pragma unroll 1
  for (int first = 0; first < p.splits; first += kInFlight) {
    float4 v[4 * kInFlight];
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i)
      v[i] = first + i / 4 < p.splits ? sums.partials_at(p, work, first + i / 4, 0)[128 * (i % 4)] : float4{};
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) {
      float* to = total + 4 * (i % 4);
      to[0] += v[i].x, to[1] += v[i].y, to[2] += v[i].z, to[3] += v[i].w;
    }
  }
  sums.finish(p, work, shared_base(), 0);
}
