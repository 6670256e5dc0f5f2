/* Checks of the thread pool. The first argument names one. */
#define _GNU_SOURCE
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(fact) ((fact) ? (void)0 : (fprintf(stderr, "%d: %s\n", __LINE__, #fact), _exit(1)))

static int threads_left = 1000, threads_stall;
static void *stall(void *unused) {
  for (;;) pause();
  return unused;
}
static int create_limited(pthread_t *handle, const pthread_attr_t *attributes,
                          void *(*start)(void *), void *argument) {
  if (!threads_left) return EAGAIN;
  threads_left--;
  return pthread_create(handle, attributes, threads_stall ? stall : start, argument);
}
#define pthread_create create_limited
#include "pool.c"
#undef pthread_create

enum { MOST_THREADS = 6, MOST_TASKS = 40 };

/* Not atomic, so that ThreadSanitizer checks the pool's promises of order and of exclusion. */
typedef struct {
  int input, outputs[MOST_TASKS];
  tsm_int last[MOST_THREADS];
} ledger;

static void record(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                   tsm_int follows) {
  ledger *book = buffers[0];
  CHECK(0 <= thread && thread < context->threads);
  CHECK(follows == (book->last[thread] == task - 1));
  book->last[thread] = task;
  book->outputs[task] += book->input;
  if (book->input % 7 == 0 && task % 3 == 0) sched_yield(); /* to interleave on few cores */
}

static void *launch_at_random(void *seed_value) {
  unsigned seed = (unsigned)(uintptr_t)seed_value;
  for (int launch = 1; launch <= 1000; launch++) {
    tsm_context context = {.threads = 1 + rand_r(&seed) % MOST_THREADS};
    int count = rand_r(&seed) % MOST_TASKS;
    ledger book = {.input = launch, .last = {-2, -2, -2, -2, -2, -2}};
    tensmith_parallel_for(&context, record, (void *[]){&book}, count);
    for (int task = 0; task < MOST_TASKS; task++)
      CHECK(book.outputs[task] == (task < count ? launch : 0));
    if (launch % 25 == 0) usleep(rand_r(&seed) % 600); /* around the time that workers sleep */
  }
  return NULL;
}

/* No task ends until all have begun, so each needs a thread of its own. */
static void meet(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                 tsm_int follows) {
  atomic_int *arrived = buffers[0];
  for (++*arrived; *arrived < context->threads;) sched_yield();
  if (buffers[1]) ((void (*)(tsm_int))buffers[1])(thread);
}

static void on_each_thread(int threads, void (*action)(tsm_int thread)) {
  atomic_int arrived = 0;
  tsm_context context = {.threads = threads};
  tensmith_parallel_for(&context, meet, (void *[]){&arrived, (void *)action}, threads);
}

static void each_task_runs_once(void) { launch_at_random((void *)1); }

static void concurrent_callers(void) {
  pthread_t callers[3];
  for (uintptr_t i = 0; i < 3; i++) pthread_create(&callers[i], NULL, launch_at_random, (void *)i);
  for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
}

static void workers_start_lazily(void) {
  on_each_thread(1, NULL);
  CHECK(pool.workers == 0);
  on_each_thread(3, NULL);
  CHECK(pool.workers == 2);
}

static void workers_sleep_and_wake(void) {
  for (int round = 0; round < 100; round++) {
    on_each_thread(3, NULL);
    if (round % 2) usleep(250 + round);
    else while (pool.sleepers < 2) usleep(100);
  }
}

static void workers_that_never_start(void) {
  threads_stall = 1;
  each_task_runs_once();
}

static void too_few_threads(void) {
  threads_left = 1;
  each_task_runs_once();
  CHECK(pool.workers == 1);
}

static struct {
  OWN_LINE tsm_int total;
} sums[2];
static void add_up(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                   tsm_int follows) {
  sums[thread].total += task;
}
static void more_tasks_than_a_range_holds(void) {
  tsm_context context = {.threads = 2};
  tsm_int count = MAX_TASKS + 6;
  tensmith_parallel_for(&context, add_up, NULL, count);
  CHECK(sums[0].total + sums[1].total == count * (count - 1) / 2);
}

static void interrupt(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                      tsm_int follows) {
  if (++*(atomic_int *)buffers[0] >= 50)
    __atomic_store_n(&context->failure, TSM_INTERRUPTED, __ATOMIC_RELAXED);
}
static void an_interrupt_drops_the_other_tasks(void) {
  for (int round = 0; round < 200; round++) {
    atomic_int begun = 0;
    tsm_context context = {.threads = 1 + round % MOST_THREADS};
    tensmith_parallel_for(&context, interrupt, (void *[]){&begun}, 1000000);
    CHECK(50 <= begun && begun <= 50 + MOST_THREADS * MOST_THREADS);
  }
  each_task_runs_once();
}

static void check_surroundings(tsm_int thread) {
  sigset_t blocked;
  pthread_sigmask(SIG_SETMASK, NULL, &blocked);
  CHECK(sigismember(&blocked, SIGINT) == (thread > 0));
  volatile char deep[1 << 20];
  for (size_t i = sizeof deep; i; i -= 1024) deep[i - 1] = 1;
}
static void signals_and_stacks(void) { on_each_thread(2, check_surroundings); }

static float thirds[2];
static void divide(tsm_int thread) {
  volatile float three = 3;
  thirds[thread] = 1 / three;
}
static void rounding_follows_the_caller(void) {
  on_each_thread(2, divide);
  fesetround(FE_DOWNWARD);
  on_each_thread(2, divide);
  CHECK(thirds[0] == 0x1.555554p-2f && thirds[1] == thirds[0]);
  fesetround(FE_TONEAREST);
  on_each_thread(2, divide);
  CHECK(thirds[0] == 0x1.555556p-2f && thirds[1] == thirds[0]);
}

static atomic_int released;
static void hold(tsm_int thread) {
  while (!released) usleep(100);
}
static void *hold_pool(void *unused) {
  on_each_thread(3, hold);
  return unused;
}
static void fork_during_a_launch(void) {
  on_each_thread(3, NULL);
  pthread_t holder;
  pthread_create(&holder, NULL, hold_pool, NULL);
  while (!pool.held) usleep(100);
  pid_t child = fork();
  if (!child) {
    alarm(30);
    on_each_thread(3, NULL);
    each_task_runs_once();
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  released = 1;
  pthread_join(holder, NULL);
}

#define ENTRY(check) {#check, check}
static const struct {
  const char *name;
  void (*run)(void);
} checks[] = {
    ENTRY(each_task_runs_once),      ENTRY(concurrent_callers),
    ENTRY(workers_start_lazily),     ENTRY(workers_sleep_and_wake),
    ENTRY(workers_that_never_start), ENTRY(too_few_threads),
    ENTRY(signals_and_stacks),       ENTRY(rounding_follows_the_caller),
    ENTRY(fork_during_a_launch),     ENTRY(more_tasks_than_a_range_holds),
    ENTRY(an_interrupt_drops_the_other_tasks),
};

int main(int count, char **arguments) {
  for (size_t i = 0; i < sizeof checks / sizeof *checks; i++)
    if (count == 2 && !strcmp(arguments[1], checks[i].name)) {
      checks[i].run();
      return 0;
    }
  return 2;
}
