// Decodes the formats that weights are stored in, a run of eight values at a time. The quantized ones are GGUF's.
//
// A run's eight small integers travel as the bytes of one 64-bit word, so that each shift and mask serves them all.
#pragma once

#include "common.cuh"

// clang-format off
enum class Format {
  F64, F32, F16, BF16, F8_E4M3, F8_E5M2,
  Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K,
  IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS, IQ4_NL,
};
// clang-format on

namespace formats {

constexpr u64 EachByte = 0x0101010101010101;

template <typename T>
DEVICE T load(const u8* from) {
  return *reinterpret_cast<const T*>(from);
}

DEVICE u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }
DEVICE u32 byte_of(u64 word, int i) { return u32(word >> 8 * i) & 255; }

// Bit i moves to the bottom of byte i.
DEVICE u64 spread(u32 bits) { return join((bits & 15) * 0x204081, (bits >> 4) * 0x204081) & EachByte; }

// out = (code - zero) * scale + offset. A code set into the mantissa of 2^23 is a float without the slow conversion.
DEVICE void expand(float (&out)[8], u64 codes, int zero, float scale, float offset = 0) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    out[i] = (__uint_as_float(0x4b000000 | byte_of(codes, i)) - float((1 << 23) + zero)) * scale + offset;
  }
}

// The block that holds a run. Offsets are in bytes from its start.
template <int Elements, int Bytes>
struct Block {
  const u8* start;
  u32 run;

  DEVICE Block(const u8* data, i64 first)
      : start(data + u64(first) / Elements * Bytes), run(u32(first) % Elements / 8) {}

  DEVICE u32 byte(u32 offset) const { return start[offset]; }
  DEVICE u32 two_bytes(u32 offset) const { return load<u16>(start + offset); }
  DEVICE u32 four_bytes(u32 offset) const {
    if constexpr (Bytes % 4 == 0) return load<u32>(start + offset);
    return two_bytes(offset) | two_bytes(offset + 2) << 16;
  }
  DEVICE u64 eight_bytes(u32 offset) const {
    if constexpr (Bytes % 8 == 0) return load<u64>(start + offset);
    return join(four_bytes(offset), four_bytes(offset + 4));
  }
  DEVICE float factor(u32 offset) const { return half_to_float(two_bytes(offset)); }

  // From an array of fields packed side by side, lowest bits first.
  template <int Bits>
  DEVICE u32 field(u32 offset, u32 index) const {
    return byte(offset + index * Bits / 8) >> index * Bits % 8 & ((1 << Bits) - 1);
  }

  // The run's codes, from an array in which Span bytes hold Span elements in their lowest bits, the next Span elements
  // in the bits above, and so on until they are full.
  template <int Bits, int Span>
  DEVICE u64 codes(u32 offset) const {
    constexpr u32 Layers = 8 / Bits;
    const u32 layer = 8 * run / Span;
    const u64 word = eight_bytes(offset + layer / Layers * Span + 8 * run % Span);
    return word >> layer % Layers * Bits & EachByte * ((1 << Bits) - 1);
  }
};

template <Format F>
DEVICE void decode_floats(float (&out)[8], const u8* data, i64 first) {
  if constexpr (F == Format::F64) {
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = float(load<double>(data + 8 * (first + i)));
  } else if constexpr (F == Format::F32) {
    load_floats(out, reinterpret_cast<const float*>(data) + first);
  } else if constexpr (F == Format::F16) {
    widen(out, load<uint4>(data + 2 * first));
  } else if constexpr (F == Format::BF16) {
    const uint4 raw = load<uint4>(data + 2 * first);
    const u32 pairs[4] = {raw.x, raw.y, raw.z, raw.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i] = __uint_as_float(pairs[i / 2] >> 16 * (i % 2) << 16);
  } else {
    const u64 codes = load<u64>(data + first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 code = byte_of(codes, i);
      if constexpr (F == Format::F8_E5M2) {
        out[i] = half_to_float(code << 8);
      } else {  // a half with its exponent 8 too low, but for the one code that means NaN
        const u32 magnitude = code & 127;
        out[i] = 256 * half_to_float((code & 128) << 8 | (magnitude == 127 ? 0x7e00 : magnitude << 7));
      }
    }
  }
}

// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps the fifth bits, and nibbles.
template <int Bits, bool HasMinimum>
DEVICE void decode_q4_q5(float (&out)[8], const u8* data, i64 first) {
  constexpr int Head = HasMinimum ? 4 : 2, Nibbles = Head + 4 * (Bits - 4);
  const Block<32, Nibbles + 16> block(data, first);
  u64 codes = block.template codes<4, 16>(Nibbles);
  if constexpr (Bits == 5) codes |= spread(block.byte(Head + block.run)) << 4;
  expand(out, codes, HasMinimum ? 0 : 1 << (Bits - 1), block.factor(0), HasMinimum ? block.factor(2) : 0);
}

DEVICE void decode_q8_0(float (&out)[8], Block<32, 34> block) {
  expand(out, block.codes<8, 32>(2) ^ 128 * EachByte, 128, block.factor(0));
}

