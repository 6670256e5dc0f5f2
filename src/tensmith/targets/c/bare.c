/* What the driver needs where there is no operating system, no heap and one thread. */
#define PARALLEL_FOR each_task

static void each_task(tsm_context *context, tsm_kernel *kernel, void *const *buffers, ix count) {
  for (ix task = 0; task < count; task++) kernel(context, buffers, task, 0, task > 0);
}

static int count_threads(int asked) { return asked < 0 ? -1 : 1; }

static unsigned cpu_features(void) { return 0; }

static char *take_memory(size_t bytes) {
#ifdef TENSMITH_NO_STATIC_ARENA
  return 0;
#else
  static char memory[STATIC_BYTES] IN_SECTION(".bss.tensmith_arena");
  return bytes <= sizeof memory ? memory : 0;
#endif
}

static void return_memory(char *memory) {}
