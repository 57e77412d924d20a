// Vectors of fp32 that load from and store to any float type. Every kernel is written on these,
// and setup.py compiles the kernels once for each instruction set.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#define WEFT_INLINE inline __attribute__((always_inline))
#define WEFT_UNROLL _Pragma("GCC unroll 16")

namespace weft {

using Vec = at::vec::Vectorized<float>;
using BFloat16 = c10::BFloat16;

constexpr int64_t kLanes = Vec::size();
constexpr int64_t kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// Lanes past `count` are zero.
template <typename T>
WEFT_INLINE Vec load(const T* src, int64_t count = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return count == kLanes ? Vec::loadu(src) : Vec::loadu(src, count);
  } else if (count == kLanes) {
    Vec x;
    at::vec::load_to_float<T>(src, x);
    return x;
  } else {
    return at::vec::convert<float>(at::vec::Vectorized<T>::loadu(src, count));
  }
}

template <typename T>
WEFT_INLINE void store(T* dst, Vec x, int64_t count = kLanes) {
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<T, BFloat16>) {
    _mm256_mask_storeu_epi16(dst, (1u << count) - 1, (__m256i)_mm512_cvtneps_pbh(x));
    return;
  }
#endif
  if constexpr (std::is_same_v<T, float>) {
    x.store(dst, count);
  } else {
    at::vec::convert<T>(x).store(dst, count);
  }
}

// `x` with the precision of T.
template <typename T>
WEFT_INLINE Vec round_to(Vec x) {
  T narrow[kLanes];
  store(narrow, x);
  return load(narrow, kLanes);
}

// Calls step(first, count) over [0, n). All calls but the last see a constant count.
template <typename Step>
__attribute__((flatten)) WEFT_INLINE void for_each_vector(int64_t n, Step&& step) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) step(i, kLanes);
  if (i < n) step(i, n - i);
}

template <typename To, typename From>
inline void convert(To* dst, const From* src, int64_t n) {
  for_each_vector(n,
                  [=](int64_t i, int64_t count) { store(dst + i, load(src + i, count), count); });
}

WEFT_INLINE float reduce_sum(Vec x) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, x);
}

WEFT_INLINE float reduce_max(Vec x) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return at::vec::clamp_min(a, b); }, x);
}

// Calls body(std::integral_constant<int, n>) for 1 <= n <= Most.
template <int Max, typename Body>
WEFT_INLINE void dispatch_constant(int64_t n, Body&& body) {
  if constexpr (Max > 1) {
    if (n < Max) return dispatch_constant<Max - 1>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

}  // namespace weft
