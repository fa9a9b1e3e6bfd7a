// Products with packed weights: the norm on the way in; bias, activation and residual on the way out.
#pragma once

#include "pointwise.h"
#include "tile.h"

namespace nemo {
namespace {

constexpr int kPanelVectors = kAccumulators / kTileRows;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr size_t kFetchDistance = 4096;

// Writes one row as `multiply` reads it, in at most inputs + 1 floats.
void prepare(const Matrix& matrix, const Norm& norm, const float* row, float* prepared) {
  if (norm.scale)
    normalize(norm, row, matrix.inputs, prepared);
  else
    std::memcpy(prepared, row, matrix.inputs * sizeof(float));
  prepared[matrix.inputs] = 0;  // the partner of an odd last input
  if (!kHasPairDot || !matrix.bfloat16) return;
  using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
  int k = 0;
  for (Longs both; k + kLanes <= matrix.depth; k += kLanes) {
    std::memcpy(&both, prepared + 2 * k, sizeof both);
    store(prepared + k, pair(__builtin_convertvector(both, Words), __builtin_convertvector(both >> 32, Words)));
  }
  for (; k < matrix.depth; ++k) store(prepared + k, pair(load<Word>(prepared + 2 * k), load<Word>(prepared + 2 * k + 1)));
}

using PanelRow = Vec[kPanelVectors];

// The outputs lie a row apart, often in another core's cache: fetch them while the tile works.
INLINE void fetch_outputs(const Product& product, int panel, int first_row, int rows) {
  const int columns = product.matrix.gated ? kPanelColumns / 2 : kPanelColumns;
  for (int r = first_row; r < first_row + rows; ++r)
    for (int column = 0; column < columns; column += 16)
      __builtin_prefetch(product.y + size_t(r) * product.matrix.outputs + panel * columns + column, 1);
}

// Each stage is a short loop of its own over the tile, so that the rows' long chains of work overlap.
void finish(const Product& product, int panel, int first_row, int rows, PanelRow* sums) {
  const Matrix matrix = product.matrix;
  const int span = matrix.gated ? 2 : 1;  // vectors of sums behind one vector of outputs
  for (int v = 0; matrix.bias && v < kPanelVectors; ++v)
    for (int r = 0; r < rows; ++r) sums[r][v] += load(matrix.bias + panel * kPanelColumns + v * kLanes);
  for (int v = 0; v < kPanelVectors; v += span) {
    const int column = (panel * kPanelColumns + v * kLanes) >> (span - 1), left = matrix.outputs - column;
    if (left <= 0) return;
    activate(matrix.activation, &sums[0][v], rows, kPanelVectors);
    for (int r = 0; matrix.gated && r < rows; ++r) sums[r][v] *= sums[r][v + 1];
    float* y = product.y + size_t(first_row) * matrix.outputs + column;
    for (int r = 0; product.add && r < rows; ++r) sums[r][v] += load_some(y + size_t(r) * matrix.outputs, left);
    for (int r = 0; r < rows; ++r) store_some(y + size_t(r) * matrix.outputs, left, sums[r][v]);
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
  constexpr Format kBfloat16 = kHasPairDot ? Format::kPairDot : Format::kInputPairs;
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
      auto run = product.matrix.bfloat16 ? panel_tile<kBfloat16, Rows> : panel_tile<Format::kFloat32, Rows>;
      run(x, product.x_stride, w, depth, ahead, sums);
    });
    finish(product, panel, row, count, sums);
    row += count;
  }
}

}  // namespace
}  // namespace nemo
