// Runs the script that memory.py writes to standard input, and prints the memory as it is then.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "block.h"

using namespace machine;

static void read(void* to, u64 bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) fail("the script is cut short");
}

static u64 next() {
  u64 word;
  read(&word, 8);
  return word;
}

// A count, and then that many items. A zero follows them.
template <class T> static T* next_array() {
  const u64 count = next();
  T* items = (T*)calloc(count + 1, sizeof(T));
  read(items, count * sizeof(T));
  return items;
}

int main() {
  Launch launch;
  launch.lanes = next(), launch.shared_limit = next();
  void* const arena = (void*)next();
  const u64 arena_bytes = next();
  if (mmap(arena, arena_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != arena) fail("no room for the arena");
  read(arena, arena_bytes);
  __asan_poison_memory_region(arena, arena_bytes);
  for (u64 regions = next(); regions > 0; --regions) {
    const u64 address = next(), size = next();
    __asan_unpoison_memory_region((void*)address, size);
  }
  for (u64 launches = next(); launches > 0; --launches) {
    void* library = dlopen(next_array<char>(), RTLD_NOW);
    if (!library) fail(dlerror());
    launch.entry = (decltype(launch.entry))dlsym(library, "entry");
    launch.blocks = next(), launch.threads = next(), launch.shared_bytes = next();
    launch.arguments = next_array<u64>();
    run(launch);
  }
  __asan_unpoison_memory_region(arena, arena_bytes);
  fwrite(arena, 1, arena_bytes, stdout);
  fflush(stdout);
  _Exit(0);
}
