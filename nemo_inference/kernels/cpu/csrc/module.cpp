// The Python module: checks arrays against each other, keeps them alive, and releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <map>
#include <optional>
#include <string>

#include "machine.h"

namespace py = pybind11;
using namespace nemo;
using namespace pybind11::literals;

namespace {

using Floats = py::array_t<float, py::array::c_style>;
using Integers = py::array_t<int32_t, py::array::c_style>;

void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(what);
}

int rows_of(const Floats& array, int width) {
  require(array.ndim() == 2 && array.shape(1) == width, "an array has the wrong width");
  return array.shape(0);
}

// Every path in this build, fastest first, and whether this processor can run it.
std::vector<std::pair<const Path*, bool>> built_paths() {
  std::vector<std::pair<const Path*, bool>> paths;
#if defined(__x86_64__)
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#if defined(HAS_avx512_bf16)
  paths.push_back({&avx512_bf16, has_avx512 && __builtin_cpu_supports("avx512bf16")});
#endif
#if defined(HAS_avx512)
  paths.push_back({&avx512, has_avx512});
#endif
#if defined(HAS_avx2)
  paths.push_back({&avx2, has_avx2});
#endif
#endif
  paths.push_back({&portable, true});
  return paths;
}

struct HeldNorm {
  Floats scale;
  std::optional<Floats> bias;
  float epsilon;
  bool centered;
};

Norm view(const std::optional<HeldNorm>& norm, int width) {
  if (!norm) return {};
  require(norm->scale.size() == width && (!norm->bias || norm->bias->size() == width), "a norm has the wrong width");
  return {norm->scale.data(), norm->bias ? norm->bias->data() : nullptr, norm->epsilon, norm->centered};
}

struct HeldMatrix {
  Integers words;
  std::optional<Floats> bias, scales;
  int inputs, outputs;
  Storage storage;
  bool gated;
  Activation activation;
};

Matrix view(const HeldMatrix& m, const Path& path) {
  require(m.words.ndim() == 3 && m.words.shape(2) == path.panel_columns, "a matrix is packed for another path");
  int panels = m.words.shape(0), depth = m.words.shape(1), columns = panels * path.panel_columns;
  require(depth == ceil_div(m.inputs, inputs_in_word(m.storage)) && columns >= m.outputs * (m.gated ? 2 : 1) &&
              (!m.bias || m.bias->size() == columns) &&
              (m.storage == Storage::kInt8 ? m.scales && m.scales->size() == columns : !m.scales),
          "a packed matrix does not have the stated shape");
  return {reinterpret_cast<const Word*>(m.words.data()), m.bias ? m.bias->data() : nullptr,
          m.scales ? m.scales->data() : nullptr, panels, depth, m.inputs, m.outputs, m.storage, m.gated, m.activation};
}

struct HeldBranch {
  std::optional<HeldNorm> norm;
  HeldMatrix first, second;
  bool add;
  std::optional<HeldNorm> query_norm, key_norm;
};

Branch view(const HeldBranch& b, const Path& path) {
  require(b.second.outputs == b.first.inputs, "a branch does not return to its input's width");
  return {view(b.norm, b.first.inputs), view(b.first, path), view(b.second, path), b.add};
}

// The shape of attention, and so of the cache.
struct Heads {
  int groups, group_heads, head_size, window;
  std::vector<float> frequencies;
  bool interleaved, bfloat16;

  Attention view(const Path& path) const {
    require(2 * int(frequencies.size()) <= head_size, "more channels are rotated than a head has");
    Attention a{};
    a.groups = groups, a.group_heads = group_heads, a.head_size = head_size, a.window = window;
    a.rotary_pairs = frequencies.size(), a.interleaved = interleaved, a.bfloat16 = bfloat16;
    a.key_depth = ceil_div(head_size, bfloat16 ? 2 : 1);
    a.value_words = round_up(head_size, 2 * path.lanes) / (bfloat16 ? 2 : 1);
    return a;
  }
};

size_t layer_words(const Attention& a) { return size_t(a.groups) * kBlockTokens * (a.key_depth + a.value_words); }

