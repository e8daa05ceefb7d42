// Flash attention on wgmma, for sm_90a.
//
// Blocks stay resident. One thread feeds rings of queries, keys and values by TMA, in boxes of 64 channels that it
// fills with zeros past the head. Each other warpgroup owns 64 queries. For small heads the exponentials cost as much
// as the products, so both must run at once: a warpgroup starts the next tile's scores and the last tile's output
// together, and does its softmax while the next warpgroup in turn has the tensor cores.
//
// A head of 40 leaves 8 channels of its last slice spare. Two more warps write kUnits there, in keys and values, and
// the queries hold the level there. That saves two of each score's four instructions.
//
// With two slabs, two warpgroups share 64 queries, and the keys must be the values too: one ring holds both.
#include "softmax_hopper.cuh"
#include "hopper.cuh"

struct FoldedQueries {
  u32 slices[3][4];

  DEVICE void hold(const float (&level)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) slices[2][2 + row] = threadIdx.x % 4 ? 0 : to_halves(-level[row]);
  }
};

template <int Head, int Slabs, int Keys, int Warpgroups, bool Extra, bool Folded>
struct Block {
  static constexpr bool kTied = Slabs > 1, kOneTile = Keys == 80;  // that size is for a short prompt alone
  static_assert(!Folded || (Head == 40 && Keys % 32 == 0 && !Extra));
  static constexpr int kWidth = Head / Slabs, kRows = 64 * Warpgroups / Slabs, kBoxes = (Head + 63) / 64;
  static constexpr int kQueryBox = kRows * kRowBytes, kKeyBox = Keys * kRowBytes, kTileBytes = kBoxes * kKeyBox;
  static constexpr int kPartBytes = kTied ? Slabs * 64 * Keys * 4 : 0;  // twice over, so that one barrier serves a tile
  static constexpr int kSpare = kSharedBytes - 1024 - 4 * kTileBytes - 2 * kPartBytes;
  using QueryRing = Ring<(kSpare < 2 * kBoxes * kQueryBox ? 1 : 2), kBoxes * kQueryBox>;
  using KeyRing = Ring<(!kTied && kSpare - QueryRing::kBytes < 4 * kTileBytes ? 2 : 4), kTileBytes>;
  static_assert(QueryRing::kBytes <= kSpare, "the tiles must fit in shared memory");

  const Attention& a;
  QueryRing q;
  KeyRing k, v;  // tied, v has no slots, and the parts of the scores lie in their place

  DEVICE Block(const Attention& attention, u32 base)
      : a(attention),
        q{base, base + kSharedBytes - 1024},
        k{q.data + QueryRing::kBytes, q.barriers + QueryRing::kBarrierBytes},
        v{k.data + KeyRing::kBytes, k.barriers + KeyRing::kBarrierBytes} {}

  template <int Slots, int Bytes>
  DEVICE void load(Ring<Slots, Bytes>& ring, int box_bytes, const TensorMap& map, const View& view,
                   const Queries& queries, int token, int image_bits = 0) {
    const u32 slot = ring.take(ring.kEmpty), barrier = ring.expect(Bytes);
    for (int offset = 0, channel = 0; offset < Bytes; offset += box_bytes, channel += 64)
      load_box(slot + offset, &map, channel, queries.head, token, view.image_stride ? queries.n >> image_bits : 0,
               barrier);
  }

  static DEVICE bool has_tile(const Queries& queries, int first_key) {
    return kOneTile ? first_key == 0 : first_key < queries.keys;
  }

