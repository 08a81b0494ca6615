// The formats of elements.
#include "machine.h"

namespace machine {

static float small_float(u32 bits, int exponent_bits, int fraction_bits, int bias) {
  const int exponent = (bits >> fraction_bits) % (1 << exponent_bits), fraction = bits % (1 << fraction_bits);
  const float unit = __builtin_bit_cast(float, (127 + (exponent ? exponent : 1) - bias - fraction_bits) << 23);
  const float magnitude = unit * (exponent ? fraction + (1 << fraction_bits) : fraction);
  return bits >> (exponent_bits + fraction_bits) & 1 ? -magnitude : magnitude;
}

float widen(Element element, u32 bits) {
  const float nan = __builtin_nanf("");
  switch (element) {
    case F16: return (bits & 0x7c00) == 0x7c00 ? __builtin_bit_cast(_Float16, u16(bits)) : small_float(bits, 5, 10, 15);
    case BF16: return __builtin_bit_cast(float, bits << 16);
    case F32: return __builtin_bit_cast(float, bits);
    case FP8: return (bits & 127) == 127 ? nan : small_float(bits, 4, 3, 7);
    case FNUZ: return u8(bits) == 128 ? nan : small_float(bits, 4, 3, 8);
    case FP4: return small_float(bits, 2, 1, 1);
    case E8M0: return u8(bits) == 255 ? nan : __builtin_ldexpf(1, u8(bits) - 127);
    case U8: return u8(bits);
    default: return (signed char)bits;
  }
}

u16 narrow(Element element, float x) {
  const u32 bits = __builtin_bit_cast(u32, x);
  if (element == F16) return __builtin_bit_cast(u16, _Float16(x));
  if (element == BF16) return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (x != x) return element == FNUZ ? 128 : 127;
  int code = 0;
  for (int step = 64; step > 0; step /= 2) {  // Climbs to a code if it is nearer than the one below, or as near and even.
    const float middle = (widen(element, code + step - 1) + widen(element, code + step)) / 2;
    if (__builtin_fabsf(x) > middle || (__builtin_fabsf(x) == middle && step > 1)) code += step;
  }
  return element == FNUZ && code == 0 ? 0 : code | bits >> 31 << 7;
}

}  // namespace machine
