// The product of product.cuh on wgmma, for sm_90a.
//
// Blocks stay resident and take tiles of `Rows` pixels by `Columns` in turn, in steps of 64 channels. Warps have roles:
//   one thread feeds a ring of weights, and need not wait for the previous kernel; a tile's residual follows them;
//   one warp feeds a ring of input tiles by TMA, which supplies the padding;
//   two warps gather the epilogue's terms, a tile ahead;
//   two warpgroups multiply half of the rows each, while the rings fill for their next tile;
//   in the haloed form a fourth warpgroup may normalise each input tile where it lies.
// Gathered (GEMM, implicit), each step loads its own pixels. Haloed (direct), one tile 16 pixels wide with its border
// serves every tap, as the same memory under a shifted descriptor; this needs stride 1 and a window up to 3x3.
// The Winograd form is haloed too, and multiplies as winograd_hopper.cuh says.
#include "epilogue.cuh"
#include "winograd_hopper.cuh"

template <int Rows, int Columns, Form F>
struct Block {
  static_assert(F != Form::upsampling);
  static constexpr bool kHaloed = F != Form::gathered, kWinograd = F == Form::winograd;
  using Winograd = WinogradSums<Columns>;
  using TileSums = Sums<Rows / 128, Columns, kHaloed>;  // of one warpgroup
  static constexpr int kPatches = Rows / 64, kOwn = kPatches / 2, kHaloPixels = kHaloWidth * (Rows / 16 + 2);
  static constexpr int kInputBytes = ((kHaloed ? kHaloPixels : Rows) * kRowBytes + 1023) / 1024 * 1024;
  static constexpr int kWeightBytes = Columns * kRowBytes;
  using TileTerms = Terms<Rows, Columns>;
  using TermRing = Ring<2, sizeof(TileTerms)>;
  static constexpr int kRingBytes = kSharedBytes - TermRing::kBytes - 2 * TileSums::kScratchBytes - 1024;
  // Three haloed tiles: one arrives while one is normalised and one is multiplied. Winograd needs the room for weights.
  static constexpr int kInputSlots = kWinograd ? 2 : kHaloed ? 3 : kRingBytes / (kInputBytes + kWeightBytes);
  static constexpr int kSpareSlots = (kRingBytes - kInputSlots * kInputBytes) / kWeightBytes;
  using Inputs = Ring<kInputSlots, kInputBytes>;
  using Weights = Ring<(kSpareSlots < 16 ? kSpareSlots : 16), kWeightBytes>;

  const Product& p;
  Inputs inputs;
  Weights weights;
  TermRing terms;

  DEVICE Block(const Product& product, u32 base)
      : p(product),
        inputs{base, base + kSharedBytes - 1024},
        weights{base + Inputs::kBytes, inputs.barriers + Inputs::kBarrierBytes},
        terms{base + kRingBytes, weights.barriers + Weights::kBarrierBytes} {}

  template <typename Visit>
  DEVICE void each_tile(Visit visit) const {
    for (int item = blockIdx.x; item < p.items; item += gridDim.x) visit(work_at<kPatches, Columns>(p, item));
  }

  static DEVICE bool needs_input(const Work& work, int index, const Step& step) {
    return !kHaloed || opens_halo(work, index, step);
  }

  // A slot of the weights' ring takes 64 channels of one patch for each warpgroup.
  static constexpr int kResidualSlots = Columns < 128 ? 0 : (Columns + 63) / 64 * kOwn, kPatchBytes = 64 * kRowBytes;

  DEVICE bool has_residual(const Work& work) const { return p.residual_gain != 0 && work.split == 0; }

