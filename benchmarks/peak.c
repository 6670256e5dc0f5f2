/* Fused multiply-adds on the widest vectors, and nothing else. */
#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));

/* Returns how many scalar multiply-adds it did. There are enough independent chains to hide the
   latency, and few enough to stay in registers. */
__attribute__((visibility("default"))) long long multiply_add(long long iterations) {
  volatile vector opaque = (vector){0} + 1e-12f; /* so small that no sum ever grows */
  vector factor = opaque, sums[CHAINS];
#pragma GCC unroll 32
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = opaque;
  for (long long done = 0; done < iterations; done++) {
#pragma GCC unroll 32
    /* The sum is the addend, as in a GEMM, and also a factor, or the product would be hoisted. */
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] += sums[chain] * factor;
  }
#pragma GCC unroll 32
  for (int chain = 0; chain < CHAINS; chain++) opaque = sums[chain];
  return iterations * CHAINS * LANES;
}
