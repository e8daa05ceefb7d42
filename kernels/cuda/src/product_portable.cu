// The product of product.cuh on mma.sync, for sm_75 and later.
//
// A block of four warps owns one or two patches by `Columns`. It is small enough that two fit a GeForce's
// multiprocessor, where each hides the other's barriers and epilogue. So a step's input moves on to registers at
// once, which frees its tile for the next, and the weights come through a ring in `Parts` of the columns.
#include "epilogue.cuh"
#include "fragments.cuh"
#include "operands.cuh"

template <int Rows, int Columns, Form F, Math M, int Parts, int Slots>
struct Block {
  static constexpr bool kHaloed = F != Form::gathered, kUpsamples = F == Form::upsampling;
  static constexpr bool kWinograd = F == Form::winograd || kUpsamples;
  static constexpr bool kAsync = Slots > 1;
  static constexpr int kPatches = Rows / 64, kPartColumns = Columns / Parts;
  using Ring = WeightRing<kPartColumns, kWinograd ? 3 : 1, Slots>;
  static constexpr int kInputSlots = (Ring::kAhead + Parts - 1) / Parts;
  static constexpr int kTermBytes = 8 * (kHaloed ? Columns : Columns + Rows);  // no convolution has a layer norm
  static_assert(!kHaloed || kInputSlots == 1, "there is one halo");
  static_assert(!kWinograd || (M == Math::half_sums && Rows == 128), "see WinogradFragments");

  const Product& p;
  const Work work;
  Ring ring = {shared_base() + kTermBytes};
  const u32 inputs = ring.base + Ring::kBytes;
  Pixel corners[kPatches];
  Line<kAsync> lines[kPatches];
  Halo halo;
  const half* next_weights;  // this thread's first vector in the step being fetched
  Sums<kPatches, Columns, kHaloed, M> sums = {};

  DEVICE Block(const Product& product) : p(product), work(work_at<kPatches, Columns>(p, p.first_item + blockIdx.x)) {
#pragma unroll
    for (int i = 0; i < kPatches; ++i)
      corners[i] = window_corner<F>(p, pixel_at(p, work.patch + i, kHaloed ? 0 : lines[i].first_row()), work.phase);
    const int width = kWinograd ? 18 - kUpsamples : (8 * kPatches - 1) * p.stride + p.window_width.value;
    const int height = kUpsamples ? 6 : kWinograd ? 10 : 7 * p.stride + p.window_height;
    halo = {corners[0], width, width * height, u32(65536 / width + 1)};
    next_weights = weights_at(p, work, work.first_step - 1) + Ring::own_bytes() / 2;
  }

  DEVICE int window_steps() const { return p.window_chunks * p.taps.value; }

  // Stages count from the first part of step `index`. Weights are packed tap by tap, so a Winograd step reads three.
  DEVICE void fetch_weights(int index, int stage) {
    index += stage / Parts;
    const int column = stage % Parts * kPartColumns, step_size = 64 * p.columns;
    if (column == 0 && !kWinograd) next_weights += step_size;
    if (column == 0 && kWinograd) {
      // Steps count 3 a chunk where the weights hold 9 taps, or 2 where each phase holds 4.
      const int chunk = min(step_at(p, index).chunk, p.window_chunks);
      const int skipped = kUpsamples ? work.phase * p.steps + 2 * chunk : 6 * chunk;
      next_weights = weights_at(p, work, index + skipped) + Ring::own_bytes() / 2;
    }
    const half* from = next_weights + 64 * column;
    const bool wanted = index < work.end_step && work.column + column < p.columns;
    if constexpr (kUpsamples)  // the lowest tap is in the phase below
      ring.fetch(from, {0, 2 * step_size, (2 + 4 * p.steps) * step_size}, 3 * wanted);
    else if constexpr (kWinograd)
      ring.fetch(from, {0, 3 * step_size, 6 * step_size}, (index < window_steps() ? 3 : 1) * wanted);
    else
      ring.fetch(from, {0}, wanted);
  }

  DEVICE u32 input_of(int index) const { return inputs + u32(index) % kInputSlots * Rows * kRowBytes; }

  DEVICE bool needs_halo(int index) const {
    return kHaloed && index < work.end_step && opens_halo(work, index, step_at(p, index));
  }

  // Apart from the copying, which then has no branches: the compiler weaves it into the products.
  DEVICE void aim(int index) {
    if (!kHaloed && (index == work.first_step || p.taps.value > 1 || p.sources[1].data))
#pragma unroll
      for (int i = 0; i < kPatches; ++i) lines[i].aim(p, corners[i], step_at(p, index));
  }

