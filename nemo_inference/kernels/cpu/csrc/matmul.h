// Products with packed weights, with bias, activation and residual on the way out.
#pragma once

#include <algorithm>

#include "inputs.h"
#include "low_rank.h"

namespace nemo {
namespace {

using PanelRow = Vec[kPanelVectors];

// The outputs lie a row apart, often in another core's cache: fetch them while the tile works.
INLINE void fetch_outputs(const Product& product, int panel, int first_row, int rows) {
  const int columns = product.matrix.weights->gated ? kPanelColumns / 2 : kPanelColumns;
  for (int r = first_row; r < first_row + rows; ++r)
    for (int column = 0; column < columns; column += 16)
      __builtin_prefetch(product.output(r) + panel * columns + column, 1);
}

// Each stage is a short loop of its own over the tile, so that the rows' long chains of work overlap.
void finish(const Product& product, int panel, int first_row, int rows, PanelRow* sums) {
  const PackedWeights& weights = *product.matrix.weights;
  const Activation activation = product.matrix.activation;
  const bool gated = weights.gated;
  const int span = gated ? 2 : 1;  // vectors of sums behind one vector of outputs
  float* y[kTileRows];
  for (int r = 0; r < rows; ++r) y[r] = product.output(first_row + r);
  for (int v = 0; !weights.scales.empty() && v < kPanelVectors; ++v)
    for (int r = 0; r < rows; ++r) sums[r][v] *= load(&weights.scales[panel * kPanelColumns + v * kLanes]);
  for (int v = 0; !weights.bias.empty() && v < kPanelVectors; ++v)
    for (int r = 0; r < rows; ++r) sums[r][v] += load(&weights.bias[panel * kPanelColumns + v * kLanes]);
  if (product.terms) add_terms(product, panel, first_row, rows, sums);
  for (int v = 0; v < kPanelVectors; v += span) {
    const int column = (panel * kPanelColumns + v * kLanes) >> (span - 1), left = weights.outputs - column;
    if (left <= 0) return;
    activate(activation, &sums[0][v], rows, kPanelVectors);
    for (int r = 0; activation == Activation::kSwigluOai && gated && r < rows; ++r)
      sums[r][v + 1] = max(splat(-7), min(splat(7), sums[r][v + 1])) + 1.0f;
    for (int r = 0; gated && r < rows; ++r) sums[r][v] *= sums[r][v + 1];
    for (int r = 0; product.add && r < rows; ++r) sums[r][v] += load_some(y[r] + column, left);
    for (int r = 0; r < rows; ++r) store_some(y[r] + column, left, sums[r][v]);
  }
}

#define EACH_SUM UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < kPanelVectors; ++v)

// The steps of a chunk that is unpacked.
class ReadySteps {
 public:
  INLINE ReadySteps(const Chunk& chunk, Word*) : words_(chunk.words) {}

  template <Format format, int Rows>
  INLINE void add(Vec (&sums)[Rows][kPanelVectors], const float* x, int steps, Ahead ahead) {
    accumulate<format>(sums, x, record_words(format), words_, kPanelColumns, steps, ahead);
    words_ += steps * kPanelColumns;
  }

 private:
  const Word* words_;
};

// The steps of a chunk that its first tile unpacks on the way, with the instructions that the products leave idle.
template <Storage storage>
class PackedSteps : Unpacker<storage> {
 public:
  using Unpacker<storage>::Unpacker;

