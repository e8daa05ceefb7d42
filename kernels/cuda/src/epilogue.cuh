// The sums of 128 threads, and their way from the main loop of any matrix kernel to output.cuh:
//
//   value = scales (x W) + bias + gains addends.
//
// A row's scale is a layer norm's 1 / deviation. Integer sums have a scale for each row and each column.
// It is a loop over groups of 32 columns: many launches run the epilogue once, and fetching an instruction for the
// first time costs several times as much as running it.
#pragma once
#include "output.cuh"

// What a tile's values need besides their sums. It waits in shared memory.
template <int Rows, int Columns, bool OneCell, Math M,
          int Biases = 1>  // one for each patch, where `vector` may differ between them
struct alignas(128) Terms {
  float bias[Biases][Columns];
  float column_scales[Columns];
  float row_scales[Rows];  // a cell has none, and needs no room for them

  // Every split scales its sums, and the first adds the rest. All is read before `place()` gives the room for it.
  template <int Threads, typename P, typename Place>
  static DEVICE void gather(const P& p, const Work& work, Place place) {
    static_assert(Columns <= 4 * Threads);
    constexpr bool kScalesRows = !OneCell && (M == Math::int8 || kBuiltFor<P> & kLayerNorm);
    constexpr int kOwnRows = !kScalesRows ? 0 : (Rows + Threads - 1) / Threads;
    const int thread = threadIdx.x % Threads, column = work.column + 4 * thread;
    float factors[kOwnRows + 1];
#pragma unroll 1
    for (int row = thread; row < kOwnRows * Threads; row += Threads) {
      const bool has_any = (M == Math::int8 || p.input_rows.data) && row < Rows;
      factors[kOwnRows] = has_any ? row_scale(p, pixel_at(p, work.patch + row / 64, row % 64)) : 1;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) factors[i] = factors[i + 1];
    }

    const bool has_columns = 4 * thread < Columns, adds = has_columns && work.split == 0;
    const auto image = [&](int patch) { return min(pixel_at(p, work.patch + patch).n, p.out.batch - 1); };
    float b[4] = {}, c[4] = {};
    uint2 vectors[Biases] = {};
    if (adds) load_floats(b, p.bias + column);
    if (M == Math::int8 && has_columns) load_floats(c, p.column_scales + column);
    if (adds && p.vector.data && column < p.out.channels)
#pragma unroll
      for (int patch = 0; patch < Biases; ++patch)
        vectors[patch] = *reinterpret_cast<const uint2*>(at(p.vector, image(patch), 0, 0) + column);
    const float scale = M == Math::int8 && OneCell ? input_scale(p, {image(0)}) : 1;

    Terms& terms = place();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      if (thread < Rows) terms.row_scales[thread + i * Threads] = factors[i];
    if (!has_columns) return;
    if (M == Math::int8)
      *reinterpret_cast<float4*>(terms.column_scales + 4 * thread) = {c[0] * scale, c[1] * scale, c[2] * scale,
                                                                      c[3] * scale};
#pragma unroll
    for (int patch = 0; patch < Biases; ++patch) {
      float v[8];
      widen(v, {vectors[patch].x, vectors[patch].y});
      const auto sum = [&](int i) { return fmaf(v[i], p.vector_gain, b[i]); };
      *reinterpret_cast<float4*>(terms.bias[patch] + 4 * thread) = {sum(0), sum(1), sum(2), sum(3)};
    }
  }

 private:
  static DEVICE float input_scale(const Product& p, const Pixel& pixel) {
    return reinterpret_cast<const float*>(p.input_scales.data)[offset_of(p.input_scales, pixel.n, 0, pixel.x)];
  }

  static DEVICE float row_scale(const auto& p, const Pixel& pixel) {
    constexpr int kInFlight = 8;
    if (!is_inside(p, pixel)) return 0;
    if (M == Math::int8) return input_scale(p, pixel);
    const float2* parts = moments_of(p.input_rows, p, pixel);
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int left = p.input_rows.parts; left > 0; left -= kInFlight, parts += kInFlight)
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float2 m = i < left ? parts[i] : float2{0, 0};
        sum += m.x, squares += m.y;
      }
    const float share = __fdividef(1.f, p.sources[0].channels), mean = sum * share;
    return rsqrtf(fmaxf(squares * share - mean * mean, 0.f) + p.eps);
  }
};

DEVICE void add_halves(float (&v)[8], uint4 halves, float gain) {
  float x[8];
  widen(x, halves);
#pragma unroll
  for (int i = 0; i < 8; ++i) v[i] = fmaf(x[i], gain, v[i]);
}

template <int Patches, int Columns, bool OneCell, Math M, typename P = Product>
struct Sums {
  static constexpr int kGroups = Columns / 32, kRows = 2 * Patches;
  using TileOutput = Output<Patches, Columns, OneCell, P>;
  using Values = typename TileOutput::Values;

  Total<M> of_patch[Patches][Columns / 2];

