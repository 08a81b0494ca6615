// A GPU block on the host: every thread is a fiber, and they meet at warp and block barriers.
// Every kernel includes this, so it includes nothing.
#pragma once
#pragma GCC visibility push(default)

namespace machine {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

int thread();
u32 block();
void block_barrier();
[[noreturn]] void fail(const char* message);

u8* shared_memory();
void* allocate_shared(u64 bytes);
bool claim_shared(void* variable, u64 bytes);  // Counts a static variable towards the limit.

// Copies land only when they are awaited, so that a missing wait shows.
void queue_copy(void* to, const void* from, bool present);
void cp_async_commit();
void cp_async_wait(u32 pending);

// FNUZ is e4m3 with a bias of 8, whose only NaN takes the place of -0.
enum Element { F16, BF16, FP8, FNUZ, U8, I8, FP4, E8M0, F32 };
float widen(Element element, u32 bits);
u16 narrow(Element element, float x);  // To nearest even. FP8 and FNUZ saturate.

u64 shuffle(u64 x, int lane);  // NVIDIA's, which lanes may reach by different paths.
u32 permute(u32 x, int lane);  // AMD's, which needs only the lane that it reads.
void ldmatrix(u32* m, const void* row, bool transposed);

// c += a * b, for a of 16 rows and `depth` columns. Each lane gives its own fragments.
enum Family { MMA_SYNC, MFMA, WMMA_GFX11, WMMA_GFX12 };
struct Product {
  Family family;
  int depth;
  Element of_a, of_b;
  const void *a, *b;
  void* c;
  float least = 0;  // Elements of a and b that are smaller count as zero.
};
void multiply(const Product& product);
void multiply_sparse(const Product& product, u32 positions, int selector);
void multiply_scaled(const Product& product, Element of_scales, u32 a_scales, u32 b_scales);

}  // namespace machine

#pragma GCC visibility pop

namespace machine {

template <u64... I, class... Parameter> void call(void (*kernel)(Parameter...), const u64* arguments) {
  if constexpr (sizeof...(I) == sizeof...(Parameter)) kernel(Parameter(arguments[I])...);
  else call<__integer_pack(sizeof...(Parameter))...>(kernel, arguments);
}

}  // namespace machine

#define INLINE inline
#define OUTLINED static
#define UNROLL
#define SHARED static
#define KERNEL(...) extern "C" void
// AddressSanitizer guards no static variable of an inline function, so SHARED ones move to the heap.
#define ON_HEAP(name)                                                                                 \
  static auto& name = *(decltype(&name##_declared))machine::allocate_shared(sizeof(name##_declared)); \
  const bool name##_claimed = machine::claim_shared(&name, sizeof(name))
#define ENTRY(kernel) \
  extern "C" __attribute__((visibility("default"))) void entry(const machine::u64* arguments) { machine::call(kernel, arguments); }
