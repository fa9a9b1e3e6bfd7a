// What one instruction set provides: single-threaded pieces of work on plain records.
//
// Every piece computes whole outputs, in an order that follows from the model's shapes alone.
// However the pieces are cut and whichever thread runs them, a row gets the same bits.
#pragma once

#include "matrix.h"

namespace nemo {

constexpr int kBlockTokens = 32;  // tokens in a block of the KV cache
constexpr int kTileRows = 6;      // rows that share one pass over a panel, or over keys and values
constexpr int kTaskRows = 8 * kTileRows;
constexpr int kSpanKeys = 256;  // the softmax is updated after each such run of positions, counted from 0

struct NormWeights {
  const float* scale = nullptr;  // null: no norm
  const float* bias = nullptr;
  float epsilon = 0;
  bool centered = false;  // LayerNorm; otherwise RMSNorm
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
  // Where the processor multiplies pairs of bfloat16, a word of values holds one channel of two neighbouring tokens.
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

// One of a key-value head's queries.
struct QueryRow {
  int token, head;
};

// Up to kTaskRows queries that attend together, so that keys which several of them see are read from memory once.
struct AttentionTask {
  int kv_head, first, count;
};

// The step's queries, with each sequence's in order, and sequences that begin with the same block side by side.
struct AttentionPlan {
  std::vector<QueryRow> rows;
  std::vector<AttentionTask> tasks;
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
  void (*pack_panel)(PackedWeights&, const SourceMatrix&, int panel);
  void (*read_row)(const PackedWeights&, int output, float* row);
  size_t (*prepared_floats)(const Layout&);  // of one row
  void (*prepare)(const PackedWeights&, const NormWeights&, const float* row, int index, int rows, float* prepared, float* scratch);
  void (*multiply)(const Product&, int panel, int first_row, int rows, float* scratch);
  void (*shrink)(const LowRank&, const float* row, int first_rank, float* shrunk);
  void (*cache_token)(const PagedAttention&, int token, TokenPlace);
  void (*attend)(const PagedAttention&, const TokenPlace* places, const QueryRow* rows, AttentionTask, float* scratch);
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
constexpr size_t prepare_scratch(int inputs) { return round_up(2 * inputs, 16); }
constexpr int kSumChunk = 256;
constexpr size_t attend_scratch(int head_size) { return kTaskRows * 2 * round_up(head_size, 32); }
constexpr size_t sample_scratch(int count) { return 4 * round_up(count, kSumChunk); }

// A build holds the portable path, and each other one that its compiler could make.
extern const Path portable, avx2, avx512, avx512_bf16;

}  // namespace nemo
