// Runs one launch. Blocks run on real threads, in a scrambled order. The threads of a block are
// fibers, which take turns before each store, so a read-modify-write that is not atomic loses
// updates on every run. The compiler reports each access (-fsanitize=thread), to be checked here.
#undef _FORTIFY_SOURCE  // it refuses a longjmp to another stack
#include "executor.h"

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <map>
#include <set>
#include <tuple>

struct Span { const char *begin, *end; };

struct Launch {  // as in kernels.py
  void (*kernel)(long*);
  long* arguments;
  Index grid, block;
  const Span* allocations;
  long allocation_count;
  long counts_sectors, next_block, longest_thread, sectors, fewest_sectors;
  int error;
};

namespace {

constexpr int WORKERS = 3, MAX_THREADS = 1024, WARP = 32, SECTOR_BYTES = 32;
constexpr int STACK_BYTES = 64 << 10, SHARED_BYTES = 48 << 10, MAX_SHARED_ARRAYS = 64;
constexpr int ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716;
constexpr long PRIME = 2147483659;  // multiplying by it permutes any smaller range

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
  jmp_buf context;
  State state;
  long offered;   // to a shuffle
  long accesses;  // to device memory
  std::map<void*, long> visits;  // to each instruction that accesses global memory
};

struct Worker {
  Launch* launch;
  Index block;
  long longest_thread;
  int running, fibers_made, shared_count;
  jmp_buf scheduler;
  // The bytes of each request: one warp's threads at the same visit to the same instruction.
  std::map<std::tuple<int, void*, long>, std::set<unsigned long>> requests;
  Fiber fibers[MAX_THREADS];
  Span shared[MAX_SHARED_ARRAYS], last_used;
  int shared_numbers[MAX_SHARED_ARRAYS];
  alignas(64) char shared_memory[SHARED_BYTES + 128 * MAX_SHARED_ARRAYS];
  alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
};

Worker workers[WORKERS];
__attribute__((tls_model("initial-exec"))) thread_local Worker* here;

long volume(Index size) { return long(size.x) * size.y * size.z; }

Index unravel(long flat, Index size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}

long scrambled(long step, long count) { return __int128(count - 1 - step) * PRIME % count; }

void suspend(Worker* worker, State state) {
  Fiber& fiber = worker->fibers[worker->running];
  fiber.state = state;
  if (!_setjmp(fiber.context)) _longjmp(worker->scheduler, 1);
}

void fiber_main() {
  Worker* worker = here;
  for (;;) {
    suspend(worker, DONE);
    Launch* launch = worker->launch;
    long& accesses = worker->fibers[worker->running].accesses = 0;
    worker->fibers[worker->running].visits.clear();
    launch->kernel(launch->arguments);
    worker->longest_thread = accesses > worker->longest_thread ? accesses : worker->longest_thread;
  }
}

void make_fiber(Worker* worker) {
  ucontext_t context;
  worker->running = worker->fibers_made++;
  getcontext(&context);
  context.uc_stack = {worker->stacks[worker->running], 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(worker->scheduler)) setcontext(&context);
}

void resume(Worker* worker, int thread) {
  worker->running = thread;
  if (!_setjmp(worker->scheduler)) _longjmp(worker->fibers[thread].context, 1);
}

bool release(Worker* worker, int threads, State waiting) {
  bool any = false;
  for (int thread = 0; thread < threads; ++thread)
    if (worker->fibers[thread].state == waiting) worker->fibers[thread].state = READY, any = true;
  return any;
}

