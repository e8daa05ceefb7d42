// A matrix product as every method sees it: out[pixel, column] = sum over steps of A[pixel, step] W[column, step].
//
// Rows. Output pixels go in patches of 64, each inside one image. A patch is a rectangle of its own; or a run
//   that goes on from row to row, which only Hopper can gather; or, for the direct method, an 8x8 part of a cell of up
//   to four that share one haloed input tile.
// Steps. Up to four sources lie side by side, cut into chunks of 64 channels. The first are the convolution's, with a
//   step for each tap of each chunk; the others feed a 1x1 shortcut, with one step a chunk.
// Phases. A 3x3 window on a doubled image is four 2x2 windows on the small one, one for each output parity.
// Eight bits. A pair of int8 takes the place of each half, so a chunk holds 128 channels and all else stays.
// Weights. [phase][step][column][64 channels], as pack.cu leaves them.
#pragma once
#include "common.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Partial sums and sums of squares, in pairs of floats. Strides count pairs.
struct Moments {
  float2* data;
  i64 image_stride;
  int parts;
};

struct Product {
  TensorMap maps[4];       // of the sources, on Hopper
  TensorMap residual_map;  // there, the first addend comes by TMA
  View sources[4];
  int first_chunk[4];
  int in_one_box;       // on Hopper, a tile's patches are in a row
  const float* affine;  // direct method: [image][chunk][channel][2], a group norm to apply with SiLU to the tile

  const half* weights;
  int columns;         // a multiple of 32
  int weights_change;  // the last kernel may be writing them
  int paired;          // on Hopper, 1 if blocks run in clusters of two that share them
  int weights_pass;    // all their readers run at once, so they need not push anything else out of L2

  Divisor taps, window_width;
  int window_height, stride, pad_top, pad_left;
  int window_chunks, steps;
  int phase_bits;  // 0, 1 or 2

  Divisor cells_across, cells_in_image;
  int cell_width, cell_height, cell_patch_bits, patch_width_bits;
  int in_runs;
  Divisor run_width;  // the output's if in runs, and else 2^30

  int first_item, items;  // tiles times splits; a slow card takes them in several launches
  Divisor tiles;
  int rows_are_minor;  // neighbouring blocks share whichever operand is larger
  // The other operand is cut into panels that stay in L2, and one panel is finished before the next.
  Divisor panel_tiles, panel_widths[2];  // the last may be narrower
  int last_panel;
  int splits, split_steps;  // they count down, so that split 0 takes the last steps
  int serial_steps;         // on Hopper, one block may sum all splits in turn
  float4* partials;         // with several splits: [split][phase][patch][column / 8][thread]
  int patches;

  View out;           // with phases, the pixels of the first
  int stores_floats;  // the strides of `out` still count halves
  View addends[2];
  View vector;  // one more, which Hopper adds to the bias: the same for all pixels of an image
  float gains[2], vector_gain;
  const float* bias;
  Leak leak;
  Activation activation;
  int gated;  // columns alternate 4 values, at half their size, and their 4 gates

  const float* column_scales;  // in eight bits
  View input_scales;           // in eight bits: a float for each pixel, or for each image
  Moments input_rows;  // [image][pixel][part]: a layer norm of the input. All but 1 / deviation is in the weights
  float eps;
  Moments output_rows;      // for a layer norm to come
  Moments output_channels;  // [image][part][channel pair], for a group norm to come
};

// How the input gets to the tensor cores.
enum class Form {
  gathered,    // GEMM, implicit: each step copies its own pixels
  haloed,      // direct: a tile with its border is copied once a chunk, normalised if asked, and serves every tap
  winograd,    // the same, with a step for each column of a 3x3 window
  upsampling,  // the same on a doubled image. Output rows are not split into phases, only columns
};

enum class Math {
  float_sums,
  half_sums,  // each step is summed in fp16, and that is added to fp32
  int8,
};

template <Math M>
struct TotalOf {
  using Type = float;
};
template <>
struct TotalOf<Math::int8> {
  using Type = int;
};
template <Math M>
using Total = typename TotalOf<M>::Type;

