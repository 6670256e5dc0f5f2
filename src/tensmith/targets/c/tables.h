/* How generated tables describe a model to driver.c. */
typedef struct {
  unsigned features;
  const char *const *weights;
  ix (*measure)(const ix *, ix *);
  ix (*run)(tsm_context *), (*commit)(tsm_context *), (*rollback)(tsm_context *);
} variant;

typedef struct {
  int64_t low, high;
  int source; /* its place among the inputs' extents or, for a room, from the end of the sizes */
} size_range;

typedef struct {
  int element_bytes, rank, is_written;
} tensor_kind;

typedef struct {
  const variant *variants; /* the best first */
  const size_range *ranges;
  const tensor_kind *tensors;
  int variant_count, size_count, tensor_count, earlier_failures;
  int other_traces, input_extents; /* Those traces follow it, and serve other sizes. */
} entry_point;
