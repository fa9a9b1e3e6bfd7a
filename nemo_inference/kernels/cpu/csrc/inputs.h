// Writes a row of inputs as a product reads it: one record for each chunk of the matrix.
#pragma once

#include "pointwise.h"
#include "tile.h"

namespace nemo {
namespace {

constexpr bool is_integer(Format format) { return format == Format::kBytes || format == Format::kByteDot; }
constexpr int words_in_step(Format format) { return format == Format::kInputPairs || format == Format::kBytes ? 2 : 1; }

// What follows the steps in a record of integers. A group's scale comes from that group of that row alone.
struct InputGroups {
  float scales[kChunkGroups];
  int32_t starts[kChunkGroups];  // a sum that begins here cancels the weights' `zero_byte`
  float sums[kChunkGroups];      // of the rounded inputs, for the weights' offsets
};

constexpr int record_words(Format format) {
  return kChunkSteps * words_in_step(format) + (is_integer(format) ? sizeof(InputGroups) / sizeof(Word) : 0);
}

// The largest value of each group becomes 127. If that is not finite, neither is the scale.
template <Format format>
INLINE void round_to_bytes(const float* row, int steps, int group, int zero, float* record) {
  auto* groups = reinterpret_cast<InputGroups*>(record + kChunkSteps * words_in_step(format));
  alignas(64) int8_t unspread[4 * kChunkSteps];
  int8_t* bytes = format == Format::kByteDot ? reinterpret_cast<int8_t*>(record) : unspread;
  for (int g = 0, at = 0; at < 4 * steps; ++g, at += group) {
    auto larger = [](auto a, auto b) { return a > b ? a : b; };
    Ints top = Ints{} + (27 << 23), sum = {};  // 2^-100, so that the inverse is finite
    for (int i = at; i < at + group; i += kLanes) top = larger(top, load<Ints>(row + i) & 0x7fffffff);
    const int32_t bits = fold(top, larger);
    const float scale = load<float>(&bits) * (1.0f / 127), inverse = 1 / scale;
    for (int i = at; i < at + group; i += kLanes) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      const Ints rounded = (Ints)((Words)fma(load(row + i), splat(inverse), splat(12582912.0f)) << 24) >> 24;
      store(bytes + i, __builtin_convertvector(rounded, VectorOf<int8_t, kLanes>::Type)), sum += rounded;
    }
    const int32_t total = fold(sum, [](auto a, auto b) { return a + b; });
    groups->scales[g] = scale, groups->starts[g] = -zero * total, groups->sums[g] = scale * total;
  }
  for (int k = 0; format == Format::kBytes && k < steps; ++k) {
    const int16_t even_then_odd[] = {bytes[4 * k], bytes[4 * k + 2], bytes[4 * k + 1], bytes[4 * k + 3]};
    std::memcpy(record + 2 * k, even_then_odd, sizeof even_then_odd);
  }
}

size_t prepared_floats(const Layout& layout) {
  return with_format(layout, [&](auto format) { return size_t(layout.chunks()) * record_words(format); });
}

// Writes row `index` of `rows` into `prepared`, after its norm.
void prepare(const PackedWeights& weights, const NormWeights& norm, const float* row, int index, int rows, float* prepared,
             float* scratch) {
  const int inputs = weights.inputs, in_chunk = kChunkSteps * inputs_in_step(weights.storage), depth = weights.depth();
  if (norm.scale) normalize(norm, row, inputs, scratch), row = scratch;
  if (!weights.order.empty()) {
    for (int i = 0; i < inputs; ++i) scratch[inputs + i] = row[weights.order[i]];
    row = scratch + inputs;
  }
  with_format(weights, [&](auto format) {
    alignas(64) float padded[4 * kChunkSteps];
    for (int chunk = 0, left = inputs; chunk * kChunkSteps < depth; ++chunk, row += in_chunk, left -= in_chunk) {
      if (left < in_chunk) std::fill(std::copy_n(row, left, padded), padded + in_chunk, 0.0f), row = padded;
      float* record = prepared + (size_t(chunk) * rows + index) * record_words(format);
      const int steps = std::min(kChunkSteps, depth - chunk * kChunkSteps);
      if constexpr (is_integer(format))
        round_to_bytes<format>(row, steps, weights.group(), zero_byte(weights.storage), record);
      else if constexpr (format == Format::kPairDot)
        for (int k = 0; k < steps; k += kLanes) store(record + k, to_bfloat16(load(row + 2 * k), load(row + 2 * k + kLanes)));
      else
        std::copy_n(row, in_chunk, record);
    }
  });
}

}  // namespace
}  // namespace nemo
