// A call on plain arrays, without Python in between.
//
// A call's signature is everything that selects its kernel: types, ranks and kinds of stride, but
// no length or number. Python handles the first call with each signature, and leaves a recipe for
// the rest. Anything unusual or wrong is declined, so only Python casts operands and writes error
// messages.
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "python.h"
#include "tvm.h"

enum { MAX_RANK = 32, MAX_OPERANDS = 24, MAX_RESULTS = 4, MAX_ATTRIBUTES = 8 };

// `short_path.py` fills `python`, `Numbers` and a recipe, and must list their fields in this order.
static struct {
  PyObject *ndarray, *tensor, *parameter, *is_eager, *is_recording, *requires_grad, *is_neg;
  PyObject *is_conj, *to_dlpack, *mark_written, *on_error, *takes_points, *wants_determinism;
  PyObject *int64, *float64, *series, *values;
  void **numpy_functions, **torch_exchange;
  int64_t recycled_bytes;
} python;

typedef struct {
  void *kernel, *shapes;
  int64_t result_count, result_itemsize, result_type, ranks[MAX_RESULTS];
  int64_t in_place, in_fortran_order, words;
  int64_t types[MAX_OPERANDS];  // a DLDataType for an array, and 1 for a number to pack
  int64_t has_words[MAX_OPERANDS];
} Numbers;

enum { NUMBERS, NEW_SMALL, NEW_LARGE, PACK, WARN, ON_GPU, KERNEL, AUTOGRAD };  // the fields of a recipe

typedef struct {
  PyObject *class;
  uint32_t ones, broadcast;  // a bit for each axis
  int32_t device_type, device_id;
  uint32_t torch_type;
  uint8_t ndim, alignment, contiguous, dense_ends;  // a bit for each of the two end axes
  int64_t depth;  // the length of the last axis, for an operand that holds coordinates
} Traits;

typedef struct {
  Traits traits;
  PyObject *numpy_type;
  bool is_array, is_empty, is_writable, needs_gradient;
  char *data;
  int64_t itemsize, shape[MAX_RANK + 1], strides[MAX_RANK + 1];  // strides in bytes
  DLTensor tensor;
} Operand;

typedef struct {
  int count;
  bool has_out, on_tensors, needs_gradient;
  Operand operands[MAX_OPERANDS + MAX_RESULTS];  // `out` follows the last operand
} Call;

static bool is_true(PyObject *answer) {
  Py_DecRef(answer);
  return answer == True || !answer;
}

static bool ask(PyObject *function, PyObject *argument) {
  return is_true(PyObject_CallFunctionObjArgs(function, argument, NULL));
}

static bool read_array(NumpyArray *array, Operand *x) {
  if (array->ndim > MAX_RANK) return false;
  x->numpy_type = &array->dtype->head;
  x->data = array->data;
  x->itemsize = array->dtype->itemsize;
  x->is_writable = array->flags & NUMPY_WRITEABLE;
  x->traits.ndim = array->ndim;
  x->traits.device_type = CPU;
  for (int axis = 0; axis < array->ndim; axis++) {
    x->shape[axis] = array->shape[axis];
    x->strides[axis] = array->strides[axis];
  }
  return true;
}

static bool read_tensor(PyObject *object, Operand *x) {
  enum { DLTENSOR_FROM_OBJECT = 5 };
  DLTensor tensor;
  PyObject *capsule = NULL;
  if (python.torch_exchange) {
    int (*describe)(PyObject *, DLTensor *) = python.torch_exchange[DLTENSOR_FROM_OBJECT];
    if (describe(object, &tensor)) return false;
  } else {
    if (!(capsule = PyObject_CallFunctionObjArgs(python.to_dlpack, object, NULL))) return false;
    tensor = *(DLTensor *)PyCapsule_GetPointer(capsule, "dltensor");
  }
  x->data = (char *)tensor.data + tensor.byte_offset;
  x->itemsize = (tensor.dtype >> 8 & 0xFF) / 8;
  x->is_writable = true;
  x->traits.ndim = tensor.ndim;
  x->traits.device_type = tensor.device_type;
  x->traits.device_id = tensor.device_id;
  x->traits.torch_type = tensor.dtype;
  for (int axis = 0; axis < tensor.ndim && axis < MAX_RANK; axis++) {
    x->shape[axis] = tensor.shape[axis];
    x->strides[axis] = tensor.strides[axis] * x->itemsize;
  }
  Py_DecRef(capsule);
  return tensor.ndim <= MAX_RANK;
}

