"""Atomic updates of device memory, and other exchanges between threads."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from topi.tir import Binary, Code, Expr, Load, combine, dtype_of, rewrite

from ..analysis import item_bytes

# CUDA declares its atomics for `long long`, while int64_t is `long`. Only the pointer decides
# T, since TVM may narrow an integer value.
_WIDE = "unsigned long long"
_ADD = f"""
template <typename T> __device__ __forceinline__ void takeput_add(T* to, decltype(T()) value) {{
  if constexpr (sizeof(T) == 8) atomicAdd(({_WIDE}*)to, ({_WIDE})value);
  else atomicAdd(to, value);
}}
"""
_FETCH_ADD = f"""
__device__ __forceinline__ int64_t takeput_fetch_add(int64_t* to, int64_t value) {{
  return atomicAdd(({_WIDE}*)to, ({_WIDE})value);
}}
"""
_ARRIVE = f"""
__device__ __forceinline__ int64_t takeput_arrive(int64_t* counter) {{
  __threadfence();
  int64_t earlier = atomicAdd(({_WIDE}*)counter, 1ull);
  __threadfence();
  return earlier;
}}
"""
_VOLATILE_LOAD = """
template <typename T> __device__ __forceinline__ T takeput_fresh(T* at) { return *(volatile T*)at; }
"""
_SHUFFLE = """
template <typename T> __device__ __forceinline__ T takeput_shuffle_down(T value, int lanes) {
  return __shfl_down_sync(~0u, value, lanes);
}
"""
_BROADCAST = """
template <typename T> __device__ __forceinline__ T takeput_broadcast(T value, int team) {
  return __shfl_sync(~0u, value, 0, team);
}
"""
SHUFFLED_TYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")
_FLOAT_ADD = """
template <typename T>
__device__ __forceinline__ void takeput_add_float(T* to, decltype(T()) value) {
  atomicAdd(to, value);
}
"""
# A float32 atomic flushes subnormals. That cannot show beside a term of 2^-100 or more. Smaller
# terms, and a zero added to a subnormal, use compare-and-swap. sm_90 adds four lanes at once.
_FLOAT32_ADD = """
template <int LANES> __device__ __forceinline__ void takeput_add_lanes(float* to, float* values) {
  bool is_exact = true, has_zero = false;
  for (int lane = 0; lane < LANES; ++lane) {
    unsigned size = __float_as_uint(values[lane]) << 1;
    has_zero |= !size;
    is_exact &= !size || size >= 27u << 24;
  }
  if (has_zero) {  // which would flush a subnormal that is there
    alignas(16) float old[LANES];
    if constexpr (LANES == 4) *(float4*)old = *(float4*)to;
    else old[0] = *to;
    for (int lane = 0; lane < LANES; ++lane)
      is_exact &= (__float_as_uint(old[lane]) << 1) - 1 >= (1u << 24) - 1;
  }
  if (is_exact) {
#if __CUDA_ARCH__ >= 900
    if constexpr (LANES == 4) {
      atomicAdd((float4*)to, make_float4(values[0], values[1], values[2], values[3]));
      return;
    }
#endif
    for (int lane = 0; lane < LANES; ++lane) atomicAdd(to + lane, values[lane]);
    return;
  }
  for (int lane = 0; lane < LANES; ++lane)
    for (unsigned seen = __float_as_uint(to[lane]), expected = ~seen; seen != expected;) {
      float sum, first = __int_as_float(expected = seen), second = values[lane];
      asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(first), "f"(second));
      seen = atomicCAS((unsigned*)to + lane, expected, __float_as_uint(sum));
    }
}
__device__ __forceinline__ void takeput_add_float32(
    float* to, int lanes, float a, float b = 0, float c = 0, float d = 0) {
  float values[] = {a, b, c, d};
  if (lanes == 4) takeput_add_lanes<4>(to, values);
  else takeput_add_lanes<1>(to, values);
}
"""
_EXTREME = """
template <typename T> __device__ __forceinline__ void takeput_{name}(T* to, decltype(T()) value) {{
  if constexpr (sizeof(T) < 8) atomic{Name}(to, value);
  else if constexpr (T(-1) < T(0)) atomic{Name}((long long*)to, (long long)value);
  else atomic{Name}((unsigned long long*)to, (unsigned long long)value);
}}
"""
_EXCHANGE = """
template <typename T>
__device__ __forceinline__ int takeput_exchange{bits}(T* to, T* seen, decltype(T()) value) {{
  {word} expected, desired;
  memcpy(&expected, seen, sizeof(T));
  memcpy(&desired, &value, sizeof(T));
  if (expected == desired) return 1;
  {word} found = atomicCAS(({word}*)to, expected, desired);
  memcpy(seen, &found, sizeof(T));
  return found == expected;
}}
"""
_WORDS = {16: "unsigned short", 32: "unsigned int", 64: _WIDE}
_ROUNDED_SUMS = {"float64": "__dadd_rn", "float16": "__hadd_rn"}
_ROUNDED = """
__device__ __forceinline__ float takeput_{name}_rn(float first, float second) {{
  float result;
  asm("{name}.rn.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
  return result;
}}
"""


def supports(target: Load) -> bool:
    """Whether `target` can be updated atomically.

    A single byte could only be swapped with its neighbours, which may lie outside the tensor.
    """
    return item_bytes(target) > 1


def fetch_add(counter: Load, amount: Expr) -> Expr:
    """Adds to an int64 counter atomically, and returns its value before the addition."""
    pointer = tirx.address_of(counter)
    return cuda_func_call(
        "takeput_fetch_add", pointer, amount, source_code=_FETCH_ADD, return_type="int64"
    )


def arrive(counter: Load) -> Expr:
    """Counts this thread in, and returns how many arrived before it. It then sees their writes."""
    pointer = tirx.address_of(counter)
    return cuda_func_call("takeput_arrive", pointer, source_code=_ARRIVE, return_type="int64")


def fresh(load: Load) -> Expr:
    """Returns a volatile load, for a value that another thread of this kernel may have written."""
    pointer, dtype = tirx.address_of(load), dtype_of(load)
    return cuda_func_call("takeput_fresh", pointer, source_code=_VOLATILE_LOAD, return_type=dtype)


def shuffle_down(value: Expr, lanes: Expr | int) -> Expr:
    """Returns `value` from the thread `lanes` lanes higher. The whole warp must call this."""
    return cuda_func_call(
        "takeput_shuffle_down", value, lanes, source_code=_SHUFFLE, return_type=dtype_of(value)
    )


def broadcast(value: Expr, team: int) -> Expr:
    """Returns `value` from the first of each `team` threads. The whole warp must call this."""
    return cuda_func_call(
        "takeput_broadcast", value, team, source_code=_BROADCAST, return_type=dtype_of(value)
    )


def add_float32(code: Code, target: Load, values: list[Expr]) -> None:
    """Atomically adds one value to `target`, or four if `target` is aligned to 16 bytes."""
    arguments = tirx.address_of(target), len(values), *values
    code.evaluate(cuda_func_call("takeput_add_float32", *arguments, source_code=_FLOAT32_ADD))


def apply(code: Code, combiner: str, target: Load, value: Expr) -> None:
    dtype, bits = dtype_of(target), 8 * item_bytes(target)
    is_word = "int" in dtype and bits >= 32
    if (combiner, dtype) == ("add", "float32"):
        add_float32(code, target, [value])
    elif combiner == "add" and (is_word or "float" in dtype):
        source = _ADD if is_word else _FLOAT_ADD
        name = "takeput_add" if is_word else "takeput_add_float"
        code.evaluate(cuda_func_call(name, tirx.address_of(target), value, source_code=source))
    elif combiner in ("min", "max") and is_word:
        source = _EXTREME.format(name=combiner, Name=combiner.title())
        pointer = tirx.address_of(target)
        code.evaluate(cuda_func_call(f"takeput_{combiner}", pointer, value, source_code=source))
    else:
        seen, done = code.cell("seen", target), code.cell("done", tirx.const(0, "int32"))
        with code.repeat_while(done[0].equal(0)):
            swapped = cuda_func_call(
                f"takeput_exchange{bits}",
                tirx.address_of(target),
                tirx.address_of(seen[0]),
                exact_step(combiner, seen[0], value),
                source_code=_EXCHANGE.format(bits=bits, word=_WORDS[bits]),
                return_type="int32",
            )
            code.store(done, 0, swapped)


def exact_step(combiner: str, old: Expr, new: Expr) -> Expr:
    return rounded(combine(combiner, old, new))


def rounded(value: Expr) -> Expr:
    """Returns `value` with its arithmetic replaced by calls that round as IEEE 754 says.

    Plain `tvm.compile` uses fast math, which fuses products into sums, flushes subnormals and
    divides approximately. It leaves these calls alone.
    """

    def exact(node: Binary) -> Expr:
        dtype, name = dtype_of(node), type(node).__name__.lower()
        if dtype == "float32":
            source = _ROUNDED.format(name=name)
            return cuda_func_call(
                f"takeput_{name}_rn", node.a, node.b, source_code=source, return_type=dtype
            )
        if name == "add" and dtype in _ROUNDED_SUMS:
            return tirx.call_pure_extern(dtype, _ROUNDED_SUMS[dtype], node.a, node.b)
        return node

    return rewrite(value, (tirx.Add, tirx.Mul, tirx.Div), exact)
