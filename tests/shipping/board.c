/* Firmware for QEMU's boards. It checks a model against its test vector, and prints the number of
   bytes that differ and the bytes of stack that the call took. The model is named `model`. */
#include "model.h"
#include "model_test.h"

#ifndef CALL /* A test may write its own model_test.h, and make other calls. */
#define CALL model_run(INPUTS, (void *)output, 0)
#endif

extern char bss_start[], bss_end[], stack_top[];

enum { PRINT = 0x04, EXIT = 0x18, NORMAL_END = 0x20026, PAINTED_BYTES = 1 << 16, PAINT = 0xA5 };

static void ask_host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(unsigned number) {
  char text[12], *start = text + sizeof text;
  *--start = 0, *--start = ' ';
  do *--start = (char)('0' + number % 10);
  while (number /= 10);
  ask_host(PRINT, start);
}

static char output[sizeof model_test_out_output] __attribute__((aligned(8)));

__attribute__((noinline)) static void check(void) {
  volatile unsigned char *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int n = 1; n <= PAINTED_BYTES; n++) top[-n] = PAINT;
  print((unsigned)CALL);
  unsigned wrong = 0, stack = PAINTED_BYTES;
  for (unsigned n = 0; n < sizeof output; n++)
    wrong += output[n] != ((const char *)model_test_out_output)[n];
  while (top[-(int)stack] == PAINT) stack--;
  print(wrong), print(stack);
}

void start(void) {
  *(volatile unsigned *)0xE000ED88 |= 0xF << 20; /* switches the floating-point unit on */
  __asm__ volatile("dsb\nisb" ::: "memory");
  for (volatile char *byte = bss_start; byte < bss_end; byte++) *byte = 0;
  check();
  ask_host(EXIT, (void *)NORMAL_END);
}

static void fault(void) { ask_host(EXIT, 0); }

__attribute__((used, section(".vectors"))) static const void *const vectors[] = {
    stack_top, start, fault, fault, fault, fault, fault};