Plan make_plan(const Machine& machine, const Heads& heads, Integers cache, const Integers& positions,
               const Integers& starts, const Integers& blocks) {
  Plan plan;
  Attention& a = plan.attention = heads.view(machine.path);
  require(cache.ndim() == 3 && size_t(cache.shape(2)) == layer_words(a), "the cache has the wrong shape");
  a.cache = reinterpret_cast<Word*>(cache.mutable_data());
  plan.layers = cache.shape(1), a.block_stride = plan.layers * layer_words(a);
  for (int row = 0; row + 1 < starts.size(); ++row) {
    int begin = starts.at(row), end = starts.at(row + 1), start = positions.at(begin), length = start + end - begin;
    require(begin == int(plan.places.size()) && end > begin && start >= 0, "a row's tokens are out of order");
    for (int index = 0; index < ceil_div(length, kBlockTokens); ++index)
      require(blocks.at(row, index) >= 0 && blocks.at(row, index) < cache.shape(0), "a block is outside the cache");
    for (int position = start; position < length; ++position) plan.places.push_back({position, blocks.data(row, 0)});
    plan.longest = std::max(plan.longest, length);
    for (int group = 0; group < a.groups; ++group)
      for (int first = begin * a.group_heads; first < end * a.group_heads; first += kTileRows)
        plan.tiles.push_back({group, first, std::min(kTileRows, end * a.group_heads - first)});
  }
  // The angle is rounded to float32 first, as it was when the models were trained.
  for (Place place : plan.places) {
    for (float frequency : heads.frequencies) plan.turns.push_back(std::cos(double(place.position * frequency)));
    for (float frequency : heads.frequencies) plan.turns.push_back(std::sin(double(place.position * frequency)));
  }
  return plan;
}

// Half of a layer: attention over the cache's `layer`, or with none the MLP.
struct Half {
  HeldBranch held;
  std::optional<int> layer;
};

// Applies the halves to the residual stream in turn. Only attention needs the plan.
void apply(Machine& machine, const std::vector<const Half*>& halves, const Plan* plan, Floats hidden) {
  std::vector<std::pair<Branch, std::optional<Attention>>> work;
  for (const Half* half : halves) {
    auto& [branch, a] = work.emplace_back(view(half->held, machine.path), std::nullopt);
    int rows = rows_of(hidden, branch.first.inputs);
    if (!half->layer) {
      require(branch.first.outputs == branch.second.inputs, "the two matrices do not fit");
      continue;
    }
    require(plan && rows == int(plan->places.size()), "the plan is for other tokens");
    require(*half->layer >= 0 && *half->layer < plan->layers, "the cache has no such layer");
    a = plan->attention;
    require(branch.first.outputs == a->groups * (a->group_heads + 2) * a->head_size &&
                branch.second.inputs == a->groups * a->group_heads * a->head_size,
            "the weights are for other heads");
    a->query_norm = view(half->held.query_norm, a->head_size), a->key_norm = view(half->held.key_norm, a->head_size);
    a->cache += *half->layer * layer_words(*a), a->turns = plan->turns.data();
  }
  float* data = hidden.mutable_data();
  int rows = hidden.shape(0);
  py::gil_scoped_release released;
  for (auto& [branch, a] : work) a ? machine.attention(branch, *a, *plan, data) : machine.mlp(branch, data, rows);
}

void linear(Machine& machine, const std::optional<HeldNorm>& held_norm, const HeldMatrix& held, const Floats& x,
            Floats y) {
  Matrix matrix = view(held, machine.path);
  Norm norm = view(held_norm, matrix.inputs);
  int rows = rows_of(x, matrix.inputs);
  require(rows_of(y, matrix.outputs) == rows, "the output has the wrong number of rows");
  float* out = y.mutable_data();
  py::gil_scoped_release released;
  machine.linear(matrix, norm, x.data(), rows, out, false);
}

// `qkv` is [tokens][query, key, value][head size].
Floats attend_all(Machine& machine, const Floats& qkv) {
  const int size = qkv.shape(1) / 3, rows = rows_of(qkv, 3 * size);
  require(rows > 0 && size > 0, "there is nothing to attend to");
  Floats out({rows, size});
  Attention a = Heads{1, 1, size, 0, {}, false, false}.view(machine.path);
  a.qkv = const_cast<float*>(qkv.data()), a.out = out.mutable_data();  // with no norm or rotation, it is only read
  {
    py::gil_scoped_release released;
    machine.attend_all(a, rows);
  }
  return out;
}

// The weights of these outputs, as float32: a tied matrix is the embedding too.
Floats lookup(const Machine& machine, const HeldMatrix& held, const Integers& ids) {
  const Matrix m = view(held, machine.path);
  const int columns = machine.path.panel_columns;
  Floats rows({int(ids.size()), m.inputs});
  for (int row = 0; row < ids.size(); ++row) {
    const int id = ids.at(row);
    require(id >= 0 && id < m.outputs, "a token is outside the vocabulary");
    const Word* words = m.words + size_t(id / columns) * m.depth * columns + id % columns;
    float* out = rows.mutable_data(row);
    for (int i = 0; i < m.inputs; ++i) {
      if (m.storage == Storage::kInt8) {
        out[i] = int8_t(words[i / 4 * columns] >> (i % 2 * 16 + i / 2 % 2 * 8)) * m.scales[id];
      } else {
        Word bits = m.storage == Storage::kFloat32 ? words[i * columns] : words[i / 2 * columns] >> (i % 2 * 16) << 16;
        std::memcpy(out + i, &bits, sizeof bits);
      }
    }
  }
  return rows;
}

