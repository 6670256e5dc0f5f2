/* What the driver needs where there is no operating system, no heap and one thread. */
#define PARALLEL_FOR each_task

static void each_task(tsm_context *context, tsm_kernel *kernel, void *const *buffers, ix count) {
  for (ix task = 0; task < count; task++) kernel(context, buffers, task, 0, task > 0);
}

static int count_threads(int asked) { return asked < 0 ? -1 : 1; }

static unsigned cpu_features(void) { return 0; }

/* Set during a call on the static arena, which an interrupt or another task must not share. */
static char is_taken;

static char *take_memory(size_t bytes) {
#ifdef TENSMITH_NO_STATIC_ARENA
  return 0;
#else
  static char memory[STATIC_BYTES] IN_SECTION(".bss.tensmith_arena");
  return bytes <= sizeof memory && !__atomic_test_and_set(&is_taken, __ATOMIC_ACQUIRE) ? memory : 0;
#endif
}

static void return_memory(char *memory) { __atomic_clear(&is_taken, __ATOMIC_RELEASE); }
