// A call of a compiled model on plain arrays, without Python in between.
//
// It declines anything unusual or wrong, so only Python converts inputs and writes error messages.
#include <stdlib.h>
#include <string.h>

#include "python.h"
#include "tvm.h"

enum { MAX_RANK = 32, ANY_LENGTH = -1, FIRST_NAME = -2 };
enum { FIRST_OBJECT = 64, TENSOR_OBJECT = 70, ARRAY_OBJECT = 71, OBJECT_TYPE = 8, OBJECT_HEADER = 24 };
enum { PY_EQUAL = 2, NUMPY_SET_BASE = 282 };

int PyObject_RichCompareBool(PyObject *, PyObject *, int), PyErr_CheckSignals(void);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
int TVMFFITensorFromDLPack(void *managed, int32_t alignment, int32_t contiguous, void **tensor);
bool takeput_read_dense(PyObject *object, DLTensor *tensor, int64_t *shape, PyObject **dtype);

// `models/_short_call.py` makes a plan, which is a tuple of these, and lays out its numbers.
enum { NUMBERS, INPUT_TYPES, OUTPUT_TYPES, NDARRAY, AS_TENSOR, ON_ERROR };

typedef struct {
  void **numpy_functions, *main, *journal;
  void *array_size, *array_item, *list_size, *list_item, *set_list_item, *erase_from_list;
  int64_t input_count, name_count, default_count, output_count;
  // Then the defaults; whether each output is fresh; and each input's type, rank and lengths.
  int64_t rest[];
} Numbers;

typedef struct Lent {  // a DLManagedTensor, then its shape
  DLTensor tensor;
  void *context;
  void (*deleter)(void *);
  int64_t shape[MAX_RANK];
} Lent;

static Value object_value(void *object) {
  return (Value){*(int32_t *)((char *)object + OBJECT_TYPE), 0, (int64_t)object};
}

static void release(Value value) {
  if (value.type >= FIRST_OBJECT) TVMFFIObjectDecRef((void *)value.bits);
}

// Calls one of the containers' functions, which cannot fail on a position that exists.
static Value ask(void *function, Value container, int count, int64_t position, Value last) {
  Value result = {0}, arguments[] = {container, {INTEGER_VALUE, 0, position}, last};
  TVMFFIFunctionCall(function, arguments, count, &result);
  return result;
}

static Value item(void *function, Value container, int64_t position) {
  return ask(function, container, 2, position, (Value){0});
}

static int64_t size(void *function, Value container) {
  return ask(function, container, 1, 0, (Value){0}).bits;
}

static bool has_shape(const DLTensor *tensor, const int64_t *wanted, int64_t *named) {
  for (int axis = 0; axis < tensor->ndim; axis++) {
    int64_t length = wanted[axis];
    if (length <= FIRST_NAME) {
      int64_t *known = &named[FIRST_NAME - length];
      length = *known = *known ? *known : tensor->shape[axis];
    }
    if (length != ANY_LENGTH && length != tensor->shape[axis]) return false;
  }
  return true;
}

// Wraps the inputs as TVM tensors, and returns how many it has wrapped. It takes no reference to
// them, since they are read only during the call.
static int lend_inputs(PyObject *plan, const Numbers *numbers, PyObject *inputs, Value *values,
                       bool *has_tensor) {
  const int64_t *spec = numbers->rest + numbers->default_count + numbers->output_count;
  int64_t named[numbers->name_count + 1];
  memset(named, 0, sizeof named);
  for (int k = 0; k < numbers->input_count; k++, spec += 2 + spec[1]) {
    PyObject *dtype, *wanted = PyTuple_GetItem(PyTuple_GetItem(plan, INPUT_TYPES), k);
    Lent *lent = malloc(sizeof(Lent));
    void *tensor;
    bool fits = lent && takeput_read_dense(PyTuple_GetItem(inputs, k), &lent->tensor, lent->shape, &dtype) &&
                (dtype ? PyObject_RichCompareBool(dtype, wanted, PY_EQUAL) > 0
                       : lent->tensor.dtype == spec[0]) &&
                lent->tensor.ndim == spec[1] && has_shape(&lent->tensor, spec + 2, named);
    if (!fits) {
      free(lent);
      return k;
    }
    *has_tensor |= !dtype;
    lent->tensor.dtype = spec[0];
    lent->deleter = free;
    if (TVMFFITensorFromDLPack(lent, 0, 0, &tensor)) return k;
    values[k] = object_value(tensor);
  }
  return numbers->input_count;
}

static void release_owner(PyObject *owner) { TVMFFIObjectDecRef(PyCapsule_GetPointer(owner, NULL)); }

