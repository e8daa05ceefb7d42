// The softmax of Hopper's small heads, where every instruction holds up the tensor cores.
//
// It does not look for a tile's peak. It takes the level on trust, turns scores into weights in one pass, and starts
// again from the scores if those came out too large.
//
// If `Folded`, the products do some of its work: scores arrive less the level, and the totals with the output.
#pragma once
#include "softmax.cuh"

// 22 bits of a float, as a pair of halves that count 1 and 2048.
constexpr u32 kUnits = 0x68003c00;
DEVICE float from_halves(u32 pair) { return fmaf(half_to_float(u16(pair >> 16)), 2048.f, half_to_float(u16(pair))); }
DEVICE u32 to_halves(float x) { return pack_halves(x - from_halves(pack_halves(0, x / 2048)), x / 2048); }

template <int Keys, int Values, bool Folded>
struct OnePassSoftmax : Softmax<Keys, Values, false, Folded> {
  u32 operands[Keys / 16][4];  // the weights

  template <typename Act>
  DEVICE void weigh(float scale, bool is_first, Act on_new_level) {
    float sums[2];
    if (is_first || lanes_where(!try_level(scale, sums))) {
      raise_level(scale, is_first);
      on_new_level();
      try_level(scale, sums);
    }
    if (!Folded) this->total[0] += sums[0], this->total[1] += sums[1];
  }

 private:
  DEVICE bool try_level(float scale, float (&sums)[2]) {
    constexpr u32 kLimit = 4096, kLimitAsHalf = 0x6c00;
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) {
      const int row = i % 2;
      const auto weight = [&](float score) {
        return fast_exp2(Folded ? score : fmaf(score, scale, -this->level[row]));
      };
      const float first = weight(this->scores[2 * i]), second = weight(this->scores[2 * i + 1]);
      operands[i / 4][i % 4] = pack_halves(first, second);
      if (Folded) largest = larger_halves(largest, operands[i / 4][i % 4]);
      sums[row] = i < 2 ? first + second : sums[row] + (first + second);
    }
    return Folded ? max(largest >> 16, largest & 0xffff) <= kLimitAsHalf : fmaxf(sums[0], sums[1]) <= kLimit;
  }

  // To each row's peak. Only the first tile can lower it.
  DEVICE void raise_level(float scale, bool is_first) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float& level = this->level[row];
      const float excess = Folded ? this->peak(row) : fmaf(this->peak(row), scale, -level);
      const float wanted = level + (is_first ? excess : fmaxf(excess, 0.f));
      const float next = Folded ? from_halves(to_halves(wanted)) : wanted, rise = next - level;
      level = next;
#pragma unroll
      for (int i = 0; i < Keys / 4 * Folded; ++i) this->score_at(row, i) -= rise;
      if (is_first) continue;
      const float decay = fast_exp2(-rise);
      this->total[row] *= decay;
#pragma unroll
      for (int i = 0; i < Values / 4 + 2 * Folded; ++i) this->out[i / 2 * 4 + 2 * row + i % 2] *= decay;
    }
  }
};
