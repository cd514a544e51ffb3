// Float vectors, and loads and stores that widen, narrow and handle the end of a row.
//
// Compiled once per instruction set, so everything has internal linkage: the linker must never
// swap one build's function for another's.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace deepnorm::cpu {
namespace {

#if defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

inline Floats Splat(float value) { return value - Floats{}; }

// The build turns contraction off, so a*b + c is rounded the same way wherever this is called.
inline Floats MulAdd(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline float SumLanes(Floats v) {
#if defined(__AVX2__)
  const __m128 quad = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 pair = quad + _mm_movehl_ps(quad, quad);
  return pair[0] + pair[1];
#else
  return (v[0] + v[2]) + (v[1] + v[3]);
#endif
}

inline Words Extend(Halves v) {
#if defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(v)));
#else
  return __builtin_convertvector(v, Words);
#endif
}

inline Halves UpperHalves(Words v) {
#if defined(__AVX2__)
  const __m256i shifted = __m256i(v >> 16);
  return Halves(
      _mm_packus_epi32(_mm256_castsi256_si128(shifted), _mm256_extracti128_si256(shifted, 1)));
#else
  return __builtin_convertvector(v >> 16, Halves);
#endif
}

inline Floats Widen(Floats v, float) { return v; }
inline Floats Narrow(Floats v, float) { return v; }

inline Floats Widen(Halves v, BF16) { return Floats(Extend(v) << 16); }

// To nearest even. The carry would turn some NaNs into zero, so NaNs become all ones.
inline Halves Narrow(Floats v, BF16) {
  const Words bits = Words(v);
  return UpperHalves((bits + 0x7fff + ((bits >> 16) & 1)) | Words(v != v));
}

#if defined(__AVX2__)
inline Floats Widen(Halves v, F16) { return _mm256_cvtph_ps(__m128i(v)); }
inline Halves Narrow(Floats v, F16) {
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
inline Floats Widen(Halves v, F16) { return vcvt_f32_f16(float16x4_t(v)); }
inline Halves Narrow(Floats v, F16) { return Halves(vcvt_f16_f32(v)); }
#else
// XLA flushes float32 subnormals, so neither conversion may pass through one.
constexpr uint32_t kExponentGap = (127 - 15) << 23;

inline Floats Widen(Halves v, F16) {
  const Words bits = Extend(v);
  const Ints magnitude = Ints(bits & 0x7fff);
  const Words normal = Words(magnitude << 13) + kExponentGap;
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal + kExponentGap) | ((bits & 0x8000) << 16));
}

inline Halves Narrow(Floats v, F16) {
  const Words bits = Words(v) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  const Words normal = (bits - kExponentGap + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats from 0.5 up are spaced as float16's subnormals are, so this addition rounds for us.
  const Words subnormal = Words(magnitude + 0.5f) - Words(Splat(0.5f));
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words inf_or_nan = 0x7c00 | (Words(v != v) & 0x0200);
  return UpperHalves((magnitude < 0x1p16f ? finite : inf_or_nan) << 16 | (Words(v) ^ bits));
}
#endif

// How many lanes of a vector lie inside the row. Whole's count is known when compiling.
struct Whole {
  static constexpr int64_t count = kLanes;
};
struct Tail {
  int64_t count;
};

// Lanes past the row's end read as zero.
template <class T, class Lanes = Whole>
inline Floats Load(const T* from, Lanes lanes = {}) {
  decltype(Narrow(Floats{}, T{})) stored{};
  std::memcpy(&stored, from, lanes.count * sizeof(T));
  return Widen(stored, T{});
}

template <class T, class Lanes = Whole>
inline void Store(T* to, Floats v, Lanes lanes = {}) {
  const auto stored = Narrow(v, T{});
  std::memcpy(to, &stored, lanes.count * sizeof(T));
}

inline Floats ZeroPastEnd(Floats v, Whole) { return v; }
inline Floats ZeroPastEnd(Floats v, Tail lanes) {
  Ints index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index < static_cast<int32_t>(lanes.count) ? v : Floats{};
}

// Calls f(column, lanes) for each vector of a row.
template <class F>
inline void ForEachVector(int64_t width, F f) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) f(i, Whole{}), f(i + kLanes, Whole{});
  if (i + kLanes <= width) f(i, Whole{}), i += kLanes;
  if (i < width) f(i, Tail{width - i});
}

struct Sums {
  double first, second;
};

// Calls add(column, lanes, first, second) for each vector of a row, and totals the accumulators.
// No float32 accumulator takes more than about 32 terms, so the error does not grow with the width.
template <class F>
inline Sums SumAlongRow(int64_t width, F add) {
  constexpr int64_t kStep = 4 * kLanes, kBlock = 32 * kStep;
  Sums total{};
  for (int64_t i = 0; i < width;) {
    const int64_t end = width - i < kBlock ? width : i + kBlock;
    Floats a0{}, a1{}, a2{}, a3{}, b0{}, b1{}, b2{}, b3{};
    for (; i + kStep <= end; i += kStep) {
      add(i, Whole{}, a0, b0);
      add(i + kLanes, Whole{}, a1, b1);
      add(i + 2 * kLanes, Whole{}, a2, b2);
      add(i + 3 * kLanes, Whole{}, a3, b3);
    }
    for (; i + kLanes <= end; i += kLanes) add(i, Whole{}, a0, b0);
    if (i < end) add(i, Tail{end - i}, a1, b1), i = end;
    total.first += SumLanes((a0 + a1) + (a2 + a3));
    total.second += SumLanes((b0 + b1) + (b2 + b3));
  }
  return total;
}

}  // namespace
}  // namespace deepnorm::cpu
