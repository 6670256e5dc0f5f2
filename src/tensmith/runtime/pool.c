/* The thread pool that all models in a process share.

   A launch cuts its tasks into one range for each thread. A thread works through its own range,
   which keeps the same rows on the same core, and then takes from the front of the others'. There
   is no barrier: the caller waits only for tasks that were claimed, so a worker that is asleep or
   has lost its core delays nobody. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "abi.h"

/* Weak, so that the models in one C program, which each carry a pool, all use the first. */
#define EXPORT __attribute__((weak, visibility("default")))
/* Two lines of 64 bytes, because x86 fetches them in pairs. */
#define OWN_LINE _Alignas(128)

enum {
  MAX_THREADS = 512, /* as in threads.py */
  STACK_BYTES = 4 << 20,
  TASK_BITS = 27,
  MAX_TASKS = (1 << TASK_BITS) - 1,
  /* In nanoseconds. A worker stays awake across the serial gaps of an inference. */
  YIELD_EVERY = 25 * 1000,
  SLEEP_AFTER = 300 * 1000,
  RETRY_START_AFTER = 1000 * 1000 * 1000,
};

/* Tasks `next` to `end` - 1, open to threads below `threads`. All three share a word so that one
   compare-and-swap proves a claim valid, even by a thread that last looked many launches ago. */
typedef uint64_t range;
static range make_range(uint64_t next, uint64_t end, uint64_t threads) {
  return next | end << TASK_BITS | threads << 2 * TASK_BITS;
}
static int next_of(range tasks) { return (int)(tasks & MAX_TASKS); }
static int end_of(range tasks) { return (int)(tasks >> TASK_BITS & MAX_TASKS); }
static int threads_of(range tasks) { return (int)(tasks >> 2 * TASK_BITS); }

typedef struct {
  OWN_LINE _Atomic range tasks;
  OWN_LINE uint64_t last_launch; /* with `last_task`, what this thread ran most recently */
  tsm_int last_task;
  OWN_LINE atomic_int asleep;
  pthread_t handle;
  pthread_mutex_t lock;
  pthread_cond_t wake;
} member;

static member members[MAX_THREADS]; /* 0 is whichever caller holds the pool */

static struct {
  OWN_LINE atomic_int held; /* guards the next three, and writes to `job` */
  int workers;
  tsm_int retry_start_at;
  uint64_t awaited; /* what `reported` will be when the workers have finished */
  /* A claim that is not yet reported keeps the launch open, and so makes this safe to read. */
  OWN_LINE struct {
    tsm_context *context;
    tsm_kernel *kernel;
    void *const *buffers;
    tsm_int first_task;
    uint64_t launch, float_mode;
  } job;
  OWN_LINE _Atomic uint64_t reported; /* all the tasks that workers have ever finished */
  OWN_LINE atomic_int sleepers, is_closing;
} pool;

/* Workers copy the caller's rounding and flush-to-zero, or results would depend on scheduling. */
#if defined(__x86_64__)
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3Fu; /* less the flags */ }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("isb"); }
#else
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
static void relax(void) {}
#endif

EXPORT tsm_int tensmith_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (tsm_int)now.tv_sec * 1000000000 + now.tv_nsec;
}

typedef struct {
  tsm_int polls, start, nanoseconds, yielded_at;
} waiting;

/* One turn of a polling loop. A long wait offers its core to whoever it may be waiting for, but
   only now and then: a launch that finds its worker in a system call has to wait for it. */
static void keep_waiting(waiting *wait) {
  relax();
  if (++wait->polls % 32) return;
  tsm_int now = tensmith_clock();
  if (!wait->start) wait->start = now;
  wait->nanoseconds = now - wait->start;
  if (wait->nanoseconds - wait->yielded_at > YIELD_EVERY) {
    wait->yielded_at = wait->nanoseconds;
    sched_yield();
  }
}

/* The first task that `owner` has left, now `thread`'s to run, or -1. */
static int claim(member *owner, int thread) {
  range tasks = atomic_load_explicit(&owner->tasks, memory_order_relaxed);
  while (next_of(tasks) < end_of(tasks) && thread < threads_of(tasks))
    if (atomic_compare_exchange_weak(&owner->tasks, &tasks, tasks + 1)) return next_of(tasks);
  return -1;
}

static int is_interrupted(tsm_context *context) {
  return __atomic_load_n(&context->failure, __ATOMIC_RELAXED) == TSM_INTERRUPTED;
}

/* Takes all that `owner` has left, and returns how many. Only for a thread that has a claim. */
static int drop_tasks(member *owner) {
  const range tasks = atomic_exchange(&owner->tasks, make_range(0, 0, threads_of(owner->tasks)));
  return end_of(tasks) - next_of(tasks);
}

/* Runs every task that `thread` can claim, and returns how many. */
static int run_tasks(int thread) {
  member *self = &members[thread];
  int threads = threads_of(atomic_load_explicit(&self->tasks, memory_order_relaxed));
  int finished = 0;
  for (int turn = 0; turn < threads; turn++) {
    member *owner = &members[(thread + turn) % threads];
    for (int claimed; (claimed = claim(owner, thread)) >= 0; finished++) {
      if (thread && !finished && float_mode() != pool.job.float_mode)
        set_float_mode(pool.job.float_mode);
      tsm_int task = pool.job.first_task + claimed;
      tsm_int follows = self->last_launch == pool.job.launch && self->last_task == task - 1;
      self->last_launch = pool.job.launch;
      self->last_task = task;
      pool.job.kernel(pool.job.context, pool.job.buffers, task, thread, follows);
      if (is_interrupted(pool.job.context)) finished += drop_tasks(owner);
    }
  }
  return finished;
}

