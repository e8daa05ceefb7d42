// The product of product.cuh on wgmma, for sm_90a.
//
// Blocks stay resident and take tiles of `Rows` pixels by `Columns` in turn, in steps of 64 channels. Warps have roles:
//   one warp feeds a ring of weights, and need not wait for the previous kernel; a tile's residual follows them;
//   one warp feeds a ring of input tiles by TMA, which supplies the padding;
//   two warps gather the epilogue's terms, a tile ahead;
//   two warpgroups multiply half of the rows each, while the rings fill for their next tile;
//   in the haloed form a fourth warpgroup may normalise each input tile where it lies.
// Gathered (GEMM, implicit), each step loads its own pixels. Haloed (direct), one tile 16 pixels wide with its border
// serves every tap, as the same memory under a shifted descriptor; this needs stride 1 and a window up to 3x3.
// The Winograd form is haloed too, and multiplies as winograd_hopper.cuh says.
//
// Paired blocks take neighbouring rows, and each loads half of the weights for both. That saves power, and so time.
#include "epilogue.cuh"
#include "halo_hopper.cuh"
#include "variant_hopper.cuh"
#include "winograd_hopper.cuh"

// Whether there is a fourth warpgroup. Winograd's widest tile needs its registers.
template <int Columns, Form F, Math M>
constexpr bool kCanNormalize = F != Form::gathered && M != Math::int8 && (F != Form::winograd || Columns <= 128);

template <int Rows, int Columns, Form F, Math M, bool Serial, int BuiltFor>
struct Block {
  static_assert(F != Form::upsampling && M != Math::half_sums && (!Serial || (Rows == 128 && M == Math::float_sums)));
  static constexpr bool kHaloed = F != Form::gathered, kWinograd = F == Form::winograd;
  using P = Variant<Rows, F, BuiltFor>;
  static_assert(sizeof(P) == sizeof(Product));
  using Winograd = WinogradSums<Columns>;
  using TileSums = Sums<Rows / 128, Columns, kHaloed, M, P>;  // of one warpgroup
  static constexpr int kPatches = Rows / 64, kOwn = kPatches / 2, kHaloPixels = kHaloWidth * (Rows / 16 + 2);
  static constexpr int kInputBytes = ((kHaloed ? kHaloPixels : Rows) * kRowBytes + 1023) / 1024 * 1024;
  static constexpr int kWeightBytes = Columns * kRowBytes;
  using TileTerms = Terms<Rows, Columns, kHaloed, M, kHaloed ? 1 : kPatches>;
  using TermRing = Ring<1, sizeof(TileTerms)>;
  static constexpr int kScratchBytes = TileSums::TileOutput::kScratchBytes;
  static constexpr int kRingBytes = kSharedBytes - TermRing::kBytes - 2 * kScratchBytes - 1024;
  // Three haloed tiles: one arrives while one is normalised and one is multiplied. Winograd needs the room for weights.
  static constexpr int kInputSlots = kWinograd ? 2 : kHaloed ? 3 : kRingBytes / (kInputBytes + kWeightBytes);
  static constexpr int kSpareSlots = (kRingBytes - kInputSlots * kInputBytes) / kWeightBytes;
  using Inputs = Ring<kInputSlots, kInputBytes>;
  using Weights = Ring<(kSpareSlots < 16 ? kSpareSlots : 16), kWeightBytes>;

  const P& p;
  Inputs inputs;
  Weights weights;
  TermRing terms;

  DEVICE Block(const Product& product, u32 base)
      : p(static_cast<const P&>(product)),
        inputs{base, base + kSharedBytes - 1024},
        weights{base + Inputs::kBytes, inputs.barriers + Inputs::kBarrierBytes, bool(product.paired)},
        terms{base + kRingBytes, weights.barriers + Weights::kBarrierBytes} {}

  // The multiplying warps set the rings up, while the others find their first tile. Then all meet, once. The feeders
  // do so at their first load, so every block must have a step.
  DEVICE void init(int warp) const {
    if (elected()) {
      inputs.init(warp, 8, 128 * kCanNormalize<Columns, F, M>);
      weights.init(warp, 8 << p.paired);
      terms.init(warp, 8, 64);
    }
    publish_shared();
  }

