// The parts of CPython's and NumPy 2's stable C interfaces that we use. Their own headers are
// often not installed.
#include <stddef.h>
#include <stdint.h>

typedef struct PyObject {
  char reference_count[OBJECT_BYTES - sizeof(void *)];
  struct PyObject *type;
} PyObject;

extern PyObject _Py_NoneStruct, _Py_TrueStruct, PyLong_Type, PyFloat_Type, PyBool_Type;
extern PyObject PyList_Type;
#define None (&_Py_NoneStruct)
#define True (&_Py_TrueStruct)

enum { METH_FASTCALL = 0x80 };
typedef struct {
  const char *name;
  void *function;
  int flags;
  const char *doc;
} PyMethodDef;

void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void), PyEval_RestoreThread(void *);
void *PyEval_SaveThread(void), *PyCapsule_GetPointer(PyObject *, const char *);
PyObject *PyErr_Occurred(void), *PyDict_GetItem(PyObject *, PyObject *);
PyObject *PyDict_GetItemWithError(PyObject *, PyObject *);
int PyErr_ExceptionMatches(PyObject *);
extern PyObject *PyExc_Exception;
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PyObject *PyTuple_New(ptrdiff_t), *PyTuple_GetItem(PyObject *, ptrdiff_t);
ptrdiff_t PyTuple_Size(PyObject *), PyList_Size(PyObject *);
PyObject *PyList_GetItem(PyObject *, ptrdiff_t);
double PyFloat_AsDouble(PyObject *);
int PyTuple_SetItem(PyObject *, ptrdiff_t, PyObject *);
PyObject *PyBytes_FromStringAndSize(const void *, ptrdiff_t), *PyLong_FromLongLong(long long);
char *PyBytes_AsString(PyObject *);
long long PyLong_AsLongLongAndOverflow(PyObject *, int *overflow);
PyObject *PyObject_GetAttr(PyObject *, PyObject *), *PyObject_CallObject(PyObject *, PyObject *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);

typedef struct {
  PyObject head;
  void *scalar_type;
  int32_t letters, number;
  uint64_t flags;
  int64_t itemsize;
} NumpyType;

enum { NUMPY_WRITEABLE = 0x400, NUMPY_NEW_FROM_DESCR = 94 };
typedef struct {
  PyObject head;
  char *data;
  int ndim;
  int64_t *shape, *strides;
  PyObject *base;
  NumpyType *dtype;
  int flags;
} NumpyArray;

typedef PyObject *(*NewFromDescr)(PyObject *class, PyObject *dtype, int ndim, int64_t *shape,
                                  int64_t *strides, void *data, int flags, PyObject *parent);
