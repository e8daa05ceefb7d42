// The product of product.cuh on mma.sync, for sm_75 and later.
//
// A block of four warps owns one or two patches by `Columns`. Later steps are copied to shared memory while the tensor
// cores consume this one; with a single stage, other blocks fill that time. The methods differ in the input's way
// there:
//   gathered (GEMM, implicit): each step copies its own pixels, beside the weights;
//   haloed (direct): a tile with its border is copied once a chunk, normalised if asked, and serves every tap.
// There may be one warp to a scheduler, so the copying has no branches: the compiler weaves it into the products.
#include "epilogue.cuh"

// A thread's share of a patch: every 16th pixel. No patch is 32 wide, so these lie on a line.
struct Line {
  const half* from;
  i64 onward;
  int left;    // channels
  u32 inside;  // a bit for each pixel

  DEVICE void aim(const Product& p, const Pixel& corner, const Step& step) {
    const View& source = p.sources[step.source];
    const int down = (16 >> p.patch_width_bits) * p.stride, across = down ? 0 : 16 * p.stride;
    const int y = corner.y + step.dy, x = corner.x + step.dx, channel = step.channel + threadIdx.x % 8 * 8;
    from = at(source, corner.n, y, x) + channel;
    onward = offset_of(source, 0, down, across);
    left = corner.n < source.batch ? source.channels - channel : 0;
    inside = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) inside |= contains(source, y + i * down, x + i * across) << i;
  }

  // Also moves on to the next chunk, which is all that a linear layer needs.
  DEVICE void copy(u32 tile, bool wanted) {
    const u32 read = wanted & (left > 0) ? inside : 0, to = swizzled(tile, threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) copy_async(to + 16 * i * kRowBytes, from + i * onward, read >> i & 1);
    from += 64, left -= 64;
  }
};

struct Halo {
  Pixel corner;
  int width, pixels;
  u32 reciprocal;  // of the width, times 2^16: exact for the few hundred pixels of a tile

  // Visits this thread's vectors of the tile, with where each comes from and whether that exists.
  template <typename Visit>
  DEVICE void each(u32 tile, const View& source, int first_channel, Visit visit) const {
    const int vector = threadIdx.x % 8, channel = first_channel + 8 * vector;
    const half* origin = at(source, corner.n, corner.y, corner.x) + channel;
#pragma unroll 4
    for (int pixel = threadIdx.x / 8; pixel < pixels; pixel += 16) {
      const int y = pixel * reciprocal >> 16, x = pixel - y * width;
      visit(swizzled(tile, pixel, vector), origin + y * source.row_stride + x * source.pixel_stride,
            contains(source, corner.y + y, corner.x + x) & (channel < source.channels));
    }
  }

  DEVICE void copy(u32 tile, const Product& p, const Step& step) const {
    each(tile, p.sources[step.source], step.channel, copy_async);
  }

  // Each thread takes what it copied itself, so no barrier comes between. Padding stays zero.
  DEVICE void normalize(u32 tile, const Product& p, const Step& step, const float (&affine)[16]) const {
    each(tile, p.sources[step.source], step.channel, [&](u32 address, const half*, bool inside) {
      const uint4 normalized = normalize_silu(shared_at<uint4>(address), affine);
      if (inside) shared_at<uint4>(address) = normalized;
    });
  }
};

// Adds the 16 channels of one `slice`. `rows` are this lane's pixels in the input tile, one for each patch.
template <int Patches, int Columns>
DEVICE void multiply(Sums<Patches, Columns>& sums, u32 input, const int (&rows)[Patches], u32 weights, int slice) {
  const int lane = threadIdx.x % 32;
  u32 a[Patches][4];
#pragma unroll
  for (int patch = 0; patch < Patches; ++patch)
    load_matrices(a[patch], swizzled(input, rows[patch], 2 * slice + lane / 16));
  const u32 columns = swizzled(weights, lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2);
#pragma unroll
  for (int j = 0; j < Columns / 16; ++j) {
    u32 b[4];
    load_matrices(b, columns + 16 * j * kRowBytes);
#pragma unroll
    for (int patch = 0; patch < Patches; ++patch) {
      mma(sums.of_patch[patch] + 8 * j, a[patch], b[0], b[1]);
      mma(sums.of_patch[patch] + 8 * j + 4, a[patch], b[2], b[3]);
    }
  }
}

