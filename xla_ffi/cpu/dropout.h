// Dropout's mask, with the bits that jax_deepnorm/_rules/dropout.py defines.
#pragma once

#include <utility>

#include "common/calls.h"
#include "cpu/vectors.h"

namespace deepnorm::cpu {
namespace {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Threefry-2x32 with 13 rounds, of the counters (a, 0). One vector alone would wait on itself.
template <int N>
inline void Threefry(const uint32_t* key, Words (&a)[N], Words (&b)[N]) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  for (int n = 0; n < N; ++n) a[n] += schedule[0], b[n] = Words{} + schedule[1];
#pragma GCC unroll 13
  for (int round = 1; round <= 13; ++round) {
    const int left = kRotations[(round - 1) % 8], step = round / 4;
    for (int n = 0; n < N; ++n) {
      a[n] += b[n];
      b[n] = (b[n] << left | b[n] >> (32 - left)) ^ a[n];
      if (round % 4 == 0) a[n] += schedule[step % 3], b[n] += schedule[(step + 1) % 3] + step;
    }
  }
}

// Interleaves one half of a and b within each 128 bits, which is one instruction everywhere.
template <int kHalf, class Vector, size_t... I>
inline Vector Zip(Vector a, Vector b, std::index_sequence<I...>) {
  constexpr size_t kEach = 16 / sizeof(a[0]);
  return Vector{(I % 2 ? b : a)[I / kEach * kEach + kHalf * kEach / 2 + I % kEach / 2]...};
}

template <int kHalf, class Vector>
inline Vector Zip(Vector a, Vector b) {
  return Zip<kHalf>(a, b, std::make_index_sequence<sizeof(a) / sizeof(a[0])>{});
}

// N vectors of counters, each of which gives four vectors of mask, from `column` on.
template <int N>
inline void FillMaskAt(const uint32_t* key, int32_t threshold, int64_t column, float* mask) {
  // In this order, zipping leaves each counter's four elements in their columns.
  Words order, a[N], b[N];
  for (int lane = 0; lane < kLanes; ++lane) order[lane] = lane % 4 * (kLanes / 4) + lane / 4;
  for (int n = 0; n < N; ++n) a[n] = order + static_cast<uint32_t>(column / 4 + n * kLanes);
  Threefry(key, a, b);
  const auto last_dropped = static_cast<uint16_t>(threshold - 1);
  for (int n = 0; n < N; ++n) {
    const auto first = Words(Shorts(a[n]) <= last_dropped),
               second = Words(Shorts(b[n]) <= last_dropped);
    const auto low = Shorts(Zip<0>(first, second)), high = Shorts(Zip<1>(first, second));
    const Shorts words[] = {Zip<0>(low, low), Zip<1>(low, low), Zip<0>(high, high),
                            Zip<1>(high, high)};
    for (int k = 0; k < 4; ++k)
      std::memcpy(mask + column + (4 * n + k) * kLanes, &words[k], sizeof(Shorts));
  }
}

// Writes a word for each column of a row: all ones if it is dropped, and otherwise zero. The last
// vectors may run past the row's end.
inline void FillMask(const Call& call, int64_t row, float* mask) {
  constexpr int64_t kStep = 4 * kLanes;
  const uint32_t key[] = {call.block.row_keys[2 * row], call.block.row_keys[2 * row + 1]};
  const int64_t width = call.width;
  const int32_t threshold = call.block.threshold;
  int64_t i = 0;
  for (; i + kStep < width; i += 2 * kStep) FillMaskAt<2>(key, threshold, i, mask);
  if (i < width) FillMaskAt<1>(key, threshold, i, mask);
}

}  // namespace
}  // namespace deepnorm::cpu
