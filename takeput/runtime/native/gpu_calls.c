// The short path's version of `gpu.on_gpu`, for tensors on the current GPU.
#include <stdbool.h>
#include <stddef.h>

#include "tvm.h"

enum { ALLOCATOR = 2, CURRENT_STREAM = 6 };  // in a DLPackExchangeAPI

int TVMFFIEnvSetStream(int32_t device_type, int32_t device_id, void *stream, void **before);
int TVMFFIEnvSetDLPackManagedTensorAllocator(void *allocator, int everywhere, void **before);

bool takeput_enter_gpu(void **exchange, int gpu, GpuSettings *before) {
  int (*current_stream)(int, int32_t, void **) = exchange[CURRENT_STREAM];
  int current = -1;
  void *stream;
  CUDA_FUNCTION(cudaGetDevice)(&current);
  if (current != gpu || current_stream(CUDA, gpu, &stream)) return false;
  TVMFFIEnvSetStream(CUDA, gpu, stream, &before->stream);
  TVMFFIEnvSetDLPackManagedTensorAllocator(exchange[ALLOCATOR], 0, &before->allocator);
  return true;
}

void takeput_leave_gpu(int gpu, const GpuSettings *before) {
  TVMFFIEnvSetDLPackManagedTensorAllocator(before->allocator, 0, NULL);
  TVMFFIEnvSetStream(CUDA, gpu, before->stream, NULL);
}