template <int Rows, int Columns, bool Haloed, int Stages>
__global__ void __launch_bounds__(128, 2) product_portable(const __grid_constant__ Product p) {
  static_assert(!Haloed || Stages <= 2, "a halo's slot is found by counting the halos so far");
  constexpr int kPatches = Rows / 64, kWeightBytes = Columns * kRowBytes;
  const Work work = work_at<kPatches, Columns>(p, blockIdx.x);
  Pixel corners[kPatches];
#pragma unroll
  for (int i = 0; i < kPatches; ++i)
    corners[i] = window_corner(p, pixel_at(p, work.patch + i, Haloed ? 0 : threadIdx.x / 8), work.phase);
  const int halo_width = (8 * kPatches - 1) * p.stride + p.window_width.value;
  const Halo halo = {corners[0], halo_width, halo_width * (7 * p.stride + p.window_height),
                     u32(65536 / halo_width + 1)};

  auto& terms = shared_at<Terms<Rows, Columns>>(shared_base());
  const u32 weights = shared_base() + sizeof(terms), inputs = weights + Stages * kWeightBytes;
  const int input_bytes = (Haloed ? halo.pixels : Rows) * kRowBytes;
  int halos_copied = 0, halos_used = 0;

  Line lines[kPatches];

  const auto aim = [&](int index) {
    const bool moved = index == work.first_step || p.taps.value > 1 || p.sources[1].data;
    if (!Haloed && moved)
#pragma unroll
      for (int i = 0; i < kPatches; ++i) lines[i].aim(p, corners[i], step_at(p, index));
  };
  const auto fetch = [&](int index, int stage) {
    copy_weights<Columns>(weights + stage * kWeightBytes, p, work, index, index < work.end_step);
    if constexpr (Haloed) {
      if (const Step step = step_at(p, index); opens_halo(work, index, step) && index < work.end_step)
        halo.copy(inputs + halos_copied++ % Stages * input_bytes, p, step);
    } else {
#pragma unroll
      for (int i = 0; i < kPatches; ++i)
        lines[i].copy(inputs + stage * input_bytes + 64 * i * kRowBytes, index < work.end_step);
    }
    commit_copies();
  };

  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0; stage < Stages - 1; ++stage) aim(work.first_step + stage), fetch(work.first_step + stage, stage);
  terms.template gather<128>(p, work);
  Sums<kPatches, Columns> sums;
  sums.begin(p, work);

  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
  for (int index = work.first_step, stage = 0; index < work.end_step; ++index, stage = (stage + 1) % Stages) {
    aim(index + Stages - 1);
    if constexpr (Stages == 1) {
      __syncthreads();
      fetch(index, 0);
    }
    const Step step = step_at(p, index);
    const bool opens = Haloed && opens_halo(work, index, step);
    halos_used += opens;
    const u32 input = inputs + (Haloed ? (halos_used - 1) % Stages : stage) * input_bytes;
    await_copies<(Stages > 1 ? Stages - 2 : 0)>();
    if (opens && step.windowed && p.affine) {
      float affine[16];
      load_affine(affine, p, halo.corner.n, step);
      halo.normalize(input, p, step, affine);
    }
    __syncthreads();

    int rows[kPatches];
#pragma unroll
    for (int i = 0; i < kPatches; ++i)
      rows[i] =
          Haloed ? (row / 8 * p.stride + step.dy) * halo.width + (8 * i + row % 8) * p.stride + step.dx : 64 * i + row;
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      multiply(sums, input, rows, weights + stage * kWeightBytes, slice);
      if (Stages > 1 && slice == 0) fetch(index + Stages - 1, (stage + Stages - 1) % Stages);
    }
  }
  await_copies<0>();  // the zeros past the last step, before the epilogue takes their place
  sums.add(p, terms, 0);
  sums.end(p, work, weights, 0);
}
