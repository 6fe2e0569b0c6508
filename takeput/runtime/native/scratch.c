// Scratch memory for kernels on the CPU.
//
// TVM keeps its scratch for as long as the calling thread lives, whatever its size. We keep a few
// blocks for the process, because faulting in fresh pages costs more than a kernel's use of them.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tvm.h"

enum {
  HEADER = 64,  // holds a Block, and keeps the alignment that kernels assume
  HUGE_PAGE = 2 << 20,
  SMALLEST_KEPT = 64 << 10,  // malloc reuses smaller blocks
  LARGEST_KEPT = 64 << 20,
  SLOTS = 4,
};

typedef struct Block {
  uint64_t bytes;
  struct Block *earlier;  // in the list of those in use
} Block;

static _Atomic(Block *) spare[SLOTS];
static atomic_uint next_slot;
// The blocks that we must free if an allocation fails: the kernel then returns without doing so.
static _Thread_local Block *in_use;

// Gives this thread another list of blocks in use, and returns the one that it had.
void *takeput_exchange_scratch(void *blocks) {
  Block *before = in_use;
  in_use = blocks;
  return before;
}

void takeput_release_scratch(void) {
  for (int slot = 0; slot < SLOTS; slot++) free(atomic_exchange(&spare[slot], NULL));
}

static Block *take_spare(uint64_t bytes) {
  for (int slot = 0; bytes >= SMALLEST_KEPT && slot < SLOTS; slot++) {
    Block *block = atomic_exchange(&spare[slot], NULL);
    if (block && bytes <= block->bytes && block->bytes <= 2 * bytes) return block;
    free(atomic_exchange(&spare[slot], block));
  }
  return NULL;
}

static Block *new_block(uint64_t bytes) {
  void *block;
  if (bytes > INT64_MAX) return NULL;  // a negative size, which the header could wrap to a small one
  if (posix_memalign(&block, bytes < HUGE_PAGE ? HEADER : HUGE_PAGE, HEADER + bytes)) return NULL;
  if (bytes >= HUGE_PAGE) madvise(block, bytes, MADV_HUGEPAGE);
  ((Block *)block)->bytes = bytes;
  return block;
}

// TVMBackendAllocWorkspace
void *takeput_allocate(int device_type, int device_id, uint64_t bytes, int code, int bits) {
  if (device_type != CPU) return TVMBackendAllocWorkspace(device_type, device_id, bytes, code, bits);
  Block *block = take_spare(bytes);
  if (!block && !(block = new_block(bytes))) {
    takeput_release_scratch();
    block = new_block(bytes);
  }
  if (block) {
    block->earlier = takeput_exchange_scratch(block);
    return (char *)block + HEADER;
  }
  while (in_use) free(takeput_exchange_scratch(in_use->earlier));
  char message[80];
  snprintf(message, sizeof message, "no memory for %llu bytes of scratch", (unsigned long long)bytes);
  TVMFFIErrorSetRaisedFromCStr("MemoryError", message);
  return NULL;
}

// TVMBackendFreeWorkspace
int takeput_free(int device_type, int device_id, void *memory) {
  if (device_type != CPU) return TVMBackendFreeWorkspace(device_type, device_id, memory);
  Block *block = (Block *)((char *)memory - HEADER), **link = &in_use;
  while (*link && *link != block) link = &(*link)->earlier;
  if (*link) *link = block->earlier;
  if (SMALLEST_KEPT <= block->bytes && block->bytes <= LARGEST_KEPT)
    block = atomic_exchange(&spare[next_slot++ % SLOTS], block);
  free(block);
  return 0;
}