// Whether a tensor is neither a negative nor a conjugate view. Also sets `needs_gradient`.
static bool is_plain_tensor(PyObject *object, Operand *x) {
  enum { FIRST_FLOAT_CODE = 2, COMPLEX_CODE = 5 };
  int code = x->traits.torch_type & 0xFF;
  if (code < FIRST_FLOAT_CODE) return true;
  x->needs_gradient =
      ask(python.is_recording, NULL) && is_true(PyObject_GetAttr(object, python.requires_grad));
  return !ask(python.is_neg, object) && !(code == COMPLEX_CODE && ask(python.is_conj, object));
}

// Fills in the traits that `Launch._layout` and the choice of word size depend on.
static bool classify(Operand *x) {
  Traits *traits = &x->traits;
  int64_t dense = x->itemsize, offsets = (int64_t)x->data | x->itemsize | 8;
  traits->contiguous = true;
  for (int axis = traits->ndim - 1; axis >= 0; axis--) {
    int64_t length = x->shape[axis], stride = x->strides[axis] *= length > 1;
    x->is_empty |= !length;
    traits->ones |= (uint32_t)(length == 1) << axis;
    traits->broadcast |= (uint32_t)(length > 1 && !stride) << axis;
    traits->contiguous &= length <= 1 || stride == dense;
    if (stride == x->itemsize) traits->dense_ends |= !axis | (axis == traits->ndim - 1) << 1;
    offsets |= stride;
    dense *= length;
  }
  traits->alignment = offsets & -offsets;
  if ((traits->contiguous |= x->is_empty)) traits->broadcast = traits->dense_ends = 0;
  return x->itemsize && (x->data || x->is_empty);
}

static bool read_operand(PyObject *object, bool on_tensors, bool is_ours, Operand *x) {
  PyObject *class = object->type;
  memset(x, 0, offsetof(Operand, shape));
  x->traits.class = class;
  if (object == None || class == &PyLong_Type || class == &PyFloat_Type || class == &PyBool_Type)
    return true;
  x->is_array = true;
  if (!on_tensors) return class == python.ndarray && read_array((void *)object, x) && classify(x);
  if (class != python.tensor && class != python.parameter) return false;
  return read_tensor(object, x) && (is_ours || is_plain_tensor(object, x)) && classify(x);
}

static bool is_same_view(const Operand *x, const Operand *y) {
  size_t bytes = x->traits.ndim * sizeof(int64_t);
  return x->data == y->data && x->traits.ndim == y->traits.ndim &&
         !memcmp(x->shape, y->shape, bytes) && !memcmp(x->strides, y->strides, bytes);
}

static char *append(char *end, const void *source, size_t bytes) {
  return (char *)memcpy(end, source, bytes) + bytes;
}

