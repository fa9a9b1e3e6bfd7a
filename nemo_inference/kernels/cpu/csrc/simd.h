// The vector type that the kernels are written over. Only this file knows the instruction set.
//
// The build turns contraction off, so a multiply and an add fuse only where `fma` says so.
// Otherwise two instances of one template could round the same row differently.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "path.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace nemo {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = Word __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// Makes the compiler hold a vector in a register, and forget what it knows of it.
template <class T>
INLINE void opaque(T& value) {
#if defined(__FMA__) || (defined(__SSE2__) && !defined(__AVX2__))
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// sum = fma(a, b, sum). A full tile needs nearly every register, and GCC spills some unless each sum
// is made to stay in its own.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
INLINE Vec pair_dot(Words a, Words b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
constexpr bool kHasPairDot = false;
template <class T>
Vec pair_dot(T a, T b, Vec c);  // named, but never called
#endif

// Adds the products of two pairs of int16 to each int32 of `sum`.
INLINE void add_short_dot(Vec& sum, Words a, Words b) {
#if defined(__FMA__)
  Words products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#else
  auto low = [](Words w) { return (Ints)(w << 16) >> 16; };
  sum = (Vec)((Ints)sum + low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// Likewise, of four signed bytes and four unsigned ones (VNNI). Integer sums are exact, so both give the same bits.
#if defined(__AVX512VL__)
constexpr bool kMayHaveByteDot = true;
inline bool has_byte_dot() { return __builtin_cpu_supports("avx512vnni"); }
INLINE void add_byte_dot(Vec& sum, Words a, Words b) { asm volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b)); }
#else
constexpr bool kMayHaveByteDot = false;
inline bool has_byte_dot() { return false; }
template <class T>
void add_byte_dot(Vec& sum, T a, T b);  // named, but never called
#endif

template <class T = Vec>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) { std::memcpy(to, &value, sizeof value); }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec keep(Ints mask, Vec v) { return (Vec)(mask & (Ints)v); }

// The first `count` lanes from memory, or all of them if there are enough.
INLINE Vec load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(fill);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

template <class Lane, int kCount>
struct VectorOf {
  typedef Lane Type __attribute__((vector_size(kCount * sizeof(Lane))));
};

// Folds the lanes as a fixed tree, by halves. `op` takes vectors of any width, and single lanes.
template <class V, class Op>
INLINE auto fold(V v, Op op) {
  using Lane = std::decay_t<decltype(v[0])>;
  if constexpr (constexpr int kHalf = sizeof(V) / sizeof(Lane) / 2; kHalf == 1) {
    return op(Lane(v[0]), Lane(v[1]));
  } else {
    typename VectorOf<Lane, kHalf>::Type halves[2];
    store(halves, v);
    return fold(op(halves[0], halves[1]), op);
  }
}
INLINE float lane_sum(Vec v) { return fold(v, [](auto a, auto b) { return a + b; }); }
INLINE float lane_max(Vec v) { return fold(v, [](auto a, auto b) { return a > b ? a : b; }); }

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// The two bfloat16 halves of each word, as float32.
INLINE Vec low_half(Words w) { return (Vec)(w << 16); }
INLINE Vec high_half(Words w) { return (Vec)(w & 0xffff0000u); }

// The even and the odd bytes of each word, as pairs of int16. The bytes are unsigned.
INLINE Words even_bytes(Words w) { return w & 0x00ff00ff; }
INLINE Words odd_bytes(Words w) { return (Words)((UnsignedShorts)w >> 8); }

// The bytes of a vector's first half, each in 16 bits.
INLINE Words spread_bytes(Words w) {
  return (Words)__builtin_convertvector(load<VectorOf<uint8_t, 2 * kLanes>::Type>(&w), UnsignedShorts);
}

// The bits of `a` that `mask` has, and the others of `b`.
INLINE Words merge(Word mask, Words a, Words b) { return ((a ^ b) & mask) ^ b; }

// For each byte of `indices`, which is below 16, that byte of the table.
INLINE Words look_up(const void* table, Words indices) {
#if defined(__AVX512BW__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), (__m512i)indices);
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
#else
  Bytes bytes = (Bytes)indices;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = static_cast<const uint8_t*>(table)[bytes[i]];
  return (Words)bytes;
#endif
}

// Finite values only.
INLINE Vec load_float16(const void* from) {
#if defined(__AVX512BW__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const Words bits = __builtin_convertvector(load<VectorOf<uint16_t, kLanes>::Type>(from), Words);
  return (Vec)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
#endif
}

// The lanes of two vectors in turn, from lane `kFirst` of each.
template <int kFirst, size_t... kLane>
INLINE Words interleave(Words a, Words b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Words{Word(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

INLINE void transpose_square(Words (&rows)[kLanes]) {
  UNROLL for (int done = 1; done < kLanes; done *= 2) {
    Words next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>{});
      next[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], std::make_index_sequence<kLanes>{});
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Two float32 bit patterns as one word of bfloat16, rounded to nearest even. T is Word or Words.
template <class T>
INLINE T pair(T low, T high) {
  auto rounded = [](T bits) { return bits + 0x7fffu + ((bits >> 16) & 1u); };
  return (rounded(low) >> 16) | (rounded(high) & 0xffff0000u);
}

// Two vectors' values, in their order, as bfloat16.
INLINE Words to_bfloat16(Vec first, Vec second) {
#if defined(__AVX512BF16__) && defined(__AVX512BW__)
  return (Words)_mm512_cvtne2ps_pbh(second, first);
#else
  const Vec values[] = {first, second};
  VectorOf<uint64_t, kLanes>::Type both;
  std::memcpy(&both, values, sizeof both);
  return pair(__builtin_convertvector(both, Words), __builtin_convertvector(both >> 32, Words));
#endif
}

// e^x to about one unit in the last place. It is 0 below -64, which keeps slow denormal numbers out
// of later products, and stops growing at 64.
INLINE Vec exp(Vec x) {
  Ints vanishes = x < -64.0f;
  x = min(splat(64), x);
  const Vec shift = splat(12583039.0f);  // 1.5 * 2^23 + 127: leaves a biased exponent in the low bits
  Vec shifted = fma(x, splat(1.44269504f), shift), n = shifted - shift;
  Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2
  Vec series = splat(1.0f / 5040);
  constexpr float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (float term : terms) series = fma(series, r, splat(term));
  return keep(~vanishes, series * (Vec)((Words)shifted << 23));
}

}  // namespace
}  // namespace nemo
