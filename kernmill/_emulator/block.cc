// Runs the threads of one block at a time, as fibers. x86-64 only.
#include "block.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Saves the running fiber's stack pointer, and resumes another. ucontext makes system calls.
extern "C" void switch_fiber(void** save, void* resume);
asm(".globl switch_fiber; switch_fiber:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace machine {
namespace {

constexpr u64 STACK_BYTES = 256 << 10, MOST_THREADS = 1024, MOST_COPIES = 512, MOST_CLAIMS = 64;
enum State { READY, AT_INSTRUCTION, AT_BARRIER, DONE };

struct Fiber {
  void* stack_pointer;
  State state;
  Instruction instruction;
  void* operands;
  u64 path, needs;
  u32 commits, queued, landed;  // Counts of its groups of copies, and of the copies.
};

struct Copy {
  void* to;
  const void* from;
  u32 group;
};

Launch launch;
Fiber fibers[MOST_THREADS];
Copy copies[MOST_COPIES][MOST_THREADS];
void* scheduler;
int current;
u32 current_block;
u8* shared;
void* claims[MOST_CLAIMS];
u64 claimed, shared_bytes;

void pause(State state) {
  fibers[current].state = state;
  switch_fiber(&fibers[current].stack_pointer, scheduler);
}

void start() {
  launch.entry(launch.arguments);
  pause(DONE);
}

// A digest of the return addresses on this fiber's stack.
u64 path() {
  u64 digest = 0;
  for (u64* frame = (u64*)__builtin_frame_address(0); frame; frame = (u64*)frame[0]) digest = digest * 1000003 + frame[1];
  return digest;
}

// Runs an instruction at which all the lanes that it needs are waiting, if there is one.
bool execute(Fiber* warp, int count, u64 waiting) {
  while (waiting) {
    const Fiber& first = warp[__builtin_ctzll(waiting)];
    void* operands[64] = {};
    u64 here = 0, needed = 0;
    for (int i = 0; i < count; ++i)
      if (waiting >> i & 1 && warp[i].instruction == first.instruction && warp[i].path == first.path)
        here |= 1ull << i, needed |= warp[i].needs, operands[i] = warp[i].operands;
    waiting &= ~here;
    if (needed & ~here) continue;
    first.instruction(operands);
    for (int i = 0; i < count; ++i)
      if (operands[i]) warp[i].state = READY;
    return true;
  }
  return false;
}

// Runs a warp until each lane is done or at a block barrier. No other warp moves meanwhile, which
// is the schedule most likely to show a missing barrier.
void run_warp(int first, bool backwards) {
  const int count = first + launch.lanes <= launch.threads ? launch.lanes : 32;
  for (u64 waiting = 1; waiting;) {
    waiting = 0;
    for (int i = 0; i < count; ++i) {
      current = first + (backwards ? count - 1 - i : i);
      if (fibers[current].state == READY) switch_fiber(&scheduler, fibers[current].stack_pointer);
      waiting |= u64(fibers[current].state == AT_INSTRUCTION) << (current - first);
    }
    if (waiting && !execute(fibers + first, count, waiting)) fail("only some lanes reach a warp-wide instruction");
  }
}

// Whether the threads went on from a barrier, rather than being done.
bool pass_barrier() {
  const State state = fibers[0].state;
  for (int t = 0; t < launch.threads; ++t) {
    if (fibers[t].state != state) fail("only some threads reach a barrier");
    if (state == AT_BARRIER && fibers[t].path != fibers[t - t % launch.lanes].path) fail("the lanes of a warp reach different barriers");
    fibers[t].state = READY;
  }
  return state == AT_BARRIER;
}

void use_shared(u64 bytes) {
  if ((shared_bytes += bytes) > launch.shared_limit) fail("more shared memory than the target has");
}

void run_block() {
  static char* stacks = (char*)mmap(0, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const int threads = launch.threads, warps = (threads + launch.lanes - 1) / launch.lanes;
  memset(shared, 0xff, launch.shared_bytes);  // NaN, in every float type but FNUZ.
  claimed = shared_bytes = 0;
  use_shared(launch.shared_bytes);
  for (int t = 0; t < threads; ++t) {
    void** top = (void**)(stacks + (t + 1) * STACK_BYTES);
    top[-1] = top[-3] = nullptr;  // Where the chain of frames ends.
    top[-2] = (void*)start;
    fibers[t] = {top - 8, READY};
  }
  const bool backwards = current_block % 2;
  do {
    for (int w = 0; w < warps; ++w) run_warp((backwards ? warps - 1 - w : w) * launch.lanes, backwards);
  } while (pass_barrier());
}

}  // namespace

void run(const Launch& next) {
  launch = next;
  if (launch.threads % 32 || launch.threads > MOST_THREADS) fail("a block must have a multiple of 32 threads, up to 1024");
  shared = (u8*)allocate_shared(launch.shared_bytes);
  for (current_block = 0; current_block < launch.blocks; ++current_block) run_block();
  free(shared);
}

void fail(const char* message) {
  fprintf(stderr, "emulator: %s, in block %u\n", message, current_block);
  _Exit(1);
}

int thread() { return current; }
u32 block() { return current_block; }
int warp_size() { return launch.lanes; }
u8* shared_memory() { return shared; }

void block_barrier() {
  fibers[current].path = path();
  pause(AT_BARRIER);
}

void* allocate_shared(u64 bytes) {
  void* memory;
  if (posix_memalign(&memory, 1024, bytes)) fail("out of memory");
  return memory;
}

bool claim_shared(void* variable, u64 bytes) {
  for (u64 i = 0; i < claimed; ++i)
    if (claims[i] == variable) return true;
  if (claimed == MOST_CLAIMS) fail("too many shared variables");
  memset(claims[claimed++] = variable, 0xff, bytes);
  use_shared(bytes);
  return true;
}

void meet(Instruction instruction, void* operands, u64 lanes, bool by_any_path) {
  Fiber& fiber = fibers[current];
  fiber.instruction = instruction, fiber.operands = operands;
  fiber.needs = lanes & ~0ull >> (64 - launch.lanes), fiber.path = by_any_path ? 0 : path();
  pause(AT_INSTRUCTION);
}

void queue_copy(void* to, const void* from, bool present) {
  Fiber& fiber = fibers[current];
  if (u64(to) % 16 || (present && u64(from) % 16)) fail("a misaligned asynchronous copy");
  if (fiber.queued - fiber.landed == MOST_COPIES) fail("too many copies in flight");
  checked_copy(to, "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff", 16);
  copies[fiber.queued++ % MOST_COPIES][current] = {to, present ? from : nullptr, fiber.commits};
}

void cp_async_commit() { ++fibers[current].commits; }

void cp_async_wait(u32 pending) {
  static const char zeros[16] = {};
  for (Fiber& fiber = fibers[current]; fiber.landed < fiber.queued; ++fiber.landed) {
    const Copy& copy = copies[fiber.landed % MOST_COPIES][current];
    if (copy.group + pending >= fiber.commits) break;
    checked_copy(copy.to, copy.from ? copy.from : zeros, 16);
  }
}

}  // namespace machine
