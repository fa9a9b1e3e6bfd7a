// Runs a list of ops on numbered buffers. `kernels/ops.py` says what each op computes.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <stdexcept>
#include <type_traits>
#include <variant>

#include "machine.h"

namespace nemo {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// A float32 matrix with one row for each token.
struct Rows {
  float* data = nullptr;
  int count = 0, width = 0;
};

// The sequences of one step. What several layers' attention can share is worked out when the first asks for it.
class StepPlan {
 public:
  Word* cache = nullptr;
  size_t block_stride = 0;
  int longest = 0;
  std::vector<TokenPlace> places;
  std::vector<int32_t> wanted;

  void add_sequence(int start, int length, const int32_t* blocks) {
    for (int position = start; position < length; ++position) places.push_back({position, blocks});
    ends_.push_back(places.size());
    longest = std::max(longest, length);
  }

  const std::vector<QueryTile>& tiles(int kv_heads, int queries_per_kv) {
    auto [entry, is_new] = tiles_.try_emplace({kv_heads, queries_per_kv});
    for (size_t row = 0; is_new && row < ends_.size(); ++row) {
      int begin = (row ? ends_[row - 1] : 0) * queries_per_kv, end = ends_[row] * queries_per_kv;
      for (int kv_head = 0; kv_head < kv_heads; ++kv_head)
        for (int first = begin; first < end; first += kTileRows)
          entry->second.push_back({kv_head, first, std::min(kTileRows, end - first)});
    }
    return entry->second;
  }

  // The angle is rounded to float32 first, as it was when the models were trained.
  const float* cos_sin(const std::vector<float>& frequencies) {
    auto [entry, is_new] = cos_sin_.try_emplace(frequencies);
    for (size_t token = 0; is_new && token < places.size(); ++token) {
      int position = places[token].position;
      for (float frequency : frequencies) entry->second.push_back(std::cos(double(position * frequency)));
      for (float frequency : frequencies) entry->second.push_back(std::sin(double(position * frequency)));
    }
    return entry->second.data();
  }

 private:
  std::vector<int> ends_;  // of each sequence's tokens
  std::map<std::pair<int, int>, std::vector<QueryTile>> tiles_;
  std::map<std::vector<float>, std::vector<float>> cos_sin_;
};

struct NormOp {
  NormWeights norm;
  int width;
};
struct LinearOp {
  PackedMatrix matrix;
  NormWeights norm;
  bool accumulate;
};
struct AttentionOp {
  PagedAttention attention;  // without the pointers that change from step to step
  std::vector<float> frequencies;
  size_t cache_offset;  // in words, within each block
};
struct AllReduceOp {
  std::function<void(Rows)> reduce;
};
struct AddOp {};
struct SelectOp {};

struct Buffer {
  Rows rows;
  Scratch memory;

  // For an op that replaces what the buffer holds.
  float* renew(int count, int width) {
    rows = {memory.reserve(size_t(count) * width), count, width};
    return rows.data;
  }

  // For an op that adds to it.
  float* existing(int count, int width) {
    require(rows.data && rows.count == count && rows.width == width, "an op adds to a buffer of another shape");
    return rows.data;
  }
};

class OpList {
 public:
  explicit OpList(Machine& machine) : machine(machine), buffers_(1) {}
  OpList(const OpList&) = delete;

  Machine& machine;

  template <class Op>
  void append(int input, int output, Op op) {
    require(input >= 0 && input < int(buffers_.size()) && output >= 0, "an op reads a buffer that none has written");
    require((input == output) == std::is_same_v<Op, AllReduceOp>, "only an all-reduce works in place");
    buffers_.resize(std::max<size_t>(buffers_.size(), output + 1));
    ops_.push_back({input, output, std::move(op)});
  }

  // Buffer 0 is the caller's `input`.
  void run(Rows input, StepPlan& plan) {
    for (Buffer& buffer : buffers_) buffer.rows = {};
    buffers_[0].rows = input;
    for (const Entry& entry : ops_)
      std::visit([&](auto& op) { apply(op, buffers_[entry.input].rows, buffers_[entry.output], plan); }, entry.op);
  }

  Buffer& buffer(int number) { return buffers_.at(number); }

 private:
  struct Entry {
    int input, output;
    std::variant<NormOp, LinearOp, AttentionOp, AllReduceOp, AddOp, SelectOp> op;
  };

  void apply(const NormOp& op, Rows x, Buffer& y, StepPlan&) {
    require(x.width == op.width, "a norm has the wrong width");
    machine.normalize(op.norm, x.data, x.count, x.width, y.renew(x.count, x.width));
  }

  void apply(const LinearOp& op, Rows x, Buffer& y, StepPlan&) {
    require(x.width == op.matrix.inputs, "a matrix has the wrong width");
    float* out = op.accumulate ? y.existing(x.count, op.matrix.outputs) : y.renew(x.count, op.matrix.outputs);
    machine.linear(op.matrix, op.norm, x.data, x.count, out, op.accumulate);
  }

  void apply(const AttentionOp& op, Rows x, Buffer& y, StepPlan& plan) {
    PagedAttention a = op.attention;
    require(x.count == int(plan.places.size()), "the batch is for other tokens");
    require(x.width == a.kv_heads * (a.queries_per_kv + 2) * a.head_size, "the weights are for other heads");
    require(op.cache_offset + a.block_words() <= plan.block_stride, "the cache has no such layer");
    a.qkv = x.data, a.out = y.renew(x.count, a.kv_heads * a.queries_per_kv * a.head_size);
    a.cache = plan.cache + op.cache_offset, a.block_stride = plan.block_stride;
    a.cos_sin = plan.cos_sin(op.frequencies);
    machine.attention(a, plan.places, plan.tiles(a.kv_heads, a.queries_per_kv), plan.longest);
  }

  void apply(const AllReduceOp& op, Rows x, Buffer&, StepPlan&) { op.reduce(x); }

  void apply(const AddOp&, Rows x, Buffer& y, StepPlan&) {
    machine.add(x.data, x.count, x.width, y.existing(x.count, x.width));
  }

  void apply(const SelectOp&, Rows x, Buffer& y, StepPlan& plan) {
    float* out = y.renew(plan.wanted.size(), x.width);
    for (int token : plan.wanted) {
      require(token >= 0 && token < x.count, "a wanted token is outside the batch");
      out = std::copy_n(x.data + size_t(token) * x.width, x.width, out);
    }
  }

  std::vector<Entry> ops_;
  std::vector<Buffer> buffers_;
};

}  // namespace nemo
