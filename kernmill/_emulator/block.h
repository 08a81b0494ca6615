// What the machine's own files share.
#pragma once
#include "machine.h"

namespace machine {

struct Launch {
  void (*entry)(const u64* arguments);
  const u64* arguments;
  u64 blocks, threads, shared_bytes;
  u64 lanes, shared_limit;  // Of the target.
};
void run(const Launch& launch);
int warp_size();

// Waits until the lanes of the mask have come here too, through the same calls unless `by_any_path`.
// `instruction` then runs once, on the operands of each lane that has come. The others' are null.
using Instruction = void (*)(void* const* operands);
void meet(Instruction instruction, void* operands, u64 lanes = ~0ull, bool by_any_path = false);

// memmove is AddressSanitizer's, so it checks both ranges.
inline void checked_copy(void* to, const void* from, u64 bytes) {
  static void* (*volatile move)(void*, const void*, unsigned long) = __builtin_memmove;
  move(to, from, bytes);
}

}  // namespace machine
