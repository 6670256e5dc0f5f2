/* How generated tables describe a model to driver.c. */
typedef struct {
  unsigned features;
  const char *const *weights;
  ix (*measure)(const ix *, ix *);
  ix (*run)(tsm_context *), (*commit)(tsm_context *), (*rollback)(tsm_context *);
} variant;

typedef struct {
  int64_t low, high;
} size_range;

typedef struct {
  int element_bytes, rank, is_written;
} tensor_kind;

typedef struct {
  const variant *variants; /* the best first */
  const size_range *ranges;
  const tensor_kind *tensors;
  int variant_count, size_count, tensor_count, earlier_failures;
} entry_point;