  template <Format format, int Rows>
  INLINE void add(Vec (&sums)[Rows][kPanelVectors], const float* x, int steps, Ahead ahead) {
    auto* next = static_cast<const char*>(ahead.from);
    if (steps <= 0) __builtin_unreachable();
    for (const float* end = x + steps; x < end; ++x, next += ahead.step) {
      UNROLL for (int line = 0; line <= this->kLines; ++line) __builtin_prefetch(next + line * ahead.gap);
      Unit columns;
      this->next(columns);
      EACH_SUM add_words<format>(sums[r][v], load<Word>(x + r * record_words(format)) + Words{}, columns[v]);
    }
  }
};

// The storage that is worth unpacking so, where a unit is one step.
constexpr Storage unpacked_in_tile(Format format) { return format == Format::kPairDot ? Storage::kPacked12 : Storage::kInt4; }

// Carries each sum on through a chunk.
template <Format format, int Rows, class Steps>
__attribute__((noinline)) void plain_tile(const float* x, const Chunk& chunk, Word* unpacked, const Ahead& ahead, PanelRow* totals) {
  Vec sums[Rows][kPanelVectors];
  EACH_SUM sums[r][v] = totals[r][v];
  Steps(chunk, unpacked).template add<format>(sums, x, chunk.steps, ahead);
  EACH_SUM totals[r][v] = sums[r][v];
}

template <Format format>
INLINE const InputGroups& groups_of(const float* x, int row) {
  return *reinterpret_cast<const InputGroups*>(x + row * record_words(format) + kChunkSteps * words_in_step(format));
}

// Sums each group of `steps` steps apart, and adds it times its scales. 2^`shift` groups share the weights' scale.
template <Format format, int Rows, class Steps, bool kScaled>
__attribute__((noinline)) void grouped_tile(const float* x, const Chunk chunk, Word* unpacked, int steps, int shift, Ahead ahead,
                                            PanelRow* totals) {
  Steps source(chunk, unpacked);
  for (int g = 0, at = 0; at < chunk.steps; ++g, at += steps) {
    Vec sums[Rows][kPanelVectors];
    EACH_SUM sums[r][v] = is_integer(format) ? (Vec)(groups_of<format>(x, r).starts[g] + Ints{}) : Vec{};
    source.template add<format>(sums, x + at * words_in_step(format), steps, ahead);
    ahead.from = static_cast<const char*>(ahead.from) + steps * ahead.step;
    const float* scales = kScaled ? chunk.scales + (g >> shift) * kPanelColumns : nullptr;
    asm("" : "+r"(totals));  // they stay in memory: there is no register to keep them in
    PanelRow column_scales;
    UNROLL for (int v = 0; kScaled && v < kPanelVectors; ++v) column_scales[v] = load(scales + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec row_scale = is_integer(format) ? splat(groups_of<format>(x, r).scales[g]) : Vec{};
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Vec& sum = sums[r][v];
        if constexpr (is_integer(format)) {
          sum = __builtin_convertvector((Ints)sum, Vec);
          sum = fma(kScaled ? sum * column_scales[v] : sum, row_scale, totals[r][v]);
        } else {
          sum = fma(sum, column_scales[v], totals[r][v]);
        }
        opaque(sum), totals[r][v] = sum;
      }
    }
  }
}

template <Format format, int Rows>
__attribute__((noinline)) void add_offsets(const float* x, const Chunk chunk, int steps, int shift, PanelRow* totals) {
  Vec sums[Rows][kPanelVectors];
  EACH_SUM sums[r][v] = totals[r][v];
  for (int g = 0; g * steps < chunk.steps; ++g)
    EACH_SUM add_product(sums[r][v], splat(groups_of<format>(x, r).sums[g]), load(chunk.offsets + (g >> shift) * kPanelColumns + v * kLanes));
  EACH_SUM totals[r][v] = sums[r][v];
}

template <Format format, int Rows, class Steps>
INLINE void multiply_tile(const float* x, const Chunk& chunk, Word* unpacked, int steps, int shift, const Ahead& ahead,
                          PanelRow* totals) {
  if constexpr (is_integer(format)) {
    (chunk.scales ? grouped_tile<format, Rows, Steps, true> : grouped_tile<format, Rows, Steps, false>)(x, chunk, unpacked, steps, shift, ahead, totals);
    if (chunk.offsets) add_offsets<format, Rows>(x, chunk, steps, shift, totals);
  } else {
    if constexpr (format != Format::kFloat32 && std::is_same_v<Steps, ReadySteps>)
      if (chunk.scales) return grouped_tile<format, Rows, Steps, true>(x, chunk, unpacked, steps, shift, ahead, totals);
    plain_tile<format, Rows, Steps>(x, chunk, unpacked, ahead, totals);
  }
}

#undef EACH_SUM

// While a chunk is unpacked and multiplied, the next is fetched, evenly over that time.
class Fetcher {
 public:
  // `cost` is that of all the work, in the units of `share`.
  Fetcher(const Word* next, size_t words, int cost)
      : next_(reinterpret_cast<const char*>(next)), bytes_per_cost_(float(words * sizeof(Word)) / cost) {}

