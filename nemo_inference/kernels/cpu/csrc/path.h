// What one instruction set provides: single-threaded pieces of work on plain records.
//
// Every piece computes whole outputs, in an order that follows from the model's shapes alone.
// However the pieces are cut and whichever thread runs them, a row gets the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nemo {

using Word = uint32_t;  // one float32, two bfloat16, or four int8

constexpr int kBlockTokens = 32;  // tokens in a block of the KV cache
constexpr int kTileRows = 6;      // rows that share one pass over a panel, or over keys and values

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class Activation { kNone, kGelu, kGeluTanh, kGeluSigmoid, kRelu, kSquaredRelu, kSilu, kSwigluOai };

struct NormWeights {
  const float* scale = nullptr;  // null: no norm
  const float* bias = nullptr;
  float epsilon = 0;
  bool centered = false;  // LayerNorm; otherwise RMSNorm
};

// kWidened holds bfloat16, and on every path gives the bits of kFloat32.
enum class Storage { kFloat32, kWidened, kBfloat16, kInt8 };

constexpr int inputs_in_word(Storage storage) { return storage == Storage::kFloat32 ? 1 : storage == Storage::kInt8 ? 4 : 2; }

// A linear layer. A word holds neighbouring inputs of one column; four int8 are in the order 0, 2, 1, 3.
// In a gated matrix, a vector of gate columns and the matching vector of up columns alternate.
struct PackedMatrix {
  const Word* words;  // [panels][depth][panel columns]
  const float* bias;  // [panels][panel columns], or null
  const float* scales;  // likewise: what an int8 of 1 stands for in each column
  int panels, depth, inputs, outputs;
  Storage storage;
  bool gated;
  Activation activation;
};

struct Product {
  PackedMatrix matrix;
  const float* x;  // rows as `prepare` leaves them
  size_t x_stride;
  float* y;  // [rows][outputs]
  bool add;  // add to y, instead of replacing it
  const int* y_rows = nullptr;  // the row of y for each row of x; null: the same

  float* output(int row) const { return y + size_t(y_rows ? y_rows[row] : row) * matrix.outputs; }
};

// One layer's attention over one step.
struct PagedAttention {
  int kv_heads, queries_per_kv, head_size;
  int window;   // 0: unlimited
  float scale;  // multiplies the scores
  float soft_cap;      // 0: none
  const float* sinks;  // [kv_heads][queries per kv], or null
  float scaling_beta;  // with a period, a query is multiplied by 1 + beta * log(1 + position / period)
  int scaling_period;
  int latent_size;  // if not 0, the value is so many of the key's last channels, and qkv has no value
  NormWeights query_norm, key_norm, value_norm;
  int rotary_pairs;
  bool interleaved;
  const float* cos_sin;  // [tokens][cos, sin][rotary pairs]
  float* qkv;          // [tokens][kv_heads][queries per kv + key + value][head size]
  float* out;          // [tokens][kv_heads][queries per kv][value size]

  // In a block, each key-value head has keys [key depth][block tokens], then values [block tokens][value words].
  Word* cache;
  size_t block_stride;
  int group, groups;  // its cache group, and how many the model has
  int key_depth, value_words;
  bool bfloat16;

  int block(const int32_t* table, int index) const { return table[index * groups + group]; }
  int value_size() const { return latent_size ? latent_size : head_size; }
  int heads_per_kv() const { return queries_per_kv + (latent_size ? 1 : 2); }
  size_t block_words() const { return size_t(kv_heads) * kBlockTokens * (key_depth + value_words); }
};

// Where a token of the step stands in its sequence.
struct TokenPlace {
  int position;
  const int32_t* blocks;  // its sequence's table, with the cache groups interleaved
};

// Up to kTileRows queries of one key-value head and one sequence, numbered token * queries per kv + head.
struct QueryTile {
  int kv_head, first, count;
};

// One recurrent layer over one step. `Recurrence` in kernels/ops.py says what it computes.
struct RecurrentLayer {
  bool is_delta;
  int heads, groups, key_size, head_size, conv_size;
  int width, conv_at, gate_at, dt_at, beta_at;     // the input's columns, and where its parts begin
  int channels, query_at, key_at, value_at;        // likewise, of the convolution
  const float *taps, *conv_bias, *dt_bias, *a_log, *skip, *norm;
  float epsilon;
  const float* input;
  float *convolved, *out;

  // A slot has the convolution's last inputs, and then each head's state in strips of [key size][up to 4 vectors].
  float* states;
  size_t slot_stride, history_floats, head_floats;
};

// A sequence's part of a step, and its `StateSlots` from step.py.
struct StateRow {
  int first_token, tokens;
  int source, target, snapshot;  // -1: none
  int cut;                       // the snapshot follows so many of these tokens
};

struct DrawSettings {
  double temperature, top_k, top_p, min_p, uniform;
};

struct Path {
  const char* name;
  int lanes, panel_columns;
  void (*normalize)(const NormWeights&, const float* row, int count, float* out);
  void (*scale)(float* row, int count, float factor, float soft_cap);
  void (*add_scaled)(const float* row, int count, float factor, float* sums);
  void (*prepare)(const PackedMatrix&, const NormWeights&, const float* row, float* prepared);
  void (*multiply)(const Product&, int panel, int first_row, int rows);
  void (*cache_token)(const PagedAttention&, int token, TokenPlace);
  void (*attend)(const PagedAttention&, const TokenPlace* places, QueryTile, float* scratch);
  void (*gate)(const float* gates, int count, float* row);
  void (*convolve)(const RecurrentLayer&, const StateRow&, int token);
  void (*scan)(const RecurrentLayer&, const StateRow&, int head);
  void (*gated_norm)(const RecurrentLayer&, int token);
  void (*log_softmax)(const float* logits, int count, float* out);
  int (*sample)(const float* logits, int count, const DrawSettings&, float* scratch);
  Word (*read_through)(const Word* words, size_t count);
  int64_t (*keep_multiplying)(Storage, int rounds);
};

// Floats of memory that `prepare`, `attend` and `sample` need.
constexpr size_t prepared_floats(int inputs) { return round_up(inputs + 1, 32); }
constexpr int kSumChunk = 256;
constexpr size_t attend_scratch(int head_size, int length) {
  return kTileRows * (2 * round_up(head_size, 32) + round_up(length, kBlockTokens) + 16);
}
constexpr size_t sample_scratch(int count) { return 4 * round_up(count, kSumChunk); }

// A build holds the portable path, and each other one that its compiler could make.
extern const Path portable, avx2, avx512, avx512_bf16;

}  // namespace nemo