  DEVICE void meet() const {
    sync_threads(0, kCanNormalize<Columns, F, M> ? 512 : 384);
    if (p.paired) sync_cluster();
  }

  DEVICE Work work_of(int item) const {
    Work work = work_at<kPatches, Columns>(p, item >> p.paired);
    work.patch = (work.patch << p.paired) + (item & p.paired) * kPatches;
    return work;
  }

  template <typename Visit>
  DEVICE void each_tile(Visit visit) const {
    for (int item = blockIdx.x; item < p.items; item += gridDim.x) visit(work_of(item));
  }

  static DEVICE bool needs_input(const Work& work, int index, const Step& step) {
    return !kHaloed || opens_halo(work, index, step);
  }

  // Gives `visit` the way to load a patch: from its first window's corner, and a pixel's place in the window.
  template <typename Visit>
  DEVICE void for_patches(Visit visit) const {
    if (!kHaloed && p.in_runs)
      visit([](u32 to, const TensorMap* map, int channel, Pixel corner, int dx, int dy, u32 barrier) {
        load_run(to, map, channel, corner.x, corner.y, corner.n, dx, dy, barrier);
      });
    else
      visit([](u32 to, const TensorMap* map, int channel, Pixel corner, int dx, int dy, u32 barrier) {
        load_box(to, map, channel, corner.x + dx, corner.y + dy, corner.n, barrier);
      });
  }

  // The residual follows a tile's weights through their ring. A slot takes a patch, as [group][pixel][32 channels].
  static constexpr int kGroupBytes = 64 * 64;
  static_assert(Weights::kBytes >= kPatches * kWeightBytes);

  DEVICE void feed_residual(const Work& work) {
    await_previous_kernel();
#pragma unroll 1
    for (int patch = 0; patch < kPatches; ++patch) {
      Pixel pixel = pixel_at(p, work.patch + patch);
      if (p.addends[0].image_stride == 0) pixel.n = 0;
      weights.fill(kWeightBytes, [&](u32 slot, u32 barrier) {
        for_patches([&](auto load) {
#pragma unroll 1
          for (int group = 0; group < Columns / 32; ++group)
            load(slot + group * kGroupBytes, &p.residual_map, work.column + 32 * group, pixel, 0, 0, barrier);
        });
      });
    }
  }

  DEVICE void feed_weights() {
    const u64 policy = cache_policy(p.weights_pass);
    const int more = kWinograd ? p.window_chunks * (Winograd::kTiles - 3) : 0;  // tiles than steps
    each_tile([&](const Work& work) {
      const u32 bytes = min(Columns, p.columns - work.column) * kRowBytes;
#pragma unroll 1
      for (int index = work.first_step; index < work.end_step + more; ++index) {
        const half* from = weights_at(p, work, kWinograd ? Winograd::packed_tile(index, p.window_chunks) : index);
        if (weights.is_unused()) {
          meet();
          if (p.weights_change) await_previous_kernel();
        }
        weights.fill(bytes, [&](u32 slot, u32 barrier) {
          p.paired ? load_bytes_with_peer(slot, from, bytes, barrier, policy)
                   : load_bytes(slot, from, bytes, barrier, policy);
        });
      }
      if (Features(p, work).has(kResidual)) feed_residual(work);
    });
    if (p.paired) weights.await_all_empty();  // or the block could end before its peer has arrived here
  }

  DEVICE void feed_terms() {
    meet();
    await_previous_kernel();
    each_tile([&](const Work& work) {
      TileTerms::template gather<64>(p, work,
                                     [&]() -> auto& { return shared_at<TileTerms>(terms.take(TermRing::kEmpty)); });
      terms.mark_prepared();
    });
  }

