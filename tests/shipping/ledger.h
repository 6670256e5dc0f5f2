/* Calls each entry of `Ledger`, exported as `model`. It needs no C library, so a board can too. */
#include "model.h"

#define CHECK(condition) if (!(condition)) return __LINE__

static int contains(const char *text, const char *part) {
  for (; *text; text++)
    for (int n = 0; text[n] == part[n];)
      if (!part[++n]) return 1;
  return 0;
}

static float sum_of_rows(const model_state *state) {
  float sum = 0;
  for (int n = 0; n < 32 * 4; n++) sum += state->state_rows[n];
  return sum;
}

/* 0, or the line of the first check that fails. */
static int use_ledger(void) {
  static model_state state;
  static float found[32 * 4];
  const float x[] = {1, 2, 3, 4}, limit = 3.5f;
  const int64_t first = 0, second = 1, far = 32;
  float y[4];
  int64_t count;

  CHECK(model_append_run(x, &first, y, &state, 0) == TENSMITH_BAD_ARGUMENT);
  model_reset(&state);
  CHECK(state.state_position[0] == 1);
  CHECK(!model_append_run(x, &second, y, &state, 0) && y[0] == 1 && y[3] == 4);
  CHECK(!model_bump_run(&second, y, &state, 0) && y[0] == 12 && y[3] == 15);

  /* Each has written a row by the time that it fails. */
  const int one = model_append_run(x, &far, y, &state, 0), other = model_bump_run(&far, y, &state, 0);
  CHECK(one > 0 && contains(model_message(one), "out of range for a size of 32"));
  CHECK(other > one && contains(model_message(other), "out of range for a size of 5"));
  CHECK(sum_of_rows(&state) == 14 && state.state_position[0] == 2);

  model_above_needs needs;
  CHECK(!model_above_measure(1, &needs) && needs.out_output[0] == 32 * 4);
  CHECK(!model_above_run(&limit, found, &count, &state, 0));
  CHECK(count == 2 && found[0] == 4 && found[1] == 5);
  model_reset(&state);
  CHECK(!model_above_run(&limit, found, &count, &state, 0) && count == 0);
  return 0;
}
