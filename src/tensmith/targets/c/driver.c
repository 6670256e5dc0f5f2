/* One call, from its checks to its effects. The model's tables and the system's part come first. */

enum { ALIGNMENT = 64, NO_VARIANT = -1 };

/* All that follows from a call's sizes. Memory holds the arena and the scratch. */
typedef struct {
  const entry_point *trace;
  const variant *code;
  tsm_int sizes[MOST_SIZES + 1], measured[2 + MOST_EXTENTS], threads;
  size_t bytes[MOST_TENSORS + 1], memory_bytes;
} layout;

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

/* Each entry numbers its own failures from 1. A caller sees one numbering for the whole model. */
static int code_of(const entry_point *entry, tsm_int failure) {
  return (int)(failure > 0 ? entry->earlier_failures + failure : failure);
}

static int best_variant(const entry_point *entry) {
  const unsigned features = cpu_features();
  for (int n = 0; n < entry->variant_count; n++)
    if (!(entry->variants[n].features & ~features)) return n;
  return NO_VARIANT;
}

static int lay_out(const entry_point *entry, const int64_t *sizes, int threads, layout *to) {
  const int best = best_variant(entry);
  if (best == NO_VARIANT) return TENSMITH_WRONG_CPU;
  to->trace = entry, to->code = &entry->variants[best];
  to->threads = count_threads(threads);
  if (to->threads < 1) return TENSMITH_BAD_ARGUMENT;
  for (int n = 0; n < entry->size_count; n++) {
    if (sizes[n] < entry->ranges[n].low || sizes[n] > entry->ranges[n].high) return TENSMITH_BAD_SIZE;
    to->sizes[n] = (tsm_int)sizes[n];
  }
  const tsm_int broken = to->code->measure(to->sizes, to->measured);
  if (broken) return code_of(entry, broken);

  const tsm_int *extent = to->measured + 2;
  int overflows = to->measured[0] < 0 || to->measured[1] < 0;
  for (int n = 0; n < entry->tensor_count; n++) {
    to->bytes[n] = entry->tensors[n].element_bytes;
    for (int axis = 0; axis < entry->tensors[n].rank; axis++) {
      if (*extent < 0) return TENSMITH_BAD_SIZE;
      overflows |= __builtin_mul_overflow(to->bytes[n], (size_t)*extent++, &to->bytes[n]);
    }
  }
  size_t total;
  overflows |= __builtin_mul_overflow((size_t)to->measured[1], (size_t)to->threads, &total);
  overflows |= __builtin_add_overflow(total, aligned((size_t)to->measured[0]) + ALIGNMENT, &total);
  to->memory_bytes = total;
  return overflows ? TENSMITH_NO_MEMORY : TENSMITH_OK;
}

/* Lays out the first of an entry's traces whose conditions hold. */
static int choose(const entry_point *entry, const int64_t *sizes, int threads, layout *to) {
  const int status = lay_out(entry, sizes, threads, to);
  for (int number = 1; status > 0 && number <= entry->other_traces; number++) {
    const entry_point *const other = entry + number;
    const tsm_int *const extents = to->measured + 2;
    int64_t own[MOST_SIZES + 1];
    layout tried;
    for (int n = 0; n < other->size_count; n++) {
      const int source = other->ranges[n].source;
      own[n] = source < 0 ? sizes[entry->size_count + source] : extents[source];
    }
    int serves = !lay_out(other, own, threads, &tried);
    for (int n = 0; serves && n < entry->input_extents; n++) serves = tried.measured[2 + n] == extents[n];
    if (serves) return lay_out(other, own, threads, to);
  }
  return status;
}

static int overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
  return a_bytes && b_bytes &&
         ((uintptr_t)a - (uintptr_t)b < b_bytes || (uintptr_t)b - (uintptr_t)a < a_bytes);
}

static int check_pointers(const entry_point *entry, void *const *pointers, const layout *sized,
                          const void *arena) {
  const tensor_kind *const tensors = entry->tensors;
  for (int n = 0; n < entry->tensor_count; n++) {
    if (sized->bytes[n] && (!pointers[n] || (uintptr_t)pointers[n] % tensors[n].element_bytes))
      return TENSMITH_BAD_ARGUMENT;
    if (arena && overlap(pointers[n], sized->bytes[n], arena, sized->memory_bytes))
      return TENSMITH_OVERLAP;
    for (int other = 0; other < n; other++)
      if ((tensors[n].is_written || tensors[other].is_written) &&
          overlap(pointers[n], sized->bytes[n], pointers[other], sized->bytes[other]))
        return TENSMITH_OVERLAP;
  }
  return TENSMITH_OK;
}

static tsm_int run_within(char *memory, void *const *pointers, const layout *sized) {
  const variant *const code = sized->code;
  tsm_context context = {.version = TSM_ABI_VERSION,
                         .threads = sized->threads,
                         .tensors = pointers,
                         .sizes = sized->sizes,
                         .scratch_bytes = sized->measured[1],
                         .weights = code->weights,
                         .parallel_for = PARALLEL_FOR};
  context.arena = memory + -(uintptr_t)memory % ALIGNMENT;
  context.scratch = context.arena + aligned((size_t)sized->measured[0]);
  const tsm_int failure = code->run(&context);
  if (code->commit) (failure ? code->rollback : code->commit)(&context);
  return failure;
}

static int call(const entry_point *entry, const int64_t *sizes, void *const *pointers,
                const tensmith_options *options) {
  layout sized;
  char *const given = options ? (char *)options->arena : 0;
  int status = choose(entry, sizes, options ? options->threads : 0, &sized);
  if (!status && given && options->arena_bytes < sized.memory_bytes) status = TENSMITH_SMALL_ARENA;
  if (!status) status = check_pointers(entry, pointers, &sized, given);
  if (status) return status;
  char *const memory = given ? given : take_memory(sized.memory_bytes);
  if (!memory) return TENSMITH_NO_MEMORY;
  status = code_of(sized.trace, run_within(memory, pointers, &sized));
  if (!given) return_memory(memory);
  return status;
}

static const char *explain(int code) {
  switch (code) {
    case TENSMITH_OK: return "no error";
    case TENSMITH_BAD_ARGUMENT:
      return "a pointer is null or misaligned, the state was never reset, or the number of threads "
             "is out of range";
    case TENSMITH_BAD_SIZE: return "a dynamic size is out of its range";
    case TENSMITH_OVERLAP: return "something that the call writes overlaps another argument";
    case TENSMITH_SMALL_ARENA: return "the arena is too small";
    case TENSMITH_NO_MEMORY: return "out of memory, or another call is using the static arena";
    case TENSMITH_WRONG_CPU: return "this CPU lacks instructions that the model was built for";
  }
  return code > 0 && code <= FAILURES ? failures[code - 1] : "unknown error code";
}
