/* Classifies an image, given as a file of raw float32 values. CMakeLists.txt says how to build it. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static float image[MODEL_IN_IMAGE_COUNT], scores[MODEL_OUT_OUTPUT_COUNT];

static int fail(const char *reason) {
  fprintf(stderr, "classify: %s\n", reason);
  return EXIT_FAILURE;
}

int main(int count, char **words) {
  if (count != 2) return fail("give the name of one file");
  FILE *file = fopen(words[1], "rb");
  if (!file) return fail("cannot open the file");
  const int fits = fread(image, sizeof image, 1, file) == 1 && getc(file) == EOF;
  fclose(file);
  if (!fits) return fail("the file does not have the size of the model's input");

  /* With null for the options, the model would allocate an arena and choose its threads. */
  tensmith_options options = {.threads = 2};
  model_needs needs;
  int status = model_measure(options.threads, &needs);
  if (status) return fail(model_message(status));
  options.arena_bytes = needs.arena_bytes;
  if (!(options.arena = malloc(options.arena_bytes))) return fail("out of memory");
  status = model_run(image, scores, &options);
  free(options.arena);
  if (status) return fail(model_message(status));

  int best = 0;
  for (int n = 1; n < MODEL_OUT_OUTPUT_COUNT; n++)
    if (scores[n] > scores[best]) best = n;
  printf("class %d, score %g\n", best, scores[best]);
  return EXIT_SUCCESS;
}
