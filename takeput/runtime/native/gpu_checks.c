// State that the run-time checks of GPU kernels keep between calls. A call's "notes" are the words
// in which its kernels record a failed check. Kernels look these functions up by name, and work
// without them if they are missing. Saved models do too, so their meanings must not change.
//
// A call that is captured in a CUDA graph cannot synchronise. It leaves its failure in a per-GPU
// buffer, the "mailbox", and the next call that does synchronise reports the failure as its own.
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tvm.h"

enum { MAX_GPUS = 64, NOTE_WORDS = 8, NOTE_BYTES = 8 * NOTE_WORDS, FROM_MAILBOX = 2 };
enum { TO_HOST = 2, ON_DEVICE = 3, NO_TIMING = 2, FAILED = -1 };

// A copy of a call's notes in pinned memory, and the event that follows the copy.
typedef struct Receipt {
  int64_t *notes;
  void *event;
  struct Receipt *next;
} Receipt;

static struct Gpu {
  void *mailbox;
  bool was_captured;
  Receipt *spare;
} gpus[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Calls a function of CUDA's runtime. If it fails, that sets TVM's error.
#define FAILS(name, ...) failed(CUDA_FUNCTION(name)(__VA_ARGS__))

void *takeput_find_in_cuda(const char *name) {
  return dlsym(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD), name);
}

static bool failed(int status) {
  if (!status) return false;
  CUDA_FUNCTION(cudaGetLastError)(NULL);  // or PyTorch's next launch would report it again
  const char *(*name_of)(int) = takeput_find_in_cuda("cudaGetErrorName");
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", name_of(status));
  return true;
}

static struct Gpu *current_gpu(void) {
  int number = 0;
  CUDA_FUNCTION(cudaGetDevice)(&number);
  return &gpus[number % MAX_GPUS];
}

static bool is_capturing(void *stream) {
  int status = 0;
  return CUDA_FUNCTION(cudaStreamIsCapturing)(stream, &status) || status;
}

// Returns the address of the mailbox if the stream is being captured, or else 0.
int64_t takeput_gpu_mailbox(void *unused, void *stream) {
  struct Gpu *gpu = current_gpu();
  if (!gpu->mailbox) {  // allocate it now, since a capture could not
    pthread_mutex_lock(&lock);
    void *made = gpu->mailbox;
    bool is_ready = made || !(FAILS(cudaMalloc, &made, (size_t)NOTE_BYTES) ||
                              FAILS(cudaMemsetAsync, made, 0, (size_t)NOTE_BYTES, stream));
    if (is_ready) gpu->mailbox = made;
    pthread_mutex_unlock(&lock);
    if (!is_ready) return FAILED;
  }
  if (!is_capturing(stream)) return 0;
  gpu->was_captured = true;
  return (int64_t)gpu->mailbox;
}

// Copies the mailbox into a call's notes and returns 1, or returns 0 if they must start as zeros.
int64_t takeput_gpu_inherit(void *notes, void *stream) {
  struct Gpu *gpu = current_gpu();
  if (!gpu->was_captured || is_capturing(stream)) return 0;
  return FAILS(cudaMemcpyAsync, notes, gpu->mailbox, (size_t)NOTE_BYTES, ON_DEVICE, stream) ? FAILED : 1;
}

// Queues a copy of the notes to the host. Returns a receipt, or 0 in a capture.
int64_t takeput_gpu_post(void *notes, void *stream) {
  if (is_capturing(stream)) return 0;
  struct Gpu *gpu = current_gpu();
  pthread_mutex_lock(&lock);
  Receipt *receipt = gpu->spare;
  if (receipt) gpu->spare = receipt->next;
  pthread_mutex_unlock(&lock);
  if (!receipt) {
    if (!(receipt = malloc(sizeof(Receipt)))) return 0;
    if (FAILS(cudaMallocHost, &receipt->notes, (size_t)NOTE_BYTES) ||
        FAILS(cudaEventCreateWithFlags, &receipt->event, NO_TIMING))
      return free(receipt), FAILED;
  }
  if (FAILS(cudaMemcpyAsync, receipt->notes, notes, (size_t)NOTE_BYTES, TO_HOST, stream) ||
      FAILS(cudaEventRecord, receipt->event, stream))
    return FAILED;
  return (int64_t)receipt;
}

// Takes a receipt in `seen[0]`, waits only for its copy, puts the notes in `seen`, and returns 1.
int64_t takeput_gpu_collect(int64_t *seen, void *stream) {
  Receipt *receipt = (Receipt *)seen[0];
  if (FAILS(cudaEventSynchronize, receipt->event)) return FAILED;
  memcpy(seen, receipt->notes, NOTE_BYTES);
  struct Gpu *gpu = current_gpu();
  pthread_mutex_lock(&lock);
  receipt->next = gpu->spare;
  gpu->spare = receipt;
  pthread_mutex_unlock(&lock);
  if (seen[0] != FROM_MAILBOX) return 1;
  return FAILS(cudaMemsetAsync, gpu->mailbox, 0, (size_t)NOTE_BYTES, stream) ? FAILED : 1;
}