struct Work {
  int patch, column, phase, split, first_step, end_step;
};

template <int Patches, int Columns>
DEVICE Work work_at(const auto& p, int item) {
  const auto [part, tile] = divide(item, p.tiles);
  const auto [panel, in_panel] = divide(tile, p.panel_tiles);
  const auto [major, across] = divide(in_panel, p.panel_widths[panel == p.last_panel]);
  const int minor = panel * p.panel_widths[0].value + across;
  const int row = p.rows_are_minor ? minor : major, column = p.rows_are_minor ? major : minor;
  const int split = p.splits - 1 - part, first = part * p.split_steps, phase = column & ((1 << p.phase_bits) - 1);
  return {row * Patches, (column >> p.phase_bits) * Columns, phase, split, first, min(first + p.split_steps, p.steps)};
}

struct Pixel {
  int n, y, x;
};

// The image is past the batch for the spare patches of the last tile.
DEVICE Pixel pixel_at(const auto& p, int patch, int row = 0) {
  const int part = patch & ((1 << p.cell_patch_bits) - 1);
  const auto [n, cell] = divide(patch >> p.cell_patch_bits, p.cells_in_image);
  const auto [down, across] = divide(cell, p.cells_across);
  Pixel pixel = {n, down * p.cell_height + 8 * (part >> 1) + (row >> p.patch_width_bits),
                 across * p.cell_width + 8 * (part & 1) + (row & ((1 << p.patch_width_bits) - 1))};
#if SDCLI_ARCH == 90
  const auto [turns, x] = divide(pixel.x, p.run_width);
  pixel.y += turns, pixel.x = x;
#endif
  return pixel;
}

// The input pixel under the first tap of an output pixel's window.
template <Form F = Form::gathered>
DEVICE Pixel window_corner(const auto& p, const Pixel& out, int phase) {
  const int y = F == Form::upsampling ? out.y / 2 : out.y;
  return {out.n, y * p.stride - p.pad_top + (phase >> 1), out.x * p.stride - p.pad_left + (phase & 1)};
}

struct Step {
  bool windowed;
  int chunk, tap, dy, dx, source, channel;
};

DEVICE void find_source(const Product& p, Step& s) {
  s.source = (s.chunk >= p.first_chunk[1]) + (s.chunk >= p.first_chunk[2]) + (s.chunk >= p.first_chunk[3]);
  s.channel = (s.chunk - p.first_chunk[s.source]) * 64;
}

DEVICE Step step_at(const auto& p, int index) {
  Step s;
  const int past = index - p.window_chunks * p.taps.value;
  const auto [chunk, tap] = divide(index, p.taps);
  const auto [dy, dx] = divide(tap, p.window_width);
  s.windowed = past < 0;
  s.chunk = s.windowed ? chunk : p.window_chunks + past;
  s.tap = s.windowed ? tap : 0;
  s.dy = s.windowed ? dy : p.pad_top;
  s.dx = s.windowed ? dx : p.pad_left;
  find_source(p, s);
  return s;
}

// To the next step, which is quicker than finding it anew.
DEVICE void advance(const auto& p, Step& s) {
  if (s.windowed && ++s.tap < p.taps.value) {
    if (++s.dx == p.window_width.value) s.dx = 0, ++s.dy;
  } else {
    s.tap = 0, s.windowed = ++s.chunk < p.window_chunks;
    s.dy = s.windowed ? 0 : p.pad_top, s.dx = s.windowed ? 0 : p.pad_left;
    find_source(p, s);
  }
}

DEVICE bool opens_halo(const Work& work, int index, const Step& step) {
  return step.tap == 0 || index == work.first_step;
}

// For vector threadIdx.x % 8 of a chunk.
DEVICE void load_affine(float (&affine)[16], const Product& p, int n, int chunk) {
  load_floats(affine, p.affine + ((n * p.window_chunks + chunk) * 8 + threadIdx.x % 8) * 16);
}

DEVICE const half* weights_at(const Product& p, const Work& work, int step) {
  return p.weights + (i64(work.phase * p.steps + step) * p.columns + work.column) * 64;
}