// The K formats give each 16 or 32 elements a small integer scale, and some a minimum, times the block's own.

DEVICE void decode_q2_k(float (&out)[8], Block<256, 84> block) {
  const u32 pair = block.byte(block.run / 2);
  expand(out, block.codes<2, 32>(16), 0, block.factor(80) * (pair & 15), -block.factor(82) * (pair >> 4));
}

DEVICE void decode_q3_k(float (&out)[8], Block<256, 110> block) {
  const u32 group = block.run / 2;
  const int scale = block.field<4>(96 + group % 8, group / 8) | block.field<2>(104 + group % 4, group / 4) << 4;
  expand(out, block.codes<2, 32>(32) | block.codes<1, 32>(0) << 2, 4, block.factor(108) * (scale - 32));
}

// The first four groups' 6-bit scales and minimums have a byte each. The others' are split between the spare bits of
// those bytes and a nibble.
template <int Bits>
DEVICE void decode_q4_q5_k(float (&out)[8], const u8* data, i64 first) {
  constexpr int Nibbles = 16 + 32 * (Bits - 4);
  const Block<256, Nibbles + 128> block(data, first);
  const uint4 head = load<uint4>(block.start);
  const u32 group = block.run / 4, shift = 8 * (group % 4);
  const u32 scales = head.y >> shift, minimums = head.z >> shift, nibbles = head.w >> shift;
  const u32 scale = group < 4 ? scales & 63 : (scales >> 2 & 48) | (nibbles & 15);
  const u32 minimum = group < 4 ? minimums & 63 : (minimums >> 2 & 48) | (nibbles >> 4 & 15);
  u64 codes = block.template codes<4, 32>(Nibbles);
  if constexpr (Bits == 5) codes |= block.template codes<1, 32>(16) << 4;
  expand(out, codes, 0, half_to_float(u16(head.x)) * scale, -half_to_float(head.x >> 16) * minimum);
}

DEVICE void decode_q6_k(float (&out)[8], Block<256, 210> block) {
  const int scale = static_cast<signed char>(block.byte(192 + block.run / 2));
  expand(out, block.codes<4, 64>(0) | block.codes<2, 32>(128) << 4, 32, block.factor(208) * scale);
}

// The IQ formats store indices into a codebook, whose entries are eight, four or one values. Each is a byte, plus 128.

constexpr int CodebookZero = 128;

DEVICE u64 entry(const u8* codebook, u32 index) { return load<u64>(codebook + 8 * index); }
DEVICE u64 two_entries(const u8* codebook, u32 first, u32 second) {
  return join(load<u32>(codebook + 4 * first), load<u32>(codebook + 4 * second));
}

DEVICE u64 eight_entries(const u8* codebook, u64 indices) {
  u64 codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) codes |= u64(codebook[byte_of(indices, i)]) << 8 * i;
  return codes;
}

// An eighth sign is implied: it makes the number of negative ones even.
DEVICE u32 seven_signs(u32 bits) { return (bits & 127) | __popc(bits & 127) << 7; }

DEVICE void expand_signed(float (&out)[8], u64 codes, u32 signs, float scale) {
  expand(out, codes, CodebookZero, scale);
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = signs >> i & 1 ? -out[i] : out[i];
}

// Entries are -1, 0 and 1, and a flag moves them all down or up by an eighth.
DEVICE void expand_ternary(float (&out)[8], u64 codes, bool down, float scale) {
  expand(out, codes, CodebookZero, scale, scale * (down ? -0.125f : 0.125f));
}

DEVICE float odd(u32 n) { return 2 * n + 1; }

DEVICE void decode_iq1_s(float (&out)[8], Block<256, 50> block, const u8* codebook) {
  const u32 group = block.two_bytes(34 + block.run / 4 * 2);  // four indices' top bits, a scale and the flag
  const u32 index = block.byte(2 + block.run) | (group >> block.run % 4 * 3 & 7) << 8;
  expand_ternary(out, entry(codebook, index), group >> 15, block.factor(0) * odd(group >> 12 & 7));
}

DEVICE void decode_iq1_m(float (&out)[8], Block<256, 56> block, const u8* codebook) {
  const u64 scales = block.eight_bytes(48);  // four times: four groups' scales, then a nibble of the block's
  const u16 factor = (scales >> 12 & 0xf) | (scales >> 24 & 0xf0) | (scales >> 36 & 0xf00) | (scales >> 48 & 0xf000);
  const u32 group = block.run / 2, scale = scales >> (group / 4 * 16 + group % 4 * 3) & 7;
  const u32 nibble = block.field<4>(32, block.run), index = block.byte(block.run) | (nibble & 7) << 8;
  expand_ternary(out, entry(codebook, index), nibble >> 3, half_to_float(factor) * odd(scale));
}

// The XXS formats pack four runs' signs and their scale into a word.
DEVICE void expand_xxs(float (&out)[8], u64 codes, u32 word, u32 run, float factor) {
  expand_signed(out, codes, seven_signs(word >> run % 4 * 7), factor * odd(word >> 28));
}

