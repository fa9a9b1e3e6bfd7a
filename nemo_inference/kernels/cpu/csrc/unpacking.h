// Turns a packed chunk into the words that a tile multiplies. packing.h is the reverse.
#pragma once

#include "tile.h"

namespace nemo {
namespace {

constexpr int kPanelVectors = kAccumulators / kTileRows;
constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int kUnitWords = kUnitVectors * kLanes;

using Unit = Words[kUnitVectors];

struct Chunk {
  const Word* header;
  const Word* words;     // once unpacked, [steps][panel columns]
  const Word* escapes;   // its panel's
  const float* scales;   // [groups][panel columns], or null
  const float* offsets;  // likewise
  int steps;
};

// Room for a chunk that is not stored as a tile reads it.
struct alignas(64) ChunkMemory {
  Word words[kChunkSteps * kPanelColumns];
  float scales[kChunkGroups * kPanelColumns];
};

// A kPacked12 weight is stored less its column's base, which is the lowest of 16 exponents. That leaves bits 11 to 14
// zero in nearly all weights, and those of a unit's first three vectors hold the fourth.
constexpr Word kKeptBits = 0x87ff87ff;

INLINE Words add_halves(Words a, Words b) { return (Words)((UnsignedShorts)a + (UnsignedShorts)b); }
INLINE Words base_of(Words bases, int vector) { return (bases >> 8 * (vector % kPanelVectors) & 0xff) * 0x00800080; }

// E4M3, in the high byte of each half, as bfloat16. The eight values with no leading 1 come from a table.
INLINE Words widen_fp8(Words w) {
  static constexpr uint16_t smallest[] = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
  const Shorts size = (Shorts)(w >> 8 & 0x007f007f);
  const Shorts small = (Shorts)look_up(smallest, (Words)(size * 0x0202 + 0x0100) & 0x0f0f0f0f);
  return (Words)(size < 8 ? small : (size << 4) + (120 << 7)) | (w & 0x80008000);
}

// Goes through a chunk's units, and writes each unpacked.
template <Storage storage>
class Unpacker {
 public:
  static constexpr int kLines = ceil_div(packed_unit_vectors(storage) * sizeof(Vec), 64);  // of a packed unit

  INLINE Unpacker(const Chunk& chunk, Word* to) : from_(chunk.words), to_(to) {
    if constexpr (storage == Storage::kPacked12) {
      UNROLL for (int v = 0; v < kUnitVectors; ++v) bases_[v] = base_of(load<Words>(chunk.header), v);
      const auto escapes = load<Escapes>(chunk.header + kLanes);
      escaped_ = escapes.units, missing_ = chunk.escapes + escapes.first;
      __builtin_prefetch(missing_), __builtin_prefetch(missing_ + 16);
    }
  }

