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

#include "held_weights.h"

using namespace nemo;
using namespace pybind11::literals;

namespace {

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

NormWeights view(const HeldNorm* norm, int width) {
  if (!norm) return {};
  require(norm->scale.size() == width && (!norm->bias || norm->bias->size() == width), "a norm has the wrong width");
  return {norm->scale.data(), norm->bias ? norm->bias->data() : nullptr, norm->epsilon, norm->centered};
}

PagedAttention attention_shape(const Path& path, int kv_heads, int queries_per_kv, int head_size, int latent_size,
                               bool bfloat16) {
  PagedAttention a{};
  a.kv_heads = kv_heads, a.queries_per_kv = queries_per_kv, a.head_size = head_size, a.latent_size = latent_size;
  a.scale = 1 / sqrtf(head_size), a.bfloat16 = bfloat16, a.groups = 1;
  a.key_depth = ceil_div(head_size, bfloat16 ? 2 : 1);
  a.value_words = round_up(a.value_size(), 2 * path.lanes) / (bfloat16 ? 2 : 1);
  return a;
}

// A record's field, in which the specs of architecture.py come.
template <class T>
T field(py::handle record, const char* name) { return record.attr(name).cast<T>(); }

// The values of a float32 vector that the program keeps alive, or null for None.
const float* values(const py::object& vector, int size) {
  if (vector.is_none()) return nullptr;
  require(Floats::check_(vector) && vector.cast<Floats>().size() == size, "a vector has the wrong size or type");
  return vector.cast<Floats>().data();
}

// `norms` are the query's, the key's and the value's. Returns the words that the op needs in each block of the cache.
size_t append_attention(OpList& program, int input, int output, py::handle spec, int latent_size, const py::tuple& norms,
                        const py::object& sinks, bool bfloat16, std::pair<int, int> group, size_t cache_offset) {
  const int size = field<int>(spec, "head_size");
  const py::object rotary = spec.attr("rotary"), scaling = spec.attr("query_scaling");
  auto frequencies = field<std::vector<float>>(rotary, "frequencies");
  require(latent_size >= 0 && 2 * int(frequencies.size()) + latent_size <= size, "a head has too few channels");
  PagedAttention a = attention_shape(program.machine.path, field<int>(spec, "num_kv_heads"),
                                     field<int>(spec, "queries_per_kv"), size, latent_size, bfloat16);
  a.window = field<int>(spec, "window"), a.scale = field<std::optional<float>>(spec, "scale").value_or(a.scale);
  a.soft_cap = field<float>(spec, "soft_cap"), a.sinks = values(sinks, a.kv_heads * a.queries_per_kv);
  if (!scaling.is_none()) a.scaling_beta = field<float>(scaling, "beta"), a.scaling_period = field<int>(scaling, "period");
  std::tie(a.group, a.groups) = group;
  require(a.group >= 0 && a.group < a.groups, "there is no such cache group");
  a.rotary_pairs = frequencies.size(), a.interleaved = field<bool>(rotary, "interleaved");
  auto norm = [&](int index) { return view(norms[index].cast<const HeldNorm*>(), size); };
  a.query_norm = norm(0), a.key_norm = norm(1), a.value_norm = norm(2);
  program.append(input, output, AttentionOp{a, std::move(frequencies), field<float>(rotary, "magnitude"), cache_offset});
  return a.block_words();
}

// `weights` are `RecurrentWeights`. Returns the floats that the op needs in each slot of the states.
size_t append_recurrence(OpList& program, int input, int output, py::handle spec, const py::tuple& weights, float epsilon,
                         size_t state_offset) {
  auto start = [&](const char* part) { return spec.attr("start_of")(part).cast<int>(); };
  RecurrentLayer r{field<std::string>(spec, "kind") == "gated_delta", field<int>(spec, "num_heads"), field<int>(spec, "num_groups"),
                   field<int>(spec, "key_size"), field<int>(spec, "head_size"), field<int>(spec, "conv_size")};
  const int outputs = r.heads * r.head_size;
  r.conv_at = start(r.is_delta ? "query" : "value"), r.gate_at = start("gate"), r.dt_at = start("dt");
  r.beta_at = r.is_delta ? start("beta") : 0, r.width = r.dt_at + r.heads, r.channels = outputs + 2 * r.groups * r.key_size;
  r.query_at = start("query") - r.conv_at, r.key_at = start("key") - r.conv_at, r.value_at = start("value") - r.conv_at;
  r.taps = values(weights[0], r.conv_size * r.channels), r.conv_bias = values(weights[1], r.channels);
  r.dt_bias = values(weights[2], r.heads), r.a_log = values(weights[3], r.heads), r.skip = values(weights[4], r.heads);
  r.norm = values(weights[5], r.is_delta ? r.head_size : outputs), r.epsilon = epsilon;
  require(r.taps && r.dt_bias && r.a_log && r.norm, "a recurrent layer lacks a weight");
  r.history_floats = round_up((r.conv_size - 1) * r.channels, 16);
  r.head_floats = r.key_size * round_up(r.head_size, program.machine.path.lanes);
  program.append(input, output, RecurrenceOp{r, state_offset});
  return round_up(r.history_floats + r.heads * r.head_floats, 16);
}

void append_route(OpList& program, int input, int output, py::handle spec, int first_local, int num_local,
                  const py::object& bias, const py::object& scales) {
  const int experts = !bias.is_none() ? py::len(bias) : !scales.is_none() ? py::len(scales) : 0;
  Router router{field<int>(spec, "top_k"), field<std::string>(spec, "scoring") == "sigmoid", field<bool>(spec, "normalize"),
                field<float>(spec, "scale"), field<int>(spec, "groups"), field<int>(spec, "top_groups"), first_local,
                num_local, values(bias, experts), values(scales, experts)};
  require(router.top_k > 0 && router.groups > 0, "a router chooses nothing");
  program.append(input, output, RouteOp{router, experts});
}

void append_grouped_linear(OpList& program, int input, int output, const py::tuple& matrices, int slots, int routes,
                           bool shares_input, bool summed) {
  GroupedLinearOp op{{}, slots, routes, shares_input, summed};
  require(!summed || (routes < 0 && !shares_input && slots == int(matrices.size())), "only segments can be summed");
  for (py::handle held : matrices) {
    op.matrices.push_back(view(held.cast<const HeldMatrix&>(), program.machine.path));
    const PackedMatrix &first = op.matrices[0], &last = op.matrices.back();
    require(last.inputs == first.inputs && last.outputs == first.outputs && last.panels == first.panels,
            "a group's matrices differ in shape");
  }
  require(!op.matrices.empty() && slots > 0, "a group is empty");
  program.append(input, output, std::move(op));
}

// An adapter's number, the number of one of the op's matrices, and a `PackedTerm`.
using HeldTerm = std::tuple<int, int, Integers, Integers, Integers, int, int, bool>;

void adapt(OpList& program, int index, const std::vector<HeldTerm>& held) {
  if (held.empty()) return program.adapt(index, nullptr);
  const Path& path = program.machine.path;
  const std::vector<PackedMatrix> matrices = program.matrices(index);
  const int64_t inputs = matrices[0].inputs, columns = int64_t(matrices[0].panels) * path.panel_columns;
  auto terms = std::make_unique<Terms>(matrices.size());
  for (auto& [adapter, weight, down, up, firsts, rank, span, halves] : held) {
    require(adapter >= 0 && weight >= 0 && weight < int(matrices.size()) && span > 0 && span % 2 == 0 && rank % kRanksAtOnce == 0 &&
                down.size() << halves == rank * round_up(inputs, 2 * path.lanes) && up.size() << halves == span * columns &&
                firsts.size() * path.lanes == columns,
            "a term is for another matrix");
    for (int n = 0; n < firsts.size(); ++n) require(firsts.data()[n] >= 0 && firsts.data()[n] <= rank - span, "a span is outside the rank");
    auto words = [](const Integers& array) { return reinterpret_cast<const Word*>(array.data()); };
    const LowRank term{words(down), words(up), firsts.data(), int(inputs), rank, span, halves};
    terms->add(adapter, weight, term, std::make_shared<std::tuple<Integers, Integers, Integers>>(down, up, firsts));
  }
  program.adapt(index, std::move(terms));
}

// The cache, [blocks][words]; its groups; the states, [slots][floats]; and the fields of a `Batch` after its tokens.
using StepArrays = std::tuple<py::array, int, py::array, Integers, Integers, Integers, Integers, std::optional<Integers>,
                              std::optional<Integers>>;

void add_state_row(StepPlan& plan, const Integers& slots, int row, int begin, int end, int start, int count) {
  const StateRow added{begin, end - begin, slots.at(row, 0), slots.at(row, 1), slots.at(row, 2), slots.at(row, 3) - start};
  require(added.target >= 0 && std::max({added.source, added.target, added.snapshot}) < count, "a slot is outside the states");
  require(added.snapshot < 0 || (added.cut > 0 && added.cut <= added.tokens), "a snapshot is outside its row");
  plan.state_rows.push_back(added), plan.row_of.resize(end, row);
}

StepPlan make_plan(StepArrays& arrays) {
  auto& [cache, groups, states, positions, starts, blocks, wanted, slots, adapters] = arrays;
  require(Integers::check_(cache) && cache.ndim() == 2, "the cache has the wrong shape");
  StepPlan plan;
  plan.cache = static_cast<Word*>(cache.mutable_data()), plan.block_stride = cache.shape(1);
  require(Floats::check_(states) && states.ndim() == 2, "the states have the wrong shape");
  plan.groups = groups, plan.states = static_cast<float*>(states.mutable_data()), plan.slot_stride = states.shape(1);
  plan.wanted.assign(wanted.data(), wanted.data() + wanted.size());
  if (adapters) plan.adapters.assign(adapters->data(), adapters->data() + adapters->size());
  for (int token : plan.wanted)
    if (token >= 0 && token < int(plan.adapters.size())) plan.wanted_adapters.push_back(plan.adapters[token]);
  for (int row = 0; row + 1 < starts.size(); ++row) {
    int begin = starts.at(row), end = starts.at(row + 1), start = positions.at(begin), length = start + end - begin;
    require(begin == int(plan.places.size()) && end > begin && start >= 0, "a row's tokens are out of order");
    for (int index = 0; index < ceil_div(length, kBlockTokens) * groups; ++index)
      require(blocks.at(row, index) >= 0 && blocks.at(row, index) < cache.shape(0), "a block is outside the cache");
    plan.add_sequence(start, length, blocks.data(row, 0));
    if (slots) add_state_row(plan, *slots, row, begin, end, start, states.shape(0));
  }
  return plan;
}

// Buffer 0 is `input`. Returns the buffer numbered `output`.
Floats run(OpList& program, Floats input, int output, std::optional<StepArrays> arrays) {
  require(input.ndim() == 2, "the input is not a matrix");
  StepPlan plan = arrays ? make_plan(*arrays) : StepPlan{};
  Rows first{input.mutable_data(), int(input.shape(0)), int(input.shape(1))};
  {
    py::gil_scoped_release released;
    program.run(first, plan);
  }
  Buffer& result = program.buffer(output);
  if (result.rows.data == first.data) return input;
  py::capsule owner(result.memory.release(), [](void* memory) { std::free(memory); });
  return Floats({result.rows.count, result.rows.width}, result.rows.data, owner);
}

void linear(Machine& machine, const HeldMatrix& held, const Floats& x, Floats y) {
  PackedMatrix matrix = view(held, machine.path);
  int rows = rows_of(x, matrix.inputs);
  require(rows_of(y, matrix.outputs) == rows, "the output has the wrong number of rows");
  float* out = y.mutable_data();
  py::gil_scoped_release released;
  machine.linear(matrix, {}, x.data(), rows, out, false);
}

// `qkv` is [tokens][query, key, value][head size].
Floats attend_all(Machine& machine, const Floats& qkv) {
  const int size = qkv.shape(1) / 3, rows = rows_of(qkv, 3 * size);
  require(rows > 0 && size > 0, "there is nothing to attend to");
  Floats out({rows, size});
  PagedAttention a = attention_shape(machine.path, 1, 1, size, 0, false);
  a.qkv = const_cast<float*>(qkv.data()), a.out = out.mutable_data();  // with no norm or rotation, it is only read
  {
    py::gil_scoped_release released;
    machine.attend_all(a, rows);
  }
  return out;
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
  std::vector<DrawSettings> draws;
  for (auto [temperature, top_k, top_p, min_p, uniform] : settings) draws.push_back({temperature, top_k, top_p, min_p, uniform});
  std::vector<int> tokens(rows);
  py::gil_scoped_release released;
  machine.sample(logits.data(), rows, count, draws.data(), tokens.data());
  return tokens;
}

const std::map<std::string, Storage> kStorages = {
    {"float32", Storage::kFloat32}, {"bfloat16", Storage::kBfloat16}, {"packed12", Storage::kPacked12}, {"fp8", Storage::kFp8},
    {"int8", Storage::kInt8},       {"int6", Storage::kInt6},         {"int4", Storage::kInt4},         {"fp4", Storage::kFp4}};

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
      .value("silu", Activation::kSilu)
      .value("swigluoai", Activation::kSwigluOai);

