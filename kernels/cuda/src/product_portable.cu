// The product of product.cuh on mma.sync, for sm_75 and later.
//
// A block of four warps owns two patches by `Columns`, and takes steps of 32 channels. Weights for later steps are
// copied to shared memory while the tensor cores consume this one. The methods differ in how the input gets there:
//   gathered (GEMM, implicit): each step copies its own 128 pixels, beside the weights;
//   haloed (direct): a tile with its border is read once a chunk, normalised if asked, and serves every tap.
#include "epilogue.cuh"

constexpr int kStages = 3, kRowBytes = 64;

// Any 8 neighbouring rows put a given vector in 8 different banks.
DEVICE u32 swizzled(u32 tile, int row, int vector) { return tile + row * kRowBytes + (vector ^ (row >> 1 & 3)) * 16; }

template <int Columns>
DEVICE void copy_weights(u32 tile, const Product& p, const Work& work, const Step& step) {
  // Packed rows hold two of our chunks, with their vectors in the order of Hopper's swizzle.
  const int window_chunks = p.window_chunks / 2, chunk = step.chunk / 2;
  const int index = step.windowed ? chunk * p.taps.value + step.tap : window_chunks * (p.taps.value - 1) + chunk;
  const int row = threadIdx.x / 4, vector = threadIdx.x % 4;
  const half* from = weights_at(p, work, index) + row * 64 + ((step.chunk % 2 * 4 + vector) ^ row % 8) * 8;
#pragma unroll
  for (int i = 0; i < Columns; i += 32)
    copy_async(swizzled(tile, row, vector) + i * kRowBytes, from + i * 64, work.column + i < p.columns);
}

DEVICE void copy_pixels(u32 tile, const Product& p, const Pixel (&corners)[4], const Step& step) {
  const View& source = p.sources[step.source];
  const int vector = threadIdx.x % 4, channel = step.channel + 8 * vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = corners[i].n, y = corners[i].y + step.dy, x = corners[i].x + step.dx;
    copy_async(swizzled(tile, threadIdx.x / 4, vector) + 32 * i * kRowBytes, at(source, n, y, x) + channel,
               n < source.batch && contains(source, y, x) && channel < source.channels);
  }
}

// Goes through registers, a few loads at a time. Padding stays zero under the norm.
DEVICE void load_halo(u32 tile, const Product& p, const Pixel& corner, int width, int height, const Step& step) {
  constexpr int kInFlight = 6;
  const View& source = p.sources[step.source];
  const int vector = threadIdx.x % 4, channel = step.channel + 8 * vector;
  const bool normalizes = p.affine && step.windowed;
  const u32 reciprocal = 65536 / width + 1;  // exact for the few hundred pixels of a tile
  float affine[16];
  if (normalizes) load_floats(affine, p.affine + ((corner.n * p.window_chunks + step.chunk) * 32 + 8 * vector) * 2);
  for (int first = threadIdx.x / 4; first < width * height; first += 32 * kInFlight) {
    uint4 v[kInFlight];
    bool inside[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + 32 * i, down = index * reciprocal >> 16;
      const int y = corner.y + down, x = corner.x + index - down * width;
      inside[i] = down < height && contains(source, y, x) && channel < source.channels;
      v[i] = load8_if(inside[i], at(source, corner.n, y, x) + channel);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (first + 32 * i < width * height)
        shared_at<uint4>(swizzled(tile, first + 32 * i, vector)) =
            normalizes && inside[i] ? normalize_silu(v[i], affine) : v[i];
  }
}

// `rows` are this lane's pixels in the input tile, one for each patch.
template <int Columns>
DEVICE void multiply(Sums<2, Columns>& sums, u32 input, const int (&rows)[2], u32 weights) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    u32 a[2][4];
#pragma unroll
    for (int patch = 0; patch < 2; ++patch) load_matrices(a[patch], swizzled(input, rows[patch], 2 * k + lane / 16));
    const u32 columns = swizzled(weights, lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2);
#pragma unroll
    for (int j = 0; j < Columns / 16; ++j) {
      u32 b[4];
      load_matrices(b, columns + 16 * j * kRowBytes);
#pragma unroll
      for (int patch = 0; patch < 2; ++patch) {
        mma(sums.of_patch[patch] + 8 * j, a[patch], b[0], b[1]);
        mma(sums.of_patch[patch] + 8 * j + 4, a[patch], b[2], b[3]);
      }
    }
  }
}

template <int Columns, bool Haloed>
__global__ void __launch_bounds__(128, 2) product_portable(const __grid_constant__ Product p) {
  constexpr int kWeightBytes = Columns * kRowBytes, kPixelBytes = 128 * kRowBytes;
  const u32 weights = shared_base(), input = weights + kStages * kWeightBytes;
  const Work work = work_at<2, Columns>(p, blockIdx.x);
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
  const int halo_width = 15 * p.stride + p.window_width.value, halo_height = 7 * p.stride + p.window_height;

  Pixel corners[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    corners[i] =
        window_corner(p, pixel_at(p, work.patch + i / 2, Haloed ? 0 : threadIdx.x / 4 + i % 2 * 32), work.phase);

  const auto fetch = [&](int index, int stage) {
    if (index < work.end_step) {
      const Step step = step_at<32>(p, index);
      copy_weights<Columns>(weights + stage * kWeightBytes, p, work, step);
      if constexpr (!Haloed) copy_pixels(input + stage * kPixelBytes, p, corners, step);
    }
    commit_copies();
  };

  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(work.first_step + stage, stage);
  Sums<2, Columns> sums;
  sums.begin(p, work);

  for (int index = work.first_step, stage = 0; index < work.end_step; ++index, stage = (stage + 1) % kStages) {
    int rows[2] = {row, row + 64};
    if constexpr (Haloed) {
      const Step step = step_at<32>(p, index);
      if (step.tap == 0 || index == work.first_step) {
        __syncthreads();
        load_halo(input, p, corners[0], halo_width, halo_height, step);
      }
      rows[0] = (row / 8 * p.stride + step.dy) * halo_width + row % 8 * p.stride + step.dx;
      rows[1] = rows[0] + 8 * p.stride;
    }
    await_copies<kStages - 2>();
    __syncthreads();
    fetch(index + kStages - 1, (stage + kStages - 1) % kStages);
    multiply(sums, input + (Haloed ? 0 : stage * kPixelBytes), rows, weights + stage * kWeightBytes);
  }
  sums.end(p, work, weights, 0);
}
