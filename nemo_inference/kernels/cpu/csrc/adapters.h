// LoRA adapters' terms for a product, which are added to its sums before its activation.
// Every product here is one of the machine's own.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "machine.h"

namespace nemo {

// While it lives, products with this matrix give their sums with the bias, one for each packed column.
class RawSums {
 public:
  RawSums(PackedMatrix matrix, int panel_columns)
      : weights_(const_cast<PackedWeights&>(*matrix.weights)), layout_(weights_) {
    weights_.outputs = matrix.panels * panel_columns, weights_.gated = false;
  }
  RawSums(const RawSums&) = delete;
  ~RawSums() { static_cast<Layout&>(weights_) = layout_; }

  PackedMatrix matrix() const { return {&weights_, weights_.inputs, weights_.outputs, weights_.panels(), Activation::kNone}; }

 private:
  PackedWeights& weights_;
  const Layout layout_;
};

// All adapters' terms for one op. A term is in blocks, such as a query's and a value's, with no output in common.
class Terms {
 public:
  // The op has `weights` matrices. `activation` copies a panel of `RawSums`, and applies the op's activation to it.
  Terms(int weights, std::optional<PackedMatrix> activation) : activation(activation), weights_(weights) {}

  const std::optional<PackedMatrix> activation;
  std::vector<std::shared_ptr<const void>> owners;  // of the matrices' weights

  // `columns` has the column of the sums for each of `up`'s outputs. A rank that is far smaller than a panel would
  // leave it mostly empty, so `down` may be folded: its inputs cut into equal parts, which lie side by side as outputs.
  void add(int adapter, int weight, int block, PackedMatrix down, PackedMatrix up, const std::vector<int>& columns) {
    const std::array<int, 5> kind{block, down.inputs, down.outputs, up.inputs, up.outputs};
    Group& group = groups_[kind];
    const size_t entry = size_t(adapter) * weights_ + weight;
    group.member_of.resize(std::max(group.member_of.size(), entry + 1), -1);
    group.member_of[entry] = group.downs.size();
    group.downs.push_back(down), group.ups.push_back(up);
    std::vector<Run>& runs = group.runs.emplace_back();
    for (int column : columns) {
      if (runs.empty() || runs.back().first + runs.back().count != column) runs.push_back({column, 0});
      ++runs.back().count;
    }
  }

  // Slot n has the adapter `adapter(n)` and the op's matrix `chosen(n)`, row n / `slots_per_input` of x and row n of sums.
  template <class Adapter, class Chosen>
  void add_to(Machine& machine, int slots, Adapter adapter, Chosen chosen, const float* x, int slots_per_input, float* sums,
              int width, std::array<Scratch, 3>& scratch) const {
    for (int first = 0, step = kInputsAtOnce * slots_per_input; first < slots; first += step) {
      std::vector<int> members(std::min(step, slots - first));
      for (auto& [_, group] : groups_) {
        for (size_t n = 0; n < members.size(); ++n) {
          const int its = adapter(first + n), weight = chosen(first + n);
          const size_t entry = size_t(its) * weights_ + weight;
          members[n] = its >= 0 && weight >= 0 && entry < group.member_of.size() ? group.member_of[entry] : -1;
        }
        if (*std::max_element(members.begin(), members.end()) < 0) continue;
        const float* inputs = x + size_t(first / slots_per_input) * group.fold() * group.downs[0].inputs;
        const float* shrunk = group.shrink(machine, members, inputs, slots_per_input, scratch[0], scratch[1]);
        group.expand(machine, members, shrunk, sums + size_t(first) * width, width, scratch[2]);
      }
    }
  }

  // From rows of `RawSums` with so many panels.
  void activate(Machine& machine, const float* sums, int rows, int panels, float* out, int outputs, Scratch& scratch) const {
    const size_t width = size_t(panels) * activation->outputs;
    for (size_t first = 0, step = kInputsAtOnce / 4; first < size_t(rows); first += step) {
      const int count = std::min(step, rows - first);
      float* padded = width == size_t(outputs) ? out + first * outputs : scratch.reserve(count * width);
      machine.linear(*activation, {}, sums + first * panels * activation->inputs, count * panels, padded, false);
      for (int row = 0; width != size_t(outputs) && row < count; ++row)
        std::copy_n(padded + row * width, outputs, out + (first + row) * outputs);
    }
  }

 private:
  static constexpr int kInputsAtOnce = 48;  // so that their terms are still in the cache when they are added

  struct Run {
    int first, count;
  };

  // Blocks of one shape, which can share a grouped product. `members` has each slot's, or -1.
  struct Group {
    std::vector<PackedMatrix> downs, ups;
    std::vector<std::vector<Run>> runs;
    std::vector<int> member_of;  // by adapter * weights + weight

    int fold() const { return downs[0].outputs / ups[0].inputs; }

    const float* shrink(Machine& machine, const std::vector<int>& members, const float* x, int sharing, Scratch& first,
                        Scratch& second) const {
      const int slots = members.size(), rank = ups[0].inputs, parts = fold();
      auto member = [&](int n) { return members[n / (sharing * parts) * sharing + n % sharing]; };
      float* products = first.reserve(size_t(slots) * parts * parts * rank);  // [inputs][parts][sharing][parts][rank]
      machine.grouped_linear(downs, slots * parts, member, x, sharing, products);
      float* shrunk = second.reserve(size_t(slots) * rank);
      std::fill_n(shrunk, size_t(slots) * rank, 0.0f);
      for (int slot = 0; slot < slots; ++slot)
        for (int part = 0; part < parts && members[slot] >= 0; ++part) {
          const size_t row = (slot / sharing * parts + part) * sharing + slot % sharing;
          machine.path.add_scaled(products + (row * parts + part) * rank, rank, 1, shrunk + size_t(slot) * rank);
        }
      return shrunk;
    }

    void expand(Machine& machine, const std::vector<int>& members, const float* shrunk, float* sums, int width,
                Scratch& scratch) const {
      const size_t outputs = ups[0].outputs;
      float* terms = scratch.reserve(members.size() * outputs);
      machine.grouped_linear(ups, members.size(), [&](int slot) { return members[slot]; }, shrunk, 1, terms);
      machine.each_row(members.size(), [&](size_t slot) {
        if (members[slot] < 0) return;
        const float* term = terms + slot * outputs;
        for (auto [first, count] : runs[members[slot]])
          machine.path.add_scaled(term, count, 1, sums + slot * width + first), term += count;
      });
    }
  };

  int weights_;
  std::map<std::array<int, 5>, Group> groups_;  // by the block's number and shapes
};

}  // namespace nemo
