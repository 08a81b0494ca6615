// mma.sync, mma.sp and ldmatrix, with the fragment layouts that the PTX manual gives for them.
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "machine.h"

namespace machine {

float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

float fp8_to_float(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  const float magnitude = (bits & 127) == 127 ? NAN : exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
  return bits & 128 ? -magnitude : magnitude;
}

uint16_t narrow(Element element, float x) {
  if (element == FP8) {
    if (x != x) return 127;
    int code = 0;
    for (; code < 126; ++code) {  // Climbs while the next is nearer, or as near and even.
      const float middle = (fp8_to_float(code) + fp8_to_float(code + 1)) / 2;
      if (fabsf(x) < middle || (fabsf(x) == middle && code % 2 == 0)) break;
    }
    return code | std::signbit(x) << 7;
  }
  if (element == F16) return __builtin_bit_cast(uint16_t, _Float16(x));
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

namespace {

uint32_t word_of(const Offer& lane, int index) {
  uint32_t word;
  memcpy(&word, lane.bytes + 4 * index, 4);
  return word;
}

// A register holds `width` adjacent elements along K, and four lanes hold adjacent registers' worth.
double element_of(Element element, const Offer* lanes, int row, int k, bool of_a) {
  const int width = element >= FP8 ? 4 : 2, part = k / (4 * width);
  const int index = of_a ? row / 8 + 2 * part : 4 + part;
  const uint32_t word = word_of(lanes[row % 8 * 4 + k / width % 4], index) >> k % width * (32 / width);
  if (element == FP8) return fp8_to_float(word);
  if (element >= BYTES) return of_a && element == BYTES ? int(uint8_t(word)) : int(int8_t(word));
  return element == F16 ? half_to_float(word) : __builtin_bit_cast(float, word << 16);
}

// Element k of a row of A meets element place(row, k) of each column of B.
template <class Place> void multiply(Element element, void* c, const Offer* lanes, Place place) {
  for (int i = 0, lane = thread() % 32; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = 0;
    for (int k = 0; k < (element >= FP8 ? 32 : 16); ++k)
      sum += element_of(element, lanes, row, k, true) * element_of(element, lanes, column, place(row, k), false);
    if (element >= BYTES) ((int32_t*)c)[i] += int32_t(sum);
    else ((float*)c)[i] += sum;
  }
}

}  // namespace

void mma(Element element, void* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  const uint32_t own[6] = {a[0], a[1], a[2], a[3], b0, b1};
  multiply(element, c, exchange(own, sizeof(own)), [](int, int k) { return k; });
}

void mma_sparse(Element element, void* c, const uint32_t* a, const uint32_t* b, uint32_t positions, int selector) {
  const uint32_t own[9] = {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], positions};
  const Offer* lanes = exchange(own, sizeof(own));
  multiply(element, c, lanes, [&](int row, int k) {
    const int chunk = k / 2, bytes = element >= FP8;
    const int lane = bytes ? chunk / 8 * 2 + row / 8 : 2 * selector + chunk / 4;
    const int nibble = word_of(lanes[row % 8 * 4 + lane], 8) >> 4 * (bytes ? chunk % 8 : chunk % 4 + row / 8 * 4) & 15;
    if (nibble % 4 >= nibble / 4) fail("the positions of a sparse operand do not ascend");
    return 4 * chunk + (k % 2 ? nibble / 4 : nibble % 4);
  });
}

void load_matrices(uint32_t* m, const void* row, bool transposed) {
  if (uintptr_t(row) % 16) abort();
  uint16_t own[8];
  memmove(own, row, sizeof(own));  // A call, so that AddressSanitizer checks it.
  const Offer* rows = exchange(own, sizeof(own));
  for (int i = 0, lane = thread() % 32; i < 4; ++i) {
    uint16_t pair[2];
    for (int j = 0; j < 2; ++j) {
      const int major = lane / 4, minor = lane % 4 * 2 + j;
      memcpy(pair + j, rows[8 * i + (transposed ? minor : major)].bytes + 2 * (transposed ? major : minor), 2);
    }
    memcpy(m + i, pair, 4);
  }
}

}  // namespace machine
