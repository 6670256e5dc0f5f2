/* What the driver needs of an operating system. */
#include <stdlib.h>
#include <unistd.h>

#define PARALLEL_FOR tensmith_parallel_for

static int available_cpus(void) {
#ifdef CPU_COUNT
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
  return (int)max(1, sysconf(_SC_NPROCESSORS_ONLN));
}

static int default_threads(void) {
  const char *digit = getenv("TENSMITH_THREADS");
  if (!digit || !*digit) {
    if (DEFAULT_THREADS) return DEFAULT_THREADS;
    return (int)max(1, min(min(available_cpus(), cpu_quota("/proc/self")), MAX_THREADS));
  }
  int count = 0;
  for (; *digit >= '0' && *digit <= '9' && count <= MAX_THREADS; digit++)
    count = 10 * count + *digit - '0';
  return *digit || !count ? -1 : count;
}

/* Below 1 if it is out of range. The default is found once, so that an arena's size stays right. */
static int count_threads(int asked) {
  static atomic_int found;
  if (!asked && !found) found = default_threads();
  const int count = asked ? asked : found;
  return count > MAX_THREADS ? -1 : count;
}

/* A call leaves its memory here for the next. A block starts with its size. */
static size_t *_Atomic idle_memory;

static char *take_memory(size_t bytes) {
  size_t *block = atomic_exchange(&idle_memory, (size_t *)0);
  if (!block || *block < bytes) {
    free(block);
    if (bytes > PTRDIFF_MAX / 2 || !(block = malloc(sizeof *block + bytes))) return 0;
    *block = bytes;
  }
  return (char *)(block + 1);
}

static void return_memory(char *memory) { free(atomic_exchange(&idle_memory, (size_t *)memory - 1)); }

__attribute__((destructor)) static void free_memory(void) {
  free(atomic_exchange(&idle_memory, (size_t *)0));
}

#if defined(__x86_64__)
typedef struct {
  unsigned a, b, c, d;
} cpu_leaf;

static cpu_leaf cpuid(unsigned leaf, unsigned part) {
  cpu_leaf r;
  __asm__("cpuid" : "=a"(r.a), "=b"(r.b), "=c"(r.c), "=d"(r.d) : "a"(leaf), "c"(part));
  return r;
}

static unsigned probe_features(void) {
  if (cpuid(0, 0).a < 7 || !(cpuid(1, 0).c >> 27 & 1)) return 0;
  unsigned saved; /* the registers that the system keeps when it switches threads */
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const cpu_leaf basic = cpuid(1, 0), more = cpuid(7, 0), newest = cpuid(7, 1);
  const unsigned narrow = (basic.c >> 12 & 1) * HAS_FMA | (more.b >> 5 & 1) * HAS_AVX2 |
                          (more.a && newest.a >> 4 & 1) * HAS_AVX_VNNI;
  const unsigned wide = (more.b >> 16 & 1) * HAS_AVX512F | (more.b >> 17 & 1) * HAS_AVX512DQ |
                        (more.b >> 30 & 1) * HAS_AVX512BW | (more.b >> 31) * HAS_AVX512VL |
                        (more.c >> 11 & 1) * HAS_AVX512_VNNI |
                        (more.a && newest.a >> 5 & 1) * HAS_AVX512_BF16;
  return ((saved & 0x06) == 0x06 ? narrow : 0) | ((saved & 0xE6) == 0xE6 ? wide : 0);
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static unsigned probe_features(void) {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return (first >> 20 & 1) * HAS_ASIMDDP | (second >> 13 & 1) * HAS_I8MM | (second >> 14 & 1) * HAS_BF16;
}
#elif defined(__aarch64__) && defined(__APPLE__)
static unsigned probe_features(void) { return HAS_ASIMDDP; }
#else
static unsigned probe_features(void) { return 0; }
#endif

/* Asked once, for a virtual machine takes many microseconds to answer. */
static unsigned cpu_features(void) {
  static atomic_uint found;
  if (!found) found = probe_features() | 1u << 31;
  return found;
}
