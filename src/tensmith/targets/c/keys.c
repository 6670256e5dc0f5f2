/* The key that a call draws its random numbers from. runtime/keys.py gives the same for a seed. */
#define SPREAD 0x9E3779B97F4A7C15u

#ifdef STATIC_BYTES /* A microcontroller has no entropy that we know of, so it starts from seed 0. */
static uint64_t first_key;
static uint32_t keys_taken;

static void seed_keys(uint64_t seed) {
  first_key = seed * SPREAD;
  keys_taken = 0;
}

static uint64_t take_key(void) {
  return first_key + __atomic_fetch_add(&keys_taken, 1, __ATOMIC_RELAXED);
}
#else
#include <fcntl.h>
#include <time.h>

static _Atomic uint64_t next_key;
static _Atomic pid_t seeded_in; /* A forked child would otherwise repeat its parent's numbers. */

static void seed_keys(uint64_t seed) {
  next_key = seed * SPREAD;
  seeded_in = getpid();
}

/* The clock and the process's number serve where the device is missing. */
static uint64_t entropy(void) {
  struct timespec now = {0};
  clock_gettime(CLOCK_REALTIME, &now);
  uint64_t bits = 0;
  const int device = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
  if (device >= 0) {
    if (read(device, &bits, sizeof bits) < 0) bits = 0;
    close(device);
  }
  bits += ((uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec) * SPREAD;
  return bits + ((uint64_t)getpid() << 40);
}

static uint64_t take_key(void) {
  if (seeded_in != getpid()) seed_keys(entropy());
  return next_key++;
}
#endif
