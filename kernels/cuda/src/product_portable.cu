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
  // Weights are packed tap by tap, and a Winograd step reads a column of them. So a chunk has more taps than steps.
  static constexpr int kSpareTaps = kUpsamples ? 2 : kWinograd ? 6 : 0;
  static_assert(!kHaloed || kInputSlots == 1, "there is one halo");
  static_assert(!kWinograd || (M == Math::half_sums && Rows == 128), "see WinogradFragments");

  const Product& p;
  const Work work;
  Ring ring = {shared_base() + kTermBytes + 128 * kHaloed};
  const u32 inputs = ring.base + Ring::kBytes;
  Lines<kPatches, kAsync> lines;
  Halo& halo = shared_at<Halo>(shared_base() + kTermBytes);  // to spare registers
  const half* next_weights;                                  // this thread's first vector in the step being fetched
  Sums<kPatches, Columns, kHaloed, M> sums = {};

  DEVICE Block(const Product& product) : p(product), work(work_at<kPatches, Columns>(p, p.first_item + blockIdx.x)) {
    if constexpr (kHaloed) {
      const int width = halo_width(), height = kUpsamples ? 6 : kWinograd ? 10 : 7 * p.stride + p.window_height;
      const Pixel corner = window_corner<F>(p, pixel_at(p, work.patch), work.phase);
      if (threadIdx.x == 0) halo = {corner, width, width * height, u32(65536 / width + 1)};
      __syncthreads();
    } else {
      lines.find(p, work);
    }
    const int chunks = min(step_at(p, work.first_step).chunk, p.window_chunks);
    const int skipped = kSpareTaps * chunks + (kUpsamples ? work.phase * p.steps : 0);
    next_weights = weights_at(p, work, work.first_step + skipped - 1) + Ring::own_bytes() / 2;
  }

  DEVICE int halo_width() const {
    return kWinograd ? 18 - kUpsamples : (8 * kPatches - 1) * p.stride + p.window_width.value;
  }

  DEVICE bool lines_move() const { return p.taps.value > 1 || p.sources[1].data; }  // other than along the channels
  DEVICE int window_steps() const { return p.window_chunks * p.taps.value; }

  // Stages count from the first part of step `index`. The next step lies `onward` taps further.
  DEVICE void fetch_weights(int index, int stage, int onward = 1) {
    index += stage / Parts;
    const int column = stage % Parts * kPartColumns, tap_size = 64 * p.columns;
    if (column == 0) next_weights += onward * tap_size;
    const half* from = next_weights + 64 * column;
    const bool wanted = index < work.end_step && (column == 0 || work.column + column < p.columns);
    if constexpr (kUpsamples)  // the lowest tap is in the phase below
      ring.fetch(from, {0, 2 * tap_size, (2 + 4 * p.steps) * tap_size}, 3 * wanted);
    else if constexpr (kWinograd)
      ring.fetch(from, {0, 3 * tap_size, 6 * tap_size}, (index < window_steps() ? 3 : 1) * wanted);
    else
      ring.fetch(from, {0}, wanted);
  }

  DEVICE u32 input_of(int index) const { return inputs + u32(index) % kInputSlots * Rows * kRowBytes; }

  // `refill` is called once all warps hold their fragments.
  template <typename Fragments, typename Act>
  DEVICE void multiply(const Fragments& fragments, int index, int onward, Act refill) {
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const u32 weights = ring.take();
      if (part == 0) refill();
      const auto fetch = [&] {
        fetch_weights(index, part + Ring::kAhead, onward);
        if (!kHaloed && part == 0) lines.fetch(input_of(index), index + kInputSlots < work.end_step);
        commit_copies();
      };
      const int first = part * kPartColumns;
      if (part == 0 || work.column + first < p.columns)
        fragments.template multiply<kPartColumns>(sums.of_patch, first, p.columns - work.column, weights, fetch);
      else
        fetch();
    }
  }

  DEVICE void multiply_gathered() {
#pragma unroll 1
    for (int index = work.first_step; index < work.end_step; ++index) {
      // Apart from the copying, which then has no branches: the compiler weaves it into the products.
      if (lines_move()) lines.aim(p, step_at(p, index + kInputSlots));
      kAsync ? ring.await() : lines.store(inputs);
      __syncwarp();
      const PlainFragments<kPatches, M> fragments(input_of(index), threadIdx.x / 32 * 16 + threadIdx.x % 16, 64);
      multiply(fragments, index, 1, [] {});
    }
  }

  DEVICE void open_halo(const Step& step) {
    const bool normalizes = step.windowed && p.affine;
    float affine[16] = {};  // or its registers would stay taken through the steps
    if (normalizes) load_affine(affine, p, halo.corner.n, step.chunk);
    // Without asynchronous copies, the other block must hide the wait: a halo is too large for registers.
    kAsync ? ring.await() : halo.copy<false>(inputs, p, step);
    if (normalizes) halo.normalize(inputs, p, step, affine);
    __syncthreads();
  }

  // The steps that share a halo, from `index` on. Gives the step after them.
  template <bool Winograd>
  DEVICE int multiply_chunk(int index) {
    const Step step = step_at(p, index);
    const int end = min(index + (step.windowed ? p.taps.value - step.tap : 1), work.end_step);
    open_halo(step);
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, stride = kWinograd ? 1 : p.stride;
    int pixel = Winograd ? row / 16 * (2 - kUpsamples) * halo_width() + row % 16
                         : (row / 8 * stride + step.dy) * halo_width() + row % 8 * stride;
    int dx = step.dx;
#pragma unroll 1
    do {
      const bool is_last = index + 1 == end;
      const auto refill = [&] {
        if (kAsync && is_last && end != work.end_step) halo.copy<true>(inputs, p, step_at(p, end));
      };
      if constexpr (Winograd)
        multiply(WinogradFragments<kUpsamples>(inputs, pixel + dx, halo_width()), index, 1 + is_last * kSpareTaps,
                 refill);
      else
        multiply(PlainFragments<kPatches, M>(inputs, pixel + dx, 8 * stride), index, 1, refill);
      if (++dx == p.window_width.value && !kWinograd) dx = 0, pixel += halo_width();
    } while (++index < end);
    return end;
  }

  DEVICE void multiply_haloed() {
    int index = work.first_step;
    if constexpr (kWinograd)
#pragma unroll 1
      while (index < min(work.end_step, window_steps())) index = multiply_chunk<true>(index);
    if constexpr (!kUpsamples)  // all that Winograd leaves is a shortcut
#pragma unroll 1
      while (index < work.end_step) index = multiply_chunk<false>(index);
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
      if (!kHaloed && stage % Parts == 0) {
        if (stage == 0 || lines_move()) lines.aim(p, step_at(p, index));
        lines.fetch(input_of(index), index < work.end_step);
      }
      if (kHaloed && kAsync && stage == 0) halo.copy<true>(inputs, p, step_at(p, index));
      commit_copies();
    }
    terms.template gather<128>(p, work, [&]() -> auto& { return terms; });
    prefetch_addend();
    if constexpr (kHaloed)
      multiply_haloed();
    else
      multiply_gathered();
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