// Returns the key of a call's recipe, from (operator, operands, attributes, out, deterministic).
static PyObject *read_call(PyObject *const *arguments, Call *call) {
  PyObject *operands = arguments[1], *attributes = arguments[2], *out = arguments[3];
  int count = call->count = PyTuple_Size(operands), attribute_count = PyTuple_Size(attributes);
  if (count < 1 || count > MAX_OPERANDS || attribute_count < 0 || attribute_count > MAX_ATTRIBUTES)
    return NULL;
  call->has_out = out != None;
  call->needs_gradient = false;
  call->on_tensors = PyTuple_GetItem(operands, 0)->type != python.ndarray;
  if (call->on_tensors && !(python.tensor && ask(python.is_eager, NULL))) return NULL;

  char bytes[(MAX_OPERANDS + 1) * sizeof(Traits) + MAX_ATTRIBUTES * sizeof(void *) + 2];
  char *end = bytes;
  int total = count + call->has_out;
  for (int k = 0; k < total; k++) {
    Operand *x = &call->operands[k];
    if (!read_operand(k < count ? PyTuple_GetItem(operands, k) : out, call->on_tensors, false, x))
      return NULL;
    call->needs_gradient |= x->needs_gradient;
    if (k == 1 && x->traits.ndim && PyDict_GetItem(python.takes_points, arguments[0]))
      x->traits.depth = x->shape[x->traits.ndim - 1];
    end = append(end, &x->traits, x->is_array ? sizeof(Traits) : sizeof x->traits.class);
  }
  // 1, 1.0 and True compare equal, but not all are valid as an axis.
  for (int k = 0; k < attribute_count; k++)
    end = append(end, &PyTuple_GetItem(attributes, k)->type, sizeof(void *));
  *end++ = call->has_out && is_same_view(call->operands, &call->operands[count]);
  *end++ = call->operands->traits.device_type > CPU && ask(python.wants_determinism, NULL);

  PyObject *parts[MAX_OPERANDS + 5] = {arguments[0], attributes, arguments[4]};
  int part_count = 3;
  for (int k = 0; k < total; k++)
    if (call->operands[k].numpy_type) parts[part_count++] = call->operands[k].numpy_type;
  PyObject *key = PyTuple_New(part_count + 1);
  for (int k = 0; key && k < part_count; k++) {
    Py_IncRef(parts[k]);
    PyTuple_SetItem(key, k, parts[k]);
  }
  if (key) PyTuple_SetItem(key, part_count, PyBytes_FromStringAndSize(bytes, end - bytes));
  return key;
}

static void bounds(const Operand *x, char **first, char **end) {
  *first = x->data;
  *end = x->data + x->itemsize;
  for (int axis = 0; axis < x->traits.ndim; axis++)
    *(x->strides[axis] < 0 ? first : end) += x->strides[axis] * (x->shape[axis] - 1);
}

static bool may_overlap(const Operand *x, const Operand *y) {
  char *x_first, *x_end, *y_first, *y_end;
  if (!x->is_array || x->is_empty || y->is_empty) return false;
  bounds(x, &x_first, &x_end);
  bounds(y, &y_first, &y_end);
  return x_first < y_end && y_first < x_end;
}

static bool may_overlap_itself(const Operand *x) {
  for (int axis = 0; !x->traits.contiguous && axis < x->traits.ndim; axis++) {
    int64_t step = llabs(x->strides[axis]), reach = x->itemsize;
    for (int other = 0; other < x->traits.ndim; other++)
      if (other != axis && llabs(x->strides[other]) <= step)
        reach += llabs(x->strides[other]) * (x->shape[other] - 1);
    if (x->shape[axis] > 1 && step < reach) return true;
  }
  return false;
}

static bool can_write_out(const Call *call, bool in_place) {
  const Operand *out = &call->operands[call->count];
  for (int k = in_place; k < call->count; k++)
    if (may_overlap(&call->operands[k], out)) return false;
  return out->is_writable && !may_overlap_itself(out);
}

// Describes `x` to a kernel as an array of `type`, with `words` of those for each element.
static bool lend(Operand *x, uint32_t type, int64_t words, Value *value) {
  static int64_t nothing;
  int ndim = x->traits.ndim;
  int64_t itemsize = x->itemsize / words;
  for (int axis = 0; !x->traits.contiguous && axis < ndim; axis++) {
    if (x->strides[axis] % itemsize) return false;
    x->strides[axis] /= itemsize;
  }
  x->shape[ndim] = words;
  x->strides[ndim] = 1;
  x->tensor = (DLTensor){x->data ? x->data : (void *)&nothing, x->traits.device_type,
                         x->traits.device_id, ndim + (words > 1), type, x->shape,
                         x->traits.contiguous ? NULL : x->strides};
  *value = (Value){TENSOR_VALUE, 0, (int64_t)&x->tensor};
  return true;
}

static bool read_number(PyObject *number, PyObject *pack, Value *value) {
  int overflow = 0;
  *value = (Value){INTEGER_VALUE};
  if (!pack) {
    value->bits = PyLong_AsLongLongAndOverflow(number, &overflow);
    return !overflow;
  }
  PyObject *packed = PyObject_CallFunctionObjArgs(pack, number, NULL);
  if (packed) memcpy(&value->bits, PyBytes_AsString(packed), sizeof value->bits);
  Py_DecRef(packed);
  return packed;
}

