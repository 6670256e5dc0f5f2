/* The contract between generated code, the thread pool and a loader. It includes no header. */
#ifndef TENSMITH_ABI_H
#define TENSMITH_ABI_H

#define TSM_ABI_VERSION 2

typedef __PTRDIFF_TYPE__ tsm_int; /* 64 bits, except on a microcontroller */
typedef struct tsm_context tsm_context;

/* One task of a kernel. `thread` is below the context's `threads`, and no other task of this
   call has it at the same time. `follows` is 1 when the last task that ran with this `thread`,
   in this launch, was `task - 1`: what that one left in the thread's scratch is still there. */
typedef void tsm_kernel(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                        tsm_int follows);

/* All that one call uses. Arena, scratch and weights are aligned to 64 bytes; tensors are dense,
   and aligned to their element. Every version has these fields in these places, so that a process
   can run all its models on one pool. */
struct tsm_context {
  tsm_int version;      /* TSM_ABI_VERSION */
  tsm_int threads;      /* the most that may work on this call, the caller included */
  void *const *tensors; /* the inputs, the state, the outputs, and any computed extents */
  const tsm_int *sizes; /* a value for each of the model's dynamic sizes */
  char *arena;          /* intermediate tensors, and the undo log */
  char *scratch;        /* `threads` blocks of `scratch_bytes` */
  tsm_int scratch_bytes;
  const char *const *weights; /* the address of each packed tensor */
  /* Runs tasks 0 to `count` - 1, and returns when all are done. */
  void (*parallel_for)(tsm_context *context, tsm_kernel *kernel, void *const *buffers,
                       tsm_int count);
  tsm_int *timings;       /* null, or for each step a total to add its nanoseconds to */
  tsm_int (*clock)(void); /* read only when there are timings */
  tsm_int failure;        /* any task may set an error code here, and any thread TSM_INTERRUPTED */
};

#define TSM_WRONG_VERSION (-1)
#define TSM_INTERRUPTED (-2) /* Tasks then end early, so whoever sets it must skip later launches. */

#ifndef TSM_EMBEDDED /* in a C interface, which keeps these to itself */
#define TSM_ENTRY __attribute__((visibility("default")))

/* Runs the model. Returns 0, an error code of the model, or TSM_WRONG_VERSION. */
TSM_ENTRY tsm_int tensmith_run(tsm_context *context);

/* Only code that updates inputs or state has these two, and one of them must follow each run, with
   the same context. The first completes the updates of a run that has succeeded, and may have the
   last steps. The second undoes what any other has written in place. Either may be called again
   once it has returned, and the second with no run before it if the arena is new and all zeros. */
TSM_ENTRY tsm_int tensmith_commit(tsm_context *context);
TSM_ENTRY tsm_int tensmith_rollback(tsm_context *context);

/* For these sizes, writes the bytes of the arena, the bytes of scratch for one thread (a multiple
   of 64), and then each dimension of each of the context's tensors: for one that the data decides,
   its largest. Returns 0, or the error code of a condition that the sizes break, in which case
   the model must not be run. */
TSM_ENTRY tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out);

/* For these sizes, writes four numbers for each step: its flops, its bytes, the bytes of weights
   among those, and the width in bits of most of its arithmetic. */
TSM_ENTRY void tensmith_costs(const tsm_int *sizes, tsm_int *out);
#endif

#endif