void log_softmax(Machine& machine, const Floats& logits, Floats out) {
  int count = logits.shape(1), rows = rows_of(logits, count);
  require(rows_of(out, count) == rows, "the output has the wrong number of rows");
  float* data = out.mutable_data();
  py::gil_scoped_release released;
  machine.log_softmax(logits.data(), rows, count, data);
}

std::vector<int> sample(Machine& machine, const Floats& logits, const std::vector<std::array<double, 5>>& settings) {
  int count = logits.shape(1), rows = rows_of(logits, count);
  require(int(settings.size()) == rows, "each row needs one draw");
  std::vector<Draw> draws;
  for (auto [temperature, top_k, top_p, min_p, uniform] : settings) draws.push_back({temperature, top_k, top_p, min_p, uniform});
  std::vector<int> tokens(rows);
  py::gil_scoped_release released;
  machine.sample(logits.data(), rows, count, draws.data(), tokens.data());
  return tokens;
}

const std::map<std::string, Storage> kStorages = {
    {"float32", Storage::kFloat32}, {"widened", Storage::kWidened}, {"bfloat16", Storage::kBfloat16}, {"int8", Storage::kInt8}};

// Over memory that is like the weights': on huge pages, and far more than the caches hold.
double bandwidth(Machine& machine) {
  constexpr size_t kPage = 2 << 20, kBytes = 512 * kPage;
  std::unique_ptr<void, void (*)(void*)> memory{std::aligned_alloc(kPage, kBytes), std::free};
  if (!memory) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(memory.get(), kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory.get(), 1, kBytes);
  return machine.bandwidth(static_cast<const Word*>(memory.get()), kBytes / sizeof(Word));
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  m.def("paths", [] {
    py::dict paths;
    for (auto [path, runs] : built_paths()) paths[path->name] = runs;
    return paths;
  });

  py::enum_<Activation>(m, "Activation", py::module_local())
      .value("none", Activation::kNone)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("gelu_sigmoid", Activation::kGeluSigmoid)
      .value("relu", Activation::kRelu)
      .value("squared_relu", Activation::kSquaredRelu)
      .value("silu", Activation::kSilu);

  py::enum_<Storage> storage(m, "Storage", py::module_local());
  for (auto& [name, value] : kStorages) storage.value(name.c_str(), value);

  using MaybeNorm = std::optional<HeldNorm>;
  py::class_<HeldNorm>(m, "Norm", py::module_local()).def(py::init<Floats, std::optional<Floats>, float, bool>());
  py::class_<HeldMatrix>(m, "Matrix", py::module_local())
      .def(py::init<Integers, std::optional<Floats>, std::optional<Floats>, int, int, Storage, bool, Activation>());
  py::class_<HeldBranch>(m, "Branch", py::module_local())
      .def(py::init<MaybeNorm, HeldMatrix, HeldMatrix, bool, MaybeNorm, MaybeNorm>());
  py::class_<Half>(m, "Half", py::module_local()).def(py::init<HeldBranch, std::optional<int>>());
  py::class_<Heads>(m, "Heads", py::module_local()).def(py::init<int, int, int, int, std::vector<float>, bool, bool>());
  py::class_<Plan>(m, "Plan", py::module_local());

  // An array that is written, or pointed into later, must not be converted: that would copy it.
  py::class_<Machine>(m, "Machine", py::module_local())
      .def(py::init([](const std::string& name, int threads) {
        require(threads > 0, "a machine needs a thread");
        for (auto [path, runs] : built_paths())
          if (name == path->name) return std::make_unique<Machine>(*path, threads);
        throw py::value_error("no such path: " + name);
      }))
      .def_property_readonly("lanes", [](const Machine& self) { return self.path.lanes; })
      .def_property_readonly("panel_columns", [](const Machine& self) { return self.path.panel_columns; })
      .def("layer_words", [](const Machine& self, const Heads& heads) { return layer_words(heads.view(self.path)); })
      .def("plan", make_plan, "heads"_a, "cache"_a.noconvert(), "positions"_a, "starts"_a, "blocks"_a.noconvert(),
           py::keep_alive<0, 3>(), py::keep_alive<0, 6>())
      .def("apply", apply, "halves"_a, "plan"_a, "hidden"_a.noconvert())
      .def("linear", linear, "norm"_a, "matrix"_a, "x"_a, "y"_a.noconvert())
      .def("attend_all", attend_all)
      .def("lookup", lookup)
      .def("log_softmax", log_softmax, "logits"_a, "out"_a.noconvert())
      .def("sample", sample)
      .def("bandwidth", bandwidth, py::call_guard<py::gil_scoped_release>())
      .def("peak", [](Machine& self, const std::string& kind) { return self.peak(kStorages.at(kind)); },
           py::call_guard<py::gil_scoped_release>());
}