static bool result_lengths(const Numbers *numbers, int64_t *given, int64_t count, int64_t *found) {
  enum { INT64 = 64 << 8 | 1 << 16 };
  int64_t total = 0;
  for (int k = 0; k < numbers->result_count; k++) total += numbers->ranks[k];
  DLTensor from = {given, CPU, 0, 1, INT64, &count}, to = {found, CPU, 0, 1, INT64, &total};
  Value arguments[] = {{TENSOR_VALUE, 0, (int64_t)&from}, {TENSOR_VALUE, 0, (int64_t)&to}};
  return !TVMFFIFunctionCall(numbers->shapes, arguments, 2, &(Value){0});
}

static PyObject *new_array(PyObject *type, int rank, int64_t *shape, bool in_fortran_order) {
  Py_IncRef(type);  // the array steals this reference
  NewFromDescr from_type = python.numpy_functions[NUMPY_NEW_FROM_DESCR];
  return from_type(python.ndarray, type, rank, shape, NULL, NULL, in_fortran_order, NULL);
}

// The kernel for a result in Fortran order expects strides, even if the result is C-contiguous.
static void give_fortran_strides(Operand *x) {
  x->traits.contiguous = false;
  for (int axis = 0; axis < x->traits.ndim; axis++)
    x->strides[axis] = axis ? x->strides[axis - 1] * x->shape[axis - 1] : x->itemsize;
}

static PyObject *new_result(PyObject *recipe, const Numbers *numbers, const Call *call, int rank,
                            int64_t *shape) {
  double bytes = numbers->result_itemsize;
  for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
  bool is_small = bytes < python.recycled_bytes;
  PyObject *maker = PyTuple_GetItem(recipe, is_small ? NEW_SMALL : NEW_LARGE);
  if (is_small && !call->on_tensors)
    return new_array(maker, rank, shape, numbers->in_fortran_order);
  PyObject *lengths = PyTuple_New(rank);
  if (!lengths) return NULL;
  for (int axis = 0; axis < rank; axis++)
    PyTuple_SetItem(lengths, axis, PyLong_FromLongLong(shape[axis]));
  // PyTorch parses separate lengths faster than a tuple of them.
  PyObject *result = is_small && rank ? PyObject_CallObject(maker, lengths)
                                      : PyObject_CallFunctionObjArgs(maker, lengths, NULL);
  Py_DecRef(lengths);
  return result;
}

// Fills `values` with the kernel's arguments and `results` with new arrays. Returns the number of
// values, or 0 to decline the call.
static int prepare(PyObject *recipe, PyObject *operands, Call *call, Value *values,
                   PyObject **results) {
  const Numbers *numbers = (void *)PyBytes_AsString(PyTuple_GetItem(recipe, NUMBERS));
  int64_t given[MAX_OPERANDS * MAX_RANK], found[MAX_RESULTS * MAX_RANK], *shape = found;
  int value_count = 0, given_count = 0;
  bool has_integers = false, has_empties = false;
  if (call->has_out && !can_write_out(call, numbers->in_place)) return 0;
  for (int k = 0; k < call->count; k++) {
    Operand *x = &call->operands[k];
    PyObject *object = PyTuple_GetItem(operands, k);
    if (object == None) continue;
    Value *value = &values[value_count++];
    if (x->is_array) {
      for (int axis = 0; axis < x->traits.ndim; axis++) given[given_count++] = x->shape[axis];
      has_empties |= x->is_empty;
      if (!lend(x, numbers->types[k], numbers->has_words[k] ? numbers->words : 1, value)) return 0;
    } else {
      if (!read_number(object, numbers->types[k] ? PyTuple_GetItem(recipe, PACK) : NULL, value))
        return 0;
      given[given_count++] = value->bits;
      has_integers |= !numbers->types[k];
    }
  }
  // A kernel with no work would not check an integer of a key.
  if (has_integers && has_empties) return 0;
  if (numbers->in_place) return value_count;
  if (!result_lengths(numbers, given, given_count, found)) return 0;
  for (int k = 0; k < numbers->result_count; shape += numbers->ranks[k++]) {
    Operand *x = &call->operands[call->count + k];
    if (call->has_out) {
      if (memcmp(x->shape, shape, numbers->ranks[k] * sizeof(int64_t))) return 0;
    } else {
      if (!(results[k] = new_result(recipe, numbers, call, numbers->ranks[k], shape))) return 0;
      if (!read_operand(results[k], call->on_tensors, true, x)) return 0;
      if (numbers->in_fortran_order) give_fortran_strides(x);
    }
    if (!lend(x, numbers->result_type, numbers->words, &values[value_count++])) return 0;
  }
  return value_count;
}

