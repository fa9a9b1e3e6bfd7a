// How a matrix and its inputs lie in memory.
//
// A panel is a few vectors of columns, and a step is one word of each of its columns. A panel is stored as chunks of
// up to kChunkSteps steps, each with a header. A product unpacks a chunk once, and passes all its rows over it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace nemo {

using Word = uint32_t;  // one float32, two bfloat16, or four bytes

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int kChunkSteps = 64;
constexpr int kChunkGroups = 16;  // at most
constexpr int kUnitVectors = 4;   // unpacked vectors that are packed together

// kPacked12 is bfloat16 without loss in 12 bits. The kinds from kFp8 on are those of storage/quantized.py.
enum class Storage { kFloat32, kBfloat16, kPacked12, kFp8, kInt8, kInt6, kInt4, kFp4 };

// These unpack to unsigned bytes, and their inputs are rounded to signed ones.
constexpr bool is_integer(Storage storage) { return storage >= Storage::kInt8; }
constexpr int inputs_in_step(Storage storage) { return storage == Storage::kFloat32 ? 1 : is_integer(storage) ? 4 : 2; }

constexpr int packed_unit_vectors(Storage storage) {
  if (storage == Storage::kPacked12 || storage == Storage::kInt6) return 3;
  return storage == Storage::kFp8 || storage == Storage::kInt4 || storage == Storage::kFp4 ? 2 : 4;
}

// The unsigned byte that stands for 0. An fp4 value is doubled, which makes it an integer.
constexpr int zero_byte(Storage storage) {
  return storage == Storage::kInt8 ? 128 : storage == Storage::kInt6 ? 32 : storage == Storage::kInt4 ? 8 : 12;
}

// In a gated matrix, a vector of gate columns and the matching vector of up columns alternate.
struct Layout {
  Storage storage;
  bool rounds_inputs;  // to bfloat16, where the processor multiplies pairs of them. Otherwise the bits are kFloat32's.
  int inputs, outputs;
  bool gated;
  int scale_group;  // inputs that share a scale in the header; 0: it has none
  bool half_scales, has_offsets;
  int lanes, panel_columns;

  // Inputs whose products are summed before they are scaled; 0: all. Integer inputs share a scale in such a group.
  int group() const { return is_integer(storage) ? std::min(scale_group ? scale_group : 64, 64) : scale_group; }
  int depth() const { return round_up(ceil_div(inputs, inputs_in_step(storage)), std::max(4, group() / inputs_in_step(storage))); }
  int panels() const { return ceil_div(gated ? 2 * round_up(outputs, lanes) : outputs, panel_columns); }
  int chunks() const { return ceil_div(depth(), kChunkSteps); }
  int scale_groups(int steps) const { return scale_group ? ceil_div(steps * inputs_in_step(storage), scale_group) : 0; }

  // With groups: [groups][columns] of scales, then of float32 offsets. For kPacked12: a vector of bases, and `Escapes`.
  size_t header_words(int steps) const {
    if (storage == Storage::kPacked12) return round_up(lanes + 4, 16);
    return size_t(scale_groups(steps)) * panel_columns * ((half_scales ? 1 : 2) + 2 * has_offsets) / 2;
  }
  size_t chunk_words(int steps) const {
    return header_words(steps) + size_t(steps) * panel_columns / kUnitVectors * packed_unit_vectors(storage);
  }
  size_t panel_words() const { return (chunks() - 1) * chunk_words(kChunkSteps) + chunk_words(depth() - (chunks() - 1) * kChunkSteps); }

  // The row of the checkpoint's matrix that a packed column holds, or -1 for padding.
  int source_row(int column) const {
    const int output = gated ? column / (2 * lanes) * lanes + column % lanes : column;
    return output >= outputs ? -1 : gated && column / lanes % 2 ? outputs + output : output;
  }
};

// The units of a kPacked12 chunk that hold a weight which 12 bits cannot, and where in its panel's list they begin.
struct Escapes {
  uint64_t units, first;
};

struct PackedWeights : Layout {
  Word* words = nullptr;            // [panels][panel words]
  std::vector<float> bias, scales;  // of each packed column, or empty
  std::vector<int32_t> order;       // the input that each packed one is, or empty
  std::vector<std::vector<Word>> escapes;  // for each panel: a vector for each such unit, with its missing bits
};

// A matrix as the checkpoint has it.
struct SourceMatrix {
  const char* values;  // rows of float32, of bfloat16, or of one byte for each code
  size_t row_bytes;
  const char* scales;    // [rows][inputs / scale_group]: float16 or float32
  const float* offsets;  // likewise, or null
  bool narrows;          // the values are float32, and are stored as bfloat16
};

enum class Activation { kNone, kGelu, kGeluTanh, kGeluSigmoid, kRelu, kSquaredRelu, kSilu, kSwigluOai };

// A linear layer. Its weights may be packed anew between steps, in any storage.
struct PackedMatrix {
  const PackedWeights* weights;
  int inputs, outputs, panels;
  Activation activation;
};

constexpr int kRanksAtOnce = 8;

// What a LoRA adapter adds to a matrix: `up` times `down`. Each holds pairs of vectors, which are float32, or with
// `halves` the low and the high bfloat16 of one vector of words.
struct LowRank {
  const Word* down;       // [rank / kRanksAtOnce][pairs of vectors of inputs][kRanksAtOnce]
  const Word* up;         // [panels][span / 2][a panel's vectors], with a pair for two places in the rank
  const int32_t* firsts;  // a vector of packed columns uses only `span` of the rank, from here on
  int inputs, rank, span;
  bool halves;
};

// One row's term, or none.
struct RowTerm {
  const LowRank* term;
  float* shrunk;  // `down` times the row
};

struct Product {
  PackedMatrix matrix;
  const float* x;  // [chunks][rows][a record, as `prepare` leaves it]
  int rows;
  float* y;  // [rows][outputs]
  bool add;  // add to y, instead of replacing it
  const int* y_rows = nullptr;  // the row of y for each row of x; null: the same
  const RowTerm* terms = nullptr;  // for each row of y, or null; they are added before the activation

  size_t y_row(int row) const { return y_rows ? y_rows[row] : row; }
  float* output(int row) const { return y + y_row(row) * matrix.outputs; }
};

}  // namespace nemo