  INLINE void next(Unit& out) {
    const Words a = load<Words>(from_), b = load<Words>(from_ + kLanes);
    if constexpr (storage == Storage::kPacked12) {
      const Words c = load<Words>(from_ + 2 * kLanes);
      const Words d = merge(0x00ff00ff, merge(0x000f000f, a >> 11, b >> 7), merge(0x00ff00ff << 7, c >> 3, c << 1));
      const Words all[] = {a, b, c, d};
      UNROLL for (int v = 0; v < kUnitVectors; ++v) out[v] = add_halves(all[v] & kKeptBits, bases_[v]);
      if (__builtin_expect(escaped_ & 1, 0)) {
        UNROLL for (int v = 0; v < kUnitVectors; ++v) out[v] = add_halves(out[v], (Words)(load<UnsignedShorts>(missing_) >> 4 * v << 12 >> 1));
        missing_ += kLanes;
      }
      escaped_ >>= 1;
    } else if constexpr (storage == Storage::kInt6) {
      const Words c = load<Words>(from_ + 2 * kLanes);
      const Words all[] = {a, b, c, merge(0x03030303, a >> 6, merge(0x0c0c0c0c, b >> 4, c >> 2))};
      UNROLL for (int v = 0; v < kUnitVectors; ++v) out[v] = all[v] & 0x3f3f3f3f;
    } else if constexpr (storage == Storage::kFp8) {
      out[0] = widen_fp8(a << 8), out[1] = widen_fp8(a), out[2] = widen_fp8(b << 8), out[3] = widen_fp8(b);
    } else {
      static constexpr uint8_t doubled[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
      const Words all[] = {a, a >> 4, b, b >> 4};
      UNROLL for (int v = 0; v < kUnitVectors; ++v)
        out[v] = storage == Storage::kFp4 ? look_up(doubled, all[v] & 0x0f0f0f0f) : all[v] & 0x0f0f0f0f;
    }
    UNROLL for (int v = 0; v < kUnitVectors; ++v) store(to_ + v * kLanes, out[v]);
    from_ += packed_unit_vectors(storage) * kLanes, to_ += kUnitWords;
  }

 private:
  const Word* from_;
  Word* to_;
  Unit bases_;
  uint64_t escaped_;
  const Word* missing_;  // an escape has four bits of each of a unit's vectors
};

template <Storage storage>
__attribute__((noinline)) void unpack_units(const Chunk& chunk, Ahead ahead, Word* to) {
  Unpacker<storage> unpacker(chunk, to);
  auto* next = static_cast<const char*>(ahead.from);
  for (int units = chunk.steps * kPanelVectors / kUnitVectors; units > 0; --units, next += ahead.step * (kUnitVectors / kPanelVectors)) {
    UNROLL for (int line = 0; line < unpacker.kLines; ++line) __builtin_prefetch(next + line * ahead.gap);
    Unit unit;
    unpacker.next(unit);
  }
}

// Calls `body` with a storage that needs unpacking, as a compile-time constant.
template <class Body>
INLINE void with_packed(Storage storage, Body body) {
  switch (storage) {
    case Storage::kPacked12: return body(std::integral_constant<Storage, Storage::kPacked12>{});
    case Storage::kFp8: return body(std::integral_constant<Storage, Storage::kFp8>{});
    case Storage::kInt6: return body(std::integral_constant<Storage, Storage::kInt6>{});
    case Storage::kInt4: return body(std::integral_constant<Storage, Storage::kInt4>{});
    case Storage::kFp4: return body(std::integral_constant<Storage, Storage::kFp4>{});
    default: return;
  }
}

// The chunk of `steps` steps at `header`, in a panel, with its words still packed.
INLINE Chunk open_chunk(const PackedWeights& weights, int panel, const Word* header, int steps, ChunkMemory& memory) {
  Chunk chunk{header, header + weights.header_words(steps), nullptr, nullptr, nullptr, steps};
  if (weights.storage == Storage::kPacked12) chunk.escapes = weights.escapes[panel].data();
  if (const int count = weights.scale_groups(steps) * kPanelColumns) {
    chunk.scales = weights.half_scales ? memory.scales : reinterpret_cast<const float*>(header);
    for (int i = 0; weights.half_scales && i < count; i += kLanes) store(memory.scales + i, load_float16(header + i / 2));
    if (weights.has_offsets) chunk.offsets = reinterpret_cast<const float*>(chunk.words) - count;
  }
  return chunk;
}

// `ahead` has the bytes to fetch for each step.
INLINE void unpack(Storage storage, Chunk& chunk, Ahead ahead, ChunkMemory& memory) {
  with_packed(storage, [&](auto storage) { unpack_units<storage>(chunk, ahead, memory.words), chunk.words = memory.words; });
}

// One output's weights, as float32: a tied matrix is the embedding too.
void read_row(const PackedWeights& weights, int output, float* row) {
  const int panel = output / kPanelColumns, column = output % kPanelColumns, in_step = inputs_in_step(weights.storage);
  const float column_scale = weights.scales.empty() ? 1 : weights.scales[output];
  const Word* header = weights.words + panel * weights.panel_words();
  ChunkMemory memory;
  for (int first = 0, depth = weights.depth(); first < depth; first += kChunkSteps, header += weights.chunk_words(kChunkSteps)) {
    Chunk chunk = open_chunk(weights, panel, header, std::min(kChunkSteps, depth - first), memory);
    unpack(weights.storage, chunk, {header, 0, 0}, memory);
    for (int i = 0, input = first * in_step; i < chunk.steps * in_step && input < weights.inputs; ++i, ++input) {
      const Word word = chunk.words[(i >> in_step / 2) * kPanelColumns + column];
      const Word bits = in_step == 2 ? word >> i % 2 * 16 << 16 : word;
      float value = in_step == 4 ? int(word >> i % 4 * 8 & 0xff) - zero_byte(weights.storage) : load<float>(&bits);
      if (chunk.scales) {
        const int at = i / weights.scale_group * kPanelColumns + column;
        value = chunk.offsets ? value * chunk.scales[at] + chunk.offsets[at] : value * chunk.scales[at];
      }
      row[weights.order.empty() ? input : weights.order[input]] = value * column_scale;
    }
  }
}

}  // namespace
}  // namespace nemo
