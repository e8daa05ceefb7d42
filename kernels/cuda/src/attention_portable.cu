// Flash attention on mma.sync, for sm_75 and later.
//
// Each of four warps keeps its queries in registers. Keys and values have one buffer each: values arrive while the
// scores are computed, and the next keys while the values are consumed. Scores and sums are fp32.
#include "softmax.cuh"

// Rows of `Width` channels, zero-filled to a multiple of 16. The odd pitch avoids bank conflicts.
template <int Width, int Keys>
struct Buffer {
  static constexpr int kSlices = (Width + 15) / 16, kPitch = 32 * kSlices + 16, kBytes = Keys * kPitch;
  u32 address;

  DEVICE void fetch(const half* from, int token_stride, int tokens) const {
    constexpr int kVectors = 2 * kSlices;
#pragma unroll
    for (int first = 0; first < Keys * kVectors; first += 128) {
      const int token = (first + threadIdx.x) / kVectors, vector = (first + threadIdx.x) % kVectors;
      if (first + 128 <= Keys * kVectors || token < Keys)
        copy_async(address + token * kPitch + 16 * vector, from + token * token_stride + 8 * vector,
                   token < tokens && 8 * vector < Width);
    }
    commit_copies();
  }
};

template <int Head,    // channels of a head
          int Values,  // those of them that one block outputs
          int Keys,    // in a tile
          int Strips>  // of 16 queries, for each warp
__global__ void __launch_bounds__(128) attention_portable(const __grid_constant__ Attention a) {
  using KeyBuffer = Buffer<Head, Keys>;
  using ValueBuffer = Buffer<Values, Keys>;
  const KeyBuffer keys = {shared_base()};
  const ValueBuffer values = {keys.address + KeyBuffer::kBytes};
  const int lane = threadIdx.x % 32;

  await_previous_kernel();
  const Queries queries = queries_at<64 * Strips, Values>(a, blockIdx.x);
  const int first_query = queries.first + threadIdx.x / 32 * 16 * Strips, channel = queries.head * Head;
  keys.fetch(at(a.k, queries.n, 0, 0) + channel, a.k.pixel_stride, queries.keys);

  u32 q[Strips][KeyBuffer::kSlices][4];
#pragma unroll
  for (int row = 0; row < 2 * Strips; ++row) {
    const int query = min(first_query + 8 * row + lane / 4, a.q.width - 1);
    const u32* from = reinterpret_cast<const u32*>(at(a.q, queries.n, 0, query) + channel) + lane % 4;
#pragma unroll
    for (int j = 0; j < 2 * KeyBuffer::kSlices; ++j)
      q[row / 2][j / 2][j % 2 * 2 + row % 2] = 8 * j < Head ? from[4 * j] : 0;
  }

  Softmax<Keys, Values> strips[Strips];
  for (int first = 0; first < queries.keys; first += Keys) {
    await_copies<0>();
    __syncthreads();
    values.fetch(at(a.v, queries.n, 0, first) + channel + queries.first_value, a.v.pixel_stride, queries.keys - first);

#pragma unroll
    for (int i = 0; i < Strips * Keys / 2; ++i) strips[i / (Keys / 2)].scores[i % (Keys / 2)] = 0;
#pragma unroll
    for (int slice = 0; slice < KeyBuffer::kSlices; ++slice)
#pragma unroll
      for (int j = 0; j < Keys / 16; ++j) {
        u32 b[4];
        const int key = 16 * j + lane % 8 + lane / 16 * 8;
        load_matrices(b, keys.address + key * KeyBuffer::kPitch + 32 * slice + lane / 8 % 2 * 16);
#pragma unroll
        for (int s = 0; s < Strips; ++s) {
          mma(strips[s].scores + 8 * j, q[s][slice], b[0], b[1]);
          mma(strips[s].scores + 8 * j + 4, q[s][slice], b[2], b[3]);
        }
      }

    await_copies<0>();
    __syncthreads();
    if (const int next = first + Keys; next < queries.keys)
      keys.fetch(at(a.k, queries.n, 0, next) + channel, a.k.pixel_stride, queries.keys - next);

#pragma unroll
    for (int s = 0; s < Strips; ++s) strips[s].mask(a, queries, first_query + 16 * s, first);
#pragma unroll
    for (int s = 0; s < Strips; ++s) {
      strips[s].settle(a.scale, first == 0);
      strips[s].rescale();
    }
#pragma unroll
    for (int s = 0; s < Strips; ++s) strips[s].exponentiate();
#pragma unroll
    for (int slice = 0; slice < Keys / 16; ++slice) {
      u32 weights[Strips][4];
#pragma unroll
      for (int s = 0; s < Strips; ++s) strips[s].weights(weights[s], slice);
#pragma unroll
      for (int j = 0; j < ValueBuffer::kSlices; ++j) {
        u32 b[4];
        const int key = 16 * slice + lane % 16;
        load_matrices_transposed(b, values.address + key * ValueBuffer::kPitch + 32 * j + lane / 16 * 16);
#pragma unroll
        for (int s = 0; s < Strips; ++s) {
          mma(strips[s].out + 8 * j, weights[s], b[0], b[1]);
          if (16 * j + 8 < Values) mma(strips[s].out + 8 * j + 4, weights[s], b[2], b[3]);
        }
      }
    }
  }
#pragma unroll
  for (int s = 0; s < Strips; ++s) strips[s].store(a, queries.n, first_query + 16 * s, channel + queries.first_value);
}
