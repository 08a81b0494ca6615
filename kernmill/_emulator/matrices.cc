// Matrix instructions: NVIDIA's mma.sync and mma.sp, and AMD's MFMA and WMMA.
#include "block.h"

namespace machine {
namespace {

struct Place {
  int row, column;
};

// Where a lane's element i of A is. With `of_b`, the same for B transposed.
Place operand_place(Family family, bool of_b, int lane, int i, int count, int in_word) {
  if (family == WMMA_GFX11) return {lane % 16, i};  // The upper 16 lanes repeat the lower.
  if (family != MMA_SYNC) return {lane % 16, lane / 16 * count + i};
  const int word = i / in_word, column = lane % 4 * in_word + i % in_word;
  return of_b ? Place{lane / 4, word * 4 * in_word + column} : Place{lane / 4 + word % 2 * 8, word / 2 * 4 * in_word + column};
}

Place sum_place(Family family, int lane, int i) {
  switch (family) {
    case MMA_SYNC: return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2};
    case MFMA: return {lane / 16 * 4 + i, lane % 16};
    case WMMA_GFX11: return {2 * i + lane / 16, lane % 16};
    default: return {lane / 16 * 8 + i, lane % 16};
  }
}

struct Operands : Product {
  u32 positions, a_scales, b_scales;
  int selector;
  Element of_scales;
};
using Matrix = double[16][128];

const Operands& of(void* const* lanes, int lane) { return *(const Operands*)lanes[lane]; }
int bits_of(Element element) { return element <= BF16 ? 16 : element == FP4 ? 4 : element == F32 ? 32 : 8; }
int columns_of(const Product& product) { return product.family == MMA_SYNC ? 8 : 16; }

void gather(Matrix& matrix, void* const* lanes, bool of_b, int depth) {
  const Product& product = of(lanes, 0);
  const Element element = of_b ? product.of_b : product.of_a;
  const bool repeated = product.family == WMMA_GFX11;
  const int bits = bits_of(element), in_word = 32 / bits;
  const int count = (of_b ? columns_of(product) : 16) * depth / (repeated ? 16 : warp_size());
  const auto fragment = [&](int lane) { return (const u32*)(of_b ? of(lanes, lane).b : of(lanes, lane).a); };
  for (int lane = 0; lane < warp_size(); ++lane) {
    if (repeated && __builtin_memcmp(fragment(lane), fragment(lane % 16), count * bits / 8))
      fail("the halves of a wave give WMMA different operands");
    for (int i = 0; i < count; ++i) {
      const Place place = operand_place(product.family, of_b, lane, i, count, in_word);
      const float x = widen(element, fragment(lane)[i / in_word] >> i % in_word * bits);
      matrix[place.row][place.column] = __builtin_fabsf(x) < product.least ? 0 : x;
    }
  }
}

// Adds term(row, column, k) to each sum, for every k below `depth`.
template <class Term> void accumulate(void* const* lanes, int depth, Term term) {
  const Product& product = of(lanes, 0);
  for (int lane = 0; lane < warp_size(); ++lane)
    for (int i = 0; i < 16 * columns_of(product) / warp_size(); ++i) {
      const Place place = sum_place(product.family, lane, i);
      double sum = 0;
      for (int k = 0; k < depth; ++k) sum += term(place.row, place.column, k);
      if (product.of_a == U8 || product.of_a == I8) ((u32*)of(lanes, lane).c)[i] += int(sum);
      else ((float*)of(lanes, lane).c)[i] += sum;
    }
}

Matrix a, b;

void dense(void* const* lanes) {
  const int depth = of(lanes, 0).depth;
  gather(a, lanes, false, depth), gather(b, lanes, true, depth);
  accumulate(lanes, depth, [](int row, int column, int k) { return a[row][k] * b[column][k]; });
}

// A has two of every four elements along K, and a nibble says which.
void sparse(void* const* lanes) {
  const Operands& first = of(lanes, 0);
  const bool bytes = bits_of(first.of_a) == 8;
  gather(a, lanes, false, first.depth / 2), gather(b, lanes, true, first.depth);
  accumulate(lanes, first.depth / 2, [&](int row, int column, int k) {
    const int chunk = k / 2, lane = bytes ? chunk / 8 * 2 + row / 8 : 2 * first.selector + chunk / 4;
    const int nibble = of(lanes, row % 8 * 4 + lane).positions >> 4 * (bytes ? chunk % 8 : chunk % 4 + row / 8 * 4) & 15;
    if (nibble % 4 >= nibble / 4) fail("the positions of a sparse operand do not ascend");
    return a[row][k] * b[column][4 * chunk + (k % 2 ? nibble / 4 : nibble % 4)];
  });
}

// Each byte of a lane's scales serves a block along K. Of every four lanes, the first two give the
// scales of two rows of A, and the first those of a column of B.
void scaled(void* const* lanes) {
  const Operands& first = of(lanes, 0);
  const int block = first.of_scales == E8M0 ? 32 : 16;
  const auto scale = [&](u32 scales, int k) {
    const u8 bits = scales >> k / block * 8;
    if (first.of_scales == FP8 && bits > 127) fail("a block's scale is negative");
    return widen(first.of_scales, bits);
  };
  gather(a, lanes, false, first.depth), gather(b, lanes, true, first.depth);
  for (int k = 0; k < first.depth; ++k) {
    for (int row = 0; row < 16; ++row) a[row][k] *= scale(of(lanes, row % 8 * 4 + row / 8).a_scales, k);
    for (int column = 0; column < 8; ++column) b[column][k] *= scale(of(lanes, 4 * column).b_scales, k);
  }
  accumulate(lanes, first.depth, [](int row, int column, int k) { return a[row][k] * b[column][k]; });
}

}  // namespace

void multiply(const Product& product) {
  Operands own = {product};
  meet(dense, &own);
}

void multiply_sparse(const Product& product, u32 positions, int selector) {
  Operands own = {product, positions, 0, 0, selector};
  meet(sparse, &own);
}

void multiply_scaled(const Product& product, Element of_scales, u32 a_scales, u32 b_scales) {
  Operands own = {product, 0, a_scales, b_scales, 0, of_scales};
  meet(scaled, &own);
}

}  // namespace machine
