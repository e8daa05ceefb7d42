// The direct method for inputs of up to 8 channels, where a step of 64 would be nearly all padding.
//
// A pixel is one vector, so two taps make the 16 channels of an mma, and L1 serves as the haloed tile. A block keeps
// all weights of its `Columns`, packed 8 taps to a step, and takes patches in turn. Its items are patches.
#include "epilogue.cuh"

template <int Columns>
__global__ void __launch_bounds__(128) product_thin(const __grid_constant__ Product p) {
  constexpr int kStepBytes = Columns * kRowBytes;
  using TileSums = Sums<1, Columns, false, Math::float_sums>;
  auto& terms = shared_at<Terms<64, Columns, false, Math::float_sums>>(shared_base());
  const u32 scratch = shared_base() + sizeof(terms), weights = scratch + TileSums::TileOutput::kScratchBytes;
  const int lane = threadIdx.x % 32, steps = (p.taps.value + 7) / 8;
  const View& source = p.sources[0];
  Work work = {p.first_item + int(blockIdx.x), int(blockIdx.y) * Columns};

  await_previous_kernel();
  for (int step = 0; step < steps; ++step)
    for (int i = threadIdx.x; i < 8 * Columns; i += 128)
      copy_async(weights + step * kStepBytes + 16 * i, weights_at(p, work, step) + 8 * i,
                 work.column + i / 8 < p.columns);
  commit_copies();
  terms.template gather<128>(p, work, [&]() -> auto& { return terms; });
  await_copies<0>();
  __syncthreads();

  for (; work.patch < p.items; work.patch += gridDim.x) {
    TileSums sums = {};
    const int row = threadIdx.x / 32 * 16 + lane / 4;
    const Pixel corners[2] = {window_corner(p, pixel_at(p, work.patch, row), 0),
                              window_corner(p, pixel_at(p, work.patch, row + 8), 0)};
    const half* origins[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) origins[i] = at(source, corners[i].n, corners[i].y, corners[i].x) + lane % 4 * 2;
#pragma unroll 2
    for (int tap = 0; tap < p.taps.value; tap += 2) {
      u32 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [dy, dx] = divide(tap + i / 2, p.window_width);
        const int y = corners[i % 2].y + dy, x = corners[i % 2].x + dx;
        const bool wanted = (dy < p.window_height) & contains(source, y, x);
        a[i] = wanted
                   ? *reinterpret_cast<const u32*>(origins[i % 2] + (dy * source.row_stride + dx * source.pixel_stride))
                   : 0;
      }
      const u32 columns = swizzled(weights + tap / 8 * kStepBytes, lane % 8 + lane / 16 * 8, tap % 8 + lane / 8 % 2);
#pragma unroll
      for (int j = 0; j < Columns / 16; ++j) {
        u32 b[4];
        load_matrices(b, columns + 16 * j * kRowBytes);
        mma(sums.of_patch[0] + 8 * j, a, b[0], b[1]);
        mma(sums.of_patch[0] + 8 * j + 4, a, b[2], b[3]);
      }
    }
    sums.finish(p, work, terms, scratch);
  }
}
