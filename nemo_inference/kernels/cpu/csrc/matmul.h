// Products with packed weights: the norm on the way in; bias, activation and residual on the way out.
#pragma once

#include <algorithm>

#include "pointwise.h"
#include "tile.h"

namespace nemo {
namespace {

constexpr int kPanelVectors = kAccumulators / kTileRows;
constexpr int kPanelColumns = kPanelVectors * kLanes;

// Replaces the first `words` pairs of floats by one word each, rounded up to whole vectors.
template <class Join>
INLINE void join_pairs(float* row, int words, Join join) {
  using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
  for (int k = 0; k < words; k += kLanes) {
    Longs both;
    std::memcpy(&both, row + 2 * k, sizeof both);
    store(row + k, join(__builtin_convertvector(both, Words), __builtin_convertvector(both >> 32, Words)));
  }
}

// Rounds a row to int16, as finely as no sum of products with int8 can overflow. Returns what 1 stands for.
// Sixteen bits keep the small values beside the few huge ones that language models have; eight would not.
float round_to_shorts(float* row, int count) {
  Vec top = {}, total = {};
  for (int i = 0; i < count; i += kLanes) {
    Vec size = max(load(row + i), -load(row + i));
    top = max(top, size), total += size;
  }
  const float most_total = 0.99f * INT32_MAX / 127 - count;  // rounding adds to each
  const float scale = std::max({lane_sum(total) / most_total, lane_max(top) / 32766, 1e-30f});  // NaN stays
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  auto rounded = [&](Words bits) { return (Words)fma((Vec)bits, splat(1 / scale), splat(12582912.0f)); };
  join_pairs(row, count / 2, [&](Words low, Words high) { return (rounded(low) & 0xffffu) | rounded(high) << 16; });
  return scale;
}

// Writes one row as `multiply` reads it. For int8 weights, its scale follows the 2 * depth words.
void prepare(const PackedMatrix& matrix, const NormWeights& norm, const float* row, float* prepared) {
  const int end = prepared_floats(matrix.inputs);
  for (int i = end - 32; i < end; i += kLanes) store(prepared + i, Vec{});  // the partners of the last inputs
  if (norm.scale)
    normalize(norm, row, matrix.inputs, prepared);
  else
    for (int i = 0; i < matrix.inputs; i += kLanes) store(prepared + i, load_some(row + i, matrix.inputs - i));
  if (matrix.storage == Storage::kInt8)
    prepared[2 * matrix.depth] = round_to_shorts(prepared, 4 * matrix.depth);
  else if (kHasPairDot && matrix.storage == Storage::kBfloat16)
    join_pairs(prepared, matrix.depth, pair<Words>);
}

using PanelRow = Vec[kPanelVectors];

// The outputs lie a row apart, often in another core's cache: fetch them while the tile works.
INLINE void fetch_outputs(const Product& product, int panel, int first_row, int rows) {
  const int columns = product.matrix.gated ? kPanelColumns / 2 : kPanelColumns;
  for (int r = first_row; r < first_row + rows; ++r)
    for (int column = 0; column < columns; column += 16)
      __builtin_prefetch(product.output(r) + panel * columns + column, 1);
}

// Each stage is a short loop of its own over the tile, so that the rows' long chains of work overlap.
void finish(const Product& product, int panel, int first_row, int rows, PanelRow* sums) {
  const PackedMatrix matrix = product.matrix;
  const int span = matrix.gated ? 2 : 1;  // vectors of sums behind one vector of outputs
  float* y[kTileRows];
  for (int r = 0; r < rows; ++r) y[r] = product.output(first_row + r);
  for (int r = 0; matrix.scales && r < rows; ++r) {
    const float scale = product.x[(first_row + r) * product.x_stride + 2 * matrix.depth];
    UNROLL for (int v = 0; v < kPanelVectors; ++v)
      sums[r][v] = __builtin_convertvector((Ints)sums[r][v], Vec) * scale * load(matrix.scales + panel * kPanelColumns + v * kLanes);
  }
  for (int v = 0; matrix.bias && v < kPanelVectors; ++v)
    for (int r = 0; r < rows; ++r) sums[r][v] += load(matrix.bias + panel * kPanelColumns + v * kLanes);
  for (int v = 0; v < kPanelVectors; v += span) {
    const int column = (panel * kPanelColumns + v * kLanes) >> (span - 1), left = matrix.outputs - column;
    if (left <= 0) return;
    activate(matrix.activation, &sums[0][v], rows, kPanelVectors);
    for (int r = 0; matrix.activation == Activation::kSwigluOai && matrix.gated && r < rows; ++r)
      sums[r][v + 1] = max(splat(-7), min(splat(7), sums[r][v + 1])) + 1.0f;
    for (int r = 0; matrix.gated && r < rows; ++r) sums[r][v] *= sums[r][v + 1];
    for (int r = 0; product.add && r < rows; ++r) sums[r][v] += load_some(y[r] + column, left);
    for (int r = 0; r < rows; ++r) store_some(y[r] + column, left, sums[r][v]);
  }
}

template <Format format, int Rows>
__attribute__((noinline)) void panel_tile(const float* x, size_t x_stride, const Word* w, int depth,
                                          const Ahead& ahead, PanelRow* out) {
  Vec sums[Rows][kPanelVectors] = {};
  accumulate<format>(sums, x, x_stride, w, kPanelColumns, depth, ahead);
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < kPanelVectors; ++v) out[r][v] = sums[r][v];
}

void multiply(const Product& product, int panel, int first_row, int rows) {
  const int depth = product.matrix.depth, tiles = ceil_div(rows, kTileRows);
  const size_t panel_words = size_t(depth) * kPanelColumns, step = sizeof(PanelRow) / tiles;
  const size_t share = panel_words * sizeof(Word) / tiles;
  const Word* w = product.matrix.words + panel * panel_words;
  const int fewest = rows / tiles, larger_tiles = rows % tiles;
  for (int tile = 0, row = first_row; tile < tiles; ++tile) {
    // A lone tile waits for memory, and fetches just ahead of itself. Several tiles each fetch
    // their share of the next panel, so that memory and arithmetic overlap.
    size_t lead = tiles == 1 ? kFetchDistance : panel_words * sizeof(Word) + tile * share;
    Ahead ahead{reinterpret_cast<const char*>(w) + lead, step, step / ceil_div(sizeof(PanelRow), 64)};
    int count = fewest + (tile < larger_tiles);
    const float* x = product.x + row * product.x_stride;
    PanelRow sums[kTileRows];
    fetch_outputs(product, panel, row, count);
    with_rows(count, [&](auto Rows) {
      with_format(product.matrix.storage, [&](auto format) {
        panel_tile<format, decltype(Rows)::value>(x, product.x_stride, w, depth, ahead, sums);
      });
    });
    finish(product, panel, row, count, sums);
    row += count;
  }
}

}  // namespace
}  // namespace nemo