  DEVICE void feed_inputs() {
    constexpr int kBoxes = kHaloed ? 1 : kPatches, kBoxBytes = (kHaloed ? kHaloPixels : 64) * kRowBytes;
    if (elected()) prefetch_map(&p.maps[0]);
    each_tile([&](const Work& work) {
      const Pixel own = window_corner(p, pixel_at(p, work.patch + threadIdx.x % kBoxes), 0);  // a lane finds each
      Pixel corners[kBoxes];
#pragma unroll
      for (int i = 0; i < kBoxes; ++i)
        corners[i] =
            kHaloed ? own : Pixel{shuffle_from<32>(own.n, i), shuffle_from<32>(own.y, i), shuffle_from<32>(own.x, i)};
      Step step = step_at(p, work.first_step);
#pragma unroll 1
      for (int index = work.first_step; index < work.end_step; ++index, advance(p, step)) {
        if (!needs_input(work, index, step)) continue;
        const int dx = (kHaloed ? 0 : step.dx) + (work.phase & 1), dy = (kHaloed ? 0 : step.dy) + (work.phase >> 1);
        const bool is_shared = p.sources[step.source].image_stride == 0;
        if (inputs.is_unused()) meet(), await_previous_kernel();
        inputs.fill(kBoxes * kBoxBytes, [&](u32 slot, u32 barrier) {
          for_patches([&](auto load) {
#pragma unroll
            for (int i = 0; i < kBoxes; ++i)
              if (i == 0 || !p.in_one_box)
                load(slot + i * kBoxBytes, &p.maps[step.source], step.channel,
                     Pixel{is_shared ? 0 : corners[i].n, corners[i].y, corners[i].x}, dx, dy, barrier);
          });
        });
      }
    });
  }

  DEVICE void normalize_inputs() {
    await_previous_kernel();
    each_tile([&](const Work& work) {
      const Pixel corner = window_corner(p, pixel_at(p, work.patch), work.phase);
      const HaloShare<kHaloPixels> share(p.sources[0], corner);
      const int last = step_at(p, work.end_step - 1).chunk;
#pragma unroll 1
      for (int chunk = step_at(p, work.first_step).chunk; chunk <= last; ++chunk) {
        const bool is_windowed = chunk < p.window_chunks;  // a shortcut's input stays as it is
        float affine[16];
        load_affine(affine, p, corner.n, is_windowed ? chunk : 0);
        const u32 tile = inputs.take(Inputs::kLoaded);
        if (is_windowed) share.normalize(tile, affine);
        inputs.mark_prepared();
      }
    });
  }

  DEVICE u32 take_input() { return inputs.take(kHaloed && p.affine ? Inputs::kPrepared : Inputs::kLoaded); }

  // Steps `first` to `end` of a tile's. `input` is the tile of the step before.
  DEVICE void add_steps(TileSums& sums, const Work& work, int first, int end, u32& input, int warpgroup) {
    int index = first;
    Step step = kHaloed ? step_at(p, index) : Step{};
#pragma unroll 1
    do {  // given a way round the loop, the compiler serialises the products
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
          wgmma(sums.of_patch[patch], a + patch * (kHaloed ? 8 : 64) * kRowBytes / 16 + 2 * k, b + 2 * k,
                k > 0 || index > first);
      commit_wgmmas();
      if (kHaloed) advance(p, step);
      await_wgmmas<1>();
      if (index > work.first_step) {
        weights.release();
        if (new_input) inputs.release();
      }
    } while (++index < end);
  }