void run_block(Worker* worker) {
  int threads = volume(worker->launch->block);
  while (worker->fibers_made < threads) make_fiber(worker);
  worker->shared_count = 0;
  release(worker, threads, DONE);
  // Warps in turn, each as far as it can go, so that one which skips a barrier runs ahead.
  int warps = (threads + WARP - 1) / WARP;
  do {
    for (int turn = 0; turn < warps; ++turn) {
      int first = scrambled(turn, warps) * WARP, lanes = threads - first < WARP ? threads - first : WARP;
      for (bool ran = true; ran;) {
        ran = false;
        for (int step = 0; step < lanes; ++step) {
          int thread = first + scrambled(step, lanes);
          if (worker->fibers[thread].state != READY) continue;
          resume(worker, thread);
          if (!worker->fibers_made) return;  // it faulted
          ran = true;
        }
      }
    }
  } while (release(worker, threads, AT_SHUFFLE) || release(worker, threads, AT_BARRIER));
}

void count_sectors(Worker* worker) {
  for (auto& [request, bytes] : worker->requests) {
    std::set<unsigned long> sectors;
    for (unsigned long byte : bytes) sectors.insert(byte / SECTOR_BYTES);
    __atomic_fetch_add(&worker->launch->sectors, sectors.size(), __ATOMIC_RELAXED);
    __atomic_fetch_add(&worker->launch->fewest_sectors, (bytes.size() - 1) / SECTOR_BYTES + 1, __ATOMIC_RELAXED);
  }
  worker->requests.clear();
}

void* work(void* argument) {
  Worker* worker = here = static_cast<Worker*>(argument);
  Launch* launch = worker->launch;
  long blocks = volume(launch->grid), step;
  while (!launch->error && (step = __atomic_fetch_add(&launch->next_block, 1, __ATOMIC_RELAXED)) < blocks) {
    worker->block = unravel(scrambled(step, blocks), launch->grid);
    run_block(worker);
    count_sectors(worker);
  }
  return nullptr;
}

[[noreturn]] void fault(int error) {
  here->launch->error = error;
  here->fibers_made = 0;  // they are abandoned in the middle of the kernel
  _longjmp(here->scheduler, 1);
}

bool holds(Span span, const char* at, long bytes) { return span.begin <= at && at < span.end && bytes <= span.end - at; }

bool find(const Span* spans, long count, const char* at, long bytes) {
  for (long i = 0; i < count; ++i)
    if (holds(spans[i], at, bytes)) return here->last_used = spans[i], true;
  return false;
}

// Faults on a bad access. Returns whether other threads can see that memory.
__attribute__((always_inline)) inline bool check(const void* address, unsigned long bytes, unsigned long alignment) {
  Worker* worker = here;
  const char *at = static_cast<const char*>(address), *stack = worker->stacks[worker->running];
  if (holds({stack, stack + STACK_BYTES}, at, bytes)) return false;
  if (!holds(worker->last_used, at, bytes) && !find(worker->shared, worker->shared_count, at, bytes) &&
      !find(worker->launch->allocations, worker->launch->allocation_count, at, bytes))
    fault(ILLEGAL_ADDRESS);
  if (reinterpret_cast<unsigned long>(address) % alignment) fault(MISALIGNED_ADDRESS);
  Fiber& fiber = worker->fibers[worker->running];
  fiber.accesses++;
  if (worker->launch->counts_sectors && !holds({worker->shared_memory, worker->stacks[0]}, at, bytes)) {
    void* instruction = __builtin_return_address(0);  // in the kernel, since this function is inlined
    auto& touched = worker->requests[{worker->running / WARP, instruction, fiber.visits[instruction]++}];
    for (unsigned long byte = 0; byte < bytes; ++byte) touched.insert(reinterpret_cast<unsigned long>(at) + byte);
  }
  return true;
}

