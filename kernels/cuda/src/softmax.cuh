// What both attention kernels share: softmax(q k^T scale) v, one tile of keys at a time, so that no score is stored.
//
// A head too large for one thread's share of the registers is cut into slabs of channels. Their threads share queries,
// and add up their parts of each score through shared memory, so that none is computed twice.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

// Tokens lie along the width, and heads side by side along the channels.
struct Attention {
  TensorMap maps[3];  // of q, k and v, on Hopper
  View q, k, v, out;
  const float* key_counts;  // for each image, if not all keys count
  int key_count_stride;
  int causal;
  int halves;         // 1 if each image's keys come as two images, which share its queries and are joined afterwards
  float* log_totals;  // then [image][query], in base 2
  int extra_keys;     // so many of the last have a softmax of their own, whose result is added
  float scale;        // includes log2(e)
  int first_item, items;
  Divisor query_tiles, heads;
};

constexpr int kExtraKeys = 16;  // at most

DEVICE int first_extra_key(const Attention& a) { return a.k.width - a.extra_keys; }

struct Queries {
  int n, head, first, keys;
};

template <int Rows>
DEVICE Queries queries_at(const Attention& a, int item) {
  const auto [image_head, tile] = divide(item, a.query_tiles);
  const auto [n, head] = divide(image_head, a.heads);
  const int all = first_extra_key(a);
  const int keys = a.key_counts ? max(1, min(int(a.key_counts[n * a.key_count_stride]), all)) : all;
  return {n, head, tile * Rows, a.causal ? min(keys, tile * Rows + Rows) : keys};
}

// Lane t of four neighbours gets word t of each, so that it can store 16 bytes at once.
DEVICE uint4 transposed(u32* words) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (!(i & bit)) {
        const bool upper = threadIdx.x & bit;
        const u32 traded = shuffle_xor(upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? traded : words[i], words[i + bit] = upper ? words[i + bit] : traded;
      }
  return {words[0], words[1], words[2], words[3]};
}

// `parts` is shared memory for this thread: a vector for each slab and four scores, `Threads` vectors apart.
template <int Threads, int Count>
DEVICE void offer_scores(u32 parts, int slab, const float (&scores)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    shared_at<float4>(parts + 4 * Threads * (slab * Count + i)) = {scores[i], scores[i + 1], scores[i + 2],
                                                                   scores[i + 3]};
}

// In the same order for every slab, so that all agree on the weights.
template <int Threads, int Slabs, int Count>
DEVICE void join_scores(u32 parts, float (&scores)[Count]) {
#pragma unroll
  for (int i = 0; i < Slabs * Count; i += 4) {
    const float4 part = shared_at<float4>(parts + 4 * Threads * i);
    const float terms[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[i % Count + j] = i < Count ? terms[j] : scores[i % Count + j] + terms[j];
  }
}

// The running softmax of a warp's 16 queries. Element i of a thread's scores or outputs belongs to query
// lane / 4 + 8 (i / 2 % 2), and to column 8 (i / 4) + 2 (lane % 4) + i % 2.
// If `Folded`, the totals are the first of 8 more columns of the output.
template <int Keys, int Values, bool HalfSums = false, bool Folded = false>
struct Softmax {
  float scores[Keys / 2];
  float out[Values / 2 + 4 * Folded] = {};
  float level[2] = {}, total[2] = {};  // a weight is 2^(score - level)
  float decay[2];
  bool level_rose;

  DEVICE float& score_at(int row, int i) { return scores[i / 2 * 4 + 2 * row + i % 2]; }

  // It goes backwards, in runs of 8 keys, since most tiles lose few or none.
  DEVICE void mask(const Queries& queries, int first_key, bool causal = false, int first_query = 0) {
    const auto visible = [&](int query) { return (causal ? min(queries.keys, query + 1) : queries.keys) - first_key; };
#pragma unroll
    for (int run = Keys / 8 - 1; run >= 0; --run) {
      if (8 * run + 8 <= visible(first_query)) return;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (8 * run + int(threadIdx.x % 4) * 2 + i % 2 >= visible(first_query + threadIdx.x % 32 / 4 + i / 2 * 8))
          scores[4 * run + i] = -3e38f;
    }
  }

  DEVICE float peak(int row) {
    float largest[2] = {score_at(row, 0), score_at(row, 1)};  // two chains, to hide latency
#pragma unroll
    for (int i = 2; i < Keys / 4; ++i) largest[i % 2] = fmaxf(largest[i % 2], score_at(row, i));
    return reduce<4, Max>(fmaxf(largest[0], largest[1]));
  }

  // Makes the scores relative to the level. That starts at the first tile's peak, and rises only when a score passes it
  // by far. So most tiles need no peak for each row, and no rescaling.
  DEVICE void settle(float scale, bool is_first) {
    constexpr float kHeadroom = HalfSums ? 2 : 8;  // in bits: a tile's sum of weighted values must fit its format
    if (is_first) level[0] = peak(0) * scale, level[1] = peak(1) * scale;
    int largest[2] = {};  // positive floats compare as their bits do, which Hopper takes three at a time
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      scores[i] = fmaf(scores[i], scale, -level[i / 2 % 2]);
      largest[i / 2 % 2] = max(largest[i / 2 % 2], __float_as_int(scores[i]));
    }
    level_rose = !is_first && lanes_where(max(largest[0], largest[1]) > __float_as_int(kHeadroom));
    if (!level_rose) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float next = level[row] + fmaxf(peak(row), 0.f), rise = next - level[row];  // as far as rounding lets it
      level[row] = next;
      total[row] *= decay[row] = fast_exp2(-rise);
#pragma unroll
      for (int i = 0; i < Keys / 4; ++i) score_at(row, i) -= rise;
    }
  }

  // Turns settled scores into weights.
  DEVICE void exponentiate() {
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) total[i / 2 % 2] += scores[i] = fast_exp2(scores[i]);
  }

  DEVICE void rescale() {
    if (!level_rose) return;
#pragma unroll
    for (int i = 0; i < Values / 2; ++i) out[i] *= decay[i / 2 % 2];
  }

  // Completes the output so far, and turns the extra keys' scores into their final weights.
  DEVICE void weigh_extra_keys(const Attention& a, float* extra) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float share = __fdividef(1.f, reduce<4, Sum>(total[row]));
      total[row] = 0.25f;  // four lanes share a row
