// The parts of DLPack's and TVM's stable C interfaces that we use.
#include <stdbool.h>
#include <stdint.h>

enum { CPU = 1, CUDA = 2 };

typedef struct {
  void *data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

enum { INTEGER_VALUE = 1, TENSOR_VALUE = 7 };
typedef struct {
  int32_t type, padding;
  int64_t bits;
} Value;

int TVMFFIFunctionCall(void *function, Value *arguments, int32_t count, Value *result);
int TVMFFIObjectDecRef(void *object);
void TVMFFIErrorMoveFromRaised(void **error);
void TVMFFIErrorSetRaised(void *error);
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
void *TVMBackendAllocWorkspace(int device_type, int device_id, uint64_t bytes, int code, int bits);
int TVMBackendFreeWorkspace(int device_type, int device_id, void *memory);

// A function of CUDA's runtime, which has been loaded by the time that a GPU is used.
void *takeput_find_in_cuda(const char *name);
#define CUDA_FUNCTION(name)                                            \
  ({                                                                   \
    static int (*found)(void *, ...);                                  \
    found ? found : (found = takeput_find_in_cuda(#name));             \
  })

typedef struct {
  void *stream, *allocator;
} GpuSettings;
bool takeput_enter_gpu(void **exchange, int gpu, GpuSettings *before);
void takeput_leave_gpu(int gpu, const GpuSettings *before);