  Ahead share(int cost, int steps, int lines) {
    const size_t step = bytes_per_cost_ * cost / steps + 1;
    const Ahead ahead{next_, step, step / lines};
    next_ += size_t(bytes_per_cost_ * cost);
    return ahead;
  }

 private:
  const char* next_;
  float bytes_per_cost_;
};

template <Format format>
void multiply_as(const Product& product, int panel, int first_row, int rows, PanelRow* totals) {
  constexpr bool kMayFuse = format == Format::kPairDot || format == Format::kByteDot;
  constexpr int kUnpackingCost = 3;  // in rows
  const PackedWeights& weights = *product.matrix.weights;
  const bool fused = kMayFuse && weights.storage == unpacked_in_tile(format);
  const int depth = weights.depth(), tiles = ceil_div(rows, kTileRows), fewest = rows / tiles, smaller_tiles = tiles - rows % tiles;
  const int group = weights.group(), shift = weights.scale_group ? __builtin_ctz(weights.scale_group / group) : 0;
  const int group_steps = group / inputs_in_step(weights.storage), unit_vectors = packed_unit_vectors(weights.storage);
  const int unpacking = unit_vectors < kUnitVectors && !fused ? kUnpackingCost : 0;
  const size_t chunk_words = weights.chunk_words(kChunkSteps);
  const Word* header = weights.words + panel * weights.panel_words();
  std::memset(totals, 0, rows * sizeof(PanelRow));
  ChunkMemory memory;
  for (int first = 0; first < depth; first += kChunkSteps, header += chunk_words) {
    const int steps = std::min(kChunkSteps, depth - first);
    const bool is_last = first + steps == depth;
    if (product.terms) fetch_terms(product, panel, first_row, rows, first / kChunkSteps, ceil_div(depth, kChunkSteps));
    Fetcher fetcher(header + chunk_words, is_last ? weights.chunk_words(steps) : chunk_words, unpacking + rows + tiles);
    Chunk chunk = open_chunk(weights, panel, header, steps, memory);
    if (unpacking) unpack(weights.storage, chunk, fetcher.share(unpacking, steps, ceil_div(unit_vectors * kPanelVectors * sizeof(Vec), 64 * kUnitVectors)), memory);
    const float* x = product.x + (size_t(first / kChunkSteps) * product.rows + first_row) * record_words(format);
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = fewest + (tile >= smaller_tiles);
      const Ahead ahead = fetcher.share(count + 1, steps, ceil_div(sizeof(PanelRow), 64));
      if (is_last) fetch_outputs(product, panel, first_row + row, count);
      with_rows(count, [&](auto Rows) {
        if constexpr (kMayFuse)
          if (fused && tile == 0) {
            multiply_tile<format, Rows, PackedSteps<unpacked_in_tile(format)>>(x, chunk, memory.words, group_steps, shift, ahead, totals);
            chunk.words = memory.words;
            return;
          }
        multiply_tile<format, Rows, ReadySteps>(x, chunk, nullptr, group_steps, shift, ahead, totals + row);
      });
      if (is_last) finish(product, panel, first_row + row, count, totals + row);
      row += count, x += count * record_words(format);
    }
  }
}

// `scratch` has room for `rows` rows of a panel.
void multiply(const Product& product, int panel, int first_row, int rows, float* scratch) {
  with_format(*product.matrix.weights, [&](auto format) {
    multiply_as<format>(product, panel, first_row, rows, reinterpret_cast<PanelRow*>(scratch));
  });
}

}  // namespace
}  // namespace nemo