#pragma unroll
      for (int i = 0; i < Values / 4; ++i) out[i / 2 * 4 + 2 * row + i % 2] *= share;

      const auto score = [&](int i) -> float& { return extra[i / 2 * 4 + 2 * row + i % 2]; };
      float largest = -3e38f, sum = 0;
#pragma unroll
      for (int i = 0; i < kExtraKeys / 4; ++i) {
        if (i / 2 * 8 + i % 2 + int(threadIdx.x % 4 * 2) >= a.extra_keys) score(i) = -3e38f;
        largest = fmaxf(largest, score(i));
      }
      largest = reduce<4, Max>(largest);
#pragma unroll
      for (int i = 0; i < kExtraKeys / 4; ++i) sum += score(i) = fast_exp2((score(i) - largest) * a.scale);
      const float extra_share = __fdividef(1.f, reduce<4, Sum>(sum));
#pragma unroll
      for (int i = 0; i < kExtraKeys / 4; ++i) score(i) *= extra_share;
    }
  }

  // The weights of 16 keys, as the left operand of a product.
  DEVICE void weights(u32 (&operand)[4], int slice) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = pack_halves(scores[8 * slice + 2 * i], scores[8 * slice + 2 * i + 1]);
  }

  DEVICE void store(const Attention& a, int n, int first_query, int first_channel) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = first_query + threadIdx.x % 32 / 4 + 8 * row;
      const float sum = Folded ? shuffle_from<4>(out[Folded * (Values / 2 + 2 * row)], 0) : reduce<4, Sum>(total[row]);
      const float share = __fdividef(1.f, sum);
      if (Values > 160 && a.halves && query < a.out.width && first_channel + threadIdx.x % 4 == 0)
        a.log_totals[n * a.out.width + query] = level[row] + log2f(sum);
      half* to = at(a.out, n, 0, query) + first_channel;
      u32 pairs[Values / 8];
#pragma unroll
      for (int j = 0; j < Values / 8; ++j)
        pairs[j] = pack_halves(out[4 * j + 2 * row] * share, out[4 * j + 2 * row + 1] * share);
#pragma unroll
      for (int j = 0; j < Values / 32 * 4; j += 4)
        store_if(query < a.out.width, to + 8 * (j + threadIdx.x % 4), transposed(pairs + j));
#pragma unroll
      for (int j = Values / 32 * 4; j < Values / 8; ++j)
        if (query < a.out.width) reinterpret_cast<u32*>(to)[4 * j + threadIdx.x % 4] = pairs[j];
    }
  }
};
