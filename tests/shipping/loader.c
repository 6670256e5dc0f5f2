/* Does what `tensmith.load` does after choosing a variant, for a machine whose Python is not here.
   Run it in a folder with model.so, pool.so, and weight.0 and so on:  loader TENSOR_FILE...
   Each file has a tensor's bytes, or room for them, and gets what the call leaves there. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "abi.h"

static void *allocate(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

static void *contents(const char *path, size_t *bytes) {
  FILE *file = fopen(path, "rb");
  if (!file) return 0;
  fseek(file, 0, SEEK_END);
  void *data = allocate(*bytes = ftell(file));
  rewind(file);
  if (fread(data, 1, *bytes, file) != *bytes || fclose(file)) abort();
  return data;
}

int main(int count, char **words) {
  void *model = dlopen("./model.so", RTLD_NOW), *pool = dlopen("./pool.so", RTLD_NOW);
  if (!model || !pool) return fputs(dlerror(), stderr), 1;
  void *tensors[16];
  size_t bytes[16], unused;
  for (int n = 1; n < count; n++) tensors[n - 1] = contents(words[n], &bytes[n - 1]);
  const char *weights[256];
  for (int n = 0; n < 256; n++) {
    char name[16];
    sprintf(name, "weight.%d", n);
    weights[n] = contents(name, &unused);
  }

  tsm_int measured[64];
  if (((__typeof__(tensmith_measure) *)dlsym(model, "tensmith_measure"))(0, measured)) return 1;
  tsm_context context = {.version = TSM_ABI_VERSION,
                         .threads = 3,
                         .tensors = tensors,
                         .arena = allocate(measured[0]),
                         .scratch = allocate(3 * measured[1]),
                         .scratch_bytes = measured[1],
                         .weights = weights,
                         .parallel_for = dlsym(pool, "tensmith_parallel_for")};
  const tsm_int failure = ((__typeof__(tensmith_run) *)dlsym(model, "tensmith_run"))(&context);
  __typeof__(tensmith_commit) *end = dlsym(model, failure ? "tensmith_rollback" : "tensmith_commit");
  if (end) end(&context);
  for (int n = 1; n < count; n++) {
    FILE *file = fopen(words[n], "wb");
    if (fwrite(tensors[n - 1], 1, bytes[n - 1], file) != bytes[n - 1] || fclose(file)) abort();
  }
  return failure ? 2 : 0;
}
