// Runs a list of ops on numbered buffers. `kernels/ops.py` says what each op computes.
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <stdexcept>
#include <type_traits>
#include <variant>

#include "adapters.h"

namespace nemo {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// A float32 matrix with one row for each token.
struct Rows {
  float* data = nullptr;
  int count = 0, width = 0;

  float* operator[](int row) const { return data + size_t(row) * width; }
};

// The sequences of one step. What several layers' attention can share is worked out when the first asks for it.
class StepPlan {
 public:
  Word* cache = nullptr;
  size_t block_stride = 0;
  std::vector<TokenPlace> places;
  std::vector<int32_t> wanted;
  std::vector<int32_t> adapters, wanted_adapters;  // each token's or -1, if any has one
  bool selected = false;                           // the buffers now hold only the wanted tokens
  int groups = 1;
  float* states = nullptr;
  size_t slot_stride = 0;
  std::vector<StateRow> state_rows;
  std::vector<int> row_of;  // each token's, if there are states

  void add_sequence(int start, int length, const int32_t* blocks) {
    for (int position = start; position < length; ++position) places.push_back({position, blocks});
    ends_.push_back(places.size());
  }

  // Tasks are small enough for each of `threads` to have several.
  const AttentionPlan& attention(const PagedAttention& a, int threads) {
    auto [entry, is_new] = plans_.try_emplace({a.kv_heads, a.queries_per_kv, a.group});
    AttentionPlan& plan = entry->second;
    if (!is_new) return plan;
    auto first_block = [&](int row) { return a.block(places[ends_[row] - 1].blocks, 0); };
    std::vector<int> order(ends_.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int one, int other) { return first_block(one) < first_block(other); });
    const int tiles = places.size() * a.queries_per_kv * a.kv_heads / (4 * threads * kTileRows);
    const int most = std::clamp(tiles * kTileRows, kTileRows, kTaskRows);
    for (size_t at = 0; at < order.size();) {
      const int begin = plan.rows.size(), block = first_block(order[at]);
      for (; at < order.size() && first_block(order[at]) == block; ++at)
        for (int token = order[at] ? ends_[order[at] - 1] : 0; token < ends_[order[at]]; ++token)
          for (int head = 0; head < a.queries_per_kv; ++head) plan.rows.push_back({token, head});
      for (int kv_head = 0, end = plan.rows.size(); kv_head < a.kv_heads; ++kv_head)
        for (int first = begin; first < end; first += most) plan.tasks.push_back({kv_head, first, std::min(most, end - first)});
    }
    return plan;
  }

  // The angle is rounded to float32 first, as it was when the models were trained.
  const float* cos_sin(const std::vector<float>& frequencies, float magnitude) {
    auto [entry, is_new] = cos_sin_.try_emplace({frequencies, magnitude});
    for (size_t token = 0; is_new && token < places.size(); ++token) {
      int position = places[token].position;
      for (float frequency : frequencies) entry->second.push_back(magnitude * std::cos(double(position * frequency)));
      for (float frequency : frequencies) entry->second.push_back(magnitude * std::sin(double(position * frequency)));
    }
    return entry->second.data();
  }

