// Flash attention on wgmma, for sm_90a.
//
// Blocks stay resident. One thread feeds rings of queries, keys and values by TMA, in slabs of 64 channels that it
// fills with zeros past the head. Each other warpgroup owns 64 queries. For small heads the exponentials cost as much
// as the products, so both must run at once: a warpgroup starts the next tile's scores and the last tile's output
// together, and does its softmax while the next warpgroup in turn has the tensor cores.
#include "softmax.cuh"
#include "hopper.cuh"

template <int Head, int Values, int Keys, int Warpgroups>
struct Block {
  static constexpr int kRows = 64 * Warpgroups, kHeadSlabs = (Head + 63) / 64, kValueSlabs = (Values + 63) / 64;
  static constexpr int kQuerySlab = kRows * kRowBytes, kKeySlab = Keys * kRowBytes;
  static constexpr int kSpare = kSharedBytes - 1024 - 2 * (kHeadSlabs + kValueSlabs) * kKeySlab;
  using QueryRing = Ring<(kSpare < 2 * kHeadSlabs * kQuerySlab ? 1 : 2), kHeadSlabs * kQuerySlab>;
  static constexpr int kSlots = kSpare - QueryRing::kBytes < 2 * (kHeadSlabs + kValueSlabs) * kKeySlab ? 2 : 4;
  using KeyRing = Ring<kSlots, kHeadSlabs * kKeySlab>;
  using ValueRing = Ring<kSlots, kValueSlabs * kKeySlab>;
  static_assert(QueryRing::kBytes <= kSpare, "the tiles must fit in shared memory");

  const Attention& a;
  QueryRing q;
  KeyRing k;
  ValueRing v;

  DEVICE Block(const Attention& attention, u32 base)
      : a(attention),
        q{base, base + kSharedBytes - 1024},
        k{q.data + QueryRing::kBytes, q.barriers + QueryRing::kBarrierBytes},
        v{k.data + KeyRing::kBytes, k.barriers + KeyRing::kBarrierBytes} {}

  template <int Slots, int Bytes>
  DEVICE void load(Ring<Slots, Bytes>& ring, int slab_bytes, const TensorMap& map, const View& view,
                   const Queries& queries, int channel, int token) {
    const u32 slot = ring.take(ring.kEmpty), barrier = ring.expect(Bytes);
    for (int offset = 0; offset < Bytes; offset += slab_bytes, channel += 64)
      load_box(slot + offset, &map, channel, queries.head, token, view.image_stride ? queries.n : 0, barrier);
  }

  DEVICE void feed() {
    for (int i = 0; i < 3; ++i) prefetch_map(&a.maps[i]);
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows, Values>(a, item);
      load(q, kQuerySlab, a.maps[0], a.q, queries, 0, queries.first);
      load(k, kKeySlab, a.maps[1], a.k, queries, 0, 0);
      for (int first = 0; first < queries.keys; first += Keys) {  // keys are needed a tile ahead of values
        if (first + Keys < queries.keys) load(k, kKeySlab, a.maps[1], a.k, queries, 0, first + Keys);
        load(v, kKeySlab, a.maps[2], a.v, queries, queries.first_value, first);
      }
    }
  }

  DEVICE void start_scores(float (&scores)[Keys / 2], u64 queries, u32 key_slot) {
    const u64 keys = descriptor(key_slot);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < (Head + 15) / 16; ++i)  // descriptors count in 16 bytes
      wgmma(scores, queries + i / 4 * kQuerySlab / 16 + i % 4 * 2, keys + i / 4 * kKeySlab / 16 + i % 4 * 2, i > 0);
    commit_wgmmas();
  }

  DEVICE void start_output(float (&out)[Values / 2], const u32 (&weights)[Keys / 16][4]) {
    const u64 values = descriptor(v.take(v.kLoaded), 8 * kRowBytes, kKeySlab);
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < Keys / 16; ++i) wgmma(out, weights[i], values + i * kRowBytes, true);
    commit_wgmmas();
  }

  DEVICE void attend(int warpgroup) {
    const int my_turn = 1 + warpgroup, next_turn = 1 + (warpgroup + 1) % Warpgroups;
    if (warpgroup == Warpgroups - 1) signal_threads(next_turn, 256);
    await_previous_kernel();
    for (int item = blockIdx.x; item < a.items; item += gridDim.x) {
      const Queries queries = queries_at<kRows, Values>(a, item);
      const int first_query = queries.first + 64 * warpgroup + threadIdx.x / 32 % 4 * 16;
      const u64 own_queries = descriptor(q.take(q.kLoaded) + 64 * warpgroup * kRowBytes);
      Softmax<Keys, Values> softmax;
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
        start_output(softmax.out, weights);
        signal_threads(next_turn, 256);
        await_wgmmas<1>();
        weigh(first, false);
        await_output();
        softmax.rescale();
        keep_weights();
      }
      q.release();
      start_output(softmax.out, weights);
      await_output();
      softmax.store(a, queries.n, first_query, queries.head * Head + queries.first_value);
    }
    if (warpgroup == 0) sync_threads(my_turn, 256);  // takes up the last signal
  }
};

template <int Head,        // channels of a head
          int Values,      // those of them that one block outputs
          int Keys,        // in a tile
          int Warpgroups>  // that multiply
__global__ void __launch_bounds__(128 * (Warpgroups + 1), 1) attention_hopper(const __grid_constant__ Attention a) {
  Block<Head, Values, Keys, Warpgroups> block(a, warp_uniform(shared_base()));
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
    block.attend(warpgroup - 1);
  }
}
