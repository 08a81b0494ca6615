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

// Who must meet at an instruction. Unless it says otherwise, they must come through the same calls.
enum Company { WARP, WARP_BY_ANY_PATH, OWN_32_LANES };

// Waits for that company. `instruction` then runs once, on the operands of all who have come.
using Instruction = void (*)(void* const* operands, int count);
void meet(Instruction instruction, void* operands, Company company = WARP);

// memmove is AddressSanitizer's, so it checks both ranges.
inline void checked_copy(void* to, const void* from, u64 bytes) {
  static void* (*volatile move)(void*, const void*, unsigned long) = __builtin_memmove;
  move(to, from, bytes);
}

}  // namespace machine
