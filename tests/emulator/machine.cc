// Runs a script of memory regions and launches: see __init__.py. x86-64 only.
#include "machine.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

// Saves the running fiber's stack pointer, and resumes another. ucontext makes system calls.
extern "C" void switch_fiber(void** save, void* resume);
asm(".globl switch_fiber; switch_fiber:"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace machine {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
enum State { READY, AT_EXCHANGE, AT_BARRIER, DONE };

struct Copy {
  void* to;
  const void* from;
};

struct Fiber {
  void* stack_pointer;
  State state;
  int exchanges;
  std::deque<std::vector<Copy>> copies;  // The last group is still open.
};

Fiber fibers[1024];
Offer offers[2][1024];  // A lane may make its next offer before its neighbour has read this one.
void* scheduler;
int current;
unsigned current_block;
unsigned char* shared;
Entry entry;
const uint64_t* arguments;

void pause(State state) {
  fibers[current].state = state;
  switch_fiber(&fibers[current].stack_pointer, scheduler);
}

void start() {
  entry(arguments);
  pause(DONE);
}

// Runs a warp until each lane is done or at a block barrier. No other warp moves meanwhile, which
// is the schedule most likely to show a missing barrier.
void run_warp(int warp, bool backwards) {
  for (int exchanging = 32; exchanging > 0;) {
    exchanging = 0;
    for (int i = 0; i < 32; ++i) {
      current = 32 * warp + (backwards ? 31 - i : i);
      if (fibers[current].state != DONE) switch_fiber(&scheduler, fibers[current].stack_pointer);
      exchanging += fibers[current].state == AT_EXCHANGE;
    }
    if (exchanging % 32) fail("only some lanes reach a warp-wide instruction");
  }
}

void run_block(int threads, size_t shared_bytes) {
  static char* stacks = (char*)mmap(0, 1024 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (posix_memalign((void**)&shared, 1024, shared_bytes)) fail("out of memory");
  memset(shared, 0xff, shared_bytes);  // NaN, in every float type.
  for (int t = 0; t < threads; ++t) {
    void** top = (void**)(stacks + (t + 1) * STACK_BYTES);
    top[-2] = (void*)start;
    fibers[t] = {top - 8, READY, 0, {{}}};
  }
  const bool backwards = current_block % 2;
  for (int waiting = threads; waiting > 0;) {
    for (int w = 0; w < threads / 32; ++w) run_warp(backwards ? threads / 32 - 1 - w : w, backwards);
    waiting = 0;
    for (int t = 0; t < threads; ++t) waiting += fibers[t].state == AT_BARRIER;
    if (waiting % threads) fail("only some threads reach a barrier");
  }
  free(shared);
}

uint64_t next(FILE* script) {
  uint64_t word;
  if (fread(&word, 8, 1, script) != 1) fail("the script is cut short");
  return word;
}

}  // namespace

void fail(const char* message) {
  fprintf(stderr, "emulator: %s, in block %u\n", message, current_block);
  _Exit(1);
}

int thread() { return current; }
unsigned block() { return current_block; }
unsigned char* shared_memory() { return shared; }
void block_barrier() { pause(AT_BARRIER); }

const Offer* exchange(const void* offer, size_t size) {
  Offer* round = offers[fibers[current].exchanges++ % 2];
  memcpy(round[current].bytes, offer, size);
  pause(AT_EXCHANGE);
  return round + current / 32 * 32;
}

void queue_copy(void* to, const void* from, bool present) {
  if (uintptr_t(to) % 16 || (present && uintptr_t(from) % 16)) fail("a misaligned asynchronous copy");
  memset(to, 0xff, 16);
  fibers[current].copies.back().push_back({to, present ? from : nullptr});
}

void commit_copies() { fibers[current].copies.emplace_back(); }

void await_copies(size_t pending) {
  for (auto& groups = fibers[current].copies; groups.size() > pending + 1; groups.pop_front())
    for (const Copy& copy : groups.front()) copy.from ? memmove(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
}

}  // namespace machine

int main(int, char** argv) {
  using namespace machine;
  FILE* script = fopen(argv[1], "rb");
  char* const arena = (char*)next(script);
  const size_t arena_bytes = next(script);
  if (mmap(arena, arena_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != arena) fail("no room for the arena");
  if (fread(arena, 1, arena_bytes, script) != arena_bytes) fail("the script is cut short");
  ASAN_POISON_MEMORY_REGION(arena, arena_bytes);
  for (uint64_t regions = next(script); regions > 0; --regions) {
    const uint64_t address = next(script), size = next(script);
    ASAN_UNPOISON_MEMORY_REGION((void*)address, size);
  }
  for (uint64_t launches = next(script); launches > 0; --launches) {
    entry = entries[next(script)];
    const uint64_t blocks = next(script), threads = next(script), shared_bytes = next(script);
    std::vector<uint64_t> values(next(script));
    for (uint64_t& value : values) value = next(script);
    arguments = values.data();
    for (current_block = 0; current_block < blocks; ++current_block) run_block(threads, shared_bytes);
  }
  ASAN_UNPOISON_MEMORY_REGION(arena, arena_bytes);
  fwrite(arena, 1, arena_bytes, stdout);
  fflush(stdout);
  _Exit(0);
}
