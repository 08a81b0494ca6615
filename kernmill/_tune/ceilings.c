// What one thread can do at best. Each function returns the bytes or operations that it did.
// The arithmetic ones exist only for instruction sets whose best sequence is written here.
#include <stddef.h>
#include <stdint.h>

#define UNROLL _Pragma("clang loop unroll(full)")

typedef uint32_t line __attribute__((vector_size(64)));

// Reads several streams at once, each with or without a prefetch: machines differ in what is best.
int64_t read_memory(const line *data, int64_t bytes, int64_t streams, int64_t lines_ahead) {
  // Streams are a few lines short, so that they fall into different cache sets.
  int64_t length = bytes / (int64_t)sizeof(line) / streams - 9;
  line sum = {0};
  for (int64_t i = 0; i < length; i++)
    _Pragma("nounroll") for (const line *at = data + i; at < data + streams * length; at += length) {
      if (lines_ahead) __builtin_prefetch(at + lines_ahead);
      sum += *at;
    }
  volatile line sink = sum;
  (void)sink;
  return length * streams * (int64_t)sizeof(line);
}

// Runs `step` on independent sums. HIDE keeps the compiler from merging or hoisting the steps.
#define PEAK(name, type, operations_per_byte, step)                          \
  int64_t name(int64_t repeats) {                                            \
    type sums[CHAINS] = {0}, a = {0}, b = {0};                               \
    HIDE(b);                                                                 \
    for (int64_t i = 0; i < repeats; i++) {                                  \
      UNROLL for (int chain = 0; chain < CHAINS; chain++) {                  \
        type sum = sums[chain];                                              \
        HIDE(a);                                                             \
        sum = step;                                                          \
        HIDE(sum);                                                           \
        sums[chain] = sum;                                                   \
      }                                                                      \
    }                                                                        \
    return repeats * CHAINS * (int64_t)(operations_per_byte * sizeof(type)); \
  }

#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define HIDE(value) __asm__ volatile("" : "+v"(value))
#ifdef __AVX512BW__
#define CHAINS 24
#define V(name) _mm512_##name
typedef __m512 floats;
typedef __m512i integers;
#else
#define CHAINS 12
#define V(name) _mm256_##name
typedef __m256 floats;
typedef __m256i integers;
#endif

PEAK(fp32_fma, floats, 0.5, V(fmadd_ps)(a, b, sum))
#ifdef __AVX512BF16__
PEAK(bf16_dot, floats, 1, V(dpbf16_ps)(sum, (__m512bh)a, (__m512bh)b))
#else
PEAK(bf16_dot, floats, 0.5, V(fmadd_ps)(a, b, sum))
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
PEAK(int8_dot, integers, 2, V(dpbusd_epi32)(sum, a, b))
PEAK(int4_dot, integers, 2, V(dpbusd_epi32)(sum, a, b))
#else
// Pairs of 8-bit products overflow 16 bits, so exact sums need operands widened to 16 bits.
PEAK(int8_dot, integers, 1, V(add_epi32)(sum, V(madd_epi16)(a, b)))
PEAK(int4_dot, integers, 2, V(add_epi16)(sum, V(maddubs_epi16)(a, b)))
#endif

#elif defined(__aarch64__)
#include <arm_neon.h>
#define CHAINS 24
#define HIDE(value) __asm__ volatile("" : "+w"(value))

PEAK(fp32_fma, float32x4_t, 0.5, vfmaq_f32(sum, a, b))
PEAK(bf16_dot, float32x4_t, 0.5, vfmaq_f32(sum, a, b))
#ifdef __ARM_FEATURE_DOTPROD
PEAK(int8_dot, int32x4_t, 2, vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b))
PEAK(int4_dot, int32x4_t, 2, vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b))
#endif
#endif
