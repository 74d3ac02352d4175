// Vectors of any number of lanes, and loads and stores that widen and round 16-bit floats.
// All is in an unnamed namespace: the linker must not share code between instruction sets.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jgo {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kAccumulators = 16;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kAccumulators = 8;
#else
constexpr int kVectorBytes = 16, kAccumulators = 8;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vec = typename VectorOf<T, N>::type;

template <int N>
struct Lanes {
  static constexpr int value = N;
};

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

template <class To, class From>
inline To Bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <int N, class T>
inline Vec<T, N> Load(const T* p) {
  Vec<T, N> v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}

template <int N>
inline Vec<uint32_t, N> LoadHalves(const void* p) {
  return __builtin_convertvector(Load<N>(static_cast<const uint16_t*>(p)), Vec<uint32_t, N>);
}

template <int N>
inline Vec<float, N> Load(const BF16* p) {
  return Bits<Vec<float, N>>(LoadHalves<N>(p) << 16);
}

template <int N>
inline Vec<float, N> Load(const F16* p) {
  using U = Vec<uint32_t, N>;
  using F = Vec<float, N>;
  const U half = LoadHalves<N>(p), exponent = half & 0x7c00u;
  const U normal = ((half & 0x7fffu) << 13) + (112u << 23);
  // By subtraction, as XLA's threads flush subnormal floats to zero.
  const U subnormal = Bits<U>(Bits<F>(normal + (1u << 23)) - 0x1p-14f);
  const U size = exponent == 0x7c00u ? normal + (112u << 23) : exponent == 0u ? subnormal : normal;
  return Bits<F>(size | (half & 0x8000u) << 16);
}

// Bytes widened to 32 bits. GCC would convert the lanes one at a time.
template <int N>
inline Vec<int32_t, N> LoadBytes(const uint8_t* p) {
  using I = Vec<int32_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return Bits<I>(_mm512_maskz_cvtepu8_epi32(-1, Bits<__m128i>(Load<16>(p))));
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return Bits<I>(_mm256_cvtepu8_epi32(_mm_loadu_si64(p)));
#endif
  return __builtin_convertvector(Load<N>(p), I);
}

template <int N, class T>
inline void Store(T* p, Vec<T, N> v) {
  __builtin_memcpy(p, &v, sizeof v);
}

template <int N>
inline void StoreHalves(void* p, Vec<uint32_t, N> v) {
  Store<N>(static_cast<uint16_t*>(p), __builtin_convertvector(v, Vec<uint16_t, N>));
}

// Both round to nearest, ties to even.
template <int N>
inline void Store(BF16* p, Vec<float, N> v) {
  const auto bits = Bits<Vec<uint32_t, N>>(v);
  const auto rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  StoreHalves<N>(p, (bits & 0x7fffffffu) > 0x7f800000u ? bits >> 16 | 0x40u : rounded);
}

template <int N>
inline void Store(F16* p, Vec<float, N> v) {
  using U = Vec<uint32_t, N>;
  const U bits = Bits<U>(v), size = bits & 0x7fffffffu;
  const U normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  const U subnormal = Bits<U>(Bits<Vec<float, N>>(size) + 0.5f) - (126u << 23);
  const U huge = size > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
  const U half = size >= (143u << 23) ? huge : size < (113u << 23) ? subnormal : normal;
  StoreHalves<N>(p, half | (bits >> 16 & 0x8000u));
}

// MurmurHash3's finaliser, for a number or a vector. It is `mix` in _hashing.py.
template <class U>
inline U Mix(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Each value moved to one of its two neighbours in the 16-bit type T, the nearer one more often.
// It is `round_stochastically` in _backends/rounding.py, and `counter` is the first lane's.
template <class T, int N>
inline Vec<float, N> RoundStochastically(Vec<float, N> v, uint32_t counter) {
  using U = Vec<uint32_t, N>;
  using I = Vec<int32_t, N>;
  using F = Vec<float, N>;
  constexpr uint32_t kMantissa = std::is_same_v<T, BF16> ? 7 : 10;
  constexpr uint32_t kLowestExponent = std::is_same_v<T, BF16> ? 8 : 113;
  U counters;
  for (int i = 0; i < N; ++i) counters[i] = counter + i;
  const F uniform = __builtin_convertvector(Bits<I>(Mix(counters) >> 8), F) * 0x1p-24f;
  const U bits = Bits<U>(v), exponent = bits >> 23 & 0xffu;
  const U finite = exponent == 0xffu ? U{} : bits & 0x7fffffffu;
  const U spacing = (exponent < kLowestExponent ? U{} + kLowestExponent : exponent) - kMantissa;
  const F steps = Bits<F>(finite) * Bits<F>((254u - spacing) << 23);
  const F below = __builtin_convertvector(__builtin_convertvector(steps, I), F);
  const F size = (uniform < steps - below ? below + 1 : below) * Bits<F>(spacing << 23);
  return Bits<F>(exponent == 0xffu ? bits : Bits<U>(size) | (bits & 0x80000000u));
}

inline float Root(float x) { return __builtin_sqrtf(x); }
inline double Root(double x) { return __builtin_sqrt(x); }

template <int N, class V>
inline V Root(V v) {
  V out;
#pragma GCC unroll 1  // left as a loop, it becomes one instruction
  for (int i = 0; i < N; ++i) out[i] = Root(v[i]);
  return out;
}

// Covers `width` with f(Lanes<n>, at): blocks of N while they fit, then of N / 2, and so on.
template <int N, class F>
inline __attribute__((always_inline)) void InBlocks(int64_t width, F f, int64_t at = 0) {
  for (; at + N <= width; at += N) f(Lanes<N>{}, at);
  if constexpr (N > 1) {
    if (at < width) InBlocks<N / 2>(width, f, at);
  }
}

// Of a long row, only the start is prefetched: the processor streams the rest by itself.
constexpr int64_t HeadBytes(int64_t row_bytes) { return row_bytes <= 1024 ? row_bytes : 128; }

inline __attribute__((always_inline)) void Prefetch(const void* start, int64_t bytes) {
  const char* p = static_cast<const char*>(start);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(p + at);
}

// As Prefetch, but only into the second-level cache, which can wait for more lines at once.
inline __attribute__((always_inline)) void PrefetchFar(const void* start, int64_t bytes) {
  const char* p = static_cast<const char*>(start);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(p + at, 0, 2);
}

}  // namespace
}  // namespace jgo
