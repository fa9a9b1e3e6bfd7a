// Whole kernels: a path's pieces, spread over the threads. One caller at a time.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "path.h"
#include "pool.h"
#include "routing.h"

namespace nemo {

// Memory for values that live within one call. It grows to the largest step seen.
class Scratch {
 public:
  float* reserve(size_t count) {
    if (count > capacity_ || !memory_) {
      size_t capacity = round_up(count + count / 4 + 1, 1024);
      auto* memory = static_cast<float*>(std::aligned_alloc(64, capacity * sizeof(float)));
      if (!memory) throw std::bad_alloc();
      memory_.reset(memory), capacity_ = capacity;
    }
    return memory_.get();
  }

  // Hands the memory to the caller, who frees it with `std::free`.
  float* release() { return memory_.release(); }

 private:
  std::unique_ptr<float, void (*)(void*)> memory_{nullptr, std::free};
  size_t capacity_ = 0;
};

class Machine {
 public:
  Machine(const Path& path, int threads) : path(path), pool_(threads) {}

  const Path& path;

  int threads() const { return pool_.threads(); }

  void pack(PackedWeights& weights, const SourceMatrix& source) {
    weights.escapes.assign(weights.storage == Storage::kPacked12 ? weights.panels() : 0, {});
    std::atomic<bool> failed{false};
    pool_.run(weights.panels(), 1, [&](int panel, int) {
      try {
        path.pack_panel(weights, source, panel);
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    });
    if (failed) throw std::bad_alloc();
  }

  void linear(const PackedMatrix& matrix, const NormWeights& norm, const float* x, int rows, float* y, bool add,
              const RowTerm* terms = nullptr) {
    if (rows == 0) return;
    float* prepared = prepared_.reserve(rows * path.prepared_floats(*matrix.weights));
    const auto scratch = product_scratch(matrix.inputs);
    pool_.run(rows, kRowGrain, [&](int row, int thread) {
      path.prepare(*matrix.weights, norm, x + size_t(row) * matrix.inputs, row, rows, prepared, scratch(thread));
    });
    int band = band_rows(rows), bands = ceil_div(rows, band);
    Product product{matrix, prepared, rows, y, add, nullptr, terms};
    pool_.run(bands * matrix.panels, 1, [&](int index, int thread) {
      int first = index / matrix.panels * band;
      path.multiply(product, index % matrix.panels, first, std::min(band, rows - first), scratch(thread));
    });
  }

  // Slot n of the step takes the matrix `chosen(n)`, or none if that is negative, and row n / `slots_per_input` of x.
  // The slots are sorted by matrix, so each matrix is read once, as in `linear`, and a slot has the bits it has there.
  template <class Chosen>
  void grouped_linear(const std::vector<PackedMatrix>& matrices, int slots, Chosen chosen, const float* x,
                      int slots_per_input, float* y, const RowTerm* terms = nullptr) {
    std::vector<int> starts(matrices.size() + 2);
    for (int slot = 0; slot < slots; ++slot)
      if (chosen(slot) >= 0) ++starts[chosen(slot) + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int> sorted(starts.back());
    for (int slot = 0; slot < slots; ++slot)
      if (chosen(slot) >= 0) sorted[starts[chosen(slot) + 1]++] = slot;

    struct Band {
      int matrix, first, rows;
    };
    std::vector<Band> bands;
    size_t each = 0;  // the matrices may differ in storage
    for (int matrix = 0; matrix < int(matrices.size()); ++matrix)
      for (int first = 0, count = starts[matrix + 1] - starts[matrix]; first < count; first += bands.back().rows) {
        bands.push_back({matrix, first, std::min(band_rows(count), count - first)});
        each = std::max(each, path.prepared_floats(*matrices[matrix].weights));
      }
    const int inputs = matrices[0].inputs, panels = matrices[0].panels;
    float* prepared = prepared_.reserve(sorted.size() * each);
    const auto scratch = product_scratch(inputs);
    pool_.run(sorted.size(), 4 * kRowGrain, [&](int row, int thread) {
      const int slot = sorted[row], matrix = chosen(slot), start = starts[matrix];
      path.prepare(*matrices[matrix].weights, {}, x + size_t(slot / slots_per_input) * inputs, row - start,
                   starts[matrix + 1] - start, prepared + start * each, scratch(thread));
    });
    pool_.run(bands.size() * panels, 1, [&](int index, int thread) {
      const auto [matrix, first, rows] = bands[index / panels];
      const int start = starts[matrix];
      const Product product{matrices[matrix], prepared + start * each, starts[matrix + 1] - start, y, false, &sorted[start], terms};
      path.multiply(product, index % panels, first, rows, scratch(thread));
    });
  }

  // Each matrix takes its own run of x's columns, and the products are added as a tree sum adds them, a panel at a
  // time, while they are in the cache. `terms` are [matrices][rows].
  void summed_linear(const std::vector<PackedMatrix>& matrices, const float* x, int rows, float* y, const RowTerm* terms) {
    if (rows == 0) return;
    const int count = matrices.size(), pairs = ceil_div(count, 2), columns = path.panel_columns;
    const int inputs = matrices[0].inputs, outputs = matrices[0].outputs, panels = matrices[0].panels, band = band_rows(rows);
    size_t each = 0;
    for (const PackedMatrix& matrix : matrices) each = std::max(each, rows * path.prepared_floats(*matrix.weights));
    const size_t tile = size_t(band) * columns;
    float *prepared = prepared_.reserve(count * each), *tiles = tiles_.reserve(pool_.threads() * pairs * tile);
    const auto scratch = product_scratch(inputs);
    pool_.run(rows, kRowGrain, [&](int row, int thread) {
      for (int n = 0; n < count; ++n)
        path.prepare(*matrices[n].weights, {}, x + (size_t(row) * count + n) * inputs, row, rows, prepared + n * each, scratch(thread));
    });
    pool_.run(ceil_div(rows, band) * panels, 1, [&](int index, int thread) {
      const int panel = index % panels, first = index / panels * band, height = std::min(band, rows - first);
      float* sums = tiles + thread * pairs * tile;
      for (int n = 0; n < count; ++n) {
        float* origin = sums + n / 2 * tile - size_t(first + panel) * columns;  // of rows that are one panel wide
        Product product{matrices[n], prepared + n * each, rows, origin, n % 2 == 1, nullptr, terms ? terms + n * rows : nullptr};
        product.matrix.outputs = columns;
        path.multiply(product, panel, first, height, scratch(thread));
      }
      add_in_tree(sums, pairs, tile, height * columns);
      for (int row = 0; row < height; ++row)
        std::copy_n(sums + row * columns, std::min(columns, outputs - panel * columns), y + size_t(first + row) * outputs + panel * columns);
    });
  }

  // Adds neighbours in pairs, then those sums in pairs, and so on. The first term becomes the total.
  void add_in_tree(float* terms, int count, size_t stride, int size) const {
    for (int apart = 1; apart < count; apart *= 2)
      for (int at = 0; at + apart < count; at += 2 * apart) path.add_scaled(terms + (at + apart) * stride, size, 1, terms + at * stride);
  }

  void route(const Router& router, const float* logits, int rows, int count, float* out) {
    size_t each = round_up(4 * count, 16);
    float* scratch = per_thread_.reserve(each * pool_.threads());
    pool_.run(rows, 4 * kRowGrain, [&](size_t row, int thread) {
      nemo::route(router, logits + row * count, count, out + row * 2 * router.top_k, scratch + thread * each);
    });
  }

  // Calls `work(row)` for each row of a buffer.
  template <class Work>
  void each_row(int rows, Work work) {
    pool_.run(rows, kRowGrain, [&](size_t row, int) { work(row); });
  }

  void attention(const PagedAttention& a, const std::vector<TokenPlace>& places, const AttentionPlan& plan) {
    cache(a, places);
    attend(a, places, plan);
  }

  // `row_of` has each token's row.
  void recurrence(RecurrentLayer r, const std::vector<StateRow>& rows, const std::vector<int>& row_of) {
    r.convolved = prepared_.reserve(row_of.size() * r.channels);
    each_row(row_of.size(), [&](int token) {
      const StateRow& row = rows[row_of[token]];
      path.convolve(r, row, token - row.first_token);
    });
    pool_.run(rows.size() * (r.heads + 1), 1, [&](int index, int) {
      const StateRow& row = rows[index % rows.size()];
      if (int head = index / rows.size(); head < r.heads) return path.scan(r, row, head);
      if (row.snapshot >= 0) keep_history(r, row, row.cut, row.snapshot);
      keep_history(r, row, row.tokens, row.target);
    });
    each_row(row_of.size(), [&](int token) { path.gated_norm(r, token); });
  }

  // One head over tokens that all see each other, as in a vision tower. `a` needs no cache.
  void attend_all(PagedAttention a, int rows) {
    std::vector<int32_t> blocks(ceil_div(rows, kBlockTokens));
    std::iota(blocks.begin(), blocks.end(), 0);
    a.block_stride = a.block_words();
    a.cache = reinterpret_cast<Word*>(own_cache_.reserve(blocks.size() * a.block_stride));
    std::vector<TokenPlace> places;
    AttentionPlan plan;
    for (int token = 0; token < rows; ++token) places.push_back({token, blocks.data()}), plan.rows.push_back({token, 0});
    for (int first = 0; first < rows; first += kTaskRows) plan.tasks.push_back({0, first, std::min(kTaskRows, rows - first)});
    cache(a, places);
    attend(a, std::vector<TokenPlace>(rows, places.back()), plan);
  }

  void log_softmax(const float* logits, int rows, int count, float* out) {
    pool_.run(rows, 1, [&](size_t row, int) { path.log_softmax(logits + row * count, count, out + row * count); });
  }

  void sample(const float* logits, int rows, int count, const DrawSettings* draws, int* tokens) {
    size_t each = sample_scratch(count);
    float* scratch = per_thread_.reserve(each * pool_.threads());
    pool_.run(rows, 1, [&](size_t row, int thread) {
      tokens[row] = path.sample(logits + row * count, count, draws[row], scratch + thread * each);
    });
  }

  // Bytes per second that the threads read from `words`.
  double bandwidth(const Word* words, size_t count) {
    constexpr size_t kPiece = 1 << 15;
    return best_rate([&] {
      pool_.run(count / kPiece, 1, [&](int index, int) { path.read_through(words + index * kPiece, kPiece); });
      return count / kPiece * kPiece * sizeof(Word);
    });
  }

  // Multiply-adds per second.
  double peak(Storage storage) {
    return best_rate([&] {
      std::atomic<int64_t> done{0};
      pool_.run(64 * pool_.threads(), 1, [&](int, int) { done += path.keep_multiplying(storage, 20'000); });
      return done.load();
    });
  }

 private:
  // Writes the convolution's last inputs after so many of a row's tokens. The slot may be the row's source.
  static void keep_history(const RecurrentLayer& r, const StateRow& row, int tokens, int slot) {
    for (int age = 0; age + 1 < r.conv_size; ++age) {
      float* out = r.states + slot * r.slot_stride + age * r.channels;
      if (const int from = tokens + age + 1 - r.conv_size; from >= 0)
        std::copy_n(r.input + size_t(row.first_token + from) * r.width + r.conv_at, r.channels, out);
      else if (row.source >= 0)
        std::copy_n(r.states + row.source * r.slot_stride + (tokens + age) * r.channels, r.channels, out);
      else
        std::fill_n(out, r.channels, 0.0f);
    }
  }

  // A token at an odd position goes with the one before it, with which it may share words.
  void cache(const PagedAttention& a, const std::vector<TokenPlace>& places) {
    auto follows = [&](size_t token) {
      return token > 0 && token < places.size() && places[token].position % 2 && places[token].blocks == places[token - 1].blocks;
    };
    pool_.run(places.size(), kRowGrain, [&](int token, int) {
      if (follows(token)) return;
      path.cache_token(a, token, places[token]);
      if (follows(token + 1)) path.cache_token(a, token + 1, places[token + 1]);
    });
  }

  void attend(const PagedAttention& a, const std::vector<TokenPlace>& places, const AttentionPlan& plan) {
    const size_t each = attend_scratch(a.head_size);
    float* scratch = per_thread_.reserve(each * pool_.threads());
    pool_.run(plan.tasks.size(), 1, [&](int index, int thread) {
      path.attend(a, places.data(), plan.rows.data(), plan.tasks[index], scratch + thread * each);
    });
  }

  // Each thread's memory for `prepare` and for `multiply`.
  struct ThreadMemory {
    float* first;
    size_t each;
    float* operator()(int thread) const { return first + thread * each; }
  };
  ThreadMemory product_scratch(int inputs) {
    const size_t each = std::max<size_t>(prepare_scratch(inputs), kBandRows * path.panel_columns);
    return {per_thread_.reserve(each * pool_.threads()), each};
  }

  // The rows of a band share one unpacking of the weights. Their sums stay in the second-level cache.
  static int band_rows(int rows) { return round_up(ceil_div(rows, ceil_div(rows, kBandRows)), kTileRows); }

  template <class Work>
  static double best_rate(Work work) {
    double best = 0;
    for (int round = 0; round < 10; ++round) {
      auto start = std::chrono::steady_clock::now();
      double amount = work();
      best = std::max(best, amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
  }

  static constexpr int kRowGrain = 4;
  static constexpr int kBandRows = 32 * kTileRows;

  Pool pool_;
  Scratch prepared_, tiles_, own_cache_, per_thread_;
};

}  // namespace nemo
