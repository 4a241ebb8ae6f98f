// What rendered CUDA source needs in order to compile as host C++: the built-ins that it uses, and the
// functions of templates/ptx.cuh.j2. machine.cpp runs it. No standard header, so that it compiles quickly.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

extern "C" {
struct Index {
  unsigned x;
};
enum Element { FLOAT16, BFLOAT16, TF32 };
unsigned host_thread() __attribute__((const));
unsigned host_block() __attribute__((const));
char* shared_memory() __attribute__((const));
void __syncthreads();
void __syncwarp();
unsigned __ballot_sync(unsigned lanes, int predicate);
unsigned host_shuffle(unsigned lanes, unsigned bits, int source);
void host_load(void* to, const void* global, int bytes);
void host_ldmatrix(unsigned* r, const void* row, bool transpose);
void host_mma(float* c, const unsigned* a, unsigned b0, unsigned b1, Element element);
void cp_async(void* shared, const void* global, bool valid);
void cp_async_commit();
void host_cp_async_wait(int pending);
float widen_float16(unsigned short bits);
unsigned pair_float16(float low, float high);
unsigned pair_bfloat16(float low, float high);
unsigned round_to_tf32(unsigned bits);
float fast_exp2(float x);
}

#ifndef MACHINE
#define threadIdx (Index{host_thread()})
#define blockIdx (Index{host_block()})
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define logf __builtin_logf
#define erff __builtin_erff
#define __popc __builtin_popcount
#define __fdividef(a, b) ((a) / (b))

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

template <class V> V __shfl_sync(unsigned lanes, V value, int source) {
  return __builtin_bit_cast(V, host_shuffle(lanes, __builtin_bit_cast(unsigned, value), source));
}
template <class V> V __shfl_xor_sync(unsigned lanes, V value, int step) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ step);
}

template <class E> E __ldg(const E* pointer) { return *pointer; }
template <class E> const E* pinned(const E* pointer) { return pointer; }
inline unsigned pinned(unsigned offset) { return offset; }
inline unsigned shared_address(const void* pointer) { return (const char*)pointer - shared_memory(); }
template <class E> int take_if(unsigned kept, unsigned& address) {
  if (!kept) return 0;
  address += sizeof(E);
  return ((const E*)(shared_memory() + address))[-1];
}
template <int PENDING> void cp_async_wait() { host_cp_async_wait(PENDING); }
template <int N> void load_streaming(unsigned (&r)[N], const void* global) { host_load(r, global, 4 * N); }
inline void ldmatrix(unsigned (&r)[4], const void* row) { host_ldmatrix(r, row, false); }
inline void ldmatrix_trans(unsigned (&r)[4], const void* row) { host_ldmatrix(r, row, true); }
#define mma_float16(...) host_mma(__VA_ARGS__, FLOAT16)
#define mma_bfloat16(...) host_mma(__VA_ARGS__, BFLOAT16)
#define mma_float32(...) host_mma(__VA_ARGS__, TF32)

// EXPORT(kernel) gives the fake driver a way to call a kernel, and its parameters' kinds to check a launch
// by.
template <class P> constexpr char KIND = '?';
template <class P> constexpr char KIND<P*> = 'p';
template <> constexpr char KIND<long long> = 'i';
template <> constexpr char KIND<double> = 'd';

template <class... P> const char* kinds_of(void (*)(P...)) {
  static const char kinds[] = {KIND<P>..., 0};
  return kinds;
}

struct Call {
  // Braces evaluate the arguments from left to right.
  template <class... P> Call(void (*kernel)(P...), P... arguments) { kernel(arguments...); }
};

template <class... P>
__attribute__((no_sanitize("thread"))) void call(void (*kernel)(P...), const long long* words) {
  Call{kernel, __builtin_bit_cast(P, *words++)...};
}

#define EXPORT(kernel)                                                 \
  extern "C" const char* kernel##_kinds() { return kinds_of(kernel); } \
  extern "C" void kernel##_call(const long long* words) { call(kernel, words); }
#endif
