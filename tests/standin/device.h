// What CUDA C takes for granted, so that g++ compiles it. It includes nothing, to compile fast.
#include "executor.h"

#define __CUDA_ARCH__ (STANDIN_ARCH * 10)
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define threadIdx standin_thread()
#define blockIdx standin_block()
#define blockDim standin_block_size()
#define memcpy __builtin_memcpy
// The accesses of these are to their own locals, and need no checks.
#define HELPER __attribute__((no_sanitize_thread)) inline

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;

// Vectors. A copy is one wide access, which must be aligned.
#define ASSIGNMENT(Vector)                             \
  HELPER Vector& operator=(const Vector& other) {      \
    standin_move(this, &other, sizeof(Vector));        \
    return *this;                                      \
  }
#define VECTORS(T, name)                                                                       \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; ASSIGNMENT(name##2) };                       \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; ASSIGNMENT(name##4) }; \
  HELPER name##2 make_##name##2(T x, T y) { return {x, y}; }                                   \
  HELPER name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(signed char, char)
VECTORS(unsigned char, uchar)
VECTORS(short, short)
VECTORS(unsigned short, ushort)
VECTORS(int, int)
VECTORS(unsigned, uint)
VECTORS(long long, longlong)
VECTORS(unsigned long long, ulonglong)
VECTORS(float, float)
VECTORS(double, double)

// Mathematics.
#define UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10) UNARY(sqrt) UNARY(erf)
UNARY(fabs)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(tanh) UNARY(atan) UNARY(floor) UNARY(ceil) UNARY(trunc)
UNARY(round) UNARY(nearbyint) BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
HELPER float rsqrtf(float value) { return 1 / sqrtf(value); }
HELPER double rsqrt(double value) { return 1 / sqrt(value); }
#define __expf expf
#define __logf logf
#define __sinf sinf
#define __cosf cosf
HELPER double __dadd_rn(double a, double b) { return a + b; }
HELPER double __dmul_rn(double a, double b) { return a * b; }
HELPER float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
HELPER unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
HELPER double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
template <class A, class B> HELPER auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> HELPER auto max(A a, B b) { return b > a ? b : a; }
// For floats, CUDA's min and max drop a NaN.
HELPER float min(float a, float b) { return fminf(a, b); }
HELPER float max(float a, float b) { return fmaxf(a, b); }
HELPER double min(double a, double b) { return fmin(a, b); }
HELPER double max(double a, double b) { return fmax(a, b); }

// 16-bit floats. Each operation rounds to 16 bits.
#define ARITHMETIC(T, sign) friend HELPER T operator sign(T a, T b) { return float(a) sign float(b); }
#define SMALL_FLOAT(T, kind)                                                   \
  struct T {                                                                   \
    unsigned short bits;                                                       \
    T() = default;                                                             \
    HELPER T(double value) : bits(standin_to_##kind(value)) {}                 \
    operator float() const { return standin_from_##kind(bits); }               \
    ARITHMETIC(T, +) ARITHMETIC(T, -) ARITHMETIC(T, *) ARITHMETIC(T, /)        \
  };                                                                           \
  struct alignas(4) T##2 {                                                     \
    T x, y;                                                                    \
    T##2() = default;                                                          \
    HELPER T##2(T x, T y) : x(x), y(y) {}                                      \
    ASSIGNMENT(T##2)                                                           \
  };                                                                           \
  HELPER T __hadd_rn(T a, T b) { return a + b; }                               \
  HELPER T __habs(T a) { return fabsf(a); }                                    \
  HELPER T hexp(T a) { return expf(a); }                                       \
  HELPER T hlog(T a) { return logf(a); }                                       \
  HELPER T hsqrt(T a) { return sqrtf(a); }                                     \
  HELPER T htanh(T a) { return tanhf(a); }                                     \
  HELPER bool __hgt(T a, T b) { return a > b; }                                \
  HELPER bool __hlt(T a, T b) { return a < b; }
SMALL_FLOAT(half, half)
SMALL_FLOAT(nv_bfloat16, bfloat16)
using __half = half;
using __half2 = half2;
HELPER half2 make_half2(half x, half y) { return {x, y}; }
#define __half2float float
#define __bfloat162float float
#define __float2half half
#define __float2half_rn half
#define __float2bfloat16 nv_bfloat16
#define __float2bfloat16_rn nv_bfloat16

// Atomics, all by compare-and-swap.
template <class T, class Update> HELPER T atomically(T* to, Update update, bool is_lane = false) {
  T seen{}, wanted;
  if (!is_lane) standin_access(to, sizeof(T));
  standin_yield();
  do wanted = update(seen);
  while (!standin_compare_and_swap(to, &seen, &wanted, sizeof(T)));
  return seen;
}
template <class T> HELPER T atomicAdd(T* to, T value) {
  return atomically(to, [=](T old) { return old + value; });
}
HELPER float flushed(float value) { return fabsf(value) < __FLT_MIN__ ? value * 0 : value; }
HELPER float atomicAdd(float* to, float value, bool is_lane = false) {  // it flushes subnormals
  return atomically(to, [=](float old) { return flushed(flushed(old) + flushed(value)); }, is_lane);
}
HELPER void atomicAdd(float4* to, float4 value) {
  standin_access(to, sizeof(float4));
  for (int lane = 0; lane < 4; ++lane) atomicAdd(&to->x + lane, (&value.x)[lane], true);
}
template <class T> HELPER T atomicMin(T* to, T value) {
  return atomically(to, [=](T old) { return min(old, value); });
}
template <class T> HELPER T atomicMax(T* to, T value) {
  return atomically(to, [=](T old) { return max(old, value); });
}
template <class T> HELPER T atomicCAS(T* to, T expected, T value) {
  return atomically(to, [=](T old) { return old == expected ? value : old; });
}

// Barriers and shuffles.
#define __syncthreads standin_barrier
#define __syncwarp() standin_ballot(0)
#define __ballot_sync(mask, predicate) standin_ballot(predicate)
#define __threadfence() __asm__ volatile("mfence" ::: "memory")
#define __nanosleep(time) standin_spin()
HELPER int __popc(unsigned bits) {
  int count = 0;
  for (; bits; bits &= bits - 1) ++count;
  return count;
}
HELPER unsigned __activemask() { return ~0u; }
template <class T> HELPER T __shfl_sync(unsigned, T value, int source, int width = 32) {
  standin_shuffle(&value, sizeof(T), standin_lane() / width * width + source % width);
  return value;
}
template <class T> HELPER T __shfl_up_sync(unsigned mask, T value, int delta) {
  int lane = standin_lane();
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}
template <class T> HELPER T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  int lane = standin_lane() % width;
  return __shfl_sync(mask, value, lane + delta < width ? lane + delta : lane, width);
}
