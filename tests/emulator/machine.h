// A GPU block on the host: every thread is a fiber, and they meet at warp and block barriers.
#pragma once
#include <cstddef>
#include <cstdint>
#include <utility>

namespace machine {

int thread();
unsigned block();
unsigned char* shared_memory();
void block_barrier();
[[noreturn]] void fail(const char* message);

// Every lane of the warp offers up to 40 bytes, and gets the offers of all 32 lanes.
struct Offer {
  alignas(8) unsigned char bytes[40];
};
const Offer* exchange(const void* offer, size_t size);

// Copies land only when they are awaited, so that a missing wait shows.
void queue_copy(void* to, const void* from, bool present);
void commit_copies();
void await_copies(size_t pending);

enum Element { F16, BF16, FP8, BYTES, SIGNED_BYTES };
float half_to_float(uint16_t bits);
float fp8_to_float(uint8_t bits);
uint16_t narrow(Element element, float x);
void mma(Element element, void* c, const uint32_t* a, uint32_t b0, uint32_t b1);
void mma_sparse(Element element, void* c, const uint32_t* a, const uint32_t* b, uint32_t positions, int selector);
void load_matrices(uint32_t* m, const void* row, bool transposed);

using Entry = void (*)(const uint64_t* arguments);
extern const Entry entries[];

template <class... Parameter, size_t... I>
void call(void (*kernel)(Parameter...), const uint64_t* arguments, std::index_sequence<I...>) {
  kernel(Parameter(arguments[I])...);
}
template <class... Parameter> void call(void (*kernel)(Parameter...), const uint64_t* arguments) {
  call(kernel, arguments, std::index_sequence_for<Parameter...>{});
}

}  // namespace machine
