// Instructions that move values between lanes.
#include "block.h"

namespace machine {
namespace {

struct Move {
  u64 given;
  int from;
  u64 taken;
};

void move(void* const* lanes) {
  for (int lane = 0; lane < warp_size(); ++lane)
    if (Move* own = (Move*)lanes[lane]) own->taken = ((Move*)lanes[own->from])->given;
}

struct Rows {
  u16 given[8], taken[8];
};

template <bool TRANSPOSED> void spread_rows(void* const* lanes) {
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 8; ++i) {
      const int major = lane / 4, minor = lane % 4 * 2 + i % 2;
      ((Rows*)lanes[lane])->taken[i] = ((Rows*)lanes[i / 2 * 8 + (TRANSPOSED ? minor : major)])->given[TRANSPOSED ? major : minor];
    }
}

}  // namespace

u64 shuffle(u64 x, int lane) {
  Move own = {x, lane & 31};
  meet(move, &own, ~0ull, true);
  return own.taken;
}

u32 permute(u32 x, int lane) {
  Move own = {x, lane & (warp_size() - 1)};
  meet(move, &own, 1ull << own.from);
  return own.taken;
}

void ldmatrix(u32* m, const void* row, bool transposed) {
  if (u64(row) % 16) fail("a misaligned row of a matrix");
  Rows own;
  checked_copy(own.given, row, 16);
  meet(transposed ? spread_rows<true> : spread_rows<false>, &own);
  checked_copy(m, own.taken, 16);
}

}  // namespace machine