  py::enum_<Storage> storage(m, "Storage", py::module_local());
  for (auto& [name, value] : kStorages) storage.value(name.c_str(), value);

  py::class_<HeldNorm>(m, "Norm", py::module_local()).def(py::init<Floats, std::optional<Floats>, float, bool>());
  py::class_<Layout>(m, "Layout", py::module_local())
      .def(py::init(&make_layout), "machine"_a, "storage"_a, "rounds_inputs"_a, "rows"_a, "inputs"_a, "gated"_a,
           "scale_group"_a, "half_scales"_a, "has_offsets"_a)
      .def_property_readonly("words", [](const Layout& self) { return self.panels() * self.panel_words(); });
  py::class_<HeldWeights, std::shared_ptr<HeldWeights>>(m, "Weights", py::module_local())
      .def(py::init<>())
      .def_property_readonly("gated", [](const HeldWeights& self) { return self.packed.gated; });
  py::class_<HeldMatrix>(m, "Matrix", py::module_local()).def(py::init<std::shared_ptr<HeldWeights>, Activation>());

  // An array that is written, or pointed into later, must not be converted: that would copy it.
  py::class_<Machine>(m, "Machine", py::module_local())
      .def(py::init([](const std::string& name, int threads) {
        require(threads > 0, "a machine needs a thread");
        for (auto [path, runs] : built_paths())
          if (name == path->name) return std::make_unique<Machine>(*path, threads);
        throw py::value_error("no such path: " + name);
      }))
      .def_property_readonly("panel", [](const Machine& self) { return std::pair{self.path.panel_columns, self.path.lanes}; })
      .def("pack", pack, "weights"_a, "layout"_a, "words"_a.noconvert(), "values"_a.noconvert(), "scales"_a, "offsets"_a,
           "row_scales"_a, "bias"_a, "order"_a)
      .def("linear", linear, "matrix"_a, "x"_a, "y"_a.noconvert())
      .def("attend_all", attend_all)
      .def("lookup", lookup)
      .def("log_softmax", log_softmax, "logits"_a, "out"_a.noconvert())
      .def("sample", sample)
      .def("bandwidth", bandwidth, py::call_guard<py::gil_scoped_release>())
      .def("peak", [](Machine& self, const std::string& kind) { return self.peak(kStorages.at(kind)); },
           py::call_guard<py::gil_scoped_release>());

