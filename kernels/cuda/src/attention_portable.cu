// Flash attention on mma.sync, for sm_75 and later.
//
// Each of four warps keeps its queries in registers. A tile's keys and values share a slot, and the next tile arrives
// in a second slot meanwhile. Turing, which cannot copy asynchronously, has one. Scores are fp32, and so are the
// outputs' totals.
#include "softmax.cuh"

constexpr bool kAsync = SDCLI_ARCH >= 80;

// Rows of `Width` channels. The odd pitch avoids bank conflicts. A last half slice is read whole, past its row.
template <int Width, int Keys>
struct Buffer {
  static constexpr int kVectors = Width / 8, kPitch = 16 * (kVectors | 1), kBytes = Keys * kPitch + 16;
  static_assert(kVectors <= 128);
  u32 address;

  DEVICE u32 at(int key, int channel) const { return address + key * kPitch + 2 * channel; }

  DEVICE void fetch(const half* from, int token_stride, int tokens) const {
    constexpr int kAtOnce = 128 / kVectors;  // tokens. A thread keeps to one channel, so it needs few addresses
    // The shuffle keeps the compiler from holding those through the loop, for which Turing has no registers.
    const u32 thread = kAsync ? threadIdx.x : shuffle_xor(threadIdx.x, 1);
    const int own = thread / kVectors, channel = thread % kVectors * 8;
    const auto copies = [&](int first) {
      return (128 % kVectors == 0 && first + kAtOnce <= Keys) || own < min(kAtOnce, Keys - first);
    };
    uint4 held[(Keys + kAtOnce - 1) / kAtOnce];  // on Turing all loads come first, or each would wait for the last
    from += own * token_stride + channel;
#pragma unroll
    for (int first = 0; first < Keys; first += kAtOnce, from += kAtOnce * token_stride)
      if (!kAsync)
        held[first / kAtOnce] = load8_if(own < tokens - first, from);
      else if (copies(first))
        copy_async(at(own + first, channel), from, own < tokens - first);
#pragma unroll
    for (int first = 0; first < Keys && !kAsync; first += kAtOnce)
      if (copies(first)) shared_at<uint4>(at(own + first, channel)) = held[first / kAtOnce];
  }
};

template <int Head,       // channels of a head
          int Slabs,      // 1 or 4
          int Keys,       // in a tile
          int Strips,     // of 16 queries, for each warp
          bool Tied,      // the keys are the values, and one buffer serves both
          bool HalfSums,  // a tile's share of the output is summed in fp16
          bool Extra>     // there are extra keys, which take a last, short tile
struct Block {
  static constexpr int kWidth = Head / Slabs, kSlices = (kWidth + 15) / 16, kScores = Strips * Keys / 2;
  using Tile = Buffer<Head, Keys>;
  static constexpr int kPartBytes = Slabs > 1 ? Strips * Slabs * Keys * 64 : 0, kSlotBytes = (2 - Tied) * Tile::kBytes;

  const Attention& a;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slab = warp % Slabs * kWidth;
  u32 q[Strips][kSlices][4];
  Softmax<Keys, kWidth, HalfSums> strips[Strips];

  DEVICE float& score(int i) { return strips[i / (Keys / 2)].scores[i % (Keys / 2)]; }

  DEVICE void load_queries(int n, int first, int channel) {
#pragma unroll
    for (int row = 0; row < 2 * Strips; ++row) {
      const int query = min(first + 8 * row + lane / 4, a.q.width - 1);
      const u32* from = reinterpret_cast<const u32*>(at(a.q, n, 0, query) + channel) + lane % 4;
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) q[row / 2][j / 2][j % 2 * 2 + row % 2] = from[4 * j];
    }
  }

  template <int Count = Keys>
  DEVICE void compute_scores(const Tile& keys) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) score(i) = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