  DEVICE void feed() {
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows>(a, item);
      load(q, kQueryBox, a.maps[0], a.q, queries, queries.first, a.halves);
      load(k, kKeyBox, a.maps[1], a.k, queries, 0);
#pragma unroll 1
      for (int first = 0; has_tile(queries, first); first += Keys) {  // keys are needed a tile ahead of values
        if (has_tile(queries, first + Keys)) load(k, kKeyBox, a.maps[1], a.k, queries, first + Keys);
        if (!kTied) load(v, kKeyBox, a.maps[2], a.v, queries, first);
      }
      if (Extra) {
        load(k, kKeyBox, a.maps[1], a.k, queries, first_extra_key(a));
        load(v, kKeyBox, a.maps[2], a.v, queries, first_extra_key(a));
      }
    }
  }

  DEVICE void write_units(KeyRing& ring) {
    await_previous_kernel();
#pragma unroll 1
    for (int item = blockIdx.x; item < a.items; item += gridDim.x)
#pragma unroll 1
      for (int left = queries_at<kRows>(a, item).keys; left > 0; left -= Keys) {
        const u32 slot = ring.take(ring.kLoaded);
#pragma unroll
        for (int key = 0; key < Keys; key += 32)
          shared_at<u32>(swizzled(slot, key + threadIdx.x % 32, Head / 8)) = kUnits;
        ring.mark_prepared();
      }
  }

  static DEVICE u32 take_tile(KeyRing& ring) { return ring.take(Folded ? ring.kPrepared : ring.kLoaded); }

  // As the left operand: where they lie or, if folded, in registers.
  DEVICE auto take_queries(int warpgroup) {
    const u32 tile = q.take(q.kLoaded) + 64 * warpgroup * kRowBytes;
    if constexpr (Folded) {
      FoldedQueries own;
#pragma unroll
      for (int slice = 0; slice < 3; ++slice)
        load_matrices(own.slices[slice],
                      swizzled(tile, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, 2 * slice + threadIdx.x % 32 / 16));
      return own;
    } else {
      return descriptor(tile);
    }
  }

  DEVICE void start_scores(float (&scores)[Keys / 2], const FoldedQueries& queries, u32 key_slot) {
    const u64 keys = descriptor(key_slot);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < 3; ++i) wgmma(scores, queries.slices[i], keys + 2 * i, i > 0);
    commit_wgmmas();
  }

  template <int Count>
  DEVICE void start_scores(float (&scores)[Count], u64 queries, u32 key_slot) {
    const u64 keys = descriptor(key_slot);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < (kWidth + 15) / 16; ++i)  // descriptors count in 16 bytes
      wgmma(scores, queries + i / 4 * kQueryBox / 16 + i % 4 * 2, keys + i / 4 * kKeyBox / 16 + i % 4 * 2, i > 0);
    commit_wgmmas();
  }

  template <int Count, int Slices>
  DEVICE void start_output(float (&out)[Count], const u32 (&weights)[Slices][4], u32 value_slot) {
    const u64 values = descriptor(value_slot, 8 * kRowBytes, kKeyBox);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < Slices; ++i) wgmma_transposed(out, weights[i], values + i * kRowBytes, true);
    commit_wgmmas();
  }

  // A warpgroup past the last query only passes the tiles and the turns on, which takes no power from the others.
  DEVICE void stand_by(const Queries& queries, int my_turn, int next_turn) {
    q.take(q.kLoaded), q.release();
#pragma unroll 1
    for (int first = 0; first < queries.keys + Extra * Keys; first += Keys) {
      if (first > 0 && first < queries.keys) sync_threads(my_turn, 256), signal_threads(next_turn, 256);
      take_tile(k), k.release();
      take_tile(v), v.release();
    }
  }

  DEVICE void attend(int warpgroup) {
    const int my_turn = 1 + warpgroup, next_turn = 1 + (warpgroup + 1) % Warpgroups;
    if (warpgroup == Warpgroups - 1) signal_threads(next_turn, 256);
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows>(a, item);
      if (queries.first + 64 * warpgroup >= a.q.width) {
        stand_by(queries, my_turn, next_turn);
        continue;
      }
      const int first_query = queries.first + 64 * warpgroup + threadIdx.x / 32 % 4 * 16;
      auto own_queries = take_queries(warpgroup);
      OnePassSoftmax<Keys, kWidth, Folded> softmax;

      u32 keys = take_tile(k), values;

      // The next tiles are taken while the tensor cores work, so that nothing lies between a softmax and its products.
      const auto weigh = [&](int first_key, bool is_first) {
        if (Extra || has_tile(queries, first_key + Keys)) keys = take_tile(k);
        values = take_tile(v);
        await_wgmmas<0>();
        pin(softmax.scores), pin(softmax.out);
        k.release();
        if (!is_first) v.release();
        softmax.mask(queries, first_key);
        softmax.weigh(a.scale, is_first, [&] {
          if constexpr (Folded) own_queries.hold(softmax.level);
        });
      };
      const auto await_output = [&] {
        await_wgmmas<0>();
        pin(softmax.out);
        v.release();
      };

      start_scores(softmax.scores, own_queries, keys);
      weigh(0, true);
#pragma unroll 1
      for (int first = Keys; has_tile(queries, first); first += Keys) {
        sync_threads(my_turn, 256);
        start_scores(softmax.scores, own_queries, keys);
        start_output(softmax.out, softmax.operands, values);
        signal_threads(next_turn, 256);
        weigh(first, false);
      }
      float extra_scores[kExtraKeys / 2];  // apart from the others, or ptxas serialises the wgmmas
      if constexpr (Extra)
        start_scores(extra_scores, own_queries, keys);
      else
        q.release();
      start_output(softmax.out, softmax.operands, values);
      await_output();
      if constexpr (Extra) {
        pin(extra_scores);
        k.release(), q.release();
        softmax.weigh_extra_keys(a, extra_scores);
        pin(softmax.out);
        u32 extra_weights[1][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) extra_weights[0][i] = pack_halves(extra_scores[2 * i], extra_scores[2 * i + 1]);
        start_output(softmax.out, extra_weights, take_tile(v));
        await_output();
      }
      softmax.store(a, queries.n, first_query, queries.head * Head);
    }
    if (warpgroup == 0) sync_threads(my_turn, 256);  // takes up the last signal
  }

  // The warpgroups meet at every tile, so they cannot take turns. Instead, scores are computed a tile ahead.
  DEVICE void attend_to_slab(int slab) {
    const int first_box = slab * kWidth / 64;
    const auto take_keys = [&] { return k.take(k.kLoaded) + first_box * kKeyBox; };
    u32 parts = 0;  // which of the two
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows>(a, item);
      const int first_query = queries.first + threadIdx.x / 32 % 4 * 16;
      const u64 own_queries = descriptor(q.take(q.kLoaded) + first_box * kQueryBox);
      Softmax<Keys, kWidth> softmax;
      float next_scores[Keys / 2];
      u32 weights[Keys / 16][4] = {}, keys = take_keys(), last_keys = keys;
      start_scores(next_scores, own_queries, keys);
      await_wgmmas<0>();
      // The first round's output and the last round's scores are in vain, but branches would serialise the wgmmas.
      int first = 0;
#pragma unroll 1
      do {
        pin(next_scores);
        const u32 own = v.data + (parts ^= kPartBytes) + threadIdx.x % 128 * 16;
        offer_scores<128>(own, slab, next_scores);
        const u32 next_keys = first + Keys < queries.keys ? take_keys() : keys;
        start_output(softmax.out, weights, last_keys);
        start_scores(next_scores, own_queries, next_keys);
        sync_threads(1, 128 * Slabs);
        join_scores<128, Slabs>(own, softmax.scores);
        softmax.mask(queries, first);
        softmax.settle(a.scale, first == 0);
        softmax.exponentiate();
        await_wgmmas<1>();
        if (first > 0) k.release();
        await_wgmmas<0>();
        pin(softmax.out);
        softmax.rescale();
#pragma unroll
        for (int i = 0; i < Keys / 16; ++i) softmax.weights(weights[i], i);
        last_keys = keys, keys = next_keys;
      } while ((first += Keys) < queries.keys);
      start_output(softmax.out, weights, last_keys);
      await_wgmmas<0>();
      pin(softmax.out);
      k.release(), q.release();
      softmax.store(a, queries.n, first_query, queries.head * Head + slab * kWidth);
    }
  }
};