  DEVICE void feed_residual(const Work& work) {
    await_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < kResidualSlots; ++i) {
      const u32 slot = weights.take(Weights::kEmpty), barrier = weights.expect(2 * kPatchBytes);
      for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
        const auto [n, y, x] = pixel_at(p, work.patch + warpgroup * kOwn + i % kOwn);
        load_box(slot + warpgroup * kPatchBytes, &p.residual_map, work.column + i / kOwn * 64, x, y,
                 p.residual_is_shared ? 0 : n, barrier);
      }
    }
  }

  DEVICE void add_residual(TileSums& sums, int warpgroup) {
#pragma unroll
    for (int i = 0; i < kResidualSlots; ++i) {
      sums.add_tile(weights.take(Weights::kLoaded) + warpgroup * kPatchBytes, i % kOwn, i / kOwn, p.residual_gain);
      publish_shared();  // or the copy engine may refill the slot before these reads are done
      __syncwarp();
      weights.release();
    }
  }

  DEVICE void feed_weights() {
    if (p.weights_change) await_previous_kernel();
    each_tile([&](const Work& work) {
      const u32 bytes = min(Columns, p.columns - work.column) * kRowBytes;
      const int more = kWinograd ? p.window_chunks * (Winograd::kTiles - 3) : 0;  // tiles than steps
      for (int index = work.first_step; index < work.end_step + more; ++index) {
        const int tile = kWinograd ? Winograd::packed_tile(index, p.window_chunks) : index;
        const u32 slot = weights.take(Weights::kEmpty);
        load_bytes(slot, weights_at(p, work, tile), bytes, weights.expect(bytes));
      }
      if (has_residual(work)) feed_residual(work);
    });
  }

  DEVICE void feed_terms() {
    await_previous_kernel();
    each_tile([&](const Work& work) {
      shared_at<TileTerms>(terms.take(TermRing::kEmpty)).template gather<64>(p, work);
      terms.mark_prepared();
      const View& residual = p.addends[0];
      if (residual.pixel_stride == 0 || work.split > 0) return;
      for (int patch = 0; patch < kPatches; ++patch) {
        const Pixel pixel = pixel_at(p, work.patch + patch, threadIdx.x % 64);
        const half* row = at(residual, pixel.n, pixel.y, pixel.x);
        for (int i = work.column; i < min(work.column + Columns, room_of(p, pixel)); i += 64) prefetch_to_l2(row + i);
      }
    });
  }

  // Finding a step's pixels takes one thread longer than a small tile takes to multiply, so each lane finds one step's.
  DEVICE void feed_inputs() {
    constexpr int kBoxes = kHaloed ? 1 : kPatches, kBoxBytes = (kHaloed ? kHaloPixels : 64) * kRowBytes;
    prefetch_map(&p.maps[0]);
    bool started = false;
    each_tile([&](const Work& work) {
      for (int index = work.first_step + threadIdx.x; lanes_where(index < work.end_step); index += 32) {
        const Step step = step_at(p, index);
        Pixel corners[kBoxes];
#pragma unroll
        for (int i = 0; i < kBoxes; ++i) {
          corners[i] = window_corner(p, pixel_at(p, work.patch + i), work.phase);
          if (!kHaloed) corners[i].x += step.dx, corners[i].y += step.dy;
          if (p.sources[step.source].image_stride == 0) corners[i].n = 0;
        }
        u32 due = lanes_where(index < work.end_step && needs_input(work, index, step));
        if (!started) await_previous_kernel();
        started = true;
#pragma unroll 1
        for (; due; due &= due - 1) {
          const u32 slot = inputs.take(Inputs::kEmpty);
          __syncwarp();  // or the slot could go round again before a late lane has seen it empty
          if ((due & -due) == 1u << threadIdx.x) {
            const u32 barrier = inputs.expect(kBoxes * kBoxBytes);
#pragma unroll
            for (int i = 0; i < kBoxes; ++i)
              load_box(slot + i * kBoxBytes, &p.maps[step.source], step.channel, corners[i].x, corners[i].y,
                       corners[i].n, barrier);
          }
        }
      }
    });
  }

  DEVICE void normalize_inputs() {
    constexpr int kInFlight = 3;  // divides the 12 or 21 pixels of a thread
    const int vector = threadIdx.x % 8, first = threadIdx.x % 128 / 8;
    await_previous_kernel();
    each_tile([&](const Work& work) {
      const Pixel corner = window_corner(p, pixel_at(p, work.patch), work.phase);
      u32 inside = 0;  // a bit for each of this thread's pixels: padding must stay zero
      for (int pixel = first; pixel < kHaloPixels; pixel += 16)
        inside |= contains(p.sources[0], corner.y + pixel / kHaloWidth, corner.x + pixel % kHaloWidth) << pixel / 16;

      for (int index = work.first_step; index < work.end_step; ++index) {
        const Step step = step_at(p, index);
        if (!needs_input(work, index, step)) continue;
        float affine[16];
        if (step.windowed) load_affine(affine, p, corner.n, step);
        u32 address = swizzled(inputs.take(Inputs::kLoaded), first, vector);
#pragma unroll 1
        for (u32 left = step.windowed ? inside : 0; left; left >>= kInFlight, address += kInFlight * 16 * kRowBytes) {
          uint4 v[kInFlight];
#pragma unroll
          for (int i = 0; i < kInFlight; ++i)
            if (left >> i & 1) v[i] = shared_at<uint4>(address + i * 16 * kRowBytes);
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) {
            const uint4 normalized = normalize_silu(v[i], affine);
            if (left >> i & 1) shared_at<uint4>(address + i * 16 * kRowBytes) = normalized;
          }
        }
        inputs.mark_prepared();
      }
    });
  }

  DEVICE u32 take_input() { return inputs.take(kHaloed && p.affine ? Inputs::kPrepared : Inputs::kLoaded); }

  DEVICE void add_steps(TileSums& sums, const Work& work, int warpgroup) {
    u32 input = 0;
    int index = work.first_step;
#pragma unroll 1
    do {  // given a way round the loop, the compiler serialises the products
      const Step step = step_at(p, index);
      const bool new_input = needs_input(work, index, step);
      if (new_input) input = take_input();
      const u64 b = descriptor(weights.take(Weights::kLoaded));
      // Haloed, the warpgroups lie side by side if they have one patch each, and else one above the other.
      const int pixel = kHaloed ? (kOwn == 1 ? 8 : 8 * kHaloWidth) * warpgroup + step.dy * kHaloWidth + step.dx
                                : 64 * kOwn * warpgroup;
      const u64 a = descriptor(input + pixel * kRowBytes, (kHaloed ? kHaloWidth : 8) * kRowBytes);
      begin_wgmmas();
#pragma unroll
      for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int patch = 0; patch < kOwn; ++patch)  // descriptors count in 16 bytes
          wgmma(sums.of_patch[patch], a + patch * (kHaloed ? 8 : 64) * kRowBytes / 16 + 2 * k, b + 2 * k, true);
      commit_wgmmas();
      await_wgmmas<1>();
      if (index > work.first_step) {
        weights.release();
        if (new_input) inputs.release();
      }
    } while (++index < work.end_step);
    await_wgmmas<0>();
    for (auto& patch : sums.of_patch) pin(patch);
    weights.release();
    inputs.release();
  }

  // Releasing an input needs no fence here: all that was read from it has fed a wgmma that is finished.
  DEVICE void add_winograd_steps(TileSums& sums, int warpgroup) {
    const int pair = 4 * warpgroup + threadIdx.x / 32 % 4;  // of output rows
    Winograd winograd = {sums.of_patch, 2 * pair * kHaloWidth + int(threadIdx.x % 16)};
    winograd.regroup();
#pragma unroll 1
    for (int chunk = 0; chunk < p.window_chunks; ++chunk)
      winograd.add_chunk(weights, take_input(), chunk), inputs.release();
    if (p.window_chunks % 2) winograd.butterfly(1);
#pragma unroll 1
    for (int index = 3 * p.window_chunks; index < p.steps; ++index) {
      winograd.template add<Winograd::kShortcut>(weights, take_input(), (p.pad_top - 1) * kHaloWidth + p.pad_left);
      inputs.release();
    }
    winograd.regroup();
  }

  DEVICE void multiply(int warpgroup) {
    const u32 scratch = terms.data + TermRing::kBytes + warpgroup * TileSums::kScratchBytes;
    await_previous_kernel();
    each_tile([&](Work work) {
      work.patch += warpgroup * kOwn;
      TileSums sums;
      sums.begin(p, work);
      for (auto& patch : sums.of_patch) pin(patch);
      if constexpr (kWinograd)
        add_winograd_steps(sums, warpgroup);
      else
        add_steps(sums, work, warpgroup);
      if (has_residual(work)) add_residual(sums, warpgroup);
      sums.add(p, shared_at<TileTerms>(terms.take(TermRing::kPrepared)), 64 * kOwn * warpgroup);
      __syncwarp();
      terms.release();
      sums.end(p, work, scratch, 1 + warpgroup);
    });
  }
};

template <int Rows, int Columns, Form F>
__global__ void __launch_bounds__(F == Form::gathered ? 384 : 512, 1)
    product_hopper(const __grid_constant__ Product p) {
  constexpr bool kHaloed = F != Form::gathered;
  Block<Rows, Columns, F> block(p, warp_uniform(shared_base()));
  if (threadIdx.x == 0) block.inputs.init(8, 128);
  if (threadIdx.x == 32) block.weights.init(8);
  if (threadIdx.x == 64) block.terms.init(8, 64);
  publish_shared();
  __syncthreads();

  const int warpgroup = warp_uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    shrink_registers<40>();
    const int warp = warp_uniform(threadIdx.x / 32);
    if (warp == 0) block.feed_inputs();
    if (warp == 1 && elected()) block.feed_weights();
    if (warp >= 2) block.feed_terms();
  } else if (kHaloed && warpgroup == 3) {
    shrink_registers<72>();
    if (p.affine) block.normalize_inputs();
  } else {
    grow_registers<kHaloed ? 200 : 232>();
    block.multiply(warpgroup - 1);
  }
}
