// Lays a checkpoint's matrix out as matrix.h describes, one panel at a time.
#pragma once

#include "unpacking.h"

namespace nemo {
namespace {

// Two vectors of float32 as bfloat16, as torch rounds them: unlike `to_bfloat16`, it keeps denormal numbers and NaN.
INLINE Words narrowed(const Words (&wide)[2]) {
  VectorOf<uint16_t, kLanes>::Type halves[2];
  UNROLL for (int n = 0; n < 2; ++n) {
    const Words w = wide[n], rounded = (Ints)(w & 0x7fffffff) > 0x7f800000 ? Words{} + 0x7fc00000 : w + 0x7fff + (w >> 16 & 1);
    halves[n] = __builtin_convertvector(rounded >> 16, VectorOf<uint16_t, kLanes>::Type);
  }
  return load<Words>(halves);
}

// Copies a chunk of each column's row into `to`, as [steps][panel columns]. What lies beyond the matrix is zero.
template <bool kNarrows>
INLINE void transpose(const PackedWeights& weights, const SourceMatrix& source, const int* rows, int first, int steps, Word* to) {
  const int64_t size = 4 / inputs_in_step(weights.storage) / (weights.storage == Storage::kFp8 ? 2 : 1);
  const int64_t start = first * inputs_in_step(weights.storage) * size, wanted = steps * inputs_in_step(weights.storage) * size;
  const int64_t bytes = std::clamp<int64_t>(weights.inputs * size - start, 0, wanted);
  for (int column = 0; column < kPanelColumns; column += kLanes)
    for (int step = 0; step < steps; step += kLanes) {
      Words square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int row = rows[column + i];
        const int64_t at = step * (wanted / steps), left = row < 0 ? 0 : std::max<int64_t>(0, bytes - at);
        const char* from = source.values + std::max(0, row) * source.row_bytes + ((start + at) << kNarrows);
        Words read[1 + kNarrows];
        UNROLL for (int n = 0; n <= kNarrows; ++n) __builtin_prefetch(from + (2 * wanted << kNarrows) + n * sizeof(Words));
        if (left >= int64_t(sizeof(Words))) {
          UNROLL for (int n = 0; n <= kNarrows; ++n) read[n] = load<Words>(from + n * sizeof(Words));
        } else {
          Words some[1 + kNarrows] = {};
          std::memcpy(some, from, left << kNarrows);
          UNROLL for (int n = 0; n <= kNarrows; ++n) read[n] = some[n];
        }
        if constexpr (kNarrows)
          square[i] = narrowed(read);
        else
          square[i] = read[0];
        if (weights.storage == Storage::kFp8) square[i] = spread_bytes(square[i]);
      }
      transpose_square(square);
      for (int i = 0; i < kLanes; ++i) store(to + (step + i) * kPanelColumns + column, square[i]);
    }
}

// For each column, one byte: the exponent that lies 15 below the largest in the chunk.
INLINE Words lowest_exponents(const Word* words, int steps) {
  Words bases = {};
  for (int v = 0; v < kPanelVectors; ++v) {
    Shorts top = Shorts{} + (15 << 7);
    for (int step = 0; step < steps; ++step) {
      const Shorts size = load<Shorts>(words + step * kPanelColumns + v * kLanes) & 0x7fff;
      top = size > top ? size : top;
    }
    const Words low = (Words)top >> 7 & 0xff, high = (Words)top >> 23;
    bases |= ((low > high ? low : high) - 15) << 8 * v;
  }
  return bases;
}

INLINE void pack_12_bits(const Word* words, int steps, Word* header, Word* to, std::vector<Word>& list) {
  const Words bases = lowest_exponents(words, steps);
  Escapes escapes{0, list.size()};
  for (int unit = 0; unit < steps * kPanelColumns / kUnitWords; ++unit, words += kUnitWords, to += 3 * kLanes) {
    Unit rest;
    Words missing = {};
    UNROLL for (int v = 0; v < kUnitVectors; ++v) {
      rest[v] = (Words)(load<UnsignedShorts>(words + v * kLanes) - (UnsignedShorts)base_of(bases, v));
      missing |= (rest[v] >> 11 & 0x000f000f) << 4 * v;
    }
    const Words fourth[] = {rest[3] << 11, rest[3] << 7, merge(0x38003800, rest[3] << 3, rest[3] >> 1)};
    UNROLL for (int v = 0; v < 3; ++v) store(to + v * kLanes, merge(kKeptBits, rest[v], fourth[v]));
    if (!any(missing != 0)) continue;
    escapes.units |= uint64_t(1) << unit;
    list.resize(list.size() + kLanes);
    store(&list[list.size() - kLanes], missing);
  }
  store(header, bases), store(header + kLanes, escapes);
}

INLINE void pack_units(Storage storage, const Word* words, int steps, Word* to) {
  const uint8_t zero = is_integer(storage) && storage != Storage::kFp4 ? zero_byte(storage) : 0;
  for (const Word* end = words + steps * kPanelColumns; words < end; words += kUnitWords, to += packed_unit_vectors(storage) * kLanes) {
    Unit u;
    UNROLL for (int v = 0; v < kUnitVectors; ++v) u[v] = (Words)(load<Bytes>(words + v * kLanes) + zero);
    if (storage == Storage::kInt6)
      UNROLL for (int v = 0; v < 3; ++v) store(to + v * kLanes, merge(0x3f3f3f3f, u[v], u[3] << (6 - 2 * v)));
    else if (storage == Storage::kFp8)
      store(to, u[0] | u[1] << 8), store(to + kLanes, u[2] | u[3] << 8);
    else if (packed_unit_vectors(storage) == 2)
      UNROLL for (int v = 0; v < 2; ++v) store(to + v * kLanes, merge(0x0f0f0f0f, u[2 * v], u[2 * v + 1] << 4));
    else
      UNROLL for (int v = 0; v < kUnitVectors; ++v) store(to + v * kLanes, u[v]);
  }
}

// Copies `groups` values from the `first` of each column's row, as [groups][panel columns].
template <class T>
char* pack_scales(const void* from, int per_row, const int* rows, int first, int groups, char* to) {
  for (int group = first; group < first + groups; ++group)
    for (int column = 0; column < kPanelColumns; ++column, to += sizeof(T))
      store(to, rows[column] < 0 || group >= per_row ? T{} : static_cast<const T*>(from)[size_t(rows[column]) * per_row + group]);
  return to;
}

void pack_panel(PackedWeights& weights, const SourceMatrix& source, int panel) {
  int rows[kPanelColumns];
  for (int column = 0; column < kPanelColumns; ++column) rows[column] = weights.source_row(panel * kPanelColumns + column);
  Word* header = weights.words + panel * weights.panel_words();
  ChunkMemory memory;
  for (int first = 0, depth = weights.depth(); first < depth; first += kChunkSteps, header += weights.chunk_words(kChunkSteps)) {
    const int steps = std::min(kChunkSteps, depth - first);
    Word* to = header + weights.header_words(steps);
    source.narrows ? transpose<true>(weights, source, rows, first, steps, memory.words)
                   : transpose<false>(weights, source, rows, first, steps, memory.words);
    if (weights.storage == Storage::kPacked12)
      pack_12_bits(memory.words, steps, header, to, weights.escapes[panel]);
    else
      pack_units(weights.storage, memory.words, steps, to);
    if (!weights.scale_group) continue;
    const int per_row = ceil_div(weights.inputs, weights.scale_group), begin = weights.scale_groups(first), groups = weights.scale_groups(steps);
    char* at = reinterpret_cast<char*>(header);
    at = (weights.half_scales ? pack_scales<uint16_t> : pack_scales<float>)(source.scales, per_row, rows, begin, groups, at);
    if (weights.has_offsets) pack_scales<float>(source.offsets, per_row, rows, begin, groups, at);
  }
}

}  // namespace
}  // namespace nemo