  // `first_patch` is where these patches start among those of the terms. `add_residual(values, own)` is the kernel's
  // way to the first addend, at this thread's column of the tile. `earlier` splits are added last, as in a join.
  template <int Rows, int Biases, typename Add, typename... Earlier>
  DEVICE void finish(TileOutput& output, const Terms<Rows, Columns, OneCell, M, Biases>& terms, int first_patch,
                     Add add_residual, const Earlier&... earlier) const {
    const P& p = output.p;
    const Work& work = output.work;
    const auto& features = output.features;
    const bool scales_rows = !OneCell && (M == Math::int8 || features.has(kLayerNorm));
    float factors[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      factors[row] = scales_rows ? terms.row_scales[(first_patch + row / 2) * 64 + in_patch(row)] : 1;

    float bias[Patches][8];
    const auto read_bias = [&](int own) {
#pragma unroll
      for (int i = 0; i < Patches; ++i) load_floats(bias[i], terms.bias[Biases > 1 ? first_patch + i : 0] + own);
    };

    Values v;
    int own = shuffle_xor(threadIdx.x % 4 * 8, 4);  // unchanged, but the compiler cannot work it out again each time
    if (M != Math::int8) read_bias(own);
    const auto take = [&](float& x, float sum, int row, int i) {
      x = M == Math::int8 ? sum * factors[row] : fmaf(sum, factors[row], bias[row / 2][i]);
    };
    in_group(v, 0, take);
#pragma unroll 1
    for (int group = 0;;) {
      if constexpr (M == Math::int8) {
        float scales[8];
        load_floats(scales, terms.column_scales + own);
        read_bias(own);
        each(v, [&](float& x, int row, int i) { x = fmaf(x, scales[i], bias[row / 2][i]); });
      }
      // An overflow becomes NaN, which nothing hides: softmax would give a key at minus infinity no weight.
      if constexpr (M == Math::half_sums) each(v, [](float& x, int, int) { x = fmaf(x, 0.f, x); });
      if (features.has(kResidual)) add_residual(v, own);
      if (features.has(kRare) && p.addends[1].data && work.split == 0) add_second_addend(v, own, p, work);
      (earlier.in_group(v, group, [](float& x, float sum, int, int) { x += sum; }), ...);
      features.has(kPartials) ? store_partials(v, p, work, group) : output.put(v, own);

      if (++group == kGroups) break;
      own += 32;
      if (M != Math::int8) read_bias(own);
      in_group<(kGroups > 1)>(v, group, take);
    }
    output.close();
  }

  // The same, for a kernel whose threads read the first addend too. They read it a group ahead.
  template <typename TileTerms>
  DEVICE void finish(const Product& p, const Work& work, const TileTerms& terms, u32 scratch) const {
    Places<kRows> rows = {};
    uint4 ahead[kRows] = {};
    const auto fetch = [&](int own) {
      const bool wanted = (own < Columns) & (work.column + own < p.out.channels);
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        ahead[row] = load8_if(rows.exists(row) & wanted, rows.in(p.addends[0], row, work.column + own));
    };
    if (Features(p, work).has(kResidual)) rows.find(p, work, p.addends[0]), fetch(threadIdx.x % 4 * 8);
    TileOutput output(p, work, scratch, 0);
    finish(output, terms, 0, [&](Values& v, int own) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) add_halves(v[row], ahead[row], p.gains[0]);
      fetch(own + 32);
    });
  }

 private:
  template <typename Visit>
  static DEVICE void each(Values& v, Visit visit) {
#pragma unroll
    for (int j = 0; j < kRows * 8; ++j) visit(v[j / 8][j % 8], j / 8, j % 8);
  }

  // Registers cannot be indexed, so this alone is written out for each group from `First` on.
  template <int First = 0, typename Visit>
  DEVICE void in_group(Values& v, int group, Visit visit) const {
    if constexpr (First + 1 < kGroups)
      if (group != First) return in_group<First + 1>(v, group, visit);
    each(v, [&](float& x, int row, int i) {
      visit(x, to_float(of_patch[row / 2][16 * First + 4 * (i / 2) + 2 * (row % 2) + i % 2]), row, i);
    });
    keep_branch<First>();
  }

  static DEVICE void add_second_addend(Values& v, int own, const Product& p, const Work& work) {
    Places<kRows> rows;
    rows.find(p, work, p.addends[1]);
    const int channel = work.column + own;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const bool exists = rows.exists(row) & (channel < p.out.channels);
      add_halves(v[row], load8_if(exists, rows.in(p.addends[1], row, channel)), p.gains[1]);
    }
  }

  static DEVICE void store_partials(const Values& v, const P& p, const Work& work, int group) {
#pragma unroll
    for (int patch = 0; patch < Patches; ++patch) {
      if (work.patch + patch >= p.patches || work.column + 32 * group >= p.columns) continue;
      float4* to = partials_at(p, work, work.split, patch) + 512 * group;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* x = v[2 * patch + j / 2] + j % 2 * 4;
        to[128 * j] = {x[0], x[1], x[2], x[3]};
      }
    }
  }
};
