// GPU memory that is ordered on the caller's stream.
//
// Relax's virtual machine pools its storage for the whole process, and would hand a block that one
// stream is still using to another. These functions use the calling thread's DLPack allocator.
#include <stdlib.h>

#include "tvm.h"

enum { UINT8 = 1 | 8 << 8 | 1 << 16, MAX_RANK = 64 };
enum { TENSOR_OBJECT = 70, OBJECT_HEADER = 24 };

typedef struct {
  int64_t *lengths, rank;
} Shape;

typedef struct Managed {  // a DLManagedTensorVersioned, then its shape
  uint32_t major, minor;
  void *stream;
  void (*deleter)(struct Managed *);
  uint64_t flags;
  DLTensor tensor;
  int64_t shape[];
} Managed;

void *TVMFFIEnvGetStream(int32_t device_type, int32_t device_id);
int TVMFFIEnvTensorAlloc(DLTensor *prototype, void **tensor);
int TVMFFITensorCreateUnsafeView(void *source, const DLTensor *prototype, void **view);

static int (*malloc_async)(void **data, size_t bytes, void *stream);
static int (*free_async)(void *data, void *stream);
static _Thread_local int model_gpu = -1;  // while this thread calls a model on a GPU

void takeput_use_cuda(void *allocate, void *release) {
  malloc_async = allocate;
  free_async = release;
}

void takeput_set_model_gpu(int number) { model_gpu = number; }

static int64_t bytes_of(const int64_t *shape, int64_t rank, uint32_t dtype) {
  int64_t bytes = ((dtype >> 8 & 0xFF) * (dtype >> 16) + 7) / 8;
  for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
  return bytes;
}

static void delete_tensor(Managed *managed) {
  if (managed->tensor.data) free_async(managed->tensor.data, managed->stream);
  free(managed);
}

// A DLPackManagedTensorAllocator, for callers that provide none.
int takeput_new_gpu_tensor(DLTensor *like, Managed **result, void *context,
                           void (*set_error)(void *context, const char *kind, const char *text)) {
  Managed *managed = malloc(sizeof(Managed) + like->ndim * sizeof(int64_t));
  int64_t bytes = bytes_of(like->shape, like->ndim, like->dtype);
  void *data = NULL, *stream = TVMFFIEnvGetStream(CUDA, like->device_id);
  if (!managed || (bytes && malloc_async(&data, bytes, stream))) {
    free(managed);
    set_error(context, "MemoryError", "cudaMallocAsync found no memory on the GPU");
    return -1;
  }
  *managed = (Managed){1, 0, stream, delete_tensor, 0,
                       {data, CUDA, like->device_id, like->ndim, like->dtype, managed->shape}};
  for (int axis = 0; axis < like->ndim; axis++) managed->shape[axis] = like->shape[axis];
  *result = managed;
  return 0;
}

// vm.builtin.alloc_storage(machine, shape, device's index, dtype, scope). Our storage is a tensor.
int takeput_alloc_storage(void *theirs, Value *arguments, int32_t count, Value *result) {
  if (model_gpu < 0 || arguments[2].bits) return TVMFFIFunctionCall(theirs, arguments, count, result);
  Shape *shape = (Shape *)(arguments[1].bits + OBJECT_HEADER);
  int64_t bytes = bytes_of(shape->lengths, shape->rank, arguments[3].bits);
  void *storage;
  if (TVMFFIEnvTensorAlloc(&(DLTensor){NULL, CUDA, model_gpu, 1, UINT8, &bytes}, &storage)) return -1;
  *result = (Value){TENSOR_OBJECT, 0, (int64_t)storage};
  return 0;
}

// vm.builtin.alloc_tensor(storage, offset, shape, dtype)
int takeput_alloc_tensor(void *theirs, Value *arguments, int32_t count, Value *result) {
  if (arguments[0].type != TENSOR_OBJECT) return TVMFFIFunctionCall(theirs, arguments, count, result);
  DLTensor like = *(DLTensor *)(arguments[0].bits + OBJECT_HEADER);
  Shape *shape = (Shape *)(arguments[2].bits + OBJECT_HEADER);
  int64_t offset = arguments[1].bits, strides[MAX_RANK], step = 1;
  like.dtype = arguments[3].bits;
  if (shape->rank > MAX_RANK ||
      offset + bytes_of(shape->lengths, shape->rank, like.dtype) > like.shape[0]) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", "a tensor exceeds the storage planned for it");
    return -1;
  }
  for (int axis = shape->rank - 1; axis >= 0; axis--) {
    strides[axis] = step;
    step *= shape->lengths[axis];
  }
  like.data = (char *)like.data + offset;
  like.ndim = shape->rank;
  like.shape = shape->lengths;
  like.strides = strides;
  void *view;
  if (TVMFFITensorCreateUnsafeView((void *)arguments[0].bits, &like, &view)) return -1;
  *result = (Value){TENSOR_OBJECT, 0, (int64_t)view};
  return 0;
}
