// Flash attention on wgmma, for sm_90a.
//
// Blocks stay resident. One thread feeds rings of queries, keys and values by TMA, in boxes of 64 channels that it
// fills with zeros past the head. Each other warpgroup owns 64 queries. For small heads the exponentials cost as much
// as the products, so both must run at once: a warpgroup starts the next tile's scores and the last tile's output
// together, and does its softmax while the next warpgroup in turn has the tensor cores.
//
// With two slabs, two warpgroups share 64 queries, and the keys must be the values too: one ring holds both.
#include "softmax.cuh"
#include "hopper.cuh"

template <int Head, int Slabs, int Keys, int Warpgroups, bool Extra>
struct Block {
  static constexpr bool kTied = Slabs > 1;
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
                   const Queries& queries, int token) {
    const u32 slot = ring.take(ring.kEmpty), barrier = ring.expect(Bytes);
    for (int offset = 0, channel = 0; offset < Bytes; offset += box_bytes, channel += 64)
      load_box(slot + offset, &map, channel, queries.head, token, view.image_stride ? queries.n : 0, barrier);
  }

  DEVICE void feed() {
    for (int i = 0; i < 3; ++i) prefetch_map(&a.maps[i]);
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows>(a, item);
      load(q, kQueryBox, a.maps[0], a.q, queries, queries.first);
      load(k, kKeyBox, a.maps[1], a.k, queries, 0);
      for (int first = 0; first < queries.keys; first += Keys) {  // keys are needed a tile ahead of values
        if (first + Keys < queries.keys) load(k, kKeyBox, a.maps[1], a.k, queries, first + Keys);
        if (!kTied) load(v, kKeyBox, a.maps[2], a.v, queries, first);
      }
      if (Extra) {
        load(k, kKeyBox, a.maps[1], a.k, queries, first_extra_key(a));
        load(v, kKeyBox, a.maps[2], a.v, queries, first_extra_key(a));
      }
    }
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

  template <int Slices>
  DEVICE void start_output(float (&out)[kWidth / 2], const u32 (&weights)[Slices][4], u32 value_slot) {
    const u64 values = descriptor(value_slot, 8 * kRowBytes, kKeyBox);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < Slices; ++i) wgmma_transposed(out, weights[i], values + i * kRowBytes, true);
    commit_wgmmas();
  }

  DEVICE void attend(int warpgroup) {
    const int my_turn = 1 + warpgroup, next_turn = 1 + (warpgroup + 1) % Warpgroups;
    if (warpgroup == Warpgroups - 1) signal_threads(next_turn, 256);
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows>(a, item);
      const int first_query = queries.first + 64 * warpgroup + threadIdx.x / 32 % 4 * 16;
      const u64 own_queries = descriptor(q.take(q.kLoaded) + 64 * warpgroup * kRowBytes);
      Softmax<Keys, kWidth> softmax;
      u32 weights[Keys / 16][4];

      const auto weigh = [&](int first_key, bool is_first) {
        pin(softmax.scores);
        k.release();
        softmax.mask(a, queries, first_query, first_key);
        softmax.settle(a.scale, is_first);
        softmax.exponentiate();
      };
      const auto keep_weights = [&] {
#pragma unroll
        for (int i = 0; i < Keys / 16; ++i) softmax.weights(weights[i], i);
      };
      const auto await_output = [&] {
        await_wgmmas<0>();
        pin(softmax.out);
        v.release();
      };

      start_scores(softmax.scores, own_queries, k.take(k.kLoaded));
      await_wgmmas<0>();
      weigh(0, true);
      keep_weights();
#pragma unroll 1
      for (int first = Keys; first < queries.keys; first += Keys) {
        const u32 keys = k.take(k.kLoaded);
        sync_threads(my_turn, 256);
        start_scores(softmax.scores, own_queries, keys);
        start_output(softmax.out, weights, v.take(v.kLoaded));
        signal_threads(next_turn, 256);
        await_wgmmas<1>();
        weigh(first, false);
        await_output();
        softmax.rescale();
        keep_weights();
      }
      float extra_scores[kExtraKeys / 2];  // apart from the others, or ptxas serialises the wgmmas
      Extra ? start_scores(extra_scores, own_queries, k.take(k.kLoaded)) : q.release();
      start_output(softmax.out, weights, v.take(v.kLoaded));
      await_output();
      if constexpr (Extra) {
        pin(extra_scores);
        k.release(), q.release();
        softmax.weigh_extra_keys(a, extra_scores);
        pin(softmax.out);
        u32 extra_weights[1][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) extra_weights[0][i] = pack_halves(extra_scores[2 * i], extra_scores[2 * i + 1]);
        start_output(softmax.out, extra_weights, v.take(v.kLoaded));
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
        softmax.mask(a, queries, first_query, first);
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
          bool Extra>      // there are extra keys, which take a last, short tile
__global__ void __launch_bounds__(128 * (Warpgroups + 1), 1) attention_hopper(const __grid_constant__ Attention a) {
  Block<Head, Slabs, Keys, Warpgroups, Extra> block(a, warp_uniform(shared_base()));
  if (threadIdx.x == 0) block.q.init(4 * Warpgroups);
  if (threadIdx.x == 32) block.k.init(4 * Warpgroups);
  if (threadIdx.x == 64) block.v.init(4 * Warpgroups);
  publish_shared();
  __syncthreads();

  const int warpgroup = warp_uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    shrink_registers<Warpgroups == 2 ? 40 : 24>();
    if (warp_uniform(threadIdx.x / 32) == 0 && elected()) block.feed();
  } else {
    grow_registers<Warpgroups == 2 ? 232 : Warpgroups == 3 ? 160 : 112>();
    if constexpr (Slabs > 1)
      block.attend_to_slab(warpgroup - 1);
    else
      block.attend(warpgroup - 1);
  }
}