// Returns None for a call that Python must take over, or NULL for an exception such as a Ctrl-C.
static PyObject *declined(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  PyErr_Clear();
  Py_IncRef(None);
  return None;
}

static PyObject *launch(PyObject *recipe, int gpu, Value *values, int count) {
  const Numbers *numbers = (void *)PyBytes_AsString(PyTuple_GetItem(recipe, NUMBERS));
  PyObject *warn = PyTuple_GetItem(recipe, WARN), *on_gpu = PyTuple_GetItem(recipe, ON_GPU);
  if (warn != None && ask(warn, NULL)) return NULL;
  GpuSettings before;
  PyObject *entered = NULL;
  bool entered_here = on_gpu != None && python.torch_exchange &&
                      takeput_enter_gpu(python.torch_exchange, gpu, &before);
  if (PyErr_Occurred()) return NULL;
  if (on_gpu != None && !entered_here && !(entered = PyObject_CallObject(on_gpu, NULL))) return NULL;
  void *thread = PyEval_SaveThread();
  int failed = TVMFFIFunctionCall(numbers->kernel, values, count, &(Value){0});
  PyEval_RestoreThread(thread);
  if (entered_here) takeput_leave_gpu(gpu, &before);
  if (entered) {
    PyObject *left = PyObject_CallMethod(entered, "close", NULL);
    Py_DecRef(entered);
    if (!left) return NULL;
    Py_DecRef(left);
  }
  if (failed) return PyObject_CallObject(python.on_error, NULL);
  Py_IncRef(True);
  return True;
}

static PyObject *follow(PyObject *recipe, PyObject *operands, PyObject *out, Call *call) {
  Value values[MAX_OPERANDS + MAX_RESULTS];
  PyObject *results[MAX_RESULTS + 1] = {NULL};
  int count = prepare(recipe, operands, call, values, results), result_count = 0;
  int gpu = call->operands->traits.device_id;
  PyObject *answer = count ? launch(recipe, gpu, values, count) : declined();
  while (results[result_count]) result_count++;
  if (answer == True) {
    Py_DecRef(answer);
    if (call->has_out) {
      if (call->on_tensors && ask(python.mark_written, out)) return NULL;
      Py_IncRef(out);
      return out;
    }
    if (result_count == 1) return results[0];
    if ((answer = PyTuple_New(result_count)))
      while (result_count--) PyTuple_SetItem(answer, result_count, results[result_count]);
  }
  for (int k = 0; k < result_count; k++) Py_DecRef(results[k]);
  return answer;
}

static PyObject *follow_tracked(PyObject *recipe, PyObject *operands, PyObject *out, Call *call) {
  PyObject *autograd = PyTuple_GetItem(recipe, AUTOGRAD);
  if (autograd == None || (call->has_out && out != PyTuple_GetItem(operands, 0))) return declined();
  if (call->has_out) return PyObject_CallFunctionObjArgs(autograd, operands, None, NULL);
  PyObject *result = follow(recipe, operands, out, call);
  if (!result || result == None) return result;
  PyObject *tracked = PyObject_CallFunctionObjArgs(autograd, operands, result, NULL);
  Py_DecRef(result);
  return tracked;
}