static int has_tasks(member *self) {
  range tasks = atomic_load_explicit(&self->tasks, memory_order_relaxed);
  return next_of(tasks) < end_of(tasks);
}

static void sleep_until_woken(member *self) {
  pthread_mutex_lock(&self->lock);
  self->asleep = 1;
  /* `wake_workers` updates this too. Whichever comes second sees what the other stored before. */
  pool.sleepers++;
  if (has_tasks(self) || pool.is_closing) self->asleep = 0;
  while (self->asleep) pthread_cond_wait(&self->wake, &self->lock);
  pool.sleepers--;
  pthread_mutex_unlock(&self->lock);
}

static void wake_workers(int threads) {
  if (!atomic_fetch_add(&pool.sleepers, 0)) return;
  for (member *worker = members + 1; worker < members + threads; worker++) {
    if (!worker->asleep) continue;
    pthread_mutex_lock(&worker->lock);
    worker->asleep = 0;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->wake);
  }
}

static void *work(void *argument) {
  member *self = argument;
  while (!pool.is_closing) {
    waiting wait = {0};
    while (!has_tasks(self) && wait.nanoseconds < SLEEP_AFTER) keep_waiting(&wait);
    if (wait.nanoseconds >= SLEEP_AFTER) sleep_until_woken(self);
    int finished = run_tasks((int)(self - members));
    if (finished) pool.reported += finished;
  }
  return NULL;
}

static int start_worker(member *worker) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return 0;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  worker->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  worker->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;

  /* A worker inherits this mask. Its own faults stay open, for the host's crash handler. */
  sigset_t blocked, before;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGILL);
  sigdelset(&blocked, SIGFPE);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  int error = pthread_create(&worker->handle, &attributes, work, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return !error;
}

/* How many of `wanted` threads there are, the caller included, after starting what can be. */
static int gather_threads(int wanted) {
  while (pool.workers + 1 < wanted) {
    if (tensmith_clock() < pool.retry_start_at) return pool.workers + 1;
    if (start_worker(&members[pool.workers + 1]))
      pool.workers++;
    else
      pool.retry_start_at = tensmith_clock() + RETRY_START_AFTER;
  }
  return wanted;
}

static void share_tasks(tsm_int count, int threads) {
  for (int thread = 0; thread < threads; thread++) {
    range tasks = make_range(count * thread / threads, count * (thread + 1) / threads, threads);
    atomic_store_explicit(&members[thread].tasks, tasks, memory_order_release);
  }
  wake_workers(threads);
  pool.awaited += count - run_tasks(0);
  waiting wait = {0};
  while (pool.reported != pool.awaited) keep_waiting(&wait);
}

static tsm_int smaller(tsm_int a, tsm_int b) { return a < b ? a : b; }

EXPORT void tensmith_parallel_for(tsm_context *context, tsm_kernel *kernel, void *const *buffers,
                                  tsm_int count) {
  tsm_int wanted = smaller(smaller(context->threads, count), MAX_THREADS);
  if (wanted <= 1 || atomic_exchange_explicit(&pool.held, 1, memory_order_acquire)) {
    for (tsm_int task = 0; task < count && !is_interrupted(context); task++)
      kernel(context, buffers, task, 0, task > 0);
    return;
  }
  int threads = gather_threads((int)wanted);
  pool.job.context = context;
  pool.job.kernel = kernel;
  pool.job.buffers = buffers;
  pool.job.launch++;
  pool.job.float_mode = float_mode();
  for (tsm_int first = 0; first < count; first += MAX_TASKS) {
    pool.job.first_task = first;
    share_tasks(smaller(count - first, MAX_TASKS), threads);
  }
  atomic_store_explicit(&pool.held, 0, memory_order_release);
}

/* A forked child has none of the workers, nor the caller that may have held the pool. */
static void forget_threads(void) {
  memset(members, 0, sizeof(member) * (size_t)smaller(pool.workers + 2, MAX_THREADS));
  memset(&pool, 0, sizeof pool);
}

#if defined(TSM_ANY_LIBC) && defined(__GLIBC__)
/* glibc links `pthread_atfork` statically, to a function that musl lacks. So a library that is to
   load under both takes whichever of the two it finds. */
typedef void fork_handler(void);
extern int __register_atfork(fork_handler *, fork_handler *, fork_handler *, void *library)
    __attribute__((weak));
#pragma weak pthread_atfork
extern void *__dso_handle __attribute__((visibility("hidden")));

__attribute__((constructor)) static void prepare_for_fork(void) {
  if (__register_atfork)
    __register_atfork(NULL, NULL, forget_threads, &__dso_handle);
  else
    pthread_atfork(NULL, NULL, forget_threads);
}
#else
__attribute__((constructor)) static void prepare_for_fork(void) {
  pthread_atfork(NULL, NULL, forget_threads);
}
#endif

#ifdef TSM_EMBEDDED
/* A C program may unload its model, and this code with it. Only at exit can a call be under way. */
__attribute__((destructor)) static void end_workers(void) {
  if (atomic_exchange(&pool.held, 1)) return;
  pool.is_closing = 1;
  wake_workers(pool.workers + 1);
  for (; pool.workers; pool.workers--) pthread_join(members[pool.workers].handle, NULL);
  pool.is_closing = pool.held = 0;
}
#endif
