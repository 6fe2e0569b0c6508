// Calls a saved model from C: `run_model ./model.so 3 1 4` prints its result for those ids.
//
// The model takes one int64 vector and gives one float32 tensor. docs/models.md has the command
// that builds this program.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

enum { NAIVE_ALLOCATOR = 1 };

static void check(int status) {
  if (!status) return;
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIErrorCell *cell = (void *)((TVMFFIObject *)error + 1);
  fprintf(stderr, "%.*s: %.*s\n", (int)cell->kind.size, cell->kind.data, (int)cell->message.size,
          cell->message.data);
  exit(1);
}

static TVMFFIAny integer(int64_t value) { return (TVMFFIAny){kTVMFFIInt, .v_int64 = value}; }
static TVMFFIAny text(const char *value) { return (TVMFFIAny){kTVMFFIRawStr, .v_c_str = value}; }

// Gives up `function`. The caller owns the result.
static TVMFFIAny call(TVMFFIObjectHandle function, int count, TVMFFIAny *arguments) {
  TVMFFIAny result = {kTVMFFINone};
  check(TVMFFIFunctionCall(function, arguments, count, &result));
  TVMFFIObjectDecRef(function);
  return result;
}

static TVMFFIObjectHandle global(const char *name) {
  TVMFFIObjectHandle function;
  check(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function));
  return function;
}

static TVMFFIObjectHandle member(TVMFFIAny module, const char *name) {
  TVMFFIAny arguments[] = {module, text(name), integer(1)};
  TVMFFIObjectHandle function = call(global("ffi.ModuleGetFunction"), 3, arguments).v_obj;
  if (function) return function;
  fprintf(stderr, "the file is not a saved model: it has no function %s\n", name);
  exit(1);
}

int main(int argc, char **argv) {
  if (argc < 3) return fprintf(stderr, "usage: %s MODEL ID...\n", argv[0]), 2;
  TVMFFIAny file[] = {text(argv[1]), text("so")};
  TVMFFIAny library = call(global("ffi.Module.load_from_file.so"), 2, file);
  TVMFFIAny machine = call(member(library, "vm_load_executable"), 0, NULL);
  TVMFFIAny device[] = {integer(kDLCPU), integer(0), integer(NAIVE_ALLOCATOR)};
  call(member(machine, "vm_initialization"), 3, device);

  int64_t count = argc - 2, ids[count];
  for (int k = 0; k < count; k++) ids[k] = strtoll(argv[k + 2], NULL, 10);
  DLManagedTensor lent = {{ids, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &count}};
  TVMFFIAny input = {kTVMFFITensor};
  check(TVMFFITensorFromDLPack(&lent, 0, 0, &input.v_ptr));

  TVMFFIAny output = call(member(machine, "main"), 1, &input);
  const DLTensor *result = (void *)(output.v_obj + 1);
  if (output.type_index != kTVMFFITensor || result->dtype.code != kDLFloat || result->dtype.bits != 32)
    return fputs("the result is not one float32 tensor\n", stderr), 1;
  int64_t size = 1, width = result->ndim ? result->shape[result->ndim - 1] : 1;
  for (int axis = 0; axis < result->ndim; axis++) size *= result->shape[axis];
  const float *values = (void *)((char *)result->data + result->byte_offset);
  for (int64_t k = 0; k < size; k++) printf("%.9g%c", values[k], (k + 1) % width ? ' ' : '\n');

  TVMFFIAny owned[] = {output, input, machine, library};
  for (int k = 0; k < 4; k++) TVMFFIObjectDecRef(owned[k].v_obj);
  return 0;
}