// Converts a list of only ints or only floats to an array, as NumPy would. Otherwise returns NULL.
static PyObject *array_of_list(PyObject *list) {
  int64_t length = PyList_Size(list);
  PyObject *class = length ? PyList_GetItem(list, 0)->type : NULL;
  if (class != &PyLong_Type && class != &PyFloat_Type) return NULL;
  PyObject *array = new_array(class == &PyLong_Type ? python.int64 : python.float64, 1, &length, 0);
  int misfit = !array;
  for (int64_t k = 0; k < length && !misfit; k++) {
    PyObject *item = PyList_GetItem(list, k);
    void *data = ((NumpyArray *)array)->data;
    if (!item || item->type != class) misfit = true;
    else if (class == &PyFloat_Type) ((double *)data)[k] = PyFloat_AsDouble(item);
    else ((int64_t *)data)[k] = PyLong_AsLongLongAndOverflow(item, &misfit);
  }
  if (misfit) Py_DecRef(array);
  return misfit ? NULL : array;
}

// Returns the operands with each list and Series as an array. Returns NULL if there are none, or if
// one cannot be converted.
static PyObject *with_arrays(PyObject *operands) {
  ptrdiff_t count = PyTuple_Size(operands);
  PyObject *converted = count > 0 ? PyTuple_New(count) : NULL;
  bool has_changed = false, is_whole = converted;
  for (ptrdiff_t k = 0; is_whole && k < count; k++) {
    PyObject *x = PyTuple_GetItem(operands, k);
    bool is_list = x->type == &PyList_Type, is_series = x->type == python.series;
    has_changed |= is_list || is_series;
    if (is_list || is_series) x = is_list ? array_of_list(x) : PyObject_GetAttr(x, python.values);
    else Py_IncRef(x);
    if ((is_whole = x)) PyTuple_SetItem(converted, k, x);
  }
  if (has_changed && is_whole) return converted;
  Py_DecRef(converted);
  return NULL;
}

// run(operator, operands, attributes, out, deterministic, recipes): the result, or None.
static PyObject *run(PyObject *self, PyObject *const *arguments, ptrdiff_t count) {
  Call call;
  PyObject *key = read_call(arguments, &call);
  PyObject *converted = key || PyErr_Occurred() ? NULL : with_arrays(arguments[1]);
  if (converted) {
    PyObject *again[] = {arguments[0], converted,    arguments[2],
                         arguments[3], arguments[4], arguments[5]};
    PyObject *result = run(self, again, count);
    Py_DecRef(converted);
    return result;
  }
  PyObject *recipe = key ? PyDict_GetItemWithError(arguments[5], key) : NULL;
  Py_IncRef(recipe);
  Py_DecRef(key);
  if (!recipe) return declined();
  PyObject *result =
      (call.needs_gradient ? follow_tracked : follow)(recipe, arguments[1], arguments[3], &call);
  Py_DecRef(recipe);
  return result;
}

// signature(operator, operands, attributes, out, deterministic): the key of a recipe, or None.
static PyObject *signature(PyObject *self, PyObject *const *arguments, ptrdiff_t count) {
  Call call;
  PyObject *key = read_call(arguments, &call);
  return key ? key : declined();
}

// For `model_call.c`: describes a contiguous, aligned array or CPU tensor that is not empty.
// `dtype` is set to an array's NumPy type, and to NULL for a tensor.
bool takeput_read_dense(PyObject *object, DLTensor *tensor, int64_t *shape, PyObject **dtype) {
  Operand x;
  if (!read_operand(object, object->type != python.ndarray, false, &x) || !x.is_array) return false;
  memcpy(shape, x.shape, x.traits.ndim * sizeof(int64_t));
  *tensor = (DLTensor){x.data, CPU, 0, x.traits.ndim, x.traits.torch_type, shape};
  *dtype = x.numpy_type;
  return x.traits.device_type == CPU && x.traits.contiguous && !x.is_empty &&
         (uintptr_t)x.data % x.itemsize == 0;
}

void *takeput_python(void) { return &python; }

PyObject *takeput_function(int number) {
  static PyMethodDef functions[] = {{"run", run, METH_FASTCALL},
                                    {"signature", signature, METH_FASTCALL}};
  return PyCFunction_NewEx(&functions[number], NULL, NULL);
}
