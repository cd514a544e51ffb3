// Float vectors, and all that differs between instruction sets.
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

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#elif defined(DEEPNORM_GENERIC_LANES)  // So that any processor can test AVX-512's loops and tails.
constexpr int kLanes = DEEPNORM_GENERIC_LANES;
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
inline Floats Abs(Floats v) { return Floats(Words(v) & 0x7fffffff); }
inline Floats Widen(Floats v, float) { return v; }
inline Floats Narrow(Floats v, float) { return v; }

// Rounds the upper halves to nearest even. The carry could make a NaN zero, so NaNs become all
// ones.
[[maybe_unused]] inline Words RoundToBF16(Floats v) {
  const Words bits = Words(v);
  return (bits + 0x7fff + ((bits >> 16) & 1)) | Words(v != v);
}

// Each instruction set defines:
//   MulAdd         a*b + c. The build turns contraction off, so it always rounds the same way.
//   Widen, Narrow  Conversions from and to 16 bits, rounding to nearest even and keeping NaN.
//   Stream, Fence  An aligned store that may bypass the cache, and what makes it visible.
#if defined(__AVX512F__)

// The forms with a full mask are the same instructions; GCC 12 warns falsely about the others.
constexpr __mmask16 kAll = 0xffff;

inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats Widen(Halves v, BF16) {
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(v))) << 16);
}
#if defined(__AVX512BF16__)
inline Halves Narrow(Floats v, BF16) { return Halves(_mm512_cvtneps_pbh(v)); }
#else
inline Halves Narrow(Floats v, BF16) {
  return __builtin_convertvector(RoundToBF16(v) >> 16, Halves);
}
#endif
inline Floats Widen(Halves v, F16) { return _mm512_maskz_cvtph_ps(kAll, __m256i(v)); }
inline Halves Narrow(Floats v, F16) {
  return Halves(_mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT));
}
inline void Stream(void* to, Floats v) { _mm512_stream_ps(static_cast<float*>(to), v); }
inline void Stream(void* to, Halves v) {
  _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(v));
}
inline void Fence() { _mm_sfence(); }

#elif defined(__AVX2__)

inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats Widen(Halves v, BF16) {
  const __m256i spread = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908,
                                           -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(v)), spread));
}
inline Halves Narrow(Floats v, BF16) {
  const __m256i upper_halves = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  const __m256i packed = _mm256_shuffle_epi8(__m256i(RoundToBF16(v)), upper_halves);
  return Halves(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}
// Rounds two vectors as 16-bit lanes, in two thirds of the instructions. A NaN must be quiet, as
// all results of arithmetic are; saturating keeps the carry out of its sign.
#define DEEPNORM_NARROWS_PAIRS
inline Floats NarrowPair(Floats first, Floats second, BF16) {
  __m256i apart = _mm256_setr_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302, 0x0d0c090805040100,
                                     0x0f0e0b0a07060302);
  asm("" : "+x"(apart));  // If clang knows the pattern, it makes eight shuffles of these four.
  const __m256i a = _mm256_shuffle_epi8(__m256i(first), apart);
  const __m256i b = _mm256_shuffle_epi8(__m256i(second), apart);
  const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
  // The low half carries if its top bit is set. Taking 1 from it makes an even high half win a tie.
  const __m256i is_even = ~high & _mm256_set1_epi16(1);
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(low, is_even), 15);
  const __m256i carried = _mm256_adds_epi16(high, carry);
  return Floats(_mm256_permute4x64_epi64(_mm256_max_epu16(carried, high), 0xd8));
}
inline Floats Widen(Halves v, F16) { return _mm256_cvtph_ps(__m128i(v)); }
inline Halves Narrow(Floats v, F16) {
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
inline void Stream(void* to, Floats v) { _mm256_stream_ps(static_cast<float*>(to), v); }
inline void Stream(void* to, Halves v) { _mm_stream_si128(static_cast<__m128i*>(to), __m128i(v)); }
inline void Fence() { _mm_sfence(); }

#else  // 128 bits, for SSE2, NEON and anything else.

inline Words Extend(Halves v) { return __builtin_convertvector(v, Words); }
inline Halves UpperHalves(Words v) { return __builtin_convertvector(v >> 16, Halves); }

inline Floats Widen(Halves v, BF16) { return Floats(Extend(v) << 16); }
inline Halves Narrow(Floats v, BF16) { return UpperHalves(RoundToBF16(v)); }
template <class Vector>
inline void Stream(void* to, Vector v) {
  std::memcpy(to, &v, sizeof(v));
}
inline void Fence() {}

#if defined(__aarch64__) && !defined(DEEPNORM_GENERIC_LANES)
inline Floats MulAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats Widen(Halves v, F16) { return vcvt_f32_f16(float16x4_t(v)); }
inline Halves Narrow(Floats v, F16) { return Halves(vcvt_f16_f32(v)); }
#else
inline Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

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

#endif

// Rounds to T's precision.
template <class T>
inline Floats Round(Floats v, T) {
  return Widen(Narrow(v, T{}), T{});
}
#if !defined(__AVX512BF16__)
inline Floats Round(Floats v, BF16) { return Floats(RoundToBF16(v) & 0xffff0000); }
#endif

using QuadFloats = float __attribute__((vector_size(16)));

// Adds a vector's lanes until four are left.
inline QuadFloats FoldToQuad(Floats v) {
  const auto part = [v](int i) { return QuadFloats{v[i], v[i + 1], v[i + 2], v[i + 3]}; };
  if constexpr (kLanes == 4) return part(0);
  const QuadFloats half = part(0) + part(kLanes / 2);
  return kLanes == 8 ? half : half + (part(kLanes / 4) + part(kLanes / 4 * 3));
}

// The sum of each vector's lanes.
inline QuadFloats SumLanesOfFour(const Floats (&v)[4]) {
  const auto pairs = [](QuadFloats a, QuadFloats b) {
    return QuadFloats{a[0], a[2], b[0], b[2]} + QuadFloats{a[1], a[3], b[1], b[3]};
  };
  return pairs(pairs(FoldToQuad(v[0]), FoldToQuad(v[1])),
               pairs(FoldToQuad(v[2]), FoldToQuad(v[3])));
}

// Moves only a vector's first bytes. The others read as zero.
#if defined(__AVX512F__)
inline uint64_t First(int64_t bytes) { return (uint64_t{1} << bytes) - 1; }
inline void LoadBytes(Floats& v, const void* from, int64_t bytes) {
  v = Floats(_mm512_maskz_loadu_epi8(First(bytes), from));
}
inline void LoadBytes(Halves& v, const void* from, int64_t bytes) {
  v = Halves(_mm256_maskz_loadu_epi8(First(bytes), from));
}
inline void StoreBytes(void* to, Floats v, int64_t bytes) {
  _mm512_mask_storeu_epi8(to, First(bytes), __m512i(v));
}
inline void StoreBytes(void* to, Halves v, int64_t bytes) {
  _mm256_mask_storeu_epi8(to, First(bytes), __m256i(v));
}
#else
template <class Vector>
inline void LoadBytes(Vector& v, const void* from, int64_t bytes) {
  v = Vector{}, std::memcpy(&v, from, bytes);
}
template <class Vector>
inline void StoreBytes(void* to, Vector v, int64_t bytes) {
  std::memcpy(to, &v, bytes);
}
#endif

}  // namespace
}  // namespace deepnorm::cpu
