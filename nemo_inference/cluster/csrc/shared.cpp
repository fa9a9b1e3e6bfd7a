// Messages and collectives between the ranks of one host, through memory that they all map.
#include <linux/futex.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>
#include <optional>
#include <thread>

namespace py = pybind11;
using namespace pybind11::literals;

namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;
using Floats = py::array_t<float, py::array::c_style>;

// A number that one process raises and others wait on. It may wrap round. Zeroed memory is a valid one.
struct alignas(64) Counter {
  std::atomic<uint32_t> value, sleepers;

  void raise(uint32_t to) {
    value = to;
    if (sleepers) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Spins for 2 ms, which covers the waits within a step, and then sleeps on a futex.
  uint32_t await_other_than(uint32_t old) {
    auto give_up = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (value == old && std::chrono::steady_clock::now() < give_up) std::this_thread::yield();
    while (value == old) {
      ++sleepers;
      syscall(SYS_futex, &value, FUTEX_WAIT, old, nullptr, nullptr, 0);
      --sleepers;
    }
    return value;
  }
};

// A stream of bytes from one writer to one reader.
class Ring {
 public:
  static constexpr size_t kCapacity = 1 << 22;
  struct Memory {
    Counter written, read;
    uint8_t data[kCapacity];
  };

  explicit Ring(Bytes memory) : held_(memory), m_(*reinterpret_cast<Memory*>(memory.mutable_data())) {
    if (size_t(memory.size()) < sizeof(Memory)) throw py::value_error("too little memory for a ring");
  }

  size_t room() const { return kCapacity - uint32_t(m_.written.value - m_.read.value); }

  void write(const Bytes& bytes) {
    const uint8_t* from = bytes.data();
    size_t left = bytes.size();
    std::optional<py::gil_scoped_release> released;
    if (left > room()) released.emplace();  // taking the GIL back can cost more than the copy
    for (uint32_t at = m_.written.value; left;) {
      m_.read.await_other_than(at - kCapacity);
      size_t count = std::min({left, room(), kCapacity - at % kCapacity});
      std::memcpy(m_.data + at % kCapacity, from, count);
      from += count, left -= count;
      m_.written.raise(at += count);
    }
  }

  void read(Bytes bytes) {
    uint8_t* to = bytes.mutable_data();
    size_t left = bytes.size();
    std::optional<py::gil_scoped_release> released;
    if (left > kCapacity - room()) released.emplace();
    for (uint32_t at = m_.read.value; left;) {
      size_t ready = uint32_t(m_.written.await_other_than(at) - at);
      size_t count = std::min({left, ready, kCapacity - at % kCapacity});
      std::memcpy(to, m_.data + at % kCapacity, count);
      to += count, left -= count;
      m_.read.raise(at += count);
    }
  }

 private:
  Bytes held_;
  Memory& m_;
};

// Collectives for a tensor-parallel group. In each round, a rank writes a chunk to its buffer and reads every rank's.
class ShmCommunicator {
 public:
  static constexpr size_t kChunk = 1 << 16;
  struct RankBuffer {
    Counter round;
    float chunks[2][kChunk];  // a rank is at most one round ahead of another
  };

  ShmCommunicator(Bytes memory, int rank, int size)
      : held_(memory), buffers_(reinterpret_cast<RankBuffer*>(memory.mutable_data())), rank_(rank), size_(size) {
    if (rank < 0 || rank >= size || size < 2 || size_t(memory.size()) < size * sizeof(RankBuffer))
      throw py::value_error("a communicator has the wrong size");
  }

  // Adds in rank order, so that the sum is deterministic.
  void all_reduce(Floats partial) {
    float* data = partial.mutable_data();
    in_rounds(data, partial.size(), [&](int rank, const float* chunk, size_t start, size_t count) {
      if (rank == 0) return void(std::memcpy(data + start, chunk, count * sizeof(float)));
      for (size_t i = 0; i < count; ++i) data[start + i] += chunk[i];
    });
  }

  // Lays the ranks' columns side by side in `whole`, as far as it is wide. A rank without `whole` only sends.
  void gather(const Floats& part, std::optional<Floats> whole) {
    if (part.ndim() != 2 || (whole && (whole->ndim() != 2 || whole->shape(0) != part.shape(0))))
      throw py::value_error("the parts do not have the rows of the whole");
    size_t width = part.shape(1), columns = whole ? whole->shape(1) : 0;
    float* out = whole ? whole->mutable_data() : nullptr;
    in_rounds(part.data(), part.size(), [&](int rank, const float* chunk, size_t start, size_t count) {
      for (size_t at = start, span; at < start + count; at += span) {
        size_t column = rank * width + at % width;
        span = std::min(width - at % width, start + count - at);
        if (column < columns)
          std::memcpy(out + at / width * columns + column, chunk + at - start, std::min(span, columns - column) * sizeof(float));
      }
    });
  }

 private:
  template <class Take>
  void in_rounds(const float* data, size_t total, const Take& take) {
    py::gil_scoped_release released;
    for (size_t start = 0; start < total; start += kChunk) {
      size_t count = std::min(kChunk, total - start);
      uint32_t round = buffers_[rank_].round.value;
      std::memcpy(buffers_[rank_].chunks[round % 2], data + start, count * sizeof(float));
      buffers_[rank_].round.raise(round + 1);
      for (int rank = 0; rank < size_; ++rank) {
        buffers_[rank].round.await_other_than(round);
        take(rank, buffers_[rank].chunks[round % 2], start, count);
      }
    }
  }

  Bytes held_;
  RankBuffer* buffers_;
  int rank_, size_;
};

}  // namespace

PYBIND11_MODULE(_shared, m) {
  m.attr("RING_BYTES") = sizeof(Ring::Memory);
  m.attr("RANK_BUFFER_BYTES") = sizeof(ShmCommunicator::RankBuffer);
  // An array that is written must not be converted: that would copy it.
  py::class_<Ring>(m, "Ring")
      .def(py::init<Bytes>(), "memory"_a.noconvert())
      .def("room", &Ring::room)
      .def("write", &Ring::write)
      .def("read", &Ring::read, "bytes"_a.noconvert());
  py::class_<ShmCommunicator>(m, "ShmCommunicator")
      .def(py::init<Bytes, int, int>(), "memory"_a.noconvert(), "rank"_a, "size"_a)
      .def("all_reduce", &ShmCommunicator::all_reduce, "partial"_a.noconvert())
      .def("gather", &ShmCommunicator::gather, "part"_a, "whole"_a.noconvert());
}