template <class Word> bool compare_and_swap(void* to, void* expected, const void* wanted) {
  return __atomic_compare_exchange_n(static_cast<Word*>(to), static_cast<Word*>(expected),
                                     *static_cast<const Word*>(wanted), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

}  // namespace

extern "C" {

int standin_run(Launch* launch) {
  pthread_t threads[WORKERS];
  int count = volume(launch->grid) < WORKERS ? volume(launch->grid) : WORKERS;
  for (int i = 0; i < count; ++i) workers[i].launch = launch, workers[i].last_used = {}, workers[i].longest_thread = 0;
  for (int i = 1; i < count; ++i) pthread_create(&threads[i], nullptr, work, &workers[i]);
  work(&workers[0]);
  for (int i = 1; i < count; ++i) pthread_join(threads[i], nullptr);
  for (int i = 0; i < count; ++i)
    if (workers[i].longest_thread > launch->longest_thread) launch->longest_thread = workers[i].longest_thread;
  return launch->error;
}

Index standin_thread() { return unravel(here->running, here->launch->block); }
Index standin_block() { return here->block; }
Index standin_block_size() { return here->launch->block; }
int standin_lane() { return here->running % WARP; }

// The block's shared array of this number. The first thread to ask makes it, full of junk.
void* standin_shared(int number, unsigned long bytes) {
  Worker* worker = here;
  int place = 0;
  while (place < worker->shared_count && worker->shared_numbers[place] != number) ++place;
  if (place == worker->shared_count) {
    long used = place ? worker->shared[place - 1].end - worker->shared_memory : 0;
    char* begin = worker->shared_memory + (used + 127) / 64 * 64;
    if (place == MAX_SHARED_ARRAYS || begin + bytes > worker->stacks[0]) fault(ILLEGAL_ADDRESS);
    memset(begin, 0xFF, bytes);
    worker->shared_numbers[place] = number;
    worker->shared[worker->shared_count++] = {begin, begin + bytes};
  }
  return const_cast<char*>(worker->shared[place].begin);
}

// After a read that found another block not yet done. How often that happens is chance.
void standin_spin() {
  if (int error = here->launch->error) fault(error);
  here->fibers[here->running].accesses--;
  sched_yield();
}

void standin_yield() { suspend(here, READY); }
void standin_barrier() { suspend(here, AT_BARRIER); }

void standin_shuffle(void* value, int bytes, int source_lane) {
  Worker* worker = here;
  int thread = worker->running;
  memcpy(&worker->fibers[thread].offered, value, bytes);
  suspend(worker, AT_SHUFFLE);
  memcpy(value, &worker->fibers[thread / WARP * WARP + source_lane].offered, bytes);
  suspend(worker, AT_SHUFFLE);
}

unsigned standin_ballot(bool vote) {
  Worker* worker = here;
  Fiber* warp = worker->fibers + worker->running / WARP * WARP;
  worker->fibers[worker->running].offered = vote;
  suspend(worker, AT_SHUFFLE);
  unsigned votes = 0;
  for (int lane = 0; lane < WARP; ++lane) votes |= unsigned(warp[lane].offered) << lane;
  suspend(worker, AT_SHUFFLE);
  return votes;
}

void standin_access(const void* at, unsigned long bytes) { check(at, bytes, bytes); }

void standin_move(void* to, const void* from, unsigned long bytes) {
  unsigned long alignment = bytes < 16 ? bytes : 16;
  check(from, bytes, alignment);
  if (check(to, bytes, alignment)) standin_yield();
  memmove(to, from, bytes);
}

bool standin_compare_and_swap(void* to, void* expected, const void* wanted, int bytes) {
  return bytes == 2   ? compare_and_swap<unsigned short>(to, expected, wanted)
         : bytes == 4 ? compare_and_swap<unsigned>(to, expected, wanted)
                      : compare_and_swap<unsigned long>(to, expected, wanted);
}

#define ACCESSES(bytes)                                            \
  void __tsan_read##bytes(void* at) { check(at, bytes, bytes); }   \
  void __tsan_write##bytes(void* at) { if (check(at, bytes, bytes)) standin_yield(); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __tsan_read_range(void* at, long bytes) { check(at, bytes, 1); }
void __tsan_write_range(void* at, long bytes) { if (check(at, bytes, 1)) standin_yield(); }
void __tsan_init() {}

unsigned short standin_to_half(double value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
float standin_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
float standin_from_bfloat16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }
unsigned short standin_to_bfloat16(double value) {
  unsigned bits = __builtin_bit_cast(unsigned, float(value));
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // to nearest even
}
}