// Returns `output` as a NumPy array, and steals the reference. A fresh output becomes the array's
// memory, and any other is copied.
static PyObject *as_array(PyObject *plan, const Numbers *numbers, int k, Value output) {
  DLTensor *tensor = (DLTensor *)(output.bits + OBJECT_HEADER);
  PyObject *dtype = PyTuple_GetItem(PyTuple_GetItem(plan, OUTPUT_TYPES), k);
  int64_t bytes = ((NumpyType *)dtype)->itemsize;
  for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
  char *data = (char *)tensor->data + tensor->byte_offset;
  bool is_shared = bytes && numbers->rest[numbers->default_count + k];
  NewFromDescr new_array = numbers->numpy_functions[NUMPY_NEW_FROM_DESCR];
  int (*set_base)(PyObject *, PyObject *) = numbers->numpy_functions[NUMPY_SET_BASE];
  Py_IncRef(dtype);  // the array steals this reference
  PyObject *array = new_array(PyTuple_GetItem(plan, NDARRAY), dtype, tensor->ndim, tensor->shape, NULL,
                              is_shared ? data : NULL, is_shared ? NUMPY_WRITEABLE : 0, NULL);
  PyObject *owner = array && is_shared ? PyCapsule_New((void *)output.bits, NULL, release_owner) : NULL;
  if (array && !is_shared && bytes) memcpy(((NumpyArray *)array)->data, data, bytes);
  if (!owner) release(output);
  if (!is_shared || (owner && !set_base(array, owner))) return array;
  Py_DecRef(array);
  return NULL;
}

// Adds each tensor in `result` to `outputs`. Steals the reference to `result`.
static bool flatten(PyObject *plan, const Numbers *numbers, Value result, bool as_tensors,
                    PyObject *outputs, int *count) {
  if (result.type == ARRAY_OBJECT) {
    bool is_whole = true;
    for (int64_t k = 0, end = size(numbers->array_size, result); is_whole && k < end; k++)
      is_whole = flatten(plan, numbers, item(numbers->array_item, result, k), as_tensors, outputs, count);
    release(result);
    return is_whole;
  }
  PyObject *output = as_array(plan, numbers, *count, result);
  if (output && as_tensors) {
    PyObject *array = output;
    output = PyObject_CallFunctionObjArgs(PyTuple_GetItem(plan, AS_TENSOR), array, NULL);
    Py_DecRef(array);
  }
  return output && !PyTuple_SetItem(outputs, (*count)++, output);
}

// Returns one output or a tuple of them. Steals the reference to `result`.
static PyObject *returned(PyObject *plan, const Numbers *numbers, Value result, bool as_tensors) {
  PyObject *outputs = PyTuple_New(numbers->output_count), *answer = NULL;
  int count = 0;
  if (!outputs) release(result);
  else if (flatten(plan, numbers, result, as_tensors, outputs, &count))
    answer = result.type == ARRAY_OBJECT ? outputs : PyTuple_GetItem(outputs, 0);
  Py_IncRef(answer);
  Py_DecRef(outputs);
  return answer;
}

// Returns the outputs and commits the new state, unless an error or a Ctrl-C makes the call raise.
// Steals the reference to `all`.
static PyObject *committed(PyObject *plan, const Numbers *numbers, Value all, bool as_tensors) {
  Value journal = object_value(numbers->journal), state = item(numbers->array_item, all, 1);
  PyObject *answer = returned(plan, numbers, item(numbers->array_item, all, 0), as_tensors);
  if (answer && PyErr_CheckSignals()) {
    Py_DecRef(answer);
    answer = NULL;
  }
  if (answer) {
    ask(numbers->set_list_item, journal, 3, 0, state);
    ask(numbers->erase_from_list, journal, 3, 1, (Value){INTEGER_VALUE, 0, size(numbers->list_size, journal)});
  }
  release(state);
  release(all);
  return answer;
}

// call(plan, inputs): the outputs, or None.
static PyObject *call(PyObject *self, PyObject *const *arguments, ptrdiff_t unused) {
  PyObject *plan = arguments[0], *inputs = arguments[1], *answer = NULL;
  const Numbers *numbers = (void *)PyBytes_AsString(PyTuple_GetItem(plan, NUMBERS));
  Value journal = numbers->journal ? object_value(numbers->journal) : (Value){0};
  Value state = numbers->journal ? item(numbers->list_item, journal, 0) : (Value){0}, result = {0};
  int state_count = numbers->journal ? size(numbers->array_size, state) : 0;
  Value values[numbers->input_count + numbers->default_count + state_count + 1];
  // A journal with entries is that of a failed call, which Python has yet to undo.
  bool is_ready = PyTuple_Size(inputs) == numbers->input_count &&
                  !(numbers->journal && size(numbers->list_size, journal) > 1);
  bool has_tensor = false;
  int lent = is_ready ? lend_inputs(plan, numbers, inputs, values, &has_tensor) : 0, count = lent;
  if (is_ready && lent == numbers->input_count) {
    for (int k = 0; k < numbers->default_count; k++) values[count++] = object_value((void *)numbers->rest[k]);
    for (int k = 0; k < state_count; k++)  // `state` keeps them alive
      release(values[count++] = item(numbers->array_item, state, k));
    if (numbers->journal) values[count++] = journal;
    void *thread = PyEval_SaveThread();
    int failed = TVMFFIFunctionCall(numbers->main, values, count, &result);
    PyEval_RestoreThread(thread);
    answer = failed ? PyObject_CallObject(PyTuple_GetItem(plan, ON_ERROR), NULL)
                    : (numbers->journal ? committed : returned)(plan, numbers, result, has_tensor);
  } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_Clear();
    Py_IncRef(answer = None);
  }
  while (lent--) release(values[lent]);
  release(state);
  return answer;
}

PyObject *takeput_model_call(void) {
  static PyMethodDef function = {"call", call, METH_FASTCALL};
  return PyCFunction_NewEx(&function, NULL, NULL);
}
