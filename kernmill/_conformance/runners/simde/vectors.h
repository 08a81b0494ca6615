// AVX-512 for a processor that has only AVX2. It follows SIMDe's headers, and adds what they lack.

template <class Whole, class Half, class Function> static inline auto by_halves(Whole x, Function function) {
  struct Halves { Half low, high; };
  const auto [low, high] = __builtin_bit_cast(Halves, x);
  struct { decltype(function(low)) low, high; } results = {function(low), function(high)};
  return results;
}

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(x) __builtin_bit_cast(__m512, (by_halves<__m256i, __m128i>(x, simde_mm256_cvtph_ps)))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) \
  __builtin_bit_cast(__m256i, (by_halves<__m512, __m256>(x, [](__m256 half) { return simde_mm256_cvtps_ph(half, rounding); })))

// The rest is called and not inlined, or an unrolled kernel would take long to compile.
#define INSTRUCTION static __attribute__((noinline))
using Lanes = unsigned __attribute__((ext_vector_type(16)));
using HalfLanes = unsigned short __attribute__((ext_vector_type(32)));

// As on the hardware, a byte that is masked out is not touched.
#undef _mm512_maskz_loadu_epi8
INSTRUCTION __m512i _mm512_maskz_loadu_epi8(unsigned long long mask, const void* from) {
  __m512i loaded = {};
  for (int i = 0; i < 64; ++i)
    if (mask >> i & 1) ((char*)&loaded)[i] = ((const volatile char*)from)[i];
  return loaded;
}
#undef _mm512_mask_storeu_epi8
INSTRUCTION void _mm512_mask_storeu_epi8(void* to, unsigned long long mask, __m512i value) {
  for (int i = 0; i < 64; ++i)
    if (mask >> i & 1) ((volatile char*)to)[i] = ((const char*)&value)[i];
}

#undef _mm512_permutevar_ps
INSTRUCTION __m512 _mm512_permutevar_ps(__m512 x, __m512i index) {
  const Lanes quarter = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
  return simde_mm512_permutexvar_ps((__m512i)(quarter + ((Lanes)index & 3)), x);
}
#undef _mm512_permutexvar_ps
INSTRUCTION __m512 _mm512_permutexvar_ps(__m512i index, __m512 x) { return simde_mm512_permutexvar_ps(index, x); }
#undef _mm512_shuffle_epi8
INSTRUCTION __m512i _mm512_shuffle_epi8(__m512i x, __m512i index) { return simde_mm512_shuffle_epi8(x, index); }
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4

#ifndef _MM_FROUND_NO_EXC
#define _MM_FROUND_NO_EXC SIMDE_MM_FROUND_NO_EXC
#endif

// What rounding to the nearest integer takes away.
#undef _mm512_reduce_ps
INSTRUCTION __m512 _mm512_reduce_ps(__m512 x, int control) {
  if (control & ~_MM_FROUND_NO_EXC) __builtin_trap();
  for (int i = 0; i < 16; ++i) x[i] = __builtin_isinf(x[i]) ? 0 : x[i] - __builtin_roundevenf(x[i]);
  return x;
}
// SIMDe's own needs the C library.
#undef _mm512_scalef_ps
INSTRUCTION __m512 _mm512_scalef_ps(__m512 x, __m512 power) {
  for (int i = 0; i < 16; ++i) {
    const long long exponent = __builtin_floorf(__builtin_fminf(__builtin_fmaxf(power[i], -300), 300));
    x[i] = power[i] != power[i] ? power[i] : x[i] * __builtin_bit_cast(double, (exponent + 1023) << 52);
  }
  return x;
}

#undef _mm512_madd_epi16
INSTRUCTION __m512i _mm512_madd_epi16(__m512i a, __m512i b) { return simde_mm512_madd_epi16(a, b); }
#undef _mm512_maddubs_epi16
INSTRUCTION __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) { return simde_mm512_maddubs_epi16(a, b); }
#undef _mm512_dpbusd_epi32
INSTRUCTION __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) { return simde_mm512_dpbusd_epi32(sums, a, b); }

// The bf16 instructions take numbers below 2^-126 as zero, which SIMDe leaves out.
static inline Lanes flushed(Lanes x) { return (x & 0x7f800000) != 0 ? x : x & 0x80000000; }
static inline HalfLanes flushed(HalfLanes x) { return (x & 0x7f80) != 0 ? x : x & 0x8000; }

#undef _mm512_dpbf16_ps
INSTRUCTION __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  sums = simde_mm512_dpbf16_ps((__m512)flushed((Lanes)sums), (__m512bh)flushed((HalfLanes)a), (__m512bh)flushed((HalfLanes)b));
  return (__m512)flushed((Lanes)sums);
}
#undef _mm512_cvtneps_pbh
INSTRUCTION auto _mm512_cvtneps_pbh(__m512 x) {
  const Lanes bits = flushed((Lanes)x), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : nearest_even) >> 16, decltype(HalfLanes{}.lo));
}
#undef _mm512_cvtne2ps_pbh
static inline HalfLanes _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  HalfLanes both;
  both.lo = _mm512_cvtneps_pbh(low), both.hi = _mm512_cvtneps_pbh(high);
  return both;
}
