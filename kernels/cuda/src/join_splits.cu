// Adds up the partial sums of a product that was split along its steps, always in the same order, and finishes it.
// A block takes one patch by 32 columns, so that even a tiny output spreads over the card.
#include "output.cuh"

template <int InFlight>  // splits
__global__ void __launch_bounds__(128, InFlight > 2 ? 3 : 8) join_splits(const __grid_constant__ Product p) {
  const Work work = {int(blockIdx.x), int(blockIdx.y) * 32, int(blockIdx.z)};
  Output<1, 32> output(p, work, shared_base(), 0, true);
  const float4* from = partials_at(p, work, p.splits - 1, 0);
  const i64 onward = partials_at(p, work, 0, 0) - partials_at(p, work, 1, 0);
  float total[2][8] = {};
  await_previous_kernel();

#pragma unroll 1
  for (int left = p.splits; left > 0; left -= InFlight, from += InFlight * onward) {
    float4 v[4 * InFlight];
#pragma unroll
    for (int i = 0; i < 4 * InFlight; ++i)
      v[i] = i < 4 || i / 4 < left ? from[i / 4 * onward + 128 * (i % 4)] : float4{};
#pragma unroll
    for (int i = 0; i < 4 * InFlight; ++i) {
      float* to = total[i / 2 % 2] + 4 * (i % 2);
      to[0] += v[i].x, to[1] += v[i].y, to[2] += v[i].z, to[3] += v[i].w;
    }
  }
  output.put(total, threadIdx.x % 4 * 8);
  output.close();
}
