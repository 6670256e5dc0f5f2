/* Notes when each thread works on each launch. It stands between a model and the pool, so neither
   needs to know of it. */
#include "abi.h"

/* One thread's part of one launch, in a cache line of its own. */
typedef struct {
  tsm_int thread, start, end, tasks, unused[4];
} share;

typedef struct {
  tsm_context context; /* first, so that the model's pointer to it is one to the whole */
  share *shares;
  tsm_int capacity, used, start;
  void (*parallel_for)(tsm_context *, tsm_kernel *, void *const *, tsm_int);
  tsm_kernel *kernel;
} tracer;

static void traced_task(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                        tsm_int follows) {
  tracer *self = (tracer *)context;
  share *own = &self->shares[self->used + thread];
  if (!own->tasks++) own->start = context->clock();
  self->kernel(context, buffers, task, thread, follows);
  own->end = context->clock();
}

static void traced_for(tsm_context *context, tsm_kernel *kernel, void *const *buffers,
                       tsm_int count) {
  tracer *self = (tracer *)context;
  if (self->used + context->threads > self->capacity) {
    self->parallel_for(context, kernel, buffers, count);
    return;
  }
  for (tsm_int thread = 0; thread < context->threads; thread++)
    self->shares[self->used + thread] = (share){.thread = thread};
  self->kernel = kernel;
  self->parallel_for(context, traced_task, buffers, count);
  self->used += context->threads;
}

__attribute__((visibility("default"))) tsm_int tensmith_trace(tracer *self,
                                                              tsm_int (*run)(tsm_context *)) {
  self->parallel_for = self->context.parallel_for;
  self->context.parallel_for = traced_for;
  self->used = 0;
  self->start = self->context.clock();
  tsm_int status = run(&self->context);
  self->context.parallel_for = self->parallel_for;
  return status;
}
