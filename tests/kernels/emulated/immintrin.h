// Stands in for the compiler's header, so that the AVX-512 paths run on any processor with AVX2.
// The compiler splits their wide vectors; these are the few instructions that they ask for by name.
#pragma once

#include <cstdint>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512bh = uint32_t __attribute__((vector_size(64)));

static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

static inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum = _mm512_fmadd_ps((__m512)(a & 0xffff0000u), (__m512)(b & 0xffff0000u), sum);
  return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), sum);
}

static inline int _mm512_test_epi32_mask(__m512i a, __m512i b) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= ((a[i] & b[i]) != 0) << i;
  return mask;
}