  DEVICE void fetch_lines(int index) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPatches; ++i) lines[i].fetch(input_of(index) + 64 * i * kRowBytes, index < work.end_step);
  }

  DEVICE void fetch_halo(int index) {
    if (!needs_halo(index)) return;
    if (kAsync) __syncthreads();  // all warps have read the last one
    halo.copy<kAsync>(inputs, p, step_at(p, index));
  }

  // Waits for a stage, and gives its weights.
  DEVICE u32 open_stage(int index, int part) {
    const Step step = step_at(p, index);
    const bool normalizes = part == 0 && needs_halo(index) && step.windowed && p.affine;
    float affine[16];
    if (normalizes) load_affine(affine, p, halo.corner.n, step);
    if constexpr (!kAsync) {
      __syncthreads();
      if (part == 0) fetch_halo(index);  // too large for registers, so the other block must hide the wait
#pragma unroll
      for (int i = 0; i < kPatches; ++i)
        if (part == 0 && !kHaloed) lines[i].store(inputs + 64 * i * kRowBytes);
    }
    const u32 weights = ring.take();
    if (normalizes) halo.normalize(inputs, p, step, affine);
    __syncthreads();
    return weights;
  }

  template <bool Winograd>
  DEVICE auto load_fragments(int index) const {
    const Step step = step_at(p, index);
    if constexpr (Winograd) {
      WinogradFragments<kUpsamples> fragments;
      fragments.load(inputs, halo.width, step);
      return fragments;
    } else {
      PlainFragments<kPatches, M, kHaloed> fragments;
      fragments.load(input_of(index), [&](int patch, int row) {
        if (!kHaloed) return 64 * patch + row;
        return (row / 8 * p.stride + step.dy) * halo.width + (8 * patch + row % 8) * p.stride + step.dx;
      });
      return fragments;
    }
  }

  template <bool Winograd>
  DEVICE void multiply_step(int index) {
    aim(index + kInputSlots);
    u32 weights = open_stage(index, 0);
    const auto fragments = load_fragments<Winograd>(index);
    if (kAsync) fetch_halo(index + 1);
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      if (part > 0) weights = open_stage(index, part);
      const auto fetch = [&] {
        fetch_weights(index, part + Ring::kAhead);
        if (!kHaloed && part == 0) fetch_lines(index + kInputSlots);
        commit_copies();
      };
      if (part == 0 || work.column + part * kPartColumns < p.columns)
        fragments.template multiply<kPartColumns>(sums.of_patch, part * kPartColumns, weights, fetch);
      else
        fetch();
    }
  }

  DEVICE void prefetch_addend() const {
    const Pixel pixel = pixel_at(p, work.patch + threadIdx.x / 64, threadIdx.x % 64);
    if (!p.addends[0].pixel_stride || work.split > 0 || threadIdx.x >= Rows || !is_inside(p, pixel)) return;
    const half* row = at(p.addends[0], pixel.n, pixel.y, pixel.x);
#pragma unroll 1
    for (int i = work.column; i < min(work.column + Columns, p.out.channels); i += 32) prefetch_to_l2(row + i);
  }

  DEVICE void run() {
    auto& terms = shared_at<Terms<Rows, Columns, kHaloed, M>>(shared_base());
    if (p.weights_change) await_previous_kernel();
#pragma unroll
    for (int stage = 0; stage < Ring::kAhead; ++stage) {
      fetch_weights(work.first_step, stage);
      if (stage == 0 && !p.weights_change) await_previous_kernel();
      const int index = work.first_step + stage / Parts;
      if (!kHaloed && stage % Parts == 0) aim(index), fetch_lines(index);
      if (kAsync && stage == 0) fetch_halo(index);
      commit_copies();
    }
    terms.template gather<128>(p, work, [&]() -> auto& { return terms; });
    prefetch_addend();
    int index = work.first_step;
    if constexpr (kWinograd)
#pragma unroll 1
      for (; index < min(work.end_step, window_steps()); ++index) multiply_step<true>(index);
    if constexpr (!kUpsamples)  // all that Winograd leaves is a shortcut
#pragma unroll 1
      for (; index < work.end_step; ++index) multiply_step<false>(index);
    await_copies<0>();  // the zeros past the last step, before the epilogue takes their place
    // The shuffle hides that this is `work`, or the compiler would hold the output's addresses through the loop.
    sums.finish(p, work_at<kPatches, Columns>(p, shuffle_xor(p.first_item + blockIdx.x, 1)), terms, ring.base);
  }
};

template <int Rows, int Columns, Form F, Math M,
          int Parts,     // of the columns: each is a stage of the weights' ring
          int Slots,     // in that ring; Turing has 1
          int Resident>  // blocks on a multiprocessor
__global__ void __launch_bounds__(128, Resident) product_portable(const __grid_constant__ Product p) {
  Block<Rows, Columns, F, M, Parts, Slots>(p).run();
}