#pragma unroll
      for (int j = 0; j < Count / 16; ++j) {
        u32 b[4];
        load_matrices(b, keys.at(16 * j + lane % 8 + lane / 16 * 8, slab + 16 * slice + lane / 8 % 2 * 8));
#pragma unroll
        for (int i = 0; i < 2 * Strips; ++i) {
          const auto& left = q[i / 2][slice];
          float* d = strips[i / 2].scores + 8 * j + i % 2 * 4;
          16 * slice + 8 < kWidth ? mma(d, left, b[i % 2 * 2], b[i % 2 * 2 + 1])
                                  : mma(d, left[0], left[1], b[i % 2 * 2]);
        }
      }
  }

  DEVICE u32 parts_of(int strip) const { return shared_base() + strip * Slabs * Keys * 64 + 16 * lane; }

  template <int Count = Keys>
  DEVICE void add_values(const Tile& values) {
    u32 weights[Strips][Count / 16][4];
#pragma unroll
    for (int i = 0; i < Strips * Count / 16; ++i)
      strips[i % Strips].weights(weights[i % Strips][i / Strips], i / Strips);
#pragma unroll
    for (int j = 0; j < kSlices; ++j) {
      const int groups = 16 * j + 8 < kWidth ? 2 : 1;  // of 8 channels
      u32 partial[Strips][4] = {};
#pragma unroll
      for (int slice = 0; slice < Count / 16; ++slice) {
        u32 b[4];
        load_matrices_transposed(b, values.at(16 * slice + lane % 16, slab + 16 * j + lane / 16 * 8));
#pragma unroll
        for (int i = 0; i < Strips * groups; ++i) {
          const int s = i % Strips, g = i / Strips;
          if constexpr (HalfSums)
            mma(partial[s] + 2 * g, weights[s][slice], b[2 * g], b[2 * g + 1]);
          else
            mma(strips[s].out + 8 * j + 4 * g, weights[s][slice], b[2 * g], b[2 * g + 1]);
        }
      }
      if constexpr (HalfSums)
#pragma unroll
        for (int i = 0; i < Strips * 2 * groups; ++i)
          promote(strips[i % Strips].out + 8 * j + i / Strips * 2, partial[i % Strips][i / Strips]);
    }
  }

  DEVICE void run() {
    await_previous_kernel();
    const Queries queries = queries_at<64 / Slabs * Strips>(a, a.first_item + blockIdx.x);
    const int first_query = queries.first + warp / Slabs * 16 * Strips, channel = queries.head * Head;
    const auto keys = [](int slot) { return Tile{shared_base() + kPartBytes + slot * kSlotBytes}; };
    const auto values = [&](int slot) { return Tile{keys(slot).address + (Tied ? 0 : Tile::kBytes)}; };
    const auto fetch = [&](int slot, int first, int count) {
      keys(slot).fetch(at(a.k, queries.n, 0, first) + channel, a.k.pixel_stride, count);
      if (!Tied) values(slot).fetch(at(a.v, queries.n, 0, first) + channel, a.v.pixel_stride, count);
      commit_copies();
    };
    const auto fetch_after = [&](int first, int slot) {
      const bool more = first + Keys < queries.keys;
      if (more || Extra)
        fetch(slot, more ? first + Keys : first_extra_key(a), more ? queries.keys - first - Keys : a.extra_keys);
    };
    fetch(0, 0, queries.keys);
    load_queries(queries.n, first_query, channel + slab);

    int slot = 0;
    for (int first = 0; first < queries.keys; first += Keys, slot ^= kAsync) {
      await_copies<0>();
      __syncthreads();
      compute_scores(keys(slot));
      if (kAsync) fetch_after(first, slot ^ 1);
      if constexpr (Slabs > 1) {
#pragma unroll
        for (int s = 0; s < Strips; ++s) offer_scores<32>(parts_of(s), warp, strips[s].scores);
        __syncthreads();
#pragma unroll
        for (int s = 0; s < Strips; ++s) join_scores<32, Slabs>(parts_of(s), strips[s].scores);
      }
#pragma unroll
      for (int s = 0; s < Strips; ++s) strips[s].mask(queries, first, a.causal, first_query + 16 * s);
#pragma unroll
      for (auto& strip : strips) strip.settle(a.scale, first == 0), strip.rescale();
#pragma unroll
      for (auto& strip : strips) strip.exponentiate();
      add_values(values(slot));
      if (!kAsync) __syncthreads(), fetch_after(first, 0);
    }
    if constexpr (Extra) {
      await_copies<0>();
      __syncthreads();
      compute_scores<kExtraKeys>(keys(slot));
#pragma unroll
      for (auto& strip : strips) strip.weigh_extra_keys(a, strip.scores);
      add_values<kExtraKeys>(values(slot));
    }
#pragma unroll
    for (int s = 0; s < Strips; ++s) strips[s].store(a, queries.n, first_query + 16 * s, channel + slab);
  }
};

template <int Head, int Slabs, int Keys, int Strips, bool Tied, bool HalfSums, bool Extra>
__global__ void __launch_bounds__(128, Head <= 64 && Strips == 1 && (kAsync || !Extra) ? 3 : 2)
    attention_portable(const __grid_constant__ Attention a) {
  Block<Head, Slabs, Keys, Strips, Tied, HalfSums, Extra>{a}.run();
}