template <int Head,        // channels of a head
          int Slabs,       // 1 or 2
          int Keys,        // in a tile
          int Warpgroups,  // that multiply
          bool Extra,      // there are extra keys, which take a last, short tile
          bool Folded>     // the scale is 1, and the products do more of the softmax
__global__ void __launch_bounds__(128 * (Warpgroups + 1), 1) attention_hopper(const __grid_constant__ Attention a) {
  Block<Head, Slabs, Keys, Warpgroups, Extra, Folded> block(a, warp_uniform(shared_base()));
  const int warp = warp_uniform(threadIdx.x / 32), warpgroup = warp / 4;
  if (warp < 8 && elected()) {
    if (warp >= 5) prefetch_map(&a.maps[warp - 5]);
    block.q.init(warp, 4 * Warpgroups);
    block.k.init(warp, 4 * Warpgroups, 32 * Folded);
    block.v.init(warp, 4 * Warpgroups, 32 * Folded);
  }
  publish_shared();
  __syncthreads();

  if (warpgroup == 0) {
    shrink_registers<Warpgroups == 2 ? 40 : 24>();
    if (warp == 0 && elected()) block.feed();
    if (Folded && warp == 1) block.write_units(block.k);
    if (Folded && warp == 2) block.write_units(block.v);
  } else {
    grow_registers<Warpgroups == 2 ? 232 : Warpgroups == 3 ? 160 : 112>();
    if constexpr (Slabs > 1)
      block.attend_to_slab(warpgroup - 1);
    else
      block.attend(warpgroup - 1);
  }
}
