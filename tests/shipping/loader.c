/* Does what `tensmith.load` does after choosing a variant, for a machine whose Python is not here.
   Run it in a folder with model.so, pool.so and weights.bin:  loader OUTPUT_BYTES INPUT_FILE... */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

static void *allocate(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

static void *contents(const char *path) {
  FILE *file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  const size_t bytes = ftell(file);
  void *data = allocate(bytes);
  rewind(file);
  return fread(data, 1, bytes, file) == bytes ? data : 0;
}

int main(int count, char **words) {
  void *model = dlopen("./model.so", RTLD_NOW), *pool = dlopen("./pool.so", RTLD_NOW);
  if (!model || !pool) return fputs(dlerror(), stderr), 1;
  void *tensors[16];
  for (int n = 2; n < count; n++) tensors[n - 2] = contents(words[n]);
  tensors[count - 2] = allocate(atol(words[1]));

  tsm_int measured[64];
  if (((__typeof__(tensmith_measure) *)dlsym(model, "tensmith_measure"))(0, measured)) return 1;
  tsm_context context = {.version = TSM_ABI_VERSION,
                         .threads = 3,
                         .tensors = tensors,
                         .arena = allocate(measured[0]),
                         .scratch = allocate(3 * measured[1]),
                         .scratch_bytes = measured[1],
                         .weights = contents("weights.bin"),
                         .parallel_for = dlsym(pool, "tensmith_parallel_for")};
  if (((__typeof__(tensmith_run) *)dlsym(model, "tensmith_run"))(&context)) return 1;
  return !fwrite(tensors[count - 2], atol(words[1]), 1, stdout);
}
