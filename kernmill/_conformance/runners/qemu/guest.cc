// The program under QEMU. It reads orders from its input, and answers each with one word.
using Word = unsigned long;

struct Order {
  Word (*function)(Word, Word, Word);  // Or null, for a system call: its number and six arguments.
  Word words[7];                       // Three arguments, how many calls, and the third's step.
};

#ifdef __aarch64__
#define NUMBER "x8"
#define ARGUMENT(n) "x" #n
#define TRAP "svc 0"
#else
#define NUMBER "a7"
#define ARGUMENT(n) "a" #n
#define TRAP "ecall"
#endif

enum : Word { READ = 63, WRITE = 64, EXIT = 93 };

static Word system_call(Word number, Word a, Word b = 0, Word c = 0, Word d = 0, Word e = 0, Word f = 0) {
  register Word which asm(NUMBER) = number, r0 asm(ARGUMENT(0)) = a, r1 asm(ARGUMENT(1)) = b, r2 asm(ARGUMENT(2)) = c,
                      r3 asm(ARGUMENT(3)) = d, r4 asm(ARGUMENT(4)) = e, r5 asm(ARGUMENT(5)) = f;
  asm volatile(TRAP : "+r"(r0) : "r"(which), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
  return r0;
}

extern "C" void _start() {
  for (Order order; system_call(READ, 0, Word(&order), sizeof(order)) == sizeof(order);) {
    const Word* w = order.words;
    Word answer = 0;
    if (!order.function) answer = system_call(w[0], w[1], w[2], w[3], w[4], w[5], w[6]);
    else for (Word i = 0; i < w[3]; ++i) answer |= order.function(w[0], w[1], w[2] + i * w[4]);
    system_call(WRITE, 1, Word(&answer), sizeof(answer));
  }
  system_call(EXIT, 0);
}