  // Each method but the last three appends an op. A program keeps alive the weights that its ops point into.
  py::class_<OpList>(m, "Program", py::module_local())
      .def(py::init<Machine&>(), py::keep_alive<1, 2>())
      .def("norm", [](OpList& self, int input, int output, const HeldNorm& norm) {
        int width = norm.scale.size();
        self.append(input, output, NormOp{view(&norm, width), width});
      }, py::keep_alive<1, 4>())
      .def("linear", [](OpList& self, int input, int output, const HeldMatrix& matrix, const HeldNorm* norm, bool add) {
        self.append(input, output, LinearOp{view(matrix, self.machine.path), view(norm, matrix.weights->packed.inputs), add});
      }, py::keep_alive<1, 4>(), py::keep_alive<1, 5>())
      .def("attention", append_attention, py::keep_alive<1, 6>(), py::keep_alive<1, 7>())
      .def("recurrence", append_recurrence, py::keep_alive<1, 5>())
      .def("gate", [](OpList& self, int input, int output) { self.append(input, output, GateOp{}); })
      .def("route", append_route, py::keep_alive<1, 7>(), py::keep_alive<1, 8>())
      .def("grouped_linear", append_grouped_linear, py::keep_alive<1, 4>())
      .def("combine", [](OpList& self, int input, int output, int routes) { self.append(input, output, CombineOp{routes}); })
      .def("scale", [](OpList& self, int buffer, float factor, float soft_cap, const std::optional<Floats>& learned) {
        require(!learned || learned->size() == 1, "a scale's weight is not one number");
        self.append(buffer, buffer, ScaleOp{factor, soft_cap, learned ? learned->data() : nullptr});
      }, "buffer"_a, "factor"_a, "soft_cap"_a, "learned"_a.noconvert(), py::keep_alive<1, 5>())
      .def("concat", [](OpList& self, int input, int output, std::vector<std::array<int, 3>> runs) {
        self.append(input, output, ConcatOp{std::move(runs)});
      })
      .def("all_reduce", [](OpList& self, int buffer, py::function reduce) {
        self.append(buffer, buffer, AllReduceOp{[reduce](Rows rows) {
          py::gil_scoped_acquire acquired;
          reduce(Floats({rows.count, rows.width}, rows.data, py::none()));  // with an owner, it is a view
        }});
      })
      .def("tree_sum", [](OpList& self, int input, int output, int terms) { self.append(input, output, TreeSumOp{terms}); })
      .def("add", [](OpList& self, int input, int output) { self.append(input, output, AddOp{}); })
      .def("select", [](OpList& self, int input, int output) { self.append(input, output, SelectOp{}); })
      .def("__len__", &OpList::size)
      .def("adapt", adapt)
      .def("run", run, "input"_a.noconvert(), "output"_a, "step"_a);
}
