// All LoRA adapters' terms for one product, and which of them each row of a step gets.
#pragma once

#include "machine.h"

namespace nemo {

class Terms {
 public:
  struct Use {
    int adapter, weight;  // the slot has no term if either is negative
    const float* x;
  };

  // The op has `weights` matrices.
  explicit Terms(int weights) : weights_(weights) {}

  // `owner` keeps the term's memory alive.
  void add(int adapter, int weight, const LowRank& term, std::shared_ptr<const void> owner) {
    terms_.resize(std::max(terms_.size(), entry(adapter, weight) + 1));
    terms_[entry(adapter, weight)] = term, most_rank_ = std::max(most_rank_, term.rank);
    owners_.push_back(std::move(owner));
  }

  // Multiplies each slot's input by its `down`. The product does the rest. `use(slot)` gives a `Use`.
  template <class UseOf>
  const RowTerm* shrink(Machine& machine, int slots, UseOf use, std::vector<RowTerm>& rows, Scratch& scratch) const {
    float* shrunk = scratch.reserve(size_t(slots) * most_rank_);
    rows.assign(slots, {});
    for (int slot = 0; slot < slots; ++slot)
      if (const Use its = use(slot); its.adapter >= 0 && its.weight >= 0)
        if (const size_t at = entry(its.adapter, its.weight); at < terms_.size() && terms_[at].rank)
          rows[slot] = {&terms_[at], shrunk + size_t(slot) * most_rank_};
    const int parts = most_rank_ / kRanksAtOnce;
    machine.each_row(slots * parts, [&](int index) {
      const int slot = index / parts, first = index % parts * kRanksAtOnce;
      if (const auto [term, out] = rows[slot]; term && first < term->rank) machine.path.shrink(*term, use(slot).x, first, out);
    });
    return rows.data();
  }

 private:
  size_t entry(int adapter, int weight) const { return size_t(adapter) * weights_ + weight; }

  int weights_, most_rank_ = 0;
  std::vector<LowRank> terms_;  // by `entry`; the rank is 0 where there is none
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace nemo
