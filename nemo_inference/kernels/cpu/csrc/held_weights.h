// Packed weights as Python holds them: checks their arrays, keeps them alive, and packs with the GIL released.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>

#include "program.h"

namespace nemo {

namespace py = pybind11;

using Floats = py::array_t<float, py::array::c_style>;
using Integers = py::array_t<int32_t, py::array::c_style>;

struct HeldWeights {
  PackedWeights packed{};
  py::object memory;  // that `packed.words` points into
};

struct HeldMatrix {
  std::shared_ptr<HeldWeights> weights;
  Activation activation;
};

inline PackedMatrix view(const HeldMatrix& matrix, const Path& path) {
  const PackedWeights& packed = matrix.weights->packed;
  require(packed.words && packed.lanes == path.lanes, "a matrix is not packed for this path");
  return {&packed, packed.inputs, packed.outputs, packed.panels(), matrix.activation};
}

inline Layout make_layout(const Machine& machine, Storage storage, bool rounds_inputs, int rows, int inputs, bool gated,
                          int scale_group, bool half_scales, bool has_offsets) {
  require(rows > 0 && inputs > 0 && !(gated && rows % 2), "a matrix is empty, or lacks a row");
  const bool divides = scale_group >= 16 && kChunkSteps * inputs_in_step(storage) % scale_group == 0;
  require(!scale_group || (divides && storage >= Storage::kFp8), "a matrix cannot have such groups");
  require(!has_offsets || (scale_group && is_integer(storage)), "a matrix cannot have offsets");
  return {storage, rounds_inputs, inputs, rows >> gated, gated, scale_group, half_scales, has_offsets, machine.path.lanes,
          machine.path.panel_columns};
}

// A value for each row of the checkpoint's matrix, in the order of the packed columns.
inline std::vector<float> by_column(const Layout& layout, const std::optional<Floats>& values) {
  if (!values) return {};
  require(values->size() == layout.outputs << layout.gated, "a vector is for another matrix");
  std::vector<float> columns(layout.panels() * layout.panel_columns);
  for (size_t column = 0; column < columns.size(); ++column)
    if (const int row = layout.source_row(column); row >= 0) columns[column] = values->data()[row];
  return columns;
}

// Replaces what `held` holds, so that every program which uses it sees the new weights. `values` are rows of bytes.
inline void pack(Machine& machine, HeldWeights& held, const Layout& layout, Integers words, const py::array_t<uint8_t, 0>& values,
                 const std::optional<py::array>& scales, const std::optional<Floats>& offsets,
                 const std::optional<Floats>& row_scales, const std::optional<Floats>& bias, const std::optional<Integers>& order) {
  const PackedWeights& old = held.packed;
  require(!old.words || (old.inputs == layout.inputs && old.outputs == layout.outputs && old.gated == layout.gated),
          "new weights have another shape");
  const int rows = layout.outputs << layout.gated, size = layout.storage >= Storage::kFp8 ? 1 : 4 / inputs_in_step(layout.storage);
  const bool narrows = size == 2 && values.ndim() == 2 && values.shape(1) == 4 * layout.inputs;
  require(values.ndim() == 2 && values.shape(0) == rows && values.shape(1) == layout.inputs * size << narrows && values.strides(1) == 1 &&
              values.strides(0) >= 0 && size_t(words.size()) == layout.panels() * layout.panel_words(),
          "a matrix does not have the stated shape");
  const int64_t groups = layout.scale_group ? rows * ceil_div(layout.inputs, layout.scale_group) : 0;
  require((!groups || (scales && scales->flags() & py::array::c_style && scales->nbytes() == groups * (layout.half_scales ? 2 : 4))) &&
              (!layout.has_offsets || (offsets && offsets->size() == groups)),
          "a matrix does not have the stated groups");
  PackedWeights packed{layout, reinterpret_cast<Word*>(words.mutable_data()), by_column(layout, bias), by_column(layout, row_scales)};
  if (order) packed.order.assign(order->data(), order->data() + order->size());
  require(!order || order->size() == layout.inputs, "an order is for another matrix");
  for (int input : packed.order) require(input >= 0 && input < layout.inputs, "an order names no input");
  const SourceMatrix source{reinterpret_cast<const char*>(values.data()), size_t(values.strides(0)),
                            groups ? static_cast<const char*>(scales->data()) : nullptr, offsets ? offsets->data() : nullptr, narrows};
  {
    py::gil_scoped_release released;
    machine.pack(packed, source);
  }
  held.packed = std::move(packed), held.memory = words;
}

// The weights of these outputs, as float32.
inline Floats lookup(Machine& machine, const HeldMatrix& held, const Integers& ids) {
  const PackedWeights& weights = *view(held, machine.path).weights;
  for (int row = 0; row < ids.size(); ++row) require(ids.at(row) >= 0 && ids.at(row) < weights.outputs, "a token is outside the vocabulary");
  Floats rows({int(ids.size()), weights.inputs});
  float* out = rows.mutable_data();
  const int32_t* outputs = ids.data();
  machine.each_row(ids.size(), [&](size_t row) { machine.path.read_row(weights, outputs[row], out + row * weights.inputs); });
  return rows;
}

}  // namespace nemo