DEVICE void decode_iq2_xxs(float (&out)[8], Block<256, 66> block, const u8* codebook) {
  const u32 group = 2 + block.run / 4 * 8;
  const u64 codes = entry(codebook, block.byte(group + block.run % 4));
  expand_xxs(out, codes, block.four_bytes(group + 4), block.run, block.factor(0) * 0.125f);
}

DEVICE void decode_iq2_xs(float (&out)[8], Block<256, 74> block, const u8* codebook) {
  const u32 word = block.two_bytes(2 + 2 * block.run);
  const float scale = block.factor(0) * 0.125f * odd(block.field<4>(66, block.run / 2));
  expand_signed(out, entry(codebook, word & 511), seven_signs(word >> 9), scale);
}

DEVICE void decode_iq2_s(float (&out)[8], Block<256, 82> block, const u8* codebook) {
  const u32 index = block.byte(2 + block.run) | block.field<2>(66, block.run) << 8;
  const float scale = block.factor(0) * 0.125f * odd(block.field<4>(74, block.run / 2));
  expand_signed(out, entry(codebook, index), block.byte(34 + block.run), scale);
}

DEVICE void decode_iq3_xxs(float (&out)[8], Block<256, 98> block, const u8* codebook) {
  const u32 indices = block.two_bytes(2 + 2 * block.run);
  const u64 codes = two_entries(codebook, indices & 255, indices >> 8);
  expand_xxs(out, codes, block.four_bytes(66 + block.run / 4 * 4), block.run, block.factor(0) * 0.25f);
}

DEVICE void decode_iq3_s(float (&out)[8], Block<256, 110> block, const u8* codebook) {
  const u32 indices = block.two_bytes(2 + 2 * block.run), ninth_bits = block.field<2>(66, block.run);
  const u64 codes =
      two_entries(codebook, (indices & 255) | (ninth_bits & 1) << 8, indices >> 8 | (ninth_bits & 2) << 7);
  expand_signed(out, codes, block.byte(74 + block.run), block.factor(0) * odd(block.field<4>(106, block.run / 4)));
}

DEVICE void decode_iq4_xs(float (&out)[8], Block<256, 136> block, const u8* codebook) {
  const int scale = block.field<4>(4, block.run / 4) | block.field<2>(2, block.run / 4) << 4;
  expand(out, eight_entries(codebook, block.codes<4, 16>(8)), CodebookZero, block.factor(0) * (scale - 32));
}

DEVICE void decode_iq4_nl(float (&out)[8], Block<32, 18> block, const u8* codebook) {
  expand(out, eight_entries(codebook, block.codes<4, 16>(2)), CodebookZero, block.factor(0));
}

}  // namespace formats

// The values from flat element `first`, a multiple of 8. `data` starts on 16 bytes and is padded to a whole run.
// `codebook` comes from codebooks.py and starts on 8 bytes.
template <Format F>
DEVICE void decode8(float (&out)[8], const u8* data, i64 first, const u8* codebook) {
  using namespace formats;
  if constexpr (F <= Format::F8_E5M2) decode_floats<F>(out, data, first);
  if constexpr (F == Format::Q4_0) decode_q4_q5<4, false>(out, data, first);
  if constexpr (F == Format::Q4_1) decode_q4_q5<4, true>(out, data, first);
  if constexpr (F == Format::Q5_0) decode_q4_q5<5, false>(out, data, first);
  if constexpr (F == Format::Q5_1) decode_q4_q5<5, true>(out, data, first);
  if constexpr (F == Format::Q8_0) decode_q8_0(out, {data, first});
  if constexpr (F == Format::Q2_K) decode_q2_k(out, {data, first});
  if constexpr (F == Format::Q3_K) decode_q3_k(out, {data, first});
  if constexpr (F == Format::Q4_K) decode_q4_q5_k<4>(out, data, first);
  if constexpr (F == Format::Q5_K) decode_q4_q5_k<5>(out, data, first);
  if constexpr (F == Format::Q6_K) decode_q6_k(out, {data, first});
  if constexpr (F == Format::IQ1_S) decode_iq1_s(out, {data, first}, codebook);
  if constexpr (F == Format::IQ1_M) decode_iq1_m(out, {data, first}, codebook);
  if constexpr (F == Format::IQ2_XXS) decode_iq2_xxs(out, {data, first}, codebook);
  if constexpr (F == Format::IQ2_XS) decode_iq2_xs(out, {data, first}, codebook);
  if constexpr (F == Format::IQ2_S) decode_iq2_s(out, {data, first}, codebook);
  if constexpr (F == Format::IQ3_XXS) decode_iq3_xxs(out, {data, first}, codebook);
  if constexpr (F == Format::IQ3_S) decode_iq3_s(out, {data, first}, codebook);
  if constexpr (F == Format::IQ4_XS) decode_iq4_xs(out, {data, first}, codebook);
  if constexpr (F == Format::IQ4_NL) decode_iq4_nl(out, {data, first}, codebook);
}
