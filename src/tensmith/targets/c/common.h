#ifndef TENSMITH_COMMON_1 /* The same in every model's header. */
#define TENSMITH_COMMON_1

/* What a function returns. A positive code is the model's own, as for an index out of range. */
enum {
  TENSMITH_OK = 0,
  TENSMITH_BAD_ARGUMENT = -1, /* a null or misaligned pointer, a state not reset, bad `threads` */
  TENSMITH_BAD_SIZE = -2,     /* a dynamic size is out of its range */
  TENSMITH_OVERLAP = -3,      /* something that the call writes overlaps something else */
  TENSMITH_SMALL_ARENA = -4,
  TENSMITH_NO_MEMORY = -5,
  TENSMITH_WRONG_CPU = -6
};

/* Zeros, or a null pointer for the whole, give the defaults. */
typedef struct {
  void *arena; /* working memory at any address, for one call at a time */
  size_t arena_bytes;
  int threads; /* the caller included */
} tensmith_options;
#endif
