// One thread pool for the process, in place of TVM's one for each calling thread.
//
// Tasks are claimed, not assigned, so the caller never waits for a worker to wake up. A call that
// finds the pool in use runs on its own thread alone: results are the same at any thread count.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "tvm.h"

// How long an idle worker stays awake. A millisecond bridges the kernels of a model.
enum { AWAKE_NANOSECONDS = 1000000 };

typedef struct {
  void *barrier;
  int32_t task_count;
} Group;
typedef int (*Task)(int number, Group *group, void *closure);
typedef void (*OpenMP)(void (*body)(void *), void *data, unsigned team_size, unsigned flags);

static _Thread_local OpenMP openmp;  // GOMP_parallel, if OpenMP's team replaces our workers
static int thread_count = 1, workers_started;
static atomic_int in_use, unclaimed, unfinished, sleepers;
static _Atomic(void *) first_error;
static struct {
  Task task;
  void *closure;
  Group group;
} job;

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void run_unclaimed_tasks(void) {
  for (int left = unclaimed; left > 0; left = unclaimed) {
    if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) continue;
    if (job.task(job.group.task_count - left, &job.group, job.closure)) {
      void *error, *none = NULL;
      TVMFFIErrorMoveFromRaised(&error);
      if (!atomic_compare_exchange_strong(&first_error, &none, error)) TVMFFIObjectDecRef(error);
    }
    unfinished--;
  }
}

static void join_in(void *unused) { run_unclaimed_tasks(); }

static void *work(void *unused) {
  for (;;) {
    run_unclaimed_tasks();
    // Bound the spin by time and not by count: on a busy machine, a yield can last a time slice.
    int64_t bedtime = nanoseconds() + AWAKE_NANOSECONDS;
    while (!unclaimed && nanoseconds() < bedtime) sched_yield();
    sleepers++;
    while (!unclaimed) syscall(SYS_futex, &unclaimed, FUTEX_WAIT_PRIVATE, 0, NULL, NULL, 0);
    sleepers--;
  }
  return unused;
}

static void start_workers(void) {
  sigset_t all, before;  // signals belong to Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t worker; workers_started < thread_count - 1; workers_started++) {
    if (pthread_create(&worker, NULL, work, NULL)) {
      thread_count = workers_started + 1;
      break;
    }
    pthread_setname_np(worker, "takeput");
    pthread_detach(worker);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int run_tasks(Task task, void *closure) {
  if (thread_count == 1 || atomic_exchange(&in_use, 1)) return task(0, &(Group){NULL, 1}, closure);
  if (!openmp && workers_started < thread_count - 1) start_workers();
  job.task = task;
  job.closure = closure;
  unfinished = job.group.task_count = thread_count;
  unclaimed = thread_count;
  // The default team size, since another would restart threads.
  if (openmp) openmp(join_in, NULL, 0, 0);
  else if (sleepers) syscall(SYS_futex, &unclaimed, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
  run_unclaimed_tasks();
  while (unfinished) sched_yield();
  void *error = atomic_exchange(&first_error, NULL);
  in_use = 0;
  if (!error) return 0;
  TVMFFIErrorSetRaised(error);
  TVMFFIObjectDecRef(error);
  return -1;
}

void *takeput_exchange_scratch(void *blocks);

// TVMBackendParallelLaunch. Generated code leaves the number of tasks to the pool.
int takeput_launch(Task task, void *closure, int unused_task_count) {
  // A task that runs out of memory must not free the blocks that other tasks are using.
  void *shared = takeput_exchange_scratch(NULL);
  int status = run_tasks(task, closure);
  takeput_exchange_scratch(shared);
  return status;
}

// A forked child has none of our threads, and is usually one of several workers itself.
static void run_serially(void) { thread_count = 1; }

void takeput_use_openmp(OpenMP parallel) { openmp = parallel; }

void takeput_set_threads(int count) {
  thread_count = count;
  pthread_atfork(NULL, NULL, run_serially);
}