 private:
  std::vector<int> ends_;  // of each sequence's tokens
  std::map<std::array<int, 3>, AttentionPlan> plans_;
  std::map<std::pair<std::vector<float>, float>, std::vector<float>> cos_sin_;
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
  float magnitude;
  size_t cache_offset;  // in words, within each block
};
struct RecurrenceOp {
  RecurrentLayer layer;  // without the pointers that change from step to step
  size_t state_offset;   // in floats, within each slot
};
struct GateOp {};
struct RouteOp {
  Router router;
  int experts;  // that its vectors cover, or 0 if it has none
};
struct GroupedLinearOp {
  std::vector<PackedMatrix> matrices;
  int slots, routes;  // `routes` is a buffer, or -1
  bool shares_input, summed;
};
struct CombineOp {
  int routes;
};
struct ScaleOp {
  float factor, soft_cap;
  const float* learned;  // another factor, or null
};
struct ConcatOp {
  std::vector<std::array<int, 3>> runs;  // a buffer or -1, the first column, the columns
};
struct AllReduceOp {
  std::function<void(Rows)> reduce;
};
struct TreeSumOp {
  int terms;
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
    constexpr bool in_place = std::is_same_v<Op, AllReduceOp> || std::is_same_v<Op, ScaleOp>;
    require((input == output) == in_place, "an all-reduce and a scale work in place, and no other op does");
    buffers_.resize(std::max<size_t>(buffers_.size(), output + 1));
    ops_.push_back({input, output, std::move(op), nullptr});
  }

  // Buffer 0 is the caller's `input`.
  void run(Rows input, StepPlan& plan) {
    for (Buffer& buffer : buffers_) buffer.rows = {};
    buffers_[0].rows = input;
    for (const Entry& entry : ops_) {
      terms_ = plan.adapters.empty() ? nullptr : entry.terms.get();
      std::visit([&](auto& op) { apply(op, buffers_[entry.input].rows, buffers_[entry.output], plan); }, entry.op);
    }
  }

  // The matrices of the product that was appended as op number `index`.
  std::vector<PackedMatrix> matrices(int index) const {
    if (auto* linear = std::get_if<LinearOp>(&ops_.at(index).op)) return {linear->matrix};
    return std::get<GroupedLinearOp>(ops_[index].op).matrices;
  }

  // Replaces that product's terms, between two runs.
  void adapt(int index, std::unique_ptr<Terms> terms) { ops_.at(index).terms = std::move(terms); }

  size_t size() const { return ops_.size(); }

  Buffer& buffer(int number) { return buffers_.at(number); }

 private:
  struct Entry {
    int input, output;
    std::variant<NormOp, LinearOp, AttentionOp, RecurrenceOp, GateOp, RouteOp, GroupedLinearOp, CombineOp, ScaleOp,
                 ConcatOp, AllReduceOp, TreeSumOp, AddOp, SelectOp> op;
    std::unique_ptr<Terms> terms;
  };

  // Another buffer that an op reads beside its input `x`.
  Rows beside(Rows x, int number, int least_width) {
    const Rows rows = buffer(number).rows;
    require(rows.count == x.count && rows.width >= least_width, "an op reads a buffer of another shape");
    return rows;
  }

  void apply(const NormOp& op, Rows x, Buffer& y, StepPlan&) {
    require(x.width == op.width, "a norm has the wrong width");
    y.renew(x.count, x.width);
    machine.each_row(x.count, [&](int row) { machine.path.normalize(op.norm, x[row], x.width, y.rows[row]); });
  }

  void apply(const LinearOp& op, Rows x, Buffer& y, StepPlan& plan) {
    require(x.width == op.matrix.inputs, "a matrix has the wrong width");
    float* out = op.accumulate ? y.existing(x.count, op.matrix.outputs) : y.renew(x.count, op.matrix.outputs);
    if (!terms_) return machine.linear(op.matrix, op.norm, x.data, x.count, out, op.accumulate);
    if (op.norm.scale) apply(NormOp{op.norm, x.width}, x, normed_, plan), x = normed_.rows;
    const int32_t* adapters = adapters_of(x, plan);
    const RowTerm* terms = shrink(x.count, [&](int row) { return Terms::Use{adapters[row], 0, x[row]}; });
    machine.linear(op.matrix, {}, x.data, x.count, out, op.accumulate, terms);
  }

  // Of each row of x, or null if the running op adds no terms.
  const int32_t* adapters_of(Rows x, const StepPlan& plan) const {
    const std::vector<int32_t>& adapters = plan.selected ? plan.wanted_adapters : plan.adapters;
    require(!terms_ || int(adapters.size()) == x.count, "the adapters are for other tokens");
    return terms_ ? adapters.data() : nullptr;
  }

  template <class UseOf>
  const RowTerm* shrink(int slots, UseOf use) { return terms_ ? terms_->shrink(machine, slots, use, row_terms_, shrunk_) : nullptr; }

  void apply(const AttentionOp& op, Rows x, Buffer& y, StepPlan& plan) {
    PagedAttention a = op.attention;
    require(x.count == int(plan.places.size()), "the batch is for other tokens");
    require(x.width == a.kv_heads * a.heads_per_kv() * a.head_size, "the weights are for other heads");
    require(op.cache_offset + a.block_words() <= plan.block_stride && a.groups == plan.groups, "the cache has no such layer");
    a.qkv = x.data, a.out = y.renew(x.count, a.kv_heads * a.queries_per_kv * a.value_size());
    a.cache = plan.cache + op.cache_offset, a.block_stride = plan.block_stride;
    a.cos_sin = plan.cos_sin(op.frequencies, op.magnitude);
    machine.attention(a, plan.places, plan.attention(a, machine.threads()));
  }

  void apply(const RecurrenceOp& op, Rows x, Buffer& y, StepPlan& plan) {
    RecurrentLayer r = op.layer;
    require(x.count == int(plan.row_of.size()) && x.width == r.width, "the batch has no states for these tokens");
    require(op.state_offset + r.history_floats + r.heads * r.head_floats <= plan.slot_stride, "the states have no such layer");
    r.input = x.data, r.out = y.renew(x.count, r.heads * r.head_size);
    r.states = plan.states + op.state_offset, r.slot_stride = plan.slot_stride;
    machine.recurrence(r, plan.state_rows, plan.row_of);
  }

  void apply(const GateOp&, Rows x, Buffer& y, StepPlan&) {
    y.existing(x.count, x.width);
    machine.each_row(x.count, [&](int row) { machine.path.gate(x[row], x.width, y.rows[row]); });
  }

  void apply(const RouteOp& op, Rows x, Buffer& y, StepPlan&) {
    const Router& router = op.router;
    require((!op.experts || x.width == op.experts) && x.width >= router.top_k && x.width % router.groups == 0 &&
                (router.groups == 1 || x.width >= 2 * router.groups),
            "a router is for other experts");
    machine.route(router, x.data, x.count, x.width, y.renew(x.count, 2 * router.top_k));
  }

  void apply(const GroupedLinearOp& op, Rows x, Buffer& y, StepPlan& plan) {
    const PackedMatrix& matrix = op.matrices[0];
    require(x.width == matrix.inputs * (op.shares_input ? 1 : op.slots), "a matrix has the wrong width");
    const Rows routes = op.routes < 0 ? Rows{} : beside(x, op.routes, 2 * op.slots);
    auto chosen = [&](int slot) { return op.routes < 0 ? slot % op.slots : int(routes[slot / op.slots][slot % op.slots]); };
    for (int slot = 0; slot < x.count * op.slots; ++slot) require(chosen(slot) < int(op.matrices.size()), "no such matrix");
    const int sharing = op.shares_input ? op.slots : 1;
    const int32_t* adapters = adapters_of(x, plan);
    auto use = [&](int slot) { return Terms::Use{adapters[slot / op.slots], chosen(slot), x.data + size_t(slot / sharing) * matrix.inputs}; };
    if (op.summed) {
      const RowTerm* terms = shrink(x.count * op.slots, [&](int n) { return use(n % x.count * op.slots + n / x.count); });
      return machine.summed_linear(op.matrices, x.data, x.count, y.renew(x.count, matrix.outputs), terms);
    }
    float* out = y.renew(x.count, op.slots * matrix.outputs);
    machine.grouped_linear(op.matrices, x.count * op.slots, chosen, x.data, sharing, out, shrink(x.count * op.slots, use));
  }

  void apply(const CombineOp& op, Rows x, Buffer& y, StepPlan&) {
    const Rows routes = beside(x, op.routes, 2);
    const int slots = routes.width / 2, width = x.width / slots;
    y.renew(x.count, width);
    machine.each_row(x.count, [&](int row) {
      std::fill_n(y.rows[row], width, 0.0f);
      for (int slot = 0; slot < slots; ++slot)
        if (routes[row][slot] >= 0) machine.path.add_scaled(x[row] + slot * width, width, routes[row][slots + slot], y.rows[row]);
    });
  }

  void apply(const ScaleOp& op, Rows x, Buffer&, StepPlan&) {
    const float factor = op.learned ? op.factor * *op.learned : op.factor;
    machine.each_row(x.count, [&](int row) { machine.path.scale(x[row], x.width, factor, op.soft_cap); });
  }

  void apply(const ConcatOp& op, Rows x, Buffer& y, StepPlan&) {
    int width = 0;
    for (auto [source, start, size] : op.runs) {
      require(source < 0 || &buffer(source) != &y, "a concat reads its own output");
      if (source >= 0) beside(x, source, start + size);
      width += size;
    }
    y.renew(x.count, width);
    machine.each_row(x.count, [&](int row) {
      float* out = y.rows[row];
      for (auto [source, start, size] : op.runs)
        out = source < 0 ? std::fill_n(out, size, 0.0f) : std::copy_n(buffers_[source].rows[row] + start, size, out);
    });
  }

  void apply(const AllReduceOp& op, Rows x, Buffer&, StepPlan&) { op.reduce(x); }

  // Only this rank's terms, which it overwrites.
  void apply(const TreeSumOp& op, Rows x, Buffer& y, StepPlan&) {
    require(op.terms > 0 && x.width % op.terms == 0, "a buffer does not hold so many terms");
    const int width = x.width / op.terms;
    y.renew(x.count, width);
    machine.each_row(x.count, [&](int row) {
      machine.add_in_tree(x[row], op.terms, width, width);
      std::copy_n(x[row], width, y.rows[row]);
    });
  }

  void apply(const AddOp&, Rows x, Buffer& y, StepPlan&) {
    y.existing(x.count, x.width);
    machine.each_row(x.count, [&](int row) { machine.path.add_scaled(x[row], x.width, 1, y.rows[row]); });
  }

  void apply(const SelectOp&, Rows x, Buffer& y, StepPlan& plan) {
    float* out = y.renew(plan.wanted.size(), x.width);
    plan.selected = true;
    for (int token : plan.wanted) {
      require(token >= 0 && token < x.count, "a wanted token is outside the batch");
      out = std::copy_n(x[token], x.width, out);
    }
  }

  std::vector<Entry> ops_;
  std::vector<Buffer> buffers_;
  const Terms* terms_ = nullptr;  // of the op that is running, if the step has adapters
  Buffer normed_;
  Scratch shrunk_;
  std::vector<RowTerm> row_terms_;
};

}  // namespace nemo