  // Leaves the last split in `sums`.
  DEVICE void add_splits(TileSums& sums, TileSums& earlier, const Work& work, int warpgroup) {
    u32 input = 0;
    earlier = {};
#pragma unroll 1
    for (int first = 0, end = p.serial_steps;; first = end, end = min(end + p.serial_steps, p.steps)) {
      add_steps(sums, work, first, end, input, warpgroup);
      await_wgmmas<0>();
      pin(sums.of_patch[0]);
      if (end == p.steps) break;
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) earlier.of_patch[0][i] += sums.of_patch[0][i];
    }
  }

  DEVICE void await_last_step(TileSums& sums) {
    await_wgmmas<0>();
    for (auto& patch : sums.of_patch) pin(patch);
    weights.release();
    inputs.release();
  }

  // Releasing an input needs no fence here: all that was read from it has fed a wgmma that is finished.
  DEVICE void add_winograd_steps(TileSums& sums, int warpgroup) {
    sums = {};
    for (auto& patch : sums.of_patch) pin(patch);
    const int pair = 4 * warpgroup + threadIdx.x / 32 % 4;  // of output rows
    Winograd winograd = {sums.of_patch, 2 * pair * kHaloWidth + int(threadIdx.x % 16)};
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

  // Releasing the residual needs no fence: what was read from it has been stored.
  template <typename... Earlier>
  DEVICE void finish(TileSums& sums, typename TileSums::TileOutput& output, int warpgroup, const Earlier&... earlier) {
    const auto& own_terms = shared_at<TileTerms>(terms.take(TermRing::kPrepared));
    if constexpr (!kWinograd) await_last_step(sums);

    const bool adds = output.features.has(kResidual);
    u32 residual[kOwn];
    if (adds)
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        // What is taken away here comes back with the thread's column.
        const u32 own = weights.take(Weights::kLoaded) + in_patch(0) * 64 - threadIdx.x % 4 * (kGroupBytes / 4 - 16);
        if (patch < kOwn || warpgroup) residual[patch % kOwn] = own;
      }
    sums.finish(
        output, own_terms, kOwn * warpgroup,
        [&](typename TileSums::Values& v, int own) {
#pragma unroll
          for (int row = 0; row < 2 * kOwn; ++row)
            add_halves(v[row], shared_at<uint4>(residual[row / 2] + own * (kGroupBytes / 32) + row % 2 * 8 * 64),
                       p.gains[0]);
        },
        earlier...);
    __syncwarp();
    for (int patch = 0; patch < kPatches && adds; ++patch) weights.release();
    terms.release();
  }

  // A tile's place in the output is worked out behind its last products. Where those are too short to hide that, it
  // is done first, while the first tile waits for its operands.
  DEVICE void multiply(int warpgroup) {
    constexpr bool kPlacesFirst = Rows == 128 && Columns <= 128 && !Serial;
    const u32 scratch = terms.data + TermRing::kBytes + warpgroup * kScratchBytes;
    for (int item = blockIdx.x; item < p.items; item += gridDim.x) {
      TileSums sums, earlier;
      const auto add_all = [&] {
        const Work work = work_of(item);
        u32 input = 0;
        if constexpr (kWinograd)
          add_winograd_steps(sums, warpgroup);
        else if constexpr (Serial)
          add_splits(sums, earlier, work, warpgroup);
        else
          add_steps(sums, work, work.first_step, work.end_step, input, warpgroup);
      };
      if (!kPlacesFirst) add_all();
      Work work = work_of(warp_uniform(item));  // or the compiler would find it only once
      work.patch += warpgroup * kOwn;
      typename TileSums::TileOutput output(p, work, scratch, 1 + warpgroup);
      if (kPlacesFirst) add_all();
      await_previous_kernel();
      if constexpr (Serial)
        finish(sums, output, warpgroup, earlier);
      else
        finish(sums, output, warpgroup);
    }
  }
};

template <int Rows, int Columns, Form F, Math M,
          bool Serial,   // a block sums all splits of its tile, to the very values that a join would give
          int BuiltFor>  // a set of features: see output.cuh
__global__ void __launch_bounds__(kCanNormalize<Columns, F, M> ? 512 : 384, 1)
    product_hopper(const __grid_constant__ Product p) {
  constexpr bool kNormalizes = kCanNormalize<Columns, F, M>;
  constexpr int kLent = Rows * Columns > 256 * 128 ? 8 : 0;  // registers, or the largest tile would spill
  Block<Rows, Columns, F, M, Serial, BuiltFor> block(p, warp_uniform(shared_base()));
  const int warp = warp_uniform(threadIdx.x / 32), warpgroup = warp / 4;
  if (warpgroup == 0) {
    shrink_registers<kNormalizes ? 32 - kLent : 40>();
    if (warp == 0) block.feed_inputs();
    if (warp == 1) block.feed_weights();
    if (warp >= 2) block.feed_terms();
  } else if (kNormalizes && warpgroup == 3) {
    shrink_registers<64 - kLent>();
    block.meet();
    if (p.affine) block.normalize_inputs();
  } else {
    block.init(warp - 4);
    block.meet();
    grow_registers<kNormalizes ? 208 + kLent : 232>();
    block.multiply(warpgroup - 1);
  }
}
